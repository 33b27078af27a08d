#pragma once

// Telling models apart, wherever their folders lie and however their tensors are cut into files.

#include <filesystem>
#include <map>
#include <string>

#include "models/hf/weights.h"

namespace spillway {

// Keys of a run's settings. Checkpoints of the first release have only the first.
constexpr const char* kSampledIdentity = "model";
constexpr const char* kTensorsIdentity = "model-tensors";

using Identity = std::map<std::string, std::string>;

// Reads every stored byte once, on all threads. Refuses a weight that is not finite, or would not be in `working`.
// `weights` is null for a model that is trained from scratch.
Identity identify(const Json& config, const WeightFiles* weights, DType working);

// Whether the folder holds the model that a run with these settings started from.
bool holds_model(const std::filesystem::path& folder, const Identity& identity);

}  // namespace spillway
