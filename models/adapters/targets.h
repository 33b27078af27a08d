#pragma once

// The names of projections and their adapters, and the globs that choose among them.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/adapters/lora.h"

namespace spillway {

constexpr std::string_view kAllLinear = "all-linear";

// After a mixture's prefix, as transformers names the tensors that hold all of a layer's experts.
constexpr const char* kExpertsGateUp = "experts.gate_up_proj";
constexpr const char* kExpertsDown = "experts.down_proj";

// PEFT adapts the last two as bare parameters, since they are no linear modules in transformers.
enum class ProjectionKind : uint8_t { kLayer, kOtherLinear, kRouter, kExperts };
ProjectionKind kind_of(std::string_view projection);

// One A and its B.
struct AdapterPair {
  std::string stem;        // Their names without kLoraA and kLoraB.
  std::string projection;  // The same, but without an expert's number.
  int64_t expert = -1;
  int64_t rank = 0;
  int64_t inputs = 0;
  int64_t outputs = 0;
};

// In the order of the A's.
std::vector<AdapterPair> adapter_pairs(const std::vector<TensorInfo>& tensors);

std::string expert_stem(const std::string& projection, int64_t expert);

// Whether the glob is for this name, or for its last parts.
bool names_module(const std::string& glob, const std::string& module);

// The words of lists like "q_proj,v_proj", sorted and each once.
std::vector<std::string> split_lists(const std::vector<std::string>& lists);

}  // namespace spillway
