#pragma once

#include <string>
#include <vector>

namespace spillway {

// Runs `command` as local ranks, each of which must call launch_ranks, and returns the job's exit status once all are
// gone. It takes over this process's signals for good.
//
// mpirun alone would not do: at SIGTERM it kills the ranks before they can save, and it buries their messages in its
// own.
int supervise(int ranks, const std::vector<std::string>& command);

}  // namespace spillway
