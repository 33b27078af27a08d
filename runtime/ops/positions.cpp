#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/embedding.h"
#include "runtime/kernels/sums.h"
#include "runtime/ops/classic.h"
#include "runtime/ops/weight_gradient.h"

namespace spillway::ops {
namespace {

// out_gradient, row starts -> table gradient
class PositionsGradient final : public Op {
 public:
  std::string_view name() const override { return "positions gradient"; }

  void run(const Launch& launch) const override {
    const MicroBatch& batch = launch.batch;
    launch.kernels.of<EmbeddingKernels>().sum_by_position(
        launch[0], {launch.data<int32_t>(1), std::ssize(batch.row_starts) - 1, batch.extent.longest_row},
        launch.sink(2));
  }
};

// out_gradient -> token types' gradient
class TokenTypesGradient final : public Op {
 public:
  explicit TokenTypesGradient(int64_t width) : width_(width) {}
  std::string_view name() const override { return "token types gradient"; }
  int64_t workspace_bytes(const TaskShape& task) const override {
    return partials_workspace(task.extent.tokens, width_);
  }

  void run(const Launch& launch) const override {
    const GradientSink sink = launch.sink(1);
    const Matrix partials =
        Workspace(launch.workspace).take(DType::kFp32, partial_rows(launch[0].rows, width_), width_);
    if (!sink.accumulate) launch.kernels.of<BasicKernels>().fill(sink.values.data, sink.values.bytes(), 0);
    launch.kernels.of<SumKernels>().partial_sums(launch[0], partials);
    launch.kernels.of<SumKernels>().sum_partials(partials, {sink.values.row_range(0, 1), sink.accumulate, sink.key});
  }

 private:
  int64_t width_;
};

// x, positions, table, token types -> out
class AddPositions final : public Op {
 public:
  std::string_view name() const override { return "positions"; }

  void run(const Launch& launch) const override {
    const std::span<const int32_t> starts = launch.batch.row_starts;
    for (size_t row = 0; row + 1 < starts.size(); ++row) {
      if (const int32_t length = starts[row + 1] - starts[row]; length > launch[2].rows) {
        refuse("a row has {} tokens, but the model has learned only {} positions", length, launch[2].rows);
      }
    }
    const Matrix out = launch[4];
    launch.kernels.of<EmbeddingKernels>().embed(launch.data<int32_t>(1), launch[2], out);
    launch.kernels.of<BasicKernels>().add(launch[0], out, out);
    // With a stride of 0, every token reads the first row.
    if (const Matrix types = launch[3])
      launch.kernels.of<BasicKernels>().add(out, {types.data, types.type, out.rows, out.cols, 0}, out);
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId out_gradient = backward.take(node.outputs[0]);
    if (const ValueId table = node.inputs[2]; backward.wants(table)) {
      backward.add_node({std::make_shared<PositionsGradient>(),
                         {out_gradient, backward.graph().input(Input::kRowStarts)},
                         {backward.gradient_like(table)}});
    }
    if (const ValueId types = node.inputs[3]; backward.wants(types)) {
      backward.add_node({std::make_shared<TokenTypesGradient>(backward.graph().value(types).cols),
                         {out_gradient},
                         {backward.gradient_like(types)}});
    }
    backward.give(node.inputs[0], out_gradient);
  }
};

}  // namespace

ValueId add_positions(Graph& graph, ValueId x, ValueId table, ValueId token_types) {
  const ValueId out = graph.activation("with positions", graph.value(x).cols, graph.value(x).sharding);
  graph.add_node({std::make_shared<AddPositions>(), {x, graph.input(Input::kPositions), table, token_types}, {out}});
  return out;
}

}  // namespace spillway::ops
