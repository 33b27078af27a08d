// Expert parallelism: slots travel to the ranks that hold their experts, and back.

#include <array>

#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/routing.h"
#include "runtime/ops/collectives.h"
#include "runtime/ops/experts.h"

namespace spillway::ops {
namespace {

struct Run {
  int64_t first = 0;
  int64_t count = 0;
};

// Who sends which slots. The ranks of a tensor group route the same tokens, so each sends an equal part of them.
class Traffic {
 public:
  Traffic(const Mesh& mesh, int experts) : mesh_(mesh), experts_(experts) {}

  const Mesh& mesh() const { return mesh_; }
  int ranks() const { return mesh_.size(Group::kExpert); }
  int experts() const { return experts_; }
  int experts_a_rank() const { return experts_ / ranks(); }

  // Of an expert's `count` slots on that rank, those that it sends.
  Run sent_by(int source, int64_t count) const {
    const int64_t parts = mesh_.size(Group::kTensor);
    const int64_t part = mesh_.member(Group::kExpert, source) % parts;
    return {count * part / parts, count * (part + 1) / parts - count * part / parts};
  }

  // For each of this rank's experts in turn, how many slots come from each rank.
  std::array<int32_t, kMostExperts> arrivals(Kernels& kernels, Matrix all_counts) const {
    std::array<int32_t, kMostExperts> arriving{};
    const int first = mesh_.coordinate(Group::kExpert) * experts_a_rank();
    for (int source = 0; source < ranks(); ++source) {
      const std::span<const int32_t> counts = kernels.of<RoutingKernels>().read_counts(
          {all_counts.row<int32_t>(source) + first, static_cast<size_t>(experts_a_rank())});
      for (int expert = 0; expert < experts_a_rank(); ++expert) {
        arriving[expert * ranks() + source] = static_cast<int32_t>(sent_by(source, counts[expert]).count);
      }
    }
    return arriving;
  }

 private:
  Mesh mesh_;
  int experts_;
};

// counts -> every rank's counts, the counts of this rank's experts
class ShareCounts final : public Op {
 public:
  explicit ShareCounts(const Traffic& traffic) : traffic_(traffic) {}
  std::string_view name() const override { return "share counts"; }
  std::optional<Communication> communication() const override { return Communication{Group::kExpert}; }

  void run(const Launch& launch) const override {
    launch.group(Group::kExpert).all_gather(launch[0].data, launch[1].data, launch[0].bytes(), launch.cuda_stream);
    const std::array<int32_t, kMostExperts> arriving = traffic_.arrivals(launch.kernels, launch[1]);
    std::array<int32_t, kMostExperts> totals{};
    for (int i = 0; i < traffic_.experts(); ++i) totals[i / traffic_.ranks()] += arriving[i];
    launch.kernels.of<RoutingKernels>().write_counts(std::span(totals).first(traffic_.experts_a_rank()),
                                                     launch.data<int32_t>(2));
  }

 private:
  Traffic traffic_;
};

// slots, every rank's counts -> slots. Outward, they go from their tokens' rank to their experts' rank. Each direction
// is the other's derivative.
class AllToAll final : public Op {
 public:
  AllToAll(const Traffic& traffic, int64_t row_bytes, int top_k, bool outward)
      : traffic_(traffic), row_bytes_(row_bytes), top_k_(top_k), outward_(outward) {}
  std::string_view name() const override { return "all-to-all"; }
  std::optional<Communication> communication() const override { return Communication{Group::kExpert}; }

  Cost cost(const TaskShape& task) const override {
    const auto bytes =
        static_cast<double>(task.extent.tokens * top_k_ * row_bytes_) / traffic_.mesh().size(Group::kTensor);
    return sending(bytes * (traffic_.ranks() - 1) / traffic_.ranks(), traffic_.mesh(), Group::kExpert);
  }

  void run(const Launch& launch) const override {
    const Matrix at_tokens = launch[outward_ ? 0 : 2];
    const Matrix at_experts = launch[outward_ ? 2 : 0];
    const auto experts = static_cast<size_t>(traffic_.experts());
    std::array<Message, kMostExperts> expert_side;
    const std::array<int32_t, kMostExperts> arriving = traffic_.arrivals(launch.kernels, launch[1]);
    for (int64_t i = 0, slot = 0; i < traffic_.experts(); slot += arriving[i++]) {
      expert_side[i] = {static_cast<int>(i % traffic_.ranks()), at_experts.data + slot * row_bytes_,
                        arriving[i] * row_bytes_};
    }
    std::array<Message, kMostExperts> token_side;
    const int me = traffic_.mesh().coordinate(Group::kExpert);
    const std::span<const int32_t> counts =
        launch.kernels.of<RoutingKernels>().read_counts({launch[1].row<int32_t>(me), experts});
    for (int64_t expert = 0, slot = 0; expert < traffic_.experts(); slot += counts[expert++]) {
      const Run run = traffic_.sent_by(me, counts[expert]);
      token_side[expert] = {static_cast<int>(expert / traffic_.experts_a_rank()),
                            at_tokens.data + (slot + run.first) * row_bytes_, run.count * row_bytes_};
    }
    // What the other tensor ranks get back is zero here, so the result is partial.
    if (!outward_ && traffic_.mesh().size(Group::kTensor) > 1)
      launch.kernels.of<BasicKernels>().fill(at_tokens.data, at_tokens.bytes(), 0);
    launch.group(Group::kExpert)
        .exchange(std::span(outward_ ? token_side : expert_side).first(experts),
                  std::span(outward_ ? expert_side : token_side).first(experts), launch.cuda_stream);
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId gradient = backward.gradient_like(node.inputs[0]);
    backward.add_node({std::make_shared<AllToAll>(traffic_, row_bytes_, top_k_, !outward_),
                       {backward.take(node.outputs[0]), node.inputs[1]},
                       {gradient}});
    backward.give(node.inputs[0], gradient);
  }

 private:
  Traffic traffic_;
  int64_t row_bytes_;
  int top_k_;
  bool outward_;
};

}  // namespace

HeldSlots send_to_experts(Graph& graph, ValueId slots, const Routes& routes) {
  const Traffic traffic(graph.mesh(), static_cast<int>(graph.value(routes.counts).cols));
  if (traffic.ranks() == 1) return {slots, routes.counts, routes.top_k};
  const std::string name = graph.value(routes.counts).name;
  // At worst, every token of every rank chooses this rank's experts.
  HeldSlots held{.counts = graph.add_value({.name = name + " here", .cols = traffic.experts_a_rank(), .fixed_rows = 1}),
                 .slots_a_token = traffic.ranks() * std::min(routes.top_k, traffic.experts_a_rank()),
                 .all_counts = graph.add_value(
                     {.name = name + " of all", .cols = traffic.experts(), .fixed_rows = traffic.ranks()})};
  graph.add_node({std::make_shared<ShareCounts>(traffic), {routes.counts}, {held.all_counts, held.counts}});
  const int64_t width = graph.value(slots).cols / routes.top_k;
  held.slots = graph.activation("arrived", width * held.slots_a_token, Sharding::kReplicated);
  graph.add_node({std::make_shared<AllToAll>(traffic, width * size_of(graph.type()), routes.top_k, true),
                  {slots, held.all_counts},
                  {held.slots},
                  Recompute::kMlp});
  return held;
}

ValueId return_from_experts(Graph& graph, const HeldSlots& held, const Routes& routes) {
  if (held.all_counts == kNoValue) return held.slots;
  const Traffic traffic(graph.mesh(), static_cast<int>(graph.value(routes.counts).cols));
  const int64_t width = graph.value(held.slots).cols / held.slots_a_token;
  const bool partial = graph.mesh().size(Group::kTensor) > 1;
  const ValueId out =
      graph.activation("returned", width * routes.top_k, partial ? Sharding::kPartial : Sharding::kReplicated);
  graph.add_node({std::make_shared<AllToAll>(traffic, width * size_of(graph.type()), routes.top_k, false),
                  {held.slots, held.all_counts},
                  {out},
                  Recompute::kMlp});
  return out;
}

}  // namespace spillway::ops
