#pragma once

#include "placement/step/training_step.h"

namespace spillway {

// Writes one program of a step: the passes in pipeline order, with collectives, norms and updates woven in.
class StepBuilder {
 public:
  StepBuilder(const TrainingStep& step, const Placement& placement);

  Program training(int most_slots = INT32_MAX);
  Program evaluation();

 private:
  void declare_buffers(bool training);
  std::vector<std::pair<int, int>> chunk_uses(Weave& weave) const;
  Task update_task(int index, Phases phases);
  void add_deferred_updates(Weave& weave);
  void add_prompt_updates(Weave& weave);
  void add_norms(Weave& weave);

  const TrainingStep& step_;
  const ChunkLayout& layout_;
  const Placement& placement_;
  Program program_;
};

}  // namespace spillway
