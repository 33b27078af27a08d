#pragma once

#include <string>

#include "placement/cost/machine.h"
#include "runtime/base/error.h"
#include "runtime/kernels/backend.h"

namespace spillway {

constexpr const char* kReferenceMachineName = "h100";

// A machine as JSON, and back from a file of that or from kReferenceMachineName.
std::string machine_profile_text(const Machine& machine);
Machine read_machine_profile(const std::string& file_or_name);

enum class Probing : uint8_t { kNever, kIfNotCached, kAlways };

// The memory that is free now, with measured rates. They are cached by the hardware's description; where there are none
// and none may be measured, typical ones stand in.
Machine this_machine(Backend& backend, Probing probing, const Notify& notify);

}  // namespace spillway
