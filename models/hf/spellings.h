#pragma once

// The names under which folders store the tensors that a model wants.

#include <optional>
#include <string>
#include <vector>

#include "runtime/base/tensor_source.h"

namespace spillway {

// The name itself, then its other spellings: without the body's prefix, and with a layer norm's old names.
std::vector<std::string> spellings_of(const std::string& name);

// The name of the head's tensor that tied embeddings make one with this tensor.
std::optional<std::string> tied_twin_of(const std::string& name);

// One expert's matrix as part of a tensor that holds those of a whole layer.
struct FusedExpert {
  std::string name;
  int64_t expert = 0;
  Shape shape;        // Of one expert's share.
  int64_t first = 0;  // The matrix's first element in the whole tensor.
};

std::optional<FusedExpert> fused_expert_of(const TensorInfo& tensor);

}  // namespace spillway
