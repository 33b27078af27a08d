#pragma once

#include <filesystem>
#include <optional>

namespace spillway {

// How --nproc and the Python package tell a rank of its job.
constexpr const char* kJobFolderVariable = "SPILLWAY_JOB";
constexpr const char* kRankVariable = "SPILLWAY_RANK";
constexpr const char* kRanksVariable = "SPILLWAY_RANKS";

// What the program that started this process says about the job. It is known before the ranks are connected.
struct Launcher {
  int size = 1;
  int rank = 0;
  int local_size = 0;  // 0 if it does not say.
  int local_rank = 0;
  bool notices_deaths = false;       // It ends every rank when one dies.
  std::filesystem::path job_folder;  // Private to the job. Empty under mpirun and srun.
};

// Empty unless Spillway, Open MPI's mpirun or srun started this process.
std::optional<Launcher> find_launcher();

struct ForeignLauncher {
  const char* name;
  int size;
};

// Empty unless another launcher, whose job cannot be joined, has started several processes.
std::optional<ForeignLauncher> find_foreign_launcher();

// Refuses if there is one, since each process would train alone.
void refuse_foreign_launcher();

}  // namespace spillway
