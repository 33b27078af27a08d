#include "runtime/ranks/job/launcher.h"

#include <charconv>
#include <cstdlib>
#include <string_view>
#include <tuple>

#include "runtime/base/error.h"

namespace spillway {
namespace {

int number_in(const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr) return 0;
  const std::string_view text = value;
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || number < 0) {
    refuse("the launcher's variable {} is '{}', which is not a count; unset it", variable, text);
  }
  return number;
}

}  // namespace

std::optional<Launcher> find_launcher() {
  if (const char* folder = std::getenv(kJobFolderVariable)) {
    const int size = number_in(kRanksVariable);
    const int rank = number_in(kRankVariable);
    if (rank >= size) refuse("{} is set, but no job of --nproc has started this process; unset it", kJobFolderVariable);
    return Launcher{size, rank, size, rank, true, folder};
  }
  if (const int size = number_in("OMPI_COMM_WORLD_SIZE"); size > 0) {
    return Launcher{size, number_in("OMPI_COMM_WORLD_RANK"), number_in("OMPI_COMM_WORLD_LOCAL_SIZE"),
                    number_in("OMPI_COMM_WORLD_LOCAL_RANK"), std::getenv("OMPI_MCA_orte_enable_recovery") == nullptr};
  }
  // A step of one task is how Slurm gives a shell, in which the user may start ranks of their own.
  if (const int size = number_in("SLURM_STEP_NUM_TASKS"); size > 1) {
    return Launcher{size, number_in("SLURM_PROCID"), 0, number_in("SLURM_LOCALID"), false};
  }
  return std::nullopt;
}

std::optional<ForeignLauncher> find_foreign_launcher() {
  for (const auto& [name, size, rank] : {std::tuple("torchrun or a launcher like it", "WORLD_SIZE", "RANK"),
                                         std::tuple("MPICH's or Intel's mpiexec", "PMI_SIZE", "PMI_RANK")}) {
    if (std::getenv(rank) != nullptr && number_in(size) > 1) return ForeignLauncher{name, number_in(size)};
  }
  return std::nullopt;
}

void refuse_foreign_launcher() {
  if (const std::optional<ForeignLauncher> foreign = find_foreign_launcher()) {
    refuse(
        "{} has started {} processes, and each would train alone. Start one with --nproc, or use Open MPI's mpirun or "
        "srun --mpi=pmix",
        foreign->name, foreign->size);
  }
}

}  // namespace spillway
