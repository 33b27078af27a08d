#include "runtime/kernels/embedding.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/ops/ops.h"

namespace spillway::ops {
namespace {

// The rows of a table that this rank has.
struct Table {
  int32_t first = 0;
  bool split = false;
  int32_t padding_id = -1;
  int64_t row_bytes = 0;

  int64_t workspace_bytes(const TaskShape& task) const { return split ? 4 * task.extent.tokens : 0; }

  const int32_t* rows_for_ids(const Launch& launch, int64_t rows) const {
    if (!split) return launch.data<int32_t>(0);
    auto* local = reinterpret_cast<int32_t*>(launch.workspace.data());
    launch.kernels.of<EmbeddingKernels>().localize_ids(launch.data<int32_t>(0), launch.batch.tokens, first,
                                                       static_cast<int32_t>(rows), local);
    return local;
  }
};

// ids, order, out_gradient -> table gradient
class EmbeddingGradient final : public Op {
 public:
  explicit EmbeddingGradient(const Table& table) : table_(table) {}
  std::string_view name() const override { return "embedding gradient"; }
  int64_t workspace_bytes(const TaskShape& task) const override { return table_.workspace_bytes(task); }

  void run(const Launch& launch) const override {
    const GradientSink sink = launch.sink(3);
    if (!sink.accumulate) launch.kernels.of<BasicKernels>().fill(sink.values.data, sink.values.bytes(), 0);
    launch.kernels.of<EmbeddingKernels>().embed_backward(table_.rows_for_ids(launch, sink.values.rows),
                                                         launch.data<int32_t>(1), launch[2],
                                                         table_.padding_id - table_.first, sink);
  }

 private:
  Table table_;
};

// ids, table -> out
class Embedding final : public Op {
 public:
  explicit Embedding(const Table& table) : table_(table) {}
  std::string_view name() const override { return "embedding"; }
  Cost cost(const TaskShape& task) const override {
    return {.bytes = 2.0 * static_cast<double>(task.extent.tokens * table_.row_bytes)};
  }
  int64_t workspace_bytes(const TaskShape& task) const override { return table_.workspace_bytes(task); }

  void run(const Launch& launch) const override {
    launch.kernels.of<EmbeddingKernels>().embed(table_.rows_for_ids(launch, launch[1].rows), launch[1], launch[2]);
  }

  void backward(Backward& backward, const Node& node) const override {
    backward.add_node({std::make_shared<EmbeddingGradient>(table_),
                       {node.inputs[0], backward.graph().input(Input::kOrder), backward.take(node.outputs[0])},
                       {backward.gradient_like(node.inputs[1])}});
  }

 private:
  Table table_;
};

}  // namespace

ValueId embedding(Graph& graph, ValueId table, int32_t padding_id) {
  const int64_t width = graph.value(table).cols;
  const bool by_vocabulary = graph.value(table).sharding == Sharding::kRows;
  const ValueId out = graph.activation("output", width, by_vocabulary ? Sharding::kPartial : Sharding::kReplicated);
  const auto first = static_cast<int32_t>(graph.parameter_of(table).tiles.front().row);
  graph.add_node({std::make_shared<Embedding>(Table{first, by_vocabulary, padding_id, width * size_of(graph.type())}),
                  {graph.input(Input::kIds), table},
                  {out}});
  return out;
}

}  // namespace spillway::ops
