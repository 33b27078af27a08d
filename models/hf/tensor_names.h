#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/base/tensor_source.h"

namespace spillway {

// What a family calls the projections of an expert.
struct ExpertNames {
  std::string gate = "gate_proj";
  std::string up = "up_proj";
  std::string down = "down_proj";
  // A folder may hold a layer's experts as two tensors, experts.gate_up_proj and experts.down_proj. A family whose
  // graph keeps gate and up together calls that projection gate_up_proj.
  bool saved_fused = false;  // transformers saves them so, and not one by one.
  bool transposed = false;   // There each expert's matrix is inputs x outputs.
};

// One expert's matrix as part of a tensor that holds those of a whole layer.
struct FusedExpert {
  std::string name;
  int64_t expert = 0;
  Shape shape;              // Of one expert's share.
  int64_t first = 0;        // The matrix's first element in the whole tensor.
  bool transposed = false;  // The share is stored with the sides of `shape` exchanged.

  Shape stored_shape(int64_t experts) const { return {experts, shape[transposed ? 1 : 0], shape[transposed ? 0 : 1]}; }
};

// The names under which one family's folders store the tensors that its graph wants.
struct TensorNames {
  using Pairs = std::vector<std::pair<std::string, std::string>>;

  std::string body;       // The prefix that a model lacks if it was saved without its head.
  std::string embedding;  // These two are modules, whose weights have a row a token.
  std::string head;
  bool tied = false;  // The head's weight is the embedding's.
  Pairs tied_biases;  // With `tied`: a tensor of the graph, and the head's that is one with it.
  Pairs renamings;    // Part of a name, and what some folders have in its place.
  ExpertNames experts;
  std::vector<std::string> other_token_tables;  // Further modules with a row a token.
  // Exports have the names, fusion and orientation of the source. Otherwise they have the graph's.
  bool exports_as_stored = false;

  // The name itself, then its other spellings.
  std::vector<std::string> spellings_of(const std::string& name) const;

  // The head's tensor that is one with this tensor.
  std::optional<std::string> twin_of(const std::string& name) const;

  std::optional<FusedExpert> fused_expert_of(const TensorInfo& tensor) const;

  // The embedding, the head unless it is tied, and the others.
  std::vector<std::string> token_tables() const;
};

}  // namespace spillway
