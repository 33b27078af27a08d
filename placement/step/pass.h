#pragma once

// Turns a graph into the tasks of one micro-batch, with recomputation.

#include <span>
#include <vector>

#include "runtime/graph/stage.h"
#include "runtime/schedule/program.h"

namespace spillway {

// What becomes of one block's activations between its forward and its backward pass.
struct ActivationPlan {
  Recompute recompute = Recompute::kNone;
  bool offload = false;       // What is kept waits on the host.
  int64_t slice_tokens = 0;   // Above 0, runs of tokenwise ops take so many tokens at a time.
  bool drops_output = false;  // The next block's backward pass runs this block again for its input.
};

struct ByteRange {
  BufferId buffer = kNoBuffer;
  int64_t offset = 0;
  int64_t bytes = 0;
};

// Where a parameter and its gradient lie, with their padding.
struct ParameterBinding {
  ByteRange weights;
  ByteRange gradients;
  bool accumulates = false;  // The gradient is added to what an earlier micro-batch left.
};

struct PassBindings {
  std::vector<ParameterBinding> parameters;
  BufferId inputs = kNoBuffer;
  BufferId losses = kNoBuffer;
  int slot = 0;
};

// Bytes from one Input array to the next in the input buffer.
inline int64_t input_stride(const Extent& extent) { return round_up((extent.tokens + 1) * 4, kAlignment); }

// The operands of a Boundary's values.
struct Crossings {
  std::vector<Operand> forward;
  std::vector<Operand> backward;
};

struct Pass {
  std::vector<Task> forward;
  std::vector<Task> backward;
  Crossings before;
  Crossings after;
};

// One stage's tasks. Adds the activations to the program's buffers.
Pass training_pass(Program& program, const TrainingGraph& graph, const Stage& stage, const PassBindings& bindings,
                   std::span<const ActivationPlan> blocks);

// The forward pass and the loss alone.
Pass evaluation_pass(Program& program, const TrainingGraph& graph, const Stage& stage, const PassBindings& bindings);

}  // namespace spillway
