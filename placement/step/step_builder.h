#pragma once

#include "placement/step/training_step.h"

namespace spillway {

// Writes one program of a step: the passes in their order, with collectives, norms and updates woven in.
class StepBuilder {
 public:
  StepBuilder(const TrainingStep& step, const Placement& placement);

  Program training(int most_slots = INT32_MAX);
  Program forward(bool with_update);

 private:
  bool defers(int slice) const;
  bool defers(const Chunk& chunk) const;  // For any of its slices.
  void declare_buffers(bool training);
  Weave weave_of(std::vector<Pass> passes);
  Weave forward_weave(ZeroWeaver& zero, bool may_keep);
  std::vector<std::pair<int, int>> chunk_uses(Weave& weave) const;
  std::vector<int> first_gradient_writes(Weave& weave) const;
  Task update_task(int index, Phases phases, UpdatePart part = UpdatePart::kWhole);
  void add_deferred_updates(Weave& weave);
  void add_prompt_updates(Weave& weave);
  void add_norms(Weave& weave);

  const TrainingStep& step_;
  const ChunkLayout& layout_;
  const Placement& placement_;
  Program program_;
};

}  // namespace spillway
