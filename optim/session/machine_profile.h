#pragma once

#include <string>

#include "optim/session/settings.h"
#include "placement/cost/machine.h"
#include "runtime/base/error.h"
#include "runtime/base/option.h"
#include "runtime/kernels/backend.h"
#include "runtime/ranks/world.h"

namespace spillway {

class Json;

// A machine as JSON, and back from a file of that or from a card's name.
std::string machine_profile_text(const Machine& machine);
Machine read_machine_profile(const std::string& file_or_name);

// --machine and --machine-memory. `purpose` begins the help: "Plan for".
std::vector<Option> machine_options(Settings& settings, const std::string& purpose);

enum class Probing : uint8_t { kNever, kIfNotCached, kAlways };

// Kept free on a GPU that drives a display, for what the desktop opens during a run.
constexpr int64_t kDisplayBytes = int64_t{1} << 30;

// A machine with that device, `host_bytes` free and `cpus` hardware threads, at typical rates.
Machine typical_machine(const DeviceInfo& device, int64_t host_bytes, int cpus, bool spare_display = true);

// All memory that is free now, with one rank's share of the rates. Measured ones are cached by the hardware's
// description; where there are none and none may be measured, typical ones stand in. All ranks call it.
Machine this_machine(Backend& backend, World& world, Probing probing, const Notify& notify, bool spare_display = true);

// A disk's rates alone, as a profile has them.
std::string disk_rates_text(const DiskRates& rates);
DiskRates read_disk_rates(const Json& json);

}  // namespace spillway
