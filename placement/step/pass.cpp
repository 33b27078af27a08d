#include "placement/step/pass.h"

#include <algorithm>
#include <utility>

#include "placement/step/unread_results.h"
#include "runtime/base/error.h"

namespace spillway {
namespace {

class PassBuilder {
 public:
  PassBuilder(Program& program, const Graph& graph, const Stage& stage, const PassBindings& bindings)
      : program_(program),
        graph_(graph),
        stage_(stage),
        bindings_(bindings),
        buffers_(graph.values().size(), kNoBuffer),
        producers_(graph.values().size()),
        remade_(graph.values().size()),
        begun_(graph.parameters().size()) {}

  // Runs those of the nodes that belong to the stage, between what it receives and what it sends.
  void run_forward(std::span<const Node> nodes) {
    pass_.before.forward = crossing(stage_.before.forward, Access::kWrite);
    pass_.forward = run_all(nodes);
    pass_.after.forward = crossing(stage_.after.forward, Access::kRead);
  }

  void run_backward(std::span<const Node> nodes) {
    pass_.after.backward = crossing(stage_.after.backward, Access::kWrite);
    for (const Node& node : nodes) {
      if (node.remakes != kNoValue) remade_[node.remakes] = true;
    }
    backward_ = nodes;
    pass_.backward = run_all(nodes);
    pass_.before.backward = crossing(stage_.before.backward, Access::kRead);
  }

  // Ends the forward pass: forgets the activations that are to be recomputed, and sends others to the host.
  void turn(std::span<const ActivationPlan> blocks) {
    plans_ = blocks;
    crosses_.resize(buffers_.size());
    for (const Node& node : graph_.nodes()) {
      for (const ValueId input : node.inputs) {
        if (is_activation(input) && producers_[input]->block != node.block) crosses_[input] = true;
      }
      for (const ValueId output : node.outputs) producers_[output] = &node;
    }
    for (size_t value = 0; value < buffers_.size(); ++value) {
      if (buffers_[value] == kNoBuffer) continue;
      const ActivationPlan& plan = blocks[std::max(producers_[value]->block, stage_.first_block)];
      if (drops(static_cast<ValueId>(value), plan)) {
        buffers_[value] = kNoBuffer;
      } else if (plan.offload) {
        program_.buffers[buffers_[value]].home = Space::kHost;
      }
    }
  }

  Pass finish() {
    skip_unread_results(program_, pass_);
    return std::move(pass_);
  }

 private:
  bool drops(ValueId value, const ActivationPlan& plan) const {
    const Node& producer = *producers_[value];
    if (crosses_[value])
      return plan.drops_output && producer.block >= stage_.first_block && producer.block + 1 < stage_.end_block;
    // In a long row attention costs more than all the rest, so the last level before everything keeps only its results.
    if (plan.slice_tokens > 0 && plan.recompute == Recompute::kProjections && producer.op->tokenwise()) return true;
    return plan.recompute >= producer.dropped_at;
  }

  // Before a block's backward pass, makes again what would otherwise be made in the middle of it, beside the gradients
  // of its widest values: its input, and where the rest is sliced, whatever needs all the tokens at once.
  void prepare(int block) {
    if (plans_[block].slice_tokens == 0 && (block == 0 || !plans_[block - 1].drops_output)) return;
    std::vector<ValueId> needed;
    for (const Node& node : backward_) {
      if (node.block == block) needed.insert(needed.end(), node.inputs.begin(), node.inputs.end());
    }
    for (const Node& node : graph_.nodes()) {
      for (const ValueId input : node.inputs) {
        if (node.block == block && is_activation(input) && crosses_[input]) needed.push_back(input);
      }
    }
    std::erase_if(needed, [&](ValueId id) { return !is_activation(id) || producers_[id] == nullptr; });
    std::ranges::sort(needed);
    const auto make = [&](const auto& wanted) {
      for (const ValueId id : needed) {
        if (buffers_[id] == kNoBuffer && wanted(*producers_[id])) recompute(id);
      }
    };
    const std::vector<BufferId> before = buffers_;
    const size_t first_task = tasks_.size();
    make([&](const Node& producer) {
      return producer.block < block && producer.block >= stage_.first_block && plans_[producer.block].drops_output;
    });
    // The earlier block's own values would wait through this one, so they are made a third time.
    for (size_t id = 0; id < buffers_.size(); ++id) {
      if (!crosses_[id] && before[id] == kNoBuffer) buffers_[id] = kNoBuffer;
    }
    for (Task& task : std::span(tasks_).subspan(first_task)) task.block = block;
    if (plans_[block].slice_tokens > 0) make([](const Node& producer) { return !producer.op->tokenwise(); });
  }

  std::vector<Operand> crossing(std::span<const ValueId> values, Access access) {
    std::vector<Operand> operands;
    for (const ValueId id : values)
      operands.push_back(access == Access::kWrite ? output_operand({}, id) : operand(id, access));
    return operands;
  }

  std::vector<Task> run_all(std::span<const Node> nodes) {
    int block = -1;
    for (const Node& node : nodes) {
      if (!stage_.has(node)) continue;
      if (!backward_.empty() && std::exchange(block, node.block) != node.block) prepare(block);
      if (can_wait(node)) {
        waiting_.push_back(&node);
        continue;
      }
      const bool remakes = should_remake(node);
      if (node.in_place && !remakes) run_waiting();  // It might overwrite what they read.
      run(node, remakes);
      if (remakes) run_waiting();
    }
    run_waiting();
    return std::exchange(tasks_, {});
  }

  // Nothing in the pass reads a weight's gradient. So rather than recompute its input, it waits for a node that makes
  // that on the side.
  bool can_wait(const Node& node) const {
    const auto is_weight_gradient = [&](ValueId id) {
      return id != kNoValue && graph_.value(id).kind == Value::Kind::kWeightGradient;
    };
    const auto is_coming = [&](ValueId id) { return is_activation(id) && buffers_[id] == kNoBuffer && remade_[id]; };
    return std::ranges::all_of(node.outputs, is_weight_gradient) && std::ranges::any_of(node.inputs, is_coming);
  }

  // Whether nodes wait for what this one can make, and none of them needs the inputs that it overwrites.
  bool should_remake(const Node& node) const {
    const auto awaited = [&](ValueId id) {
      return std::ranges::any_of(waiting_,
                                 [&](const Node* other) { return std::ranges::count(other->inputs, id) > 0; });
    };
    return node.remakes != kNoValue && buffers_[node.remakes] == kNoBuffer && awaited(node.remakes) &&
           !awaited(node.inputs[0]) && !awaited(node.inputs[1]);
  }

  void run_waiting() {
    for (const Node* node : std::exchange(waiting_, {})) run(*node);
  }

  void run(const Node& node, bool remakes = false) {
    for (const ValueId input : node.inputs) {
      if (is_activation(input) && buffers_[input] == kNoBuffer) recompute(input);
    }
    std::vector<Operand> operands;
    operands.reserve(node.inputs.size() + node.outputs.size() + 1);
    for (const ValueId input : node.inputs) operands.push_back(operand(input, Access::kRead));
    for (const ValueId output : node.outputs) operands.push_back(output_operand(node, output));
    if (remakes) {
      buffers_[node.remakes] = std::exchange(buffers_[node.inputs[1]], kNoBuffer);
      operands.back() = operand(node.remakes, Access::kUpdate);
    }
    Task task = make_task(program_, *node.op, std::move(operands));
    task.block = node.block;
    task.slot = bindings_.slot;
    tasks_.push_back(std::move(task));
  }

  bool is_activation(ValueId id) const { return id != kNoValue && graph_.value(id).kind == Value::Kind::kActivation; }

  void recompute(ValueId value) {
    if (producers_[value] == nullptr) fail("{} is read after it was overwritten", graph_.value(value).name);
    run(*producers_[value]);
  }

  Operand output_operand(const Node& node, ValueId id) {
    if (id == kNoValue) return {};
    const Value& value = graph_.value(id);
    if (value.kind == Value::Kind::kWeightGradient) {
      const bool adds = begun_[value.index] || bindings_.parameters[value.index].accumulates;
      Operand gradient = operand(id, adds ? Access::kUpdate : Access::kWrite);
      gradient.salt = id;
      begun_[value.index] = true;
      return gradient;
    }
    if (node.in_place && id == node.outputs[0]) {
      buffers_[id] = std::exchange(buffers_[node.inputs[0]], kNoBuffer);
      return operand(id, Access::kUpdate);
    }
    if (value.kind == Value::Kind::kActivation) {
      buffers_[id] = program_.add({value.name, BufferKind::kActivation, token_bytes(value)});
    }
    return operand(id, Access::kWrite);
  }

  int64_t tokens_a_row(const Value& value) const {
    return value.sharding == Sharding::kRows ? graph_.mesh().size(Group::kTensor) : 1;
  }

  int64_t token_bytes(const Value& value) const {
    const int64_t rows = value.fixed_rows > 0 ? value.fixed_rows : program_.extent.tokens / tokens_a_row(value);
    return rows * value.cols * size_of(value.type) + value.spare_bytes;
  }

  Operand operand(ValueId id, Access access) const {
    if (id == kNoValue) return {};
    const Value& value = graph_.value(id);
    if (value.kind == Value::Kind::kInput) {
      const int64_t stride = input_stride(program_.extent);
      Operand input{bindings_.inputs, access, (bindings_.slot * kInputs + value.index) * stride, stride};
      if (!describes_tokens(static_cast<Input>(value.index))) input.rows = 1;
      return input;
    }
    if (value.kind == Value::Kind::kLosses) {
      const int64_t tokens = program_.extent.tokens;
      const int64_t first = bindings_.slot * (tokens + graph_.balance_losses());
      Operand losses =
          value.index > 0
              ? flat_operand(bindings_.losses, access, value.type, 1, first + tokens + value.index - 1)
              : Operand{bindings_.losses, access, 4 * first, 4 * tokens, value.type, Operand::kRowAToken, 1};
      losses.slot = bindings_.slot;
      return losses;
    }
    if (value.kind == Value::Kind::kActivation) {
      const int64_t rows = value.fixed_rows > 0 ? value.fixed_rows : Operand::kRowAToken * tokens_a_row(value);
      return {buffers_[id], access, 0, token_bytes(value), value.type, rows, value.cols, 0, bindings_.slot};
    }
    const ParameterBinding& binding = bindings_.parameters[value.index];
    const ByteRange& range = value.kind == Value::Kind::kWeight ? binding.weights : binding.gradients;
    return {range.buffer, access, range.offset, range.bytes, value.type, graph_.parameters()[value.index].rows,
            value.cols};
  }

  Program& program_;
  const Graph& graph_;
  const Stage& stage_;
  const PassBindings& bindings_;
  std::vector<BufferId> buffers_;  // Of each activation, while it exists.
  std::vector<const Node*> producers_;
  std::span<const ActivationPlan> plans_;
  std::span<const Node> backward_;
  std::vector<bool> crosses_;  // For each value, whether another block reads it.
  std::vector<bool> remade_;   // For each value, whether some node can make it on the side.
  std::vector<const Node*> waiting_;
  std::vector<bool> begun_;  // For each parameter, whether a task has written its gradient.
  std::vector<Task> tasks_;
  Pass pass_;
};

}  // namespace

Pass training_pass(Program& program, const TrainingGraph& graph, const Stage& stage, const PassBindings& bindings,
                   std::span<const ActivationPlan> blocks) {
  PassBuilder builder(program, graph.model, stage, bindings);
  const std::span<const Node> forward = graph.model.nodes();
  builder.run_forward(forward.first(forward.size() - 1));
  builder.turn(blocks);
  builder.run_backward(graph.backward);
  return builder.finish();
}

Pass evaluation_pass(Program& program, const TrainingGraph& graph, const Stage& stage, const PassBindings& bindings) {
  PassBuilder builder(program, graph.model, stage, bindings);
  builder.run_forward(graph.model.nodes());
  return builder.finish();
}

}  // namespace spillway
