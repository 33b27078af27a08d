#pragma once

// Low-rank adapters: a projection W acts as W + scale * B * A, and only A and B are trained.

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/tensor_source.h"

namespace spillway {

// As PEFT names them, after the projection's name.
constexpr const char* kLoraA = ".lora_A.weight";
constexpr const char* kLoraB = ".lora_B.weight";
// After the name of the embedding or the head: what is added to the rows of Lora::tokens.
constexpr const char* kTokenChanges = ".token_changes.weight";

struct Lora {
  int64_t rank = 0;  // 0 is no adapters.
  double alpha = 0;
  std::vector<std::string> targets;  // Globs for a projection's name or its last parts. None is every projection.
  std::vector<int32_t> tokens;       // Ascending. Their rows in the embedding and the head are trained too.

  bool adapts(const std::string& projection) const;

  // Refuses a target that gave none of a model's tensors.
  void check_targets(const std::vector<TensorInfo>& tensors) const;
};

bool is_adapter(std::string_view tensor);
std::optional<std::string> table_changed_by(std::string_view tensor);  // The module, if it ends in kTokenChanges.
std::vector<TensorInfo> without_adapters(std::vector<TensorInfo> tensors);
std::vector<std::string> adapted_projections(const std::vector<TensorInfo>& tensors);

// The base's tensors, and new adapters as PEFT starts them: A uniform within 1 / sqrt(inputs), and the rest zero.
std::unique_ptr<TensorSource> with_new_adapters(std::shared_ptr<const TensorSource> base,
                                                const std::vector<TensorInfo>& tensors, uint64_t seed);

// The base's tensors with their adapters added in, a piece at a time. `trained` must outlive it.
std::unique_ptr<TensorSource> with_adapters_merged(const TensorSource& trained, const std::vector<TensorInfo>& tensors,
                                                   const Lora& lora);

}  // namespace spillway
