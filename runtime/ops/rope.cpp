#include "runtime/kernels/rope.h"
#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/ops/norm.h"
#include "runtime/ops/ops.h"

namespace spillway::ops {
namespace {

// qkv, positions, row starts -> qkv. Its derivative is the opposite rotation.
class Rope final : public Op {
 public:
  Rope(const AttentionShape& shape, DType type, Rotary rotary, bool inverse)
      : shape_(shape), type_(type), rotary_(std::move(rotary)), inverse_(inverse) {}
  std::string_view name() const override { return inverse_ ? "rope gradient" : "rope"; }
  Cost cost(const TaskShape& task) const override {
    const int64_t pairs = (shape_.heads + shape_.kv_heads) * std::ssize(rotary_.frequencies);
    return {.bytes = 4.0 * static_cast<double>(task.extent.tokens * pairs * size_of(type_))};
  }

  void run(const Launch& launch) const override {
    const RowStarts rows{launch.data<int32_t>(2), std::ssize(launch.batch.row_starts) - 1};
    launch.kernels.of<RopeKernels>().rotate(launch[3].columns(0, shape_.query_width() + shape_.key_width()), rotary_,
                                            {launch.data<int32_t>(1), rows, shape_.head_size, shape_.heads, inverse_});
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId gradient = backward.gradient_like(node.inputs[0]);
    backward.add_node({.op = std::make_shared<Rope>(shape_, type_, rotary_, !inverse_),
                       .inputs = {backward.take(node.outputs[0]), node.inputs[1], node.inputs[2]},
                       .outputs = {gradient},
                       .in_place = true});
    backward.give(node.inputs[0], gradient);
  }

 private:
  AttentionShape shape_;
  DType type_;
  Rotary rotary_;
  bool inverse_;
};

}  // namespace

ValueId rope(Graph& graph, ValueId qkv, const AttentionShape& shape, const Rotary& rotary) {
  const int64_t pairs = std::ssize(rotary.frequencies);
  if (pairs == 0 || 2 * pairs > shape.head_size || pairs > kMostRopePairs) {
    refuse("rotary embeddings turn from 1 to {} pairs of a head; here it is {}, in heads of {}", kMostRopePairs, pairs,
           shape.head_size);
  }
  if (rotary.query_growth != 0 && 2 * pairs < shape.head_size) fail("only queries that turn whole can grow");
  if (graph.nodes().empty() || graph.nodes().back().outputs.front() != qkv) fail("rope must follow its input directly");
  if (rotate_in_norm(graph, shape, rotary)) return qkv;
  const ValueId out = graph.activation("rotated", graph.value(qkv).cols, graph.value(qkv).sharding);
  graph.add_node({.op = std::make_shared<Rope>(shape, graph.type(), rotary, false),
                  .inputs = {qkv, graph.input(Input::kPositions), graph.input(Input::kRowStarts)},
                  .outputs = {out},
                  .dropped_at = graph.nodes().back().dropped_at,
                  .in_place = true});
  return out;
}

}  // namespace spillway::ops
