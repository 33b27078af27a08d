#pragma once

#include <deque>

#include "chunks/layout/chunk_size.h"
#include "placement/placement.h"
#include "placement/step/order.h"
#include "placement/step/zero.h"

namespace spillway {

// What decides the shape of a step.
struct StepOptions {
  int batch = 1;  // The most sequences, over all ranks.
  int64_t sequence_length = 0;
  bool master_weights = true;
  Moments moments = Moments::kFp32;  // kNone is SGD.
  double max_grad_norm = 1;          // 0 is no clipping.
  double norm_type = 2;
  std::optional<int64_t> chunk_size;  // Searched, if left out.
  ChunkSearch chunk_search;
  std::optional<int> zero;  // The ZeRO stage. Left out, gradients are sharded and the placement decides the weights.
  std::optional<int64_t> longest_row;  // Left out, a row may fill its sequence.
  bool open_ended = false;  // A step takes any number of passes, each of any size, and `batch` only guides the plan.
  RowMix mix;
};

// Forward, backward, norm and update over all micro-batches, as a program for any placement.
//
// Clipping and loss scaling need every gradient before any update. Then the update is deferred into the next step's
// forward pass, where each layer waits for its own chunks only, so no weight is ever stale. Without either, a chunk is
// updated as soon as the backward pass is done with it, unless the placement says kHostLater.
class TrainingStep final : public Workload {
 public:
  TrainingStep(Graph model, const StepOptions& options);
  TrainingStep(const TrainingStep&) = delete;
  TrainingStep& operator=(const TrainingStep&) = delete;

  const Graph& graph() const override { return graph_.model; }
  const ChunkLayout& layout() const override { return layout_; }
  const StateFormat& format() const override { return format_; }
  int batch() const override;
  int64_t sequence_length() const override { return options_.sequence_length; }
  bool defers_update() const override {
    return options_.open_ended || options_.max_grad_norm > 0 || format_.weights == DType::kFp16;
  }
  Program program(const Placement& placement) const override;
  Program abridged_program(const Placement& placement, int most_slots) const override;

  // The forward pass and the losses of one micro-batch, to run in the memory that program() leaves between steps.
  // `with_update` weaves the deferred update into it.
  Program forward_program(const Placement& placement, bool with_update) const;

  // The buffers after the layout's, in both programs.
  BufferId inputs() const { return layout_.state(static_cast<int>(layout_.slices.size())); }
  BufferId losses() const { return inputs() + 1; }
  BufferId norm_shares() const { return inputs() + 2; }

  const StepOptions& options() const { return options_; }
  int64_t longest_row() const { return options_.longest_row.value_or(options_.sequence_length); }
  int64_t chunk_waste() const;
  int64_t token_multiple() const;  // Sequence parallelism needs a micro-batch's tokens to divide.

  // For the updates during this step's backward pass, and for those that the step before has left.
  void set_prompt_update(SliceUpdate update) { prompt_update_ = std::move(update); }
  void set_deferred_update(SliceUpdate update) { deferred_update_ = std::move(update); }

 private:
  friend class StepBuilder;

  StepOptions options_;
  StateFormat format_;
  TrainingGraph graph_;
  Stage stage_;
  ChunkLayout layout_;
  PassBindings bindings_;
  SliceUpdate prompt_update_;
  SliceUpdate deferred_update_;
  std::deque<UpdateOp> prompt_ops_;
  std::deque<UpdateOp> deferred_ops_;  // For each slice, one for each part.
  std::deque<ChunkNormOp> norm_ops_;
  UnitWeaver weaver_;
  ZeroOps zero_;
};

}  // namespace spillway
