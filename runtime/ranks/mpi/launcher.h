#pragma once

#include <optional>

namespace spillway {

// What the program that started this process says about the job. It is known before MPI starts.
struct Launcher {
  int size = 1;
  int rank = 0;
  int local_size = 0;  // 0 if it does not say.
  int local_rank = 0;
  bool notices_deaths = false;  // It ends every rank when one dies.
};

// Empty unless mpirun or srun started this process.
std::optional<Launcher> find_launcher();

}  // namespace spillway
