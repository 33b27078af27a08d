#include "runtime/ops/norm.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/norm.h"
#include "runtime/kernels/scale.h"
#include "runtime/kernels/sums.h"
#include "runtime/ops/weight_gradient.h"

namespace spillway::ops {
namespace {

struct NormLayout {
  std::vector<NormPart> parts;
  float epsilon = 0;
  NormTerms terms;
  int ranks = 1;  // That each run spans.
};

class NormBase : public Op {
 public:
  explicit NormBase(NormLayout layout) : layout_(std::move(layout)) {}

  std::optional<Communication> communication() const override {
    return layout_.ranks > 1 ? std::optional(Communication{Group::kTensor}) : std::nullopt;
  }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return layout_.ranks > 1 ? Workspace::bytes_for(DType::kFp32, task.extent.tokens, 2) : 0;
  }

 protected:
  const NormLayout& layout() const { return layout_; }

  Norm norm_of(const Launch& launch, const NormPart& part, Matrix weight, Matrix of_output,
               Workspace& workspace) const {
    const Matrix x = part.columns.span_of(launch[0]);
    Norm norm{.x = x,
              .weight = weight ? weight : Matrix{nullptr, x.type, 1, part.columns.run},
              .epsilon = layout_.epsilon,
              .offset = weight ? layout_.terms.offset : 1,
              .scale = layout_.terms.scale,
              .pitch = part.columns.pitch,
              .whole_width = part.columns.run * layout_.ranks};
    if (layout_.ranks == 1) return norm;
    const Matrix sums = workspace.take(DType::kFp32, x.rows, 2);
    launch.kernels.of<NormKernels>().sum_runs(norm, of_output, sums.row<float>(0));
    launch.group(Group::kTensor).all_reduce(sums.data, sums.data, sums.type, 2 * sums.rows, launch.cuda_stream);
    norm.sums = sums.row<float>(0);
    return norm;
  }

 private:
  NormLayout layout_;
};

// x, out_gradient, addend, weights... -> x_gradient, weight gradients...
class NormGradient final : public NormBase {
 public:
  using NormBase::NormBase;
  std::string_view name() const override { return "norm gradient"; }
  bool tokenwise() const override { return true; }

  int64_t workspace_bytes(const TaskShape& task) const override {
    int64_t most = 0;
    for (const NormPart& part : layout().parts) {
      if (part.normed)
        most = std::max(most, partials_workspace(task.extent.tokens * part.columns.runs, part.columns.run));
    }
    return NormBase::workspace_bytes(task) + most;
  }

  void run(const Launch& launch) const override {
    const std::vector<NormPart>& parts = layout().parts;
    const Matrix x_gradient = launch[3 + parts.size()];
    int64_t covered = 0;
    for (size_t i = 0; i < parts.size(); ++i) covered += repeats(i) ? 0 : parts[i].columns.width();
    if (covered < x_gradient.cols) launch.kernels.of<BasicKernels>().fill(x_gradient.data, x_gradient.bytes(), 0);

    int64_t column = 0;
    for (size_t i = 0; i < parts.size(); column += parts[i++].columns.width()) {
      const ColumnRuns& runs = parts[i].columns;
      const Matrix of_output = launch[1].columns(column, runs.width());
      const Matrix of_input = runs.span_of(x_gradient);
      const Matrix addend = repeats(i) ? of_input : runs.span_of(launch[2]);
      if (!parts[i].normed) {
        launch.kernels.of<ScaleKernels>().scale({.x = of_output,
                                                 .out = of_input,
                                                 .addend = addend,
                                                 .run = runs.run,
                                                 .runs = runs.runs,
                                                 .out_pitch = runs.pitch});
        continue;
      }
      Workspace workspace(launch.workspace);
      const Norm norm = norm_of(launch, parts[i], launch[3 + i], of_output, workspace);
      const Matrix partials = workspace.take(DType::kFp32, partial_rows(of_input.rows * runs.runs, runs.run), runs.run);
      launch.kernels.of<NormKernels>().rms_norm_backward(norm, {of_output, addend, of_input, partials});
      if (const GradientSink sink = launch.sink(4 + parts.size() + i))
        launch.kernels.of<SumKernels>().sum_partials(partials, sink);
    }
  }

 private:
  bool repeats(size_t index) const {
    const std::span<const NormPart> parts = layout().parts;
    return std::ranges::any_of(
        parts.first(index), [&](const NormPart& other) { return other.columns.first == parts[index].columns.first; });
  }
};

// x, residual, weights... -> out
class NormOp final : public NormBase {
 public:
  using NormBase::NormBase;
  std::string_view name() const override { return "norm"; }
  bool tokenwise() const override { return true; }

  void run(const Launch& launch) const override {
    const std::vector<NormPart>& parts = layout().parts;
    int64_t column = 0;
    for (size_t i = 0; i < parts.size(); column += parts[i++].columns.width()) {
      const ColumnRuns& runs = parts[i].columns;
      const Matrix out = launch[2 + parts.size()].columns(column, runs.width());
      const Matrix addend = launch[1].columns(column, runs.width());
      if (parts[i].normed) {
        Workspace workspace(launch.workspace);
        launch.kernels.of<NormKernels>().rms_norm(norm_of(launch, parts[i], launch[2 + i], {}, workspace), out, addend);
      } else {
        launch.kernels.of<ScaleKernels>().scale({.x = runs.span_of(launch[0]),
                                                 .out = out,
                                                 .addend = addend,
                                                 .run = runs.run,
                                                 .runs = runs.runs,
                                                 .x_pitch = runs.pitch});
      }
    }
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId x = node.inputs[0];
    const ValueId out_gradient = backward.take(node.outputs[0]);
    const auto wanted = [&](ValueId input) { return backward.wants(input); };
    if (wanted(x) || std::ranges::any_of(std::span(node.inputs).subspan(2), wanted)) {
      const bool whole_rows = layout().parts[0].columns.width() == backward.graph().value(x).cols;
      Node gradient{std::make_shared<NormGradient>(layout()),
                    {x, out_gradient, whole_rows ? backward.take(x) : kNoValue},
                    {backward.room_for_gradient(x)}};
      for (size_t i = 2; i < node.inputs.size(); ++i) {
        gradient.inputs.push_back(node.inputs[i]);
        gradient.outputs.push_back(backward.gradient_like(node.inputs[i]));
      }
      backward.add_node(gradient);
      backward.give(x, gradient.outputs[0]);
    }
    backward.give(node.inputs[1], out_gradient);
  }
};

}  // namespace

ValueId rms_norm(Graph& graph, ValueId x, ValueId weight, float epsilon, const NormTerms& terms) {
  const int64_t width = graph.value(x).cols;
  const int64_t run = graph.value(weight).cols;
  if (width % run != 0) fail("{} has {} elements, which do not divide {}", graph.value(weight).name, run, width);
  return norm_parts(graph, x, {{{0, run, width / run}, weight}}, epsilon, terms);
}

ValueId norm_parts(Graph& graph, ValueId x, const std::vector<NormPart>& parts, float epsilon, const NormTerms& terms) {
  NormLayout layout{parts, epsilon, terms};
  std::vector<ValueId> inputs = {x, terms.residual};
  int64_t width = 0;
  for (const NormPart& part : parts) {
    inputs.push_back(part.weight);
    width += part.columns.width();
    if (part.weight == kNoValue) continue;
    const Value& weight = graph.value(part.weight);
    if (weight.cols != part.columns.run) fail("{} has {} elements, not {}", weight.name, weight.cols, part.columns.run);
    if (weight.sharding == Sharding::kColumns) layout.ranks = graph.mesh().size(Group::kTensor);
  }
  const ValueId out = graph.activation("normed", width, graph.value(x).sharding);
  // A recomputation should not have to wait for other ranks.
  const Recompute dropped_at = layout.ranks > 1 ? Recompute::kProjections : Recompute::kCheap;
  graph.add_node({std::make_shared<NormOp>(std::move(layout)), std::move(inputs), {out}, dropped_at});
  return out;
}

}  // namespace spillway::ops
