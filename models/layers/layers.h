#pragma once

#include <string>
#include <vector>

#include "models/fine_tuning.h"
#include "runtime/ops/ops.h"

namespace spillway {

// One of the user's matrices within a projection.
struct Outputs {
  std::string name;
  int64_t width = 0;
  std::vector<int64_t> segments;  // If it is itself fused: the widths of its runs, which tensor ranks each cut alike.
};

// The layers that model families share. Each declares its tensors below `prefix`, with their sharding, and applies
// them.
struct Layers {
  Graph& graph;
  std::string prefix;
  float init_deviation = 0.02F;
  const FineTuning* tuning = nullptr;
  float attention_dropout = 0;

  Layers within(const std::string& name) const {
    return {graph, prefix + name + ".", init_deviation, tuning, attention_dropout};
  }

  // This tensor rank's heads.
  AttentionShape share_of(AttentionShape whole) const;

  // A norm's weight, which starts at 1 - offset.
  ValueId gain(const std::string& name, int64_t width, Sharding sharding = Sharding::kReplicated,
               float offset = 0) const;
  ValueId rms_norm(const std::string& name, ValueId x, float epsilon, const ops::NormTerms& terms = {}) const;
  ValueId layer_norm(const std::string& name, ValueId x, float epsilon) const;

  // Projections of one input in one product, side by side. Column-parallel.
  ValueId widen(ValueId x, const std::vector<Outputs>& outputs, bool bias, Recompute dropped_at) const;

  // Projects to the residual's width and adds to it. Row-parallel.
  ValueId add_back(const std::string& name, ValueId x, bool bias, ValueId residual) const;

  // The same without a residual.
  ValueId narrow(const std::string& name, ValueId x, int64_t width, bool bias) const;

  // activation(gate_proj(x)) * up_proj(x)
  ValueId gated(ValueId x, int64_t width, bool bias, const Gating& gating = {}) const;

  // down_proj of that, added to the residual if there is one.
  ValueId gated_mlp(ValueId x, int64_t width, bool bias, ValueId residual, const Gating& gating = {}) const;
};

// Of a value that may be sharded by columns.
inline int64_t whole_width(const Graph& graph, ValueId x) {
  const Value& value = graph.value(x);
  return value.sharding == Sharding::kColumns ? value.cols * graph.mesh().size(Group::kTensor) : value.cols;
}

}  // namespace spillway
