#pragma once

#include "models/layers/layers.h"
#include "runtime/ops/experts.h"

namespace spillway {

// Matrices that take one input, as one product. It alone knows how their base weights are stored and cut over the
// ranks, and adds their adapters. Making one declares its tensors.
class Projection {
 public:
  struct Form {
    int64_t inputs = 0;
    std::vector<Outputs> outputs;
    // Of an outputs x inputs matrix, however it is stored: kRows is column-parallel, and kColumns row-parallel.
    Sharding sharding = Sharding::kReplicated;
    bool bias = false;
    bool transposed = false;  // Its one matrix is stored inputs x outputs.
    int segments = 1;         // Equal runs of that matrix's outputs that are each cut alike, as in a fused QKV.
    int experts = 0;          // If not 0, so many experts have such matrices, below "experts.N.".
    bool plain = false;       // A head's weight or a router's, which is never in codes.
  };

  Projection(Layers layers, Form form);

  // For one that is not row-parallel.
  ValueId apply(ValueId x, Recompute dropped_at = Recompute::kAll) const;

  // residual + dropout(product), for one that is.
  ValueId add_to(ValueId residual, ValueId x, float dropout = 0) const;

  // Each expert's matrices on its own slots.
  ValueId apply(const std::string& name, const ops::HeldSlots& held) const;

  // That product without its adapters.
  ops::GroupedLinear grouped(const std::string& name, const ops::HeldSlots& held) const;

  // For a head, whose product is part of the loss.
  const ops::Linear& tensors() const { return linear_; }

 private:
  void declare_dense();
  void declare_experts();
  ValueId summed_over_ranks(ValueId x, ValueId residual) const;
  ValueId adapt(ValueId x, ValueId product) const;
  ValueId adapt(const ops::HeldSlots& held, const std::function<ValueId()>& multiply) const;

  Layers layers_;
  Form form_;
  ops::Linear linear_;
};

}  // namespace spillway
