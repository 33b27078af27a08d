#pragma once

#include <string>
#include <vector>

#include "runtime/ranks/job/launcher.h"

namespace spillway {

// Runs `command` as local ranks, and returns the job's exit status once all are gone. When one fails it ends the
// others. It takes over this process's signals for good.
int supervise(int ranks, const std::vector<std::string>& command);

// For a rank that is about to exit. False if the reason could not be left for the supervisor.
bool tell_supervisor(const Launcher& launcher, int status, const std::string& reason);

}  // namespace spillway
