#pragma once

#include <string>

namespace spillway {

// For --nproc. Runs this process's command line again as `ranks` local ranks, and exits with their status: 0, 2 for a
// refusal or 1 for a failure. Signals to stop are passed on to them, and they take as long as they need.
//
// It returns in the ranks, for one rank, and under mpirun or srun, where it refuses if their count is another. It is
// only for a program's main thread, before anything that every rank would repeat.
void launch_ranks(int ranks);

// Prints why this process is about to exit with `status`. Among several ranks it names the rank, and what they all
// refuse is said once.
void report_exit(int status, const std::string& reason);

}  // namespace spillway
