#include "runtime/autodiff.h"
#include "runtime/ops/ops.h"

namespace spillway::ops {
namespace {

// ids, order, out_gradient -> table gradient
class EmbeddingGradient final : public Op {
 public:
  explicit EmbeddingGradient(int32_t padding_id) : padding_id_(padding_id) {}
  std::string_view name() const override { return "embedding gradient"; }

  void run(const Launch& launch) const override {
    const GradientSink sink = launch.sink(3);
    if (!sink.accumulate) launch.kernels.fill(sink.values.data, sink.values.bytes(), 0);
    launch.kernels.embed_backward(launch.data<int32_t>(0), launch.data<int32_t>(1), launch[2], padding_id_, sink);
  }

 private:
  int32_t padding_id_;
};

// ids, table -> out
class Embedding final : public Op {
 public:
  Embedding(int32_t padding_id, int64_t row_bytes) : padding_id_(padding_id), row_bytes_(row_bytes) {}
  std::string_view name() const override { return "embedding"; }
  Cost cost(const TaskShape& task) const override {
    return {.bytes = 2.0 * static_cast<double>(task.extent.tokens * row_bytes_)};
  }
  void run(const Launch& launch) const override { launch.kernels.embed(launch.data<int32_t>(0), launch[1], launch[2]); }

  void backward(Backward& backward, const Node& node) const override {
    backward.add_node({std::make_shared<EmbeddingGradient>(padding_id_),
                       {node.inputs[0], backward.graph().input(Input::kOrder), backward.take(node.outputs[0])},
                       {backward.gradient_like(node.inputs[1])}});
  }

 private:
  int32_t padding_id_;
  int64_t row_bytes_;
};

}  // namespace

ValueId embedding(Graph& graph, ValueId table, int32_t padding_id) {
  const int64_t width = graph.value(table).cols;
  const bool by_vocabulary = graph.value(table).sharding == Sharding::kRows;
  const ValueId out = graph.activation("output", width, by_vocabulary ? Sharding::kPartial : Sharding::kReplicated);
  graph.add_node({std::make_shared<Embedding>(padding_id, width * size_of(graph.type())),
                  {graph.input(Input::kIds), table},
                  {out}});
  return out;
}

}  // namespace spillway::ops
