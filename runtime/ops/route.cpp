#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/routing.h"
#include "runtime/kernels/sums.h"
#include "runtime/ops/experts.h"

namespace spillway::ops {
namespace {

// All three ops start with logits, weights and experts.
Routing routing_of(const Launch& launch, const Router& router, int64_t tokens) {
  return {launch[0].row_range(0, tokens), router.top_k, router.normalise, launch.data<float>(1),
          launch.data<int32_t>(2)};
}

// Fillers are routed like any token, but are no part of the balance loss.
int64_t real_tokens(const Launch& launch) { return launch.batch.tokens - launch.batch.filler_tokens; }

RowStarts real_rows(const Launch& launch) {
  return {launch.data<int32_t>(3), std::ssize(launch.batch.row_starts) - 1 - launch.batch.filler_tokens,
          launch.batch.extent.longest_row};
}

// logits, weights, experts, row starts -> summed loss. An op of its own, so that recomputation does not repeat it.
class BalanceLoss final : public Op {
 public:
  explicit BalanceLoss(const Router& router) : router_(router) {}
  std::string_view name() const override { return "balance loss"; }
  int64_t workspace_bytes(const TaskShape& task) const override {
    return Workspace::bytes_for(DType::kFp32, task.extent.tokens, 1);
  }

  void run(const Launch& launch) const override {
    const int64_t tokens = real_tokens(launch);
    if (tokens == 0) return launch.kernels.of<BasicKernels>().fill(launch[4].data, launch[4].bytes(), 0);
    const Matrix losses = Workspace(launch.workspace).take(DType::kFp32, tokens, 1);
    launch.kernels.of<RoutingKernels>().balance_losses(routing_of(launch, router_, tokens), real_rows(launch),
                                                       losses.row<float>(0));
    launch.kernels.of<SumKernels>().sum_partials(losses, {launch[4]});
  }

 private:
  Router router_;
};

// logits, weights, experts, row starts, weights' gradient -> logits' gradient, the balance loss's included
class RouteGradient final : public Op {
 public:
  explicit RouteGradient(const Router& router) : router_(router) {}
  std::string_view name() const override { return "route gradient"; }

  void run(const Launch& launch) const override {
    const int64_t tokens = real_tokens(launch);
    const Matrix fillers = launch[5].row_range(tokens, launch.batch.filler_tokens);
    if (fillers.rows > 0) launch.kernels.of<BasicKernels>().fill(fillers.data, fillers.bytes(), 0);
    if (tokens == 0) return;
    launch.kernels.of<RoutingKernels>().route_backward(
        routing_of(launch, router_, tokens), real_rows(launch), launch.data<float>(4),
        router_.balance_weight * launch.batch.token_scale, launch[5].row_range(0, tokens));
  }

 private:
  Router router_;
};

// logits -> weights, experts, places, counts, sources
class Route final : public Op {
 public:
  explicit Route(const Router& router) : router_(router) {}
  std::string_view name() const override { return "route"; }

  void run(const Launch& launch) const override {
    launch.kernels.of<RoutingKernels>().route(routing_of(launch, router_, launch.batch.tokens));
    launch.kernels.of<RoutingKernels>().sort_slots(launch.data<int32_t>(2), launch[0].rows * router_.top_k,
                                                   launch.data<int32_t>(3), launch.data<int32_t>(5),
                                                   {launch.data<int32_t>(4), static_cast<size_t>(launch[0].cols)});
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId gradient = backward.gradient_like(node.inputs[0]);
    backward.add_node({std::make_shared<RouteGradient>(router_),
                       {node.inputs[0], node.outputs[0], node.outputs[1], backward.graph().input(Input::kRowStarts),
                        backward.take(node.outputs[0])},
                       {gradient}});
    backward.give(node.inputs[0], gradient);
  }

 private:
  Router router_;
};

}  // namespace

Routes route(Graph& graph, ValueId logits, const Router& router) {
  const Value scores = graph.value(logits);
  if (scores.cols > kMostExperts || router.top_k < 1 || router.top_k > kMostExpertsAToken ||
      router.top_k > scores.cols) {
    fail("{} cannot choose {} of {} experts", scores.name, router.top_k, scores.cols);
  }
  const auto for_each_slot = [&](const char* name) {
    return graph.add_value({.name = scores.name + name, .cols = router.top_k});
  };
  const ValueId experts = for_each_slot(" choices");
  const Routes routes{router.top_k,
                      for_each_slot(" weights"),
                      for_each_slot(" places"),
                      graph.add_value({.name = scores.name + " counts", .cols = scores.cols, .fixed_rows = 1}),
                      experts,
                      for_each_slot(" sources")};
  // The routes are kept unless the whole block is recomputed, so the backward pass never mixes two routings.
  graph.add_node({std::make_shared<Route>(router),
                  {logits},
                  {routes.weights, experts, routes.places, routes.counts, routes.sources}});
  graph.add_node({std::make_shared<BalanceLoss>(router),
                  {logits, routes.weights, experts, graph.input(Input::kRowStarts)},
                  {graph.add_balance_loss()}});
  return routes;
}

}  // namespace spillway::ops
