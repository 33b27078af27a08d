#pragma once

#include <string>

#include "optim/session/settings.h"
#include "placement/cost/machine.h"
#include "runtime/base/error.h"
#include "runtime/base/option.h"
#include "runtime/kernels/backend.h"

namespace spillway {

class Json;

// A machine as JSON, and back from a file of that or from a card's name.
std::string machine_profile_text(const Machine& machine);
Machine read_machine_profile(const std::string& file_or_name);

// --machine and --machine-memory. `purpose` begins the help: "Plan for".
std::vector<Option> machine_options(Settings& settings, const std::string& purpose);

enum class Probing : uint8_t { kNever, kIfNotCached, kAlways };

// The memory that is free now, with measured rates. They are cached by the hardware's description; where there are none
// and none may be measured, typical ones stand in.
Machine this_machine(Backend& backend, Probing probing, const Notify& notify);

// A disk's rates alone, as a profile has them.
std::string disk_rates_text(const DiskRates& rates);
DiskRates read_disk_rates(const Json& json);

}  // namespace spillway
