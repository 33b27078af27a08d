#pragma once

#include "optim/session/micro_batch_inputs.h"
#include "placement/step/training_step.h"
#include "runtime/schedule/executor.h"

namespace spillway {

// The measured times of one run of a section.
struct SectionTimes {
  int section = 0;
  Phases phases = kPassPhase;
  std::vector<Span> spans;  // For each instruction of the section.
};

// How far a step has come, on all ranks together. Random numbers follow from it.
struct StepPosition {
  int64_t micro_batches = 0;
  int64_t tokens = 0;
};

// Takes this rank's share of one call's sequences through a schedule, section by section, and collects the losses.
class PassRunner {
 public:
  struct Context {
    const TrainingStep& step;
    const Schedule& schedule;
    Executor& executor;
    std::byte* host;
    std::span<MicroBatchInputs> inputs;  // For two sections: the next is filled while the current one runs.
    int micro_batch = 1;
    bool keeps_losses = false;
  };

  // `common` has what all micro-batches share, and its key is that of them all.
  PassRunner(const Context& context, std::span<const Sequence> sequences, const MicroBatch& common, StepPosition start);

  // Every rank runs as many as the busiest.
  int64_t micro_batches_left() const { return static_cast<int64_t>(micro_batches_) - static_cast<int64_t>(next_); }
  StepPosition end() const { return {start_.micro_batches + static_cast<int64_t>(next_), start_.tokens + all_tokens_}; }

  // Slots beyond the last micro-batch run empty.
  void run(int section, Phases phases);

  // What this rank has seen. Over all ranks, in their order, each token is there once.
  double loss() const { return loss_; }
  double balance_loss() const { return balance_loss_; }
  const std::vector<float>& token_losses() const { return token_losses_; }

 private:
  MicroBatchInputs& inputs_of(size_t micro_batch) const {
    return context_.inputs[micro_batch % context_.inputs.size()];
  }
  void fill_up_to(size_t end);
  void collect(const Section& section);
  std::byte* home(BufferId buffer) const { return context_.host + context_.schedule.homes[buffer]; }

  Context context_;
  std::span<const Sequence> sequences_;
  MicroBatch common_;
  StepPosition start_;
  int64_t all_tokens_ = 0;
  size_t micro_batches_ = 0;
  size_t next_ = 0;
  size_t filled_ = 0;
  std::vector<MicroBatch> batches_;
  double loss_ = 0;
  double balance_loss_ = 0;
  std::vector<float> token_losses_;
};

}  // namespace spillway
