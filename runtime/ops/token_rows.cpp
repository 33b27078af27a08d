#include "runtime/ops/token_rows.h"

#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/embedding.h"

namespace spillway::ops {
namespace {

// Writes each token's row within the run, or -1, to the start of the workspace.
const int32_t* rows_for_ids(const Launch& launch, const TokenRun& run) {
  auto* rows = reinterpret_cast<int32_t*>(launch.workspace.data());
  launch.kernels.of<EmbeddingKernels>().localize_ids(launch.data<int32_t>(0), launch.batch.tokens, run.token, run.count,
                                                     rows);
  return rows;
}

int64_t bytes_for_ids(const Extent& extent) { return Workspace::bytes_for(DType::kFp32, extent.tokens, 1); }

// ids, order, out_gradient -> the changes' gradient
class TokenRowsGradient final : public Op {
 public:
  TokenRowsGradient(std::vector<TokenRun> runs, int32_t padding_id) : runs_(std::move(runs)), padding_id_(padding_id) {}
  std::string_view name() const override { return "token rows gradient"; }
  int64_t workspace_bytes(const TaskShape& task) const override { return bytes_for_ids(task.extent); }

  void run(const Launch& launch) const override {
    const GradientSink sink = launch.sink(3);
    if (!sink.accumulate) launch.kernels.of<BasicKernels>().fill(sink.values.data, sink.values.bytes(), 0);
    for (const TokenRun& run : runs_) {
      launch.kernels.of<EmbeddingKernels>().embed_backward(
          rows_for_ids(launch, run), launch.data<int32_t>(1), launch[2], padding_id_ - run.token,
          {run.rows_of(sink.values), sink.accumulate, sink.key.with(run.row)});
    }
  }

 private:
  std::vector<TokenRun> runs_;
  int32_t padding_id_;
};

// ids, embedded, changes -> out
class AddTokenRows final : public Op {
 public:
  AddTokenRows(std::vector<TokenRun> runs, bool adds, int32_t padding_id, DType type, int64_t width)
      : runs_(std::move(runs)), adds_(adds), padding_id_(padding_id), type_(type), width_(width) {}
  std::string_view name() const override { return "token rows"; }

  Cost cost(const TaskShape& task) const override {
    return {.bytes = 4.0 * static_cast<double>(std::ssize(runs_) * task.extent.tokens * width_ * size_of(type_))};
  }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return bytes_for_ids(task.extent) + Workspace::bytes_for(type_, task.extent.tokens, width_);
  }

  void run(const Launch& launch) const override {
    if (!adds_) return launch.kernels.of<BasicKernels>().copy(launch[1], launch[3]);
    const Matrix term =
        Workspace(launch.workspace.subspan(bytes_for_ids(launch.batch.extent))).take(type_, launch[1].rows, width_);
    for (const TokenRun& run : runs_) {
      launch.kernels.of<EmbeddingKernels>().embed(rows_for_ids(launch, run), run.rows_of(launch[2]), term);
      launch.kernels.of<BasicKernels>().add(run.row == 0 ? launch[1] : launch[3], term, launch[3]);
    }
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId out_gradient = backward.take(node.outputs[0]);
    if (const ValueId gradient = backward.gradient_like(node.inputs[2]); gradient != kNoValue) {
      backward.add_node({std::make_shared<TokenRowsGradient>(adds_ ? runs_ : std::vector<TokenRun>(), padding_id_),
                         {node.inputs[0], backward.graph().input(Input::kOrder), out_gradient},
                         {gradient}});
    }
    backward.give(node.inputs[1], out_gradient);
  }

 private:
  std::vector<TokenRun> runs_;
  bool adds_;  // The first tensor rank does, for all.
  int32_t padding_id_;
  DType type_;
  int64_t width_;
};

}  // namespace

std::vector<TokenRun> runs_of(std::span<const int32_t> tokens) {
  std::vector<TokenRun> runs;
  for (int32_t row = 0; row < std::ssize(tokens); ++row) {
    if (runs.empty() || tokens[row] != tokens[row - 1] + 1) runs.push_back({tokens[row], row});
    ++runs.back().count;
  }
  return runs;
}

ValueId add_token_rows(Graph& graph, ValueId embedded, const TokenRows& rows, int32_t padding_id) {
  if (rows.changes == kNoValue) return embedded;
  const bool adds = graph.mesh().coordinate(Group::kTensor) == 0;
  const int64_t width = graph.value(embedded).cols;
  const ValueId out = graph.activation("with token rows", width, graph.value(embedded).sharding);
  graph.add_node({std::make_shared<AddTokenRows>(runs_of(rows.tokens), adds, padding_id, graph.type(), width),
                  {graph.input(Input::kIds), embedded, rows.changes},
                  {out}});
  return out;
}

}  // namespace spillway::ops
