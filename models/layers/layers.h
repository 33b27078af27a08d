#pragma once

#include <string>
#include <vector>

#include "models/adapters/lora.h"
#include "runtime/ops/ops.h"

namespace spillway {

struct Projection {
  std::string name;
  int64_t width = 0;
};

// The layers that model families share. Each declares its tensors below `prefix`, with their sharding, and applies
// them.
struct Layers {
  Graph& graph;
  std::string prefix;
  float init_deviation = 0.02F;
  const Lora* lora = nullptr;  // For widen() and add_back(), on one tensor rank.

  Layers within(const std::string& name) const { return {graph, prefix + name + ".", init_deviation, lora}; }

  // This tensor rank's heads.
  AttentionShape share_of(AttentionShape whole) const;

  ValueId gain(const std::string& name, int64_t width, Sharding sharding = Sharding::kReplicated) const;
  ValueId rms_norm(const std::string& name, ValueId x, float epsilon) const;

  // Projections of one input in one product, side by side. Column-parallel.
  ValueId widen(ValueId x, const std::vector<Projection>& projections, bool bias, Recompute dropped_at) const;

  // Projects to the residual's width and adds to it. Row-parallel.
  ValueId add_back(const std::string& name, ValueId x, bool bias, ValueId residual) const;
};

// Of a value that may be sharded by columns.
inline int64_t whole_width(const Graph& graph, ValueId x) {
  const Value& value = graph.value(x);
  return value.sharding == Sharding::kColumns ? value.cols * graph.mesh().size(Group::kTensor) : value.cols;
}

// The product summed over the tensor ranks, plus the residual if there is one.
ValueId row_parallel(Graph& graph, ValueId x, ops::Linear linear, ValueId residual);

}  // namespace spillway
