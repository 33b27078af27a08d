#pragma once

// Turns a graph into the tasks of one micro-batch, with recomputation.

#include <span>
#include <vector>

#include "runtime/autodiff.h"
#include "runtime/program.h"

namespace spillway {

// What becomes of one block's activations between its forward and its backward pass.
struct ActivationPlan {
  Recompute recompute = Recompute::kNone;
  bool offload = false;  // What is kept waits on the host.
};

// Where a parameter and its gradient lie in their buffers, in elements.
struct ParameterBinding {
  BufferId weights = kNoBuffer;
  BufferId gradients = kNoBuffer;
  int64_t offset = 0;
  int64_t padded_elements = 0;
};

struct PassBindings {
  std::vector<ParameterBinding> parameters;
  BufferId inputs = kNoBuffer;
  BufferId losses = kNoBuffer;
};

// Bytes from one Input array to the next in the input buffer.
inline int64_t input_stride(const Extent& extent) { return round_up((extent.tokens + 1) * 4, kAlignment); }

struct Pass {
  std::vector<Task> tasks;
  int turn = 0;                    // The first task of the backward pass.
  std::vector<int> gradient_done;  // For each parameter, the last task that writes its gradient, or -1.
};

// Adds the activations to the program's buffers. With `accumulate`, every gradient is added to what is there.
Pass training_pass(Program& program, const TrainingGraph& graph, const PassBindings& bindings,
                   std::span<const ActivationPlan> blocks, bool accumulate);

// The forward pass and the loss alone.
Pass evaluation_pass(Program& program, const TrainingGraph& graph, const PassBindings& bindings);

}  // namespace spillway
