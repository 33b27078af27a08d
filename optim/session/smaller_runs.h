#pragma once

#include <functional>
#include <string>
#include <vector>

#include "optim/session/settings.h"

namespace spillway {

// At most two changes of the `asked` settings that `fits` accepts, the least lossy first. Each has only the changes
// that it needs. `filled` is `asked` with its defaults filled in.
std::vector<Settings> smaller_runs(const Settings& asked, const Settings& filled,
                                   const std::function<bool(const Settings&)>& fits);

// A line for each that says what it changes and, if `command` is given, one with all its flags to paste into a shell.
std::string describe_smaller_runs(const Settings& asked, const std::vector<Settings>& runs, std::string_view command);

}  // namespace spillway
