#include "runtime/pass.h"

#include "runtime/error.h"

namespace spillway {
namespace {

class PassBuilder {
 public:
  PassBuilder(Program& program, const Graph& graph, const PassBindings& bindings, bool accumulate)
      : program_(program),
        graph_(graph),
        bindings_(bindings),
        accumulate_(accumulate),
        buffers_(graph.values().size(), kNoBuffer),
        producers_(graph.values().size()) {
    pass_.gradient_done.assign(graph.parameters().size(), -1);
  }

  void run(const Node& node) {
    for (const ValueId input : node.inputs) {
      if (is_activation(input) && buffers_[input] == kNoBuffer) recompute(input);
    }
    std::vector<Operand> operands;
    operands.reserve(node.inputs.size() + node.outputs.size() + 1);
    for (const ValueId input : node.inputs) operands.push_back(operand(input, Access::kRead));
    for (const ValueId output : node.outputs) operands.push_back(output_operand(node, output));
    Task task = make_task(program_, *node.op, std::move(operands));
    task.block = node.block;
    if (!pass_.tasks.empty()) task.visit = pass_.tasks.back().visit + (pass_.tasks.back().block != node.block ? 1 : 0);
    pass_.tasks.push_back(std::move(task));
  }

  // Ends the forward pass: forgets the activations that are to be recomputed, and sends others to the host.
  void turn(std::span<const ActivationPlan> blocks) {
    pass_.turn = static_cast<int>(pass_.tasks.size());
    std::vector<bool> kept(buffers_.size());
    for (const Node& node : graph_.nodes()) {
      for (const ValueId input : node.inputs) {
        if (is_activation(input) && producers_[input]->block != node.block) kept[input] = true;
      }
      for (const ValueId output : node.outputs) producers_[output] = &node;
    }
    for (size_t value = 0; value < buffers_.size(); ++value) {
      if (buffers_[value] == kNoBuffer) continue;
      const ActivationPlan& plan = blocks[producers_[value]->block];
      if (!kept[value] && plan.recompute >= producers_[value]->dropped_at) {
        buffers_[value] = kNoBuffer;
      } else if (plan.offload) {
        program_.buffers[buffers_[value]].home = Space::kHost;
      }
    }
  }

  Pass finish() { return std::move(pass_); }

 private:
  bool is_activation(ValueId id) const { return id != kNoValue && graph_.value(id).kind == Value::Kind::kActivation; }

  void recompute(ValueId value) {
    if (producers_[value] == nullptr) fail("{} is read after it was overwritten", graph_.value(value).name);
    run(*producers_[value]);
  }

  Operand output_operand(const Node& node, ValueId id) {
    if (id == kNoValue) return {};
    const Value& value = graph_.value(id);
    if (value.kind == Value::Kind::kWeightGradient) {
      int& last_writer = pass_.gradient_done[value.index];
      Operand gradient = operand(id, accumulate_ || last_writer >= 0 ? Access::kUpdate : Access::kWrite);
      gradient.salt = id;
      last_writer = static_cast<int>(pass_.tasks.size());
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

  int64_t token_bytes(const Value& value) const {
    return (value.fixed_rows > 0 ? value.fixed_rows : program_.extent.tokens) * value.cols * size_of(value.type);
  }

  Operand operand(ValueId id, Access access) const {
    if (id == kNoValue) return {};
    const Value& value = graph_.value(id);
    if (value.kind == Value::Kind::kInput) {
      const int64_t stride = input_stride(program_.extent);
      return {bindings_.inputs, access, value.index * stride, stride};
    }
    if (value.kind == Value::Kind::kLosses && value.index > 0) {
      return {bindings_.losses, access, 4 * (program_.extent.tokens + value.index - 1), 4, value.type, 1, 1};
    }
    if (value.kind == Value::Kind::kActivation || value.kind == Value::Kind::kLosses) {
      const BufferId buffer = value.kind == Value::Kind::kLosses ? bindings_.losses : buffers_[id];
      const int64_t rows = value.fixed_rows > 0 ? value.fixed_rows : Operand::kRowAToken;
      return {buffer, access, 0, token_bytes(value), value.type, rows, value.cols};
    }
    const ParameterBinding& binding = bindings_.parameters[value.index];
    const int64_t size = size_of(value.type);
    return {value.kind == Value::Kind::kWeight ? binding.weights : binding.gradients,
            access,
            binding.offset * size,
            binding.padded_elements * size,
            value.type,
            graph_.parameters()[value.index].rows,
            value.cols};
  }

  Program& program_;
  const Graph& graph_;
  const PassBindings& bindings_;
  bool accumulate_;
  std::vector<BufferId> buffers_;  // Of each activation, while it exists.
  std::vector<const Node*> producers_;
  Pass pass_;
};

}  // namespace

Pass training_pass(Program& program, const TrainingGraph& graph, const PassBindings& bindings,
                   std::span<const ActivationPlan> blocks, bool accumulate) {
  PassBuilder builder(program, graph.model, bindings, accumulate);
  const std::vector<Node>& forward = graph.model.nodes();
  for (size_t i = 0; i + 1 < forward.size(); ++i) builder.run(forward[i]);
  builder.turn(blocks);
  for (const Node& node : graph.backward) builder.run(node);
  return builder.finish();
}

Pass evaluation_pass(Program& program, const TrainingGraph& graph, const PassBindings& bindings) {
  PassBuilder builder(program, graph.model, bindings, false);
  for (const Node& node : graph.model.nodes()) builder.run(node);
  Pass pass = builder.finish();
  pass.turn = static_cast<int>(pass.tasks.size()) - 1;
  return pass;
}

}  // namespace spillway
