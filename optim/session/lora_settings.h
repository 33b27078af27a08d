#pragma once

// Between the --lora-* flags, what a run records of them, and the adapter that they describe.

#include <string>
#include <vector>

#include "models/adapters/lora.h"
#include "models/hf/identity.h"
#include "optim/session/settings.h"

namespace spillway {

// Keys of an Identity: the adapter that the run started from, and whether that untied the head.
constexpr const char* kStartedAdapter = "lora-start";
constexpr const char* kUntiedHead = "lora-untied-head";

std::string describe_started(const Lora& started);
Lora started_adapter(const Identity& recorded);  // Its rank is 0 if there was none.
Lora trained_adapter(const Identity& recorded);  // The run's own, for another that starts from it. Rank 0 likewise.

// The flags may add targets and modules to those of `started`, and change its dropout.
void complete_lora_settings(Settings& settings, const Lora& started);

// From settings that are complete.
Lora lora_of(const Settings& settings, const TensorNames& names, std::vector<int32_t> tokens);

// Those of a run's recorded settings that shape its adapter and its base. All others have their defaults.
Settings recorded_lora_settings(const Identity& recorded);

}  // namespace spillway
