#pragma once

#include <optional>

#include "chunks/tiers/chunk_manager.h"
#include "optim/session/micro_batch_inputs.h"
#include "optim/session/ranks.h"
#include "optim/update/optimizer.h"
#include "placement/plan.h"
#include "placement/step/training_step.h"
#include "runtime/schedule/executor.h"

namespace spillway {

struct SessionOptions {
  OptimizerOptions optimizer;
  double loss_scale = 65536;  // The first, in fp16.
  uint64_t seed = 0;
  ExecutorOptions executor;
  Notify notify;
  World* world = nullptr;  // Needed if the mesh has several ranks. It must outlive the session.
};

// With the tensors, all that a run needs to go on. Random numbers follow from the seed and the step.
struct Progress {
  int64_t steps = 0;
  int64_t updates = 0;                 // The steps that were not skipped.
  int64_t updates_before_moments = 0;  // Above 0 after a resume without moments.
  LossScale loss_scale;
};

struct StepResult {
  double loss = 0;           // The mean over the step's targets.
  double gradient_norm = 0;  // Before clipping. Not finite in a skipped step.
  double learning_rate = 0;
  double loss_scale = 1;
  BatchCounts counts;
  bool skipped = false;                // A gradient was not finite, so the state and the learning rate stood still.
  std::optional<double> balance_loss;  // Of a model with experts, before its weight. It is no part of `loss`.
};

struct Evaluation {
  double summed_loss = 0;
  int64_t targets = 0;
};

// The measured times of one micro-batch.
struct SectionTimes {
  int section = 0;
  Phases phases = kPassPhase;
  std::vector<Span> spans;  // For each instruction of the section.
};

// Allocates what a plan needs, once, and runs it. With several ranks, all make the same calls with the same sequences;
// each takes its share, and all get the same results.
class Session {
 public:
  // The backend and the step must outlive it. All weights are zero until they are loaded.
  Session(Backend& backend, TrainingStep& step, const Machine& machine, Plan plan, SessionOptions options);

  // Takes at most the planned batch. Throws Error if a gradient is not finite where the step cannot be skipped, or if
  // too many steps in a row were skipped; the state is then not to be used.
  StepResult step(std::span<const Sequence> sequences);

  // Takes any number of sequences.
  Evaluation evaluate(std::span<const Sequence> sequences);

  // This rank's part of the tensors; GatheredSource reads them whole. This first finishes the pending update, and the
  // result is valid until the next step.
  ChunkManager& state();

  // The gradient of the last step's loss, before clipping. It exists until the update is finished, and only where the
  // update is deferred.
  std::vector<float> gradient(const std::string& tensor) const;

  const Progress& progress() const { return progress_; }
  void restore(const Progress& progress);

  const Plan& plan() const { return plan_; }
  World& world() const { return world_; }
  int64_t bytes_sent(Group group) const { return groups_.bytes_sent(group); }
  const TrainingStep& training_step() const { return step_; }
  const std::vector<SectionTimes>& last_times() const { return times_; }  // Of the last step, if the executor is timed.

 private:
  struct Totals {
    double loss = 0;
    double balance_loss = 0;
    double norm_share = 0;
  };

  Totals over_ranks(const Totals& mine) const;
  // `common` has what all the step's micro-batches share.
  Totals run_micro_batches(const Schedule& schedule, std::span<const Sequence> sequences, MicroBatch common);
  void add_losses(const Schedule& schedule, int section, Totals& totals) const;
  void prepare_update(double gradient_factor);
  RandomKey step_key() const { return RandomKey{options_.seed}.with(progress_.steps); }
  std::byte* at_home(const Schedule& schedule, BufferId buffer) const;

  TrainingStep& step_;
  Machine machine_;
  Plan plan_;
  SessionOptions options_;
  std::unique_ptr<World> lone_world_;
  World& world_;
  Groups groups_;
  int64_t vocabulary_;
  ChunkManager chunks_;
  Executor executor_;
  std::vector<MicroBatchInputs> inputs_;  // For two sections: the next is filled while the current one runs.
  std::vector<MicroBatch> batches_;
  std::optional<Schedule> evaluation_;
  Progress progress_;
  bool update_pending_ = false;
  double last_loss_scale_ = 1;
  std::vector<SectionTimes> times_;
};

}  // namespace spillway
