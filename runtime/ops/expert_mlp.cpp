#include "runtime/ops/expert_mlp.h"

#include <utility>

#include "runtime/graph/autodiff.h"
#include "runtime/kernels/expert_mlp.h"
#include "runtime/kernels/sums.h"
#include "runtime/ops/expert_path.h"
#include "runtime/ops/stored_weights.h"
#include "runtime/ops/weight_gradient.h"

namespace spillway::ops {
namespace {

struct Sizes {
  int64_t experts = 0;
  int64_t hidden = 0;
  int64_t width = 0;  // Of an expert's gated values.
  int top_k = 0;
  DType type = DType::kFp32;
  bool on_gpu = false;
};

Sizes sizes_of(const Graph& graph, const ExpertMlp& mlp) {
  return {graph.value(mlp.down.counts).cols,
          graph.value(mlp.gate_up.weights[0]).cols,
          graph.value(mlp.down.weights[0]).cols,
          mlp.down.slots_a_token,
          graph.type(),
          graph.device().is_gpu()};
}

// The arguments start with sorted slots, the tokens, counts, sources, and the slots' weights.
class GatheringProduct : public Op {
 public:
  explicit GatheringProduct(const Sizes& sizes) : sizes_(sizes) {}

  int64_t workspace_bytes(const TaskShape& task) const override { return kernel_workspace(task.extent); }

 protected:
  enum Argument : uint8_t { kSorted, kTokens, kCounts, kSources, kWeights, kMatrices };

  const Sizes& sizes() const { return sizes_; }
  Matrix sorted(const Launch& launch, size_t argument) const { return by_slot(launch[argument], sizes_.top_k); }

  ExpertSlots slots_of(const Launch& launch, int64_t first_expert = 0) const {
    return {launch.data<int32_t>(kCounts), launch.data<int32_t>(kSources), launch.data<float>(kWeights), sizes_.top_k,
            static_cast<int>(first_expert)};
  }

  int64_t kernel_workspace(const Extent& extent) const {
    return sizes_.on_gpu ? 0 : ExpertMlpKernels::cpu_workspace(sizes_.type, extent.tokens, sizes_.hidden, sizes_.width);
  }

  // `exposed` is the share of the operands' traffic that the product does not hide.
  Cost cost_of(const TaskShape& task, int64_t columns, double exposed) const {
    const auto slots = static_cast<double>(task.extent.tokens * sizes_.top_k);
    return {.product_flops = 2 * slots * static_cast<double>(sizes_.hidden * columns),
            .bytes = exposed * static_cast<double>(task.operand_bytes)};
  }

 private:
  Sizes sizes_;
};

// gated or gate_up's gradient, out_gradient or x, counts, sources, nothing -> the gradient of down or of gate_up
class MatricesGradient final : public GatheringProduct {
 public:
  MatricesGradient(const Sizes& sizes, bool of_gate_up, DType type)
      : GatheringProduct(sizes), of_gate_up_(of_gate_up), type_(type) {}
  std::string_view name() const override { return "experts' weight gradient"; }

  Cost cost(const TaskShape& task) const override {
    const int64_t columns = (of_gate_up_ ? 2 : 1) * sizes().width;
    Cost cost = cost_of(task, columns, 0.4);
    if (task.accumulates) cost.bytes += product_into_bytes(type_, sizes().experts * columns, sizes().hidden) / 3;
    return cost;
  }

  void run(const Launch& launch) const override {
    launch.kernels.of<ExpertMlpKernels>().weight_gradient(launch[kTokens], slots_of(launch), sorted(launch, kSorted),
                                                          of_gate_up_, launch.sink(kMatrices),
                                                          Workspace(launch.workspace));
  }

 private:
  bool of_gate_up_;
  DType type_;
};

// gate_up, out_gradient, counts, sources, weights, down -> gate_up's gradient, over gate_up; the weights'; gated
class GateGradient final : public GatheringProduct {
 public:
  GateGradient(const Sizes& sizes, const Gating& gating, StoredWeights down)
      : GatheringProduct(sizes), gating_(gating), down_(std::move(down)) {}
  std::string_view name() const override { return "experts' gating gradient"; }

  Cost cost(const TaskShape& task) const override {
    constexpr double kExposed = 0.6;
    Cost cost = cost_of(task, sizes().width, kExposed);
    down_.add_decoding(cost, task.extent, kExposed);
    return cost;
  }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return Workspace::bytes_for(DType::kFp32, parts(), task.extent.tokens * sizes().top_k) +
           down_.workspace_bytes(task.extent) + kernel_workspace(task.extent);
  }

  void run(const Launch& launch) const override {
    const Matrix gate_up = sorted(launch, kMatrices + 1);
    Workspace workspace(launch.workspace.subspan(kernel_workspace(launch.batch.extent)));
    const Matrix partials = workspace.take(DType::kFp32, parts(), gate_up.rows);
    down_.for_each_piece(launch, kMatrices, workspace, [&](const StoredWeights::Piece& piece) {
      launch.kernels.of<ExpertMlpKernels>().gate_backward(
          gating_, launch[kTokens], slots_of(launch, piece.first_row / sizes().hidden), piece.matrix, gate_up,
          sorted(launch, kMatrices + 3), partials, Workspace(launch.workspace));
    });
    if (const Matrix of_weights = launch[kMatrices + 2])
      launch.kernels.of<SumKernels>().sum_partials(partials, {{of_weights.data, DType::kFp32, 1, gate_up.rows}});
  }

 private:
  int64_t parts() const { return ceil_div(sizes().width, ExpertMlpKernels::kPartColumns); }

  Gating gating_;
  StoredWeights down_;
};

// nothing, x, counts, sources, weights, the matrices -> gate_up, gated
class WidenAndGate final : public GatheringProduct {
 public:
  WidenAndGate(const Graph& graph, const ExpertMlp& mlp, const Routes& routes)
      : GatheringProduct(sizes_of(graph, mlp)),
        mlp_(mlp),
        matrices_(graph, mlp.gate_up.weights, 2 * sizes().width, sizes().top_k),
        routes_(routes) {}
  std::string_view name() const override { return "experts' gating"; }
  bool skips_results() const override { return true; }

  Cost cost(const TaskShape& task) const override {
    constexpr double kExposed = 0.25;
    Cost cost = cost_of(task, 2 * sizes().width, kExposed);
    matrices_.add_decoding(cost, task.extent, kExposed);
    return cost;
  }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return matrices_.workspace_bytes(task.extent) + kernel_workspace(task.extent);
  }

  void run(const Launch& launch) const override {
    const Matrix gate_up = sorted(launch, kMatrices + 1);
    const Matrix gated = sorted(launch, kMatrices + 2);
    const Workspace decoded(launch.workspace.subspan(kernel_workspace(launch.batch.extent)));
    matrices_.for_each_piece(launch, kMatrices, decoded, [&](const StoredWeights::Piece& piece) {
      launch.kernels.of<ExpertMlpKernels>().widen_and_gate(mlp_.gating, launch[kTokens],
                                                           slots_of(launch, piece.first_row / (2 * sizes().width)),
                                                           piece.matrix, gate_up, gated, Workspace(launch.workspace));
    });
  }

  // SumOfSlots has taken the gradient as far as gate_up.
  void backward(Backward& backward, const Node& node) const override {
    const std::vector<ValueId>& in = node.inputs;
    const ValueId of_gate_up = backward.take(node.outputs[0]);
    if (const ValueId gradient = backward.gradient_like(in[kMatrices]); gradient != kNoValue) {
      backward.add_node({std::make_shared<MatricesGradient>(sizes(), true, backward.graph().gradient_type()),
                         {of_gate_up, in[kTokens], in[kCounts], in[kSources], kNoValue},
                         {gradient}});
    }
    const ValueId x = in[kTokens];
    if (!backward.wants(x)) return;
    const ValueId gradient = backward.gradient_like(x);
    Value wide = backward.graph().value(gradient);
    wide.name += " of each slot";
    wide.cols *= sizes().top_k;
    const ValueId of_slots = backward.add_value(std::move(wide));
    backward.add_node({grouped_linear_op(backward.graph(), mlp_.gate_up, true),
                       {of_gate_up, in[kCounts], in[kMatrices]},
                       {of_slots}});
    backward.add_node({combine_op(routes_), {of_slots, routes_.places, kNoValue, backward.take(x)}, {gradient}});
    backward.give(x, gradient);
  }

 private:
  ExpertMlp mlp_;
  StoredWeights matrices_;
  Routes routes_;
};

// combine's op, with a derivative that also passes through the down projection and the gating.
class SumOfSlots final : public Op {
 public:
  SumOfSlots(ExpertMlp mlp, const Routes& routes, ValueId gate_up, ValueId gated)
      : mlp_(std::move(mlp)), routes_(routes), gate_up_(gate_up), gated_(gated), sum_(combine_op(routes)) {}
  std::string_view name() const override { return sum_->name(); }
  void run(const Launch& launch) const override { sum_->run(launch); }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId out_gradient = backward.take(node.outputs[0]);
    if (backward.wants(node.inputs[0])) add_gradients(backward, out_gradient);
    backward.give(node.inputs[3], out_gradient);
  }

 private:
  void add_gradients(Backward& backward, ValueId out_gradient) const {
    const Graph& graph = backward.graph();
    const Sizes sizes = sizes_of(graph, mlp_);
    const ValueId down = mlp_.down.weights[0];
    const ValueId gated = backward.wants(down) ? backward.add_value(graph.value(gated_)) : kNoValue;
    const std::vector<ValueId> results = {backward.room_for_gradient(gate_up_), backward.gradient_like(routes_.weights),
                                          gated};
    backward.add_node({.op = std::make_shared<GateGradient>(
                           sizes, mlp_.gating, StoredWeights(graph, mlp_.down.weights, sizes.hidden, sizes.top_k)),
                       .inputs = {gate_up_, out_gradient, routes_.counts, routes_.sources, routes_.weights, down},
                       .outputs = results,
                       .in_place = true});
    if (gated != kNoValue) {
      backward.add_node({std::make_shared<MatricesGradient>(sizes, false, graph.gradient_type()),
                         {gated, out_gradient, routes_.counts, routes_.sources, kNoValue},
                         {backward.gradient_like(down)}});
    }
    backward.give(gate_up_, results[0]);
    backward.give(routes_.weights, results[1]);
  }

  ExpertMlp mlp_;
  Routes routes_;
  ValueId gate_up_, gated_;
  std::shared_ptr<const Op> sum_;
};

}  // namespace

bool fuses(const Graph& graph, const ExpertMlp& mlp) {
  const Sizes sizes = sizes_of(graph, mlp);
  const bool has_kernels =
      !sizes.on_gpu ||
      choose_experts(graph.device(), sizes.type, 2 * sizes.width, sizes.hidden).path == ExpertPath::kHopper;
  return has_kernels && mlp.gating.is_simple() && !(mlp.gate_up.allows_fp8 && graph.fp8_products()) &&
         mlp.gate_up.weights.size() == 1 && mlp.down.weights.size() == 1 &&
         sizes.hidden % ExpertMlpKernels::kGrain == 0 && sizes.width % ExpertMlpKernels::kGrain == 0;
}

ValueId fused_expert_mlp(Graph& graph, ValueId x, const Routes& routes, const ExpertMlp& mlp, ValueId residual) {
  const Sizes sizes = sizes_of(graph, mlp);
  const ValueId matrices = mlp.gate_up.weights[0];
  const Sharding sharding = product_sharding(graph.value(x).sharding, graph.value(matrices).sharding);
  const ValueId gate_up = graph.activation(mlp.gate_up.name, 2 * sizes.width * sizes.top_k, sharding);
  const ValueId gated = graph.activation("gated", sizes.width * sizes.top_k, sharding);
  graph.add_node({std::make_shared<WidenAndGate>(graph, mlp, routes),
                  {kNoValue, x, routes.counts, routes.sources, routes.weights, matrices},
                  {gate_up, gated},
                  Recompute::kMlp});
  const ValueId slots = grouped_linear(graph, gated, mlp.down);
  const ValueId out = graph.activation("combined", sizes.hidden, graph.value(slots).sharding);
  graph.add_node(
      {std::make_shared<SumOfSlots>(mlp, routes, gate_up, gated), {slots, routes.places, kNoValue, residual}, {out}});
  return out;
}

}  // namespace spillway::ops
