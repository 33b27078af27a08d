#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "placement/cost/machine.h"

namespace spillway {

constexpr const char* kReferenceMachineName = "h100";

// The reference machine, or its host with another common card, whose rates are estimated from the data sheet.
std::optional<Machine> machine_named(std::string_view name);

// "h100, a100, ..."
std::string machine_names();

}  // namespace spillway
