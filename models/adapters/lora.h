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

// One projection's adapter.
struct LowRank {
  int64_t rank = 0;
  double alpha = 0;
  float scale = 0;
};

// A projection has the name of its module. The routed experts of a layer have two between them, "experts.gate_up_proj"
// and "experts.down_proj", and each expert has an A and a B of its own for both.
struct Lora {
  int64_t rank = 0;  // 0 is no adapters.
  double alpha = 0;
  // Globs for a projection's name or its last parts, each with "=RANK" or "=RANK:ALPHA" if it has its own, and
  // "all-linear". None is the attention and the dense MLPs.
  std::vector<std::string> targets;
  std::vector<int32_t> tokens;  // Ascending. Their rows in the embedding and the head are trained too,
  std::string only_table;       // or just in this one.
  bool rank_stabilised = false;
  double dropout = 0;                      // Of an adapter's input.
  std::vector<std::string> whole_modules;  // Globs like the targets', for modules whose own tensors are trained.

  std::optional<LowRank> adapter_of(const std::string& projection) const;
  std::optional<std::string> whole_module_of(const std::string& tensor) const;  // The outermost.
  bool changes_rows_of(const std::string& table) const;

  // Whether the tensor belongs to the adapter, and not to the frozen base.
  bool owns(const std::string& tensor) const;

  // Refuses a target or a whole module that gave none of a model's tensors, and what PEFT could not load.
  void check(const std::vector<TensorInfo>& tensors) const;
};

// These go by the name alone, so a module that is trained whole is no adapter.
bool is_adapter(std::string_view tensor);
std::optional<std::string> table_changed_by(std::string_view tensor);  // The module, if it ends in kTokenChanges.
std::vector<TensorInfo> without_adapters(std::vector<TensorInfo> tensors);

// The base's tensors, and new adapters as PEFT starts them: A uniform within 1 / sqrt(inputs), and the rest zero.
std::unique_ptr<TensorSource> with_new_adapters(std::shared_ptr<const TensorSource> base,
                                                const std::vector<TensorInfo>& tensors, uint64_t seed);

}  // namespace spillway
