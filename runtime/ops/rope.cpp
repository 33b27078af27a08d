#include "runtime/kernels/rope.h"
#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/ops/ops.h"

namespace spillway::ops {
namespace {

// qkv, positions -> qkv. Its derivative is the opposite rotation.
class Rope final : public Op {
 public:
  Rope(int64_t width, DType type, std::vector<float> frequencies, float scale, bool inverse)
      : width_(width), type_(type), frequencies_(std::move(frequencies)), scale_(scale), inverse_(inverse) {}
  std::string_view name() const override { return inverse_ ? "rope gradient" : "rope"; }
  Cost cost(const TaskShape& task) const override {
    return {.bytes = 2.0 * static_cast<double>(task.extent.tokens * width_ * size_of(type_))};
  }

  void run(const Launch& launch) const override {
    launch.kernels.of<RopeKernels>().rotate(launch[2].columns(0, width_),
                                            {launch.data<int32_t>(1), frequencies_, scale_, inverse_});
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId gradient = backward.gradient_like(node.inputs[0]);
    backward.add_node({.op = std::make_shared<Rope>(width_, type_, frequencies_, scale_, !inverse_),
                       .inputs = {backward.take(node.outputs[0]), node.inputs[1]},
                       .outputs = {gradient},
                       .in_place = true});
    backward.give(node.inputs[0], gradient);
  }

 private:
  int64_t width_;
  DType type_;
  std::vector<float> frequencies_;
  float scale_;
  bool inverse_;
};

}  // namespace

ValueId rope(Graph& graph, ValueId qkv, const AttentionShape& shape, std::vector<float> frequencies, float scale) {
  if (2 * std::ssize(frequencies) != shape.head_size || frequencies.size() > kMostRopePairs) {
    refuse("rotary embeddings need an even head size of at most {}, with a frequency for each pair; it is {}",
           2 * kMostRopePairs, shape.head_size);
  }
  if (graph.nodes().empty() || graph.nodes().back().outputs.front() != qkv) fail("rope must follow its input directly");
  const ValueId out = graph.activation("rotated", graph.value(qkv).cols, graph.value(qkv).sharding);
  graph.add_node({.op = std::make_shared<Rope>(shape.query_width() + shape.key_width(), graph.type(),
                                               std::move(frequencies), scale, false),
                  .inputs = {qkv, graph.input(Input::kPositions)},
                  .outputs = {out},
                  .dropped_at = graph.nodes().back().dropped_at,
                  .in_place = true});
  return out;
}

}  // namespace spillway::ops
