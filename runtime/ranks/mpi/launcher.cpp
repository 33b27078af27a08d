#include "runtime/ranks/mpi/launcher.h"

#include <charconv>
#include <cstdlib>
#include <string_view>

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

}  // namespace spillway
