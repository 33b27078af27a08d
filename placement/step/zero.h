#pragma once

// Data parallelism over chunks. From stage 1 on, a chunk's home holds one shard of its weights, gradients and state.
// Whole weights are a cache that is gathered before use, and whole gradients are summed into the shards: once a step in
// stage 1, and after each micro-batch from stage 2 on.

#include <map>
#include <optional>

#include "placement/placement.h"
#include "placement/step/step_ops.h"
#include "placement/step/weave.h"
#include "runtime/ops/collectives.h"

namespace spillway {

// What all programs of one step share.
class ZeroOps {
 public:
  // With no stage given, gradients are sharded and the placement says which weights stay gathered.
  ZeroOps(const Graph& graph, const ChunkLayout& layout, std::optional<int> stage);

 private:
  friend class ZeroWeaver;

  const Graph& graph_;
  const ChunkLayout& layout_;
  std::optional<int> stage_;
  std::map<std::pair<ops::Transfer, Group>, ops::CollectiveOp> collectives_;
  AccumulateOp accumulate_;
};

// Adds the gathers and the sums of gradients to one program, section by section.
class ZeroWeaver {
 public:
  ZeroWeaver(const ZeroOps& ops, Program& program, const Placement& placement);

  // Says where the next micro-batch's gradients go.
  void bind(PassBindings& bindings);

  void add_gathers(Weave& weave, bool may_keep);
  void add_sums(Weave& weave, bool last_section);

 private:
  // Whole gradients that still have to be summed over ranks.
  struct Unsummed {
    int chunk = 0;
    BufferId buffer = kNoBuffer;
    bool first = true;  // Nothing has reached the shard before it.
  };

  bool sums_each_micro_batch(const Chunk& chunk) const;
  void add_sum(Weave& weave, const Unsummed& gradients, int position);
  Task collective(ops::Transfer transfer, Group group, std::vector<Operand> operands);

  const ZeroOps& ops_;
  const ChunkLayout& layout_;
  Program& program_;
  const Placement& placement_;
  int micro_batches_ = 0;
  std::vector<BufferId> whole_gradients_;
  std::vector<BufferId> gathered_;
  std::vector<Unsummed> each_micro_batch_;
  std::vector<Unsummed> each_step_;
};

}  // namespace spillway
