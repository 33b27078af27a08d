#pragma once

#include <filesystem>
#include <optional>

#include "chunks/tiers/chunk_manager.h"
#include "optim/session/pass_runner.h"
#include "optim/session/ranks.h"
#include "optim/update/optimizer.h"
#include "placement/plan.h"

namespace spillway {

struct SessionOptions {
  OptimizerOptions optimizer;
  double loss_scale = 65536;  // The first, in fp16.
  uint64_t seed = 0;
  ExecutorOptions executor;
  Notify notify;
  World* world = nullptr;             // Needed if the mesh has several ranks. It must outlive the session.
  std::shared_ptr<Groups> groups;     // Of that world, if they are connected already.
  std::filesystem::path offload_dir;  // Needed if the plan uses the disk.
};

// With the tensors, all that a run needs to go on. Random numbers follow from the seed and the step.
struct Progress {
  int64_t steps = 0;
  int64_t updates = 0;                 // The steps that were not skipped.
  int64_t updates_before_moments = 0;  // Above 0 after a resume without moments.
  LossScale loss_scale;
};

struct PassOptions {
  double divisor = 1;    // Of the loss whose gradient is taken. The result's loss is not divided.
  bool dropout = false;  // forward() then drops what the next forward_backward() over the same rows will.
  bool log_probabilities = false;
  // This call's share of the step's balance loss. Left out, it is the targets' weights over the divisor.
  std::optional<double> balance_share;
  std::function<bool()> interrupted;  // Asked between micro-batches. All ranks give one, or none does.
};

// A pass was told to stop. One with a backward pass has then dropped all gradients since the last update.
class Interrupted : public Error {
 public:
  using Error::Error;
};

struct PassResult {
  double loss = 0;  // The sum over the targets of weight times cross-entropy.
  BatchCounts counts;
  std::optional<double> balance_loss;  // Of a model with experts, before its weight. It is no part of `loss`.
  // If asked for: at each token of each row, that of the label which the token predicts, or 0 where it has none.
  std::vector<float> log_probabilities;
};

struct UpdateResult {
  double gradient_norm = 0;  // Before clipping. Not finite in a skipped step.
  double learning_rate = 0;
  double loss_scale = 1;
  bool skipped = false;  // A gradient was not finite, so the state and the learning rate stood still.
};

struct StepResult : UpdateResult {
  double loss = 0;  // The mean over the step's targets.
  BatchCounts counts;
  std::optional<double> balance_loss;
};

// Allocates what a plan needs, once, and runs passes and updates in it. With several ranks, all make the same calls
// with the same sequences; each takes its share, and all get the same results. A Refusal leaves everything as it was.
class Session {
 public:
  // The backend and the step must outlive it. All weights are zero until they are loaded.
  Session(Backend& backend, TrainingStep& step, const Machine& machine, Plan plan, SessionOptions options);

  // Takes any number of sequences, and changes no gradient.
  PassResult forward(std::span<const Sequence> sequences, const PassOptions& options = {});

  // Adds the gradient of the loss to those since the last update. Unless the step is open-ended, there is one such call
  // for each update, of at most the planned batch, and nothing comes between the two.
  PassResult forward_backward(std::span<const Sequence> sequences, const PassOptions& options = {});

  // Clips, updates and clears the gradients; without a rate, at the schedule's. The work itself may wait, and run under
  // the next pass. Throws Error if a gradient is not finite where the step cannot be skipped, or if too many steps in a
  // row were skipped; the state is then not to be used.
  UpdateResult update(std::optional<double> learning_rate = std::nullopt);

  // One pass for the mean cross-entropy of the targets, and its update.
  StepResult step(std::span<const Sequence> sequences);

  bool has_gradients() const { return gradients_.has_value(); }  // That wait for an update.
  void drop_gradients() { gradients_.reset(); }                  // Only in an open-ended step.

  // This rank's part of the tensors; GatheredSource reads them whole. This first finishes the pending update, and the
  // result is valid until the next pass.
  ChunkManager& state();

  // The gradient that the last update took, before clipping. It exists until that update is finished, and only where
  // the update is deferred.
  std::vector<float> gradient(const std::string& tensor) const;

  const Progress& progress() const { return progress_; }
  void restore(const Progress& progress);

  const Plan& plan() const { return plan_; }
  World& world() const { return world_; }
  int64_t bytes_sent(Group group) const { return groups_->bytes_sent(group); }
  const TrainingStep& training_step() const { return step_; }
  const std::vector<SectionTimes>& last_times() const { return times_; }  // Of the last step, if the executor is timed.

 private:
  // Those since the last update.
  struct Gradients {
    StepPosition position;
    std::optional<double> norm_share;  // This rank's, once they are closed.
  };

  // For a forward pass between two steps.
  struct ForwardSchedule {
    Schedule schedule;
    bool finishes_update = false;
  };

  const ForwardSchedule& forward_schedule();
  BatchCounts count(std::span<const Sequence> sequences) const;
  PassRunner start_pass(const Schedule& schedule, std::span<const Sequence> sequences, const PassOptions& options,
                        MicroBatch common);
  PassResult result_of(const PassRunner& pass, const BatchCounts& counts, const PassOptions& options) const;
  void check_interrupt(const PassOptions& options) const;
  void run_section(PassRunner& pass, int section, Phases phases);
  void close();
  void read_norm();
  void forget_carried_state();
  bool leaves_updates() const;  // To the next pass.
  SliceUpdate update_with(double learning_rate, double gradient_factor) const;
  double scheduled_rate() const { return options_.optimizer.learning_rate.after(progress_.updates); }
  Phases with_pending_update(Phases phases);
  RandomKey step_key() const { return RandomKey{options_.seed}.with(progress_.steps); }

  TrainingStep& step_;
  Machine machine_;
  Plan plan_;
  SessionOptions options_;
  std::unique_ptr<World> lone_world_;
  World& world_;
  std::shared_ptr<Groups> groups_;
  Communicators communicators_;
  int64_t vocabulary_;
  bool closes_each_pass_;
  ChunkManager chunks_;
  Executor executor_;
  std::vector<MicroBatchInputs> inputs_;
  std::optional<ForwardSchedule> forward_;
  Progress progress_;
  std::optional<Gradients> gradients_;
  bool update_pending_ = false;
  double last_loss_scale_ = 1;
  std::vector<SectionTimes> times_;
};

}  // namespace spillway
