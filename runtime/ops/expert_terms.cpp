#include "runtime/kernels/expert_terms.h"
#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/routing.h"
#include "runtime/kernels/sums.h"
#include "runtime/ops/experts.h"

namespace spillway::ops {
namespace {

// The rows of a table of biases that this rank adds.
struct BiasRows {
  int64_t first = 0;
  int64_t count = 0;
  int slots_a_token = 0;
  int64_t elements = 0;  // Of the whole table.
};

// slots' gradient, counts -> biases' gradient
class BiasGradient final : public Op {
 public:
  explicit BiasGradient(const BiasRows& rows) : rows_(rows) {}
  std::string_view name() const override { return "experts' bias gradient"; }
  int64_t workspace_bytes(const TaskShape& /*task*/) const override {
    return Workspace::bytes_for(DType::kFp32, 1, rows_.elements);
  }

  void run(const Launch& launch) const override {
    const Matrix sums = Workspace(launch.workspace).take(DType::kFp32, 1, rows_.elements);
    launch.kernels.of<BasicKernels>().fill(sums.data, sums.bytes(), 0);
    GradientSink sink = launch.sink(2);
    if (rows_.count > 0) {
      const Matrix table{sums.data, sums.type, sink.values.rows, sink.values.cols};
      launch.kernels.of<ExpertTermKernels>().sum_by_expert(
          by_slot(launch[0], rows_.slots_a_token), launch.data<int32_t>(1), table.row_range(rows_.first, rows_.count));
    }
    sink.values = {sink.values.data, sink.values.type, 1, rows_.elements};
    launch.kernels.of<SumKernels>().sum_partials(sums, sink);
  }

 private:
  BiasRows rows_;
};

// slots, counts, biases -> slots
class AddBiases final : public Op {
 public:
  explicit AddBiases(const BiasRows& rows) : rows_(rows) {}
  std::string_view name() const override { return "experts' biases"; }

  void run(const Launch& launch) const override {
    if (rows_.count == 0) return;
    launch.kernels.of<ExpertTermKernels>().add_biases(by_slot(launch[3], rows_.slots_a_token), launch.data<int32_t>(1),
                                                      launch[2].row_range(rows_.first, rows_.count));
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId out_gradient = backward.take(node.outputs[0]);
    if (const ValueId gradient = backward.gradient_like(node.inputs[2]); gradient != kNoValue)
      backward.add_node({std::make_shared<BiasGradient>(rows_), {out_gradient, node.inputs[1]}, {gradient}});
    backward.give(node.inputs[0], out_gradient);
  }

 private:
  BiasRows rows_;
};

std::span<const int32_t> experts_of_slots(const Launch& launch) {
  return {launch.data<int32_t>(1), static_cast<size_t>(launch[1].rows * launch[1].cols)};
}

// weights, experts, scales, out_gradient -> weights' gradient, scales' gradient
class ScaleGradient final : public Op {
 public:
  std::string_view name() const override { return "experts' scale gradient"; }
  int64_t workspace_bytes(const TaskShape& /*task*/) const override {
    return Workspace::bytes_for(DType::kFp32, 1, kMostExperts);
  }

  void run(const Launch& launch) const override {
    auto& kernels = launch.kernels.of<ExpertTermKernels>();
    kernels.scale_slots(launch.data<float>(3), experts_of_slots(launch), launch[2], launch.data<float>(4));
    if (!launch[5]) return;
    const Matrix sums = Workspace(launch.workspace).take(DType::kFp32, 1, launch[2].cols);
    kernels.sum_slots(launch.data<float>(0), launch.data<float>(3), experts_of_slots(launch),
                      {sums.row<float>(0), static_cast<size_t>(sums.cols)});
    launch.kernels.of<SumKernels>().sum_partials(sums, launch.sink(5));
  }
};

// weights, experts, scales -> weights
class Scale final : public Op {
 public:
  std::string_view name() const override { return "experts' scales"; }

  void run(const Launch& launch) const override {
    launch.kernels.of<ExpertTermKernels>().scale_slots(launch.data<float>(0), experts_of_slots(launch), launch[2],
                                                       launch.data<float>(3));
  }

  void backward(Backward& backward, const Node& node) const override {
    const std::vector<ValueId>& in = node.inputs;
    const ValueId gradient = backward.room_for_gradient(in[0]);
    backward.add_node({std::make_shared<ScaleGradient>(),
                       {in[0], in[1], in[2], backward.take(node.outputs[0])},
                       {gradient, backward.gradient_like(in[2])}});
    backward.give(in[0], gradient);
  }
};

}  // namespace

ValueId add_expert_biases(Graph& graph, const HeldSlots& held, ValueId biases) {
  if (graph.nodes().back().outputs.front() != held.slots) fail("experts' biases must follow their product directly");
  const Value slots = graph.value(held.slots);
  const int64_t experts = graph.value(held.counts).cols;
  const bool adds = slots.sharding != Sharding::kPartial || graph.mesh().coordinate(Group::kTensor) == 0;
  const BiasRows rows{experts * graph.mesh().coordinate(Group::kExpert), adds ? experts : 0, held.slots_a_token,
                      graph.parameter_of(biases).elements()};
  const ValueId out = graph.activation("biased", slots.cols, slots.sharding);
  graph.add_node({.op = std::make_shared<AddBiases>(rows),
                  .inputs = {held.slots, held.counts, biases},
                  .outputs = {out},
                  .dropped_at = graph.nodes().back().dropped_at,
                  .in_place = true});
  return out;
}

Routes scale_routes(Graph& graph, Routes routes, ValueId scales) {
  const ValueId out = graph.add_value({.name = graph.value(routes.weights).name + " scaled", .cols = routes.top_k});
  graph.add_node({std::make_shared<Scale>(), {routes.weights, routes.experts, scales}, {out}});
  routes.weights = out;
  return routes;
}

}  // namespace spillway::ops
