#include "runtime/ops/norm.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/norm.h"
#include "runtime/kernels/rope.h"
#include "runtime/kernels/scale.h"
#include "runtime/kernels/sums.h"
#include "runtime/ops/weight_gradient.h"

namespace spillway::ops {
namespace {

struct NormLayout {
  std::vector<NormPart> parts;
  float epsilon = 0;
  NormTerms terms;
  int64_t x_width = 0;
  int ranks = 1;  // That each run spans.
  Rotary rotary;
  size_t rotated_parts = 0;  // They come first.
};

class NormBase : public Op {
 public:
  explicit NormBase(NormLayout layout) : layout_(std::move(layout)) {}

  std::optional<Communication> communication() const override {
    return layout_.ranks > 1 ? std::optional(Communication{Group::kTensor}) : std::nullopt;
  }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return Workspace::bytes_for(DType::kFp32, task.extent.tokens, layout_.ranks > 1 ? 2 : turns_a_token());
  }

  const NormLayout& layout() const { return layout_; }

 protected:
  int64_t turns_a_token() const { return 2 * std::ssize(layout_.rotary.frequencies); }

  Matrix turns_of(const Launch& launch, size_t positions, Workspace& workspace) const {
    if (layout_.rotated_parts == 0) return {};
    const Matrix turns = workspace.take(DType::kFp32, launch[0].rows, turns_a_token());
    launch.kernels.of<RopeKernels>().tabulate(layout_.rotary, launch.data<int32_t>(positions), turns);
    return turns;
  }

  Norm norm_of(const Launch& launch, size_t index, Matrix weight, Matrix turns, Matrix of_output,
               Workspace& workspace) const {
    const NormPart& part = layout_.parts[index];
    const Matrix x = part.columns.span_of(launch[0]);
    Norm norm{.x = x,
              .weight = weight ? weight : Matrix{nullptr, x.type, 1, part.columns.run},
              .epsilon = layout_.epsilon,
              .offset = weight ? layout_.terms.offset : 1,
              .scale = layout_.terms.scale,
              .pitch = part.columns.pitch,
              .whole_width = part.columns.run * layout_.ranks,
              .turns = index < layout_.rotated_parts ? turns : Matrix{}};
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

// x, out_gradient, addend, positions, weights... -> x_gradient, weight gradients...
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
    const Matrix x_gradient = launch[kFirstWeight + parts.size()];
    int64_t covered = 0;
    for (size_t i = 0; i < parts.size(); ++i) covered += repeats(i) ? 0 : parts[i].columns.width();
    if (covered < x_gradient.cols) launch.kernels.of<BasicKernels>().fill(x_gradient.data, x_gradient.bytes(), 0);

    Workspace rest(launch.workspace);
    const Matrix turns = turns_of(launch, 3, rest);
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
      Workspace workspace = rest;
      const Norm norm = norm_of(launch, i, launch[kFirstWeight + i], turns, of_output, workspace);
      const Matrix partials = workspace.take(DType::kFp32, partial_rows(of_input.rows * runs.runs, runs.run), runs.run);
      launch.kernels.of<NormKernels>().rms_norm_backward(norm, {of_output, addend, of_input, partials});
      if (const GradientSink sink = launch.sink(kFirstWeight + parts.size() + 1 + i))
        launch.kernels.of<SumKernels>().sum_partials(partials, sink);
    }
  }

 private:
  static constexpr size_t kFirstWeight = 4;

  bool repeats(size_t index) const {
    const std::span<const NormPart> parts = layout().parts;
    return std::ranges::any_of(
        parts.first(index), [&](const NormPart& other) { return other.columns.first == parts[index].columns.first; });
  }
};

// x, residual, positions, weights... -> out
class NormOp final : public NormBase {
 public:
  static constexpr size_t kPositions = 2;
  static constexpr size_t kFirstWeight = 3;

  using NormBase::NormBase;
  std::string_view name() const override { return "norm"; }
  bool tokenwise() const override { return true; }

  void run(const Launch& launch) const override {
    const std::vector<NormPart>& parts = layout().parts;
    Workspace rest(launch.workspace);
    const Matrix turns = turns_of(launch, kPositions, rest);
    int64_t column = 0;
    for (size_t i = 0; i < parts.size(); column += parts[i++].columns.width()) {
      const ColumnRuns& runs = parts[i].columns;
      const Matrix out = launch[kFirstWeight + parts.size()].columns(column, runs.width());
      const Matrix addend = launch[1].columns(column, runs.width());
      if (parts[i].normed) {
        Workspace workspace = rest;
        const Norm norm = norm_of(launch, i, launch[kFirstWeight + i], turns, {}, workspace);
        launch.kernels.of<NormKernels>().rms_norm(norm, out, addend);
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
    if (wanted(x) || std::ranges::any_of(std::span(node.inputs).subspan(kFirstWeight), wanted)) {
      const bool whole_rows = layout().parts[0].columns.width() == layout().x_width && layout().rotated_parts == 0;
      Node gradient{std::make_shared<NormGradient>(layout()),
                    {x, out_gradient, whole_rows ? backward.take(x) : kNoValue, node.inputs[kPositions]},
                    {backward.room_for_gradient(x)}};
      for (size_t i = kFirstWeight; i < node.inputs.size(); ++i) {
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
  NormLayout layout{parts, epsilon, terms, graph.value(x).cols};
  std::vector<ValueId> inputs = {x, terms.residual, kNoValue};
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

bool rotate_in_norm(Graph& graph, const AttentionShape& shape, const Rotary& rotary) {
  Node& node = graph.nodes().back();
  const auto* norm = dynamic_cast<const NormOp*>(node.op.get());
  if (norm == nullptr || !rotary.long_frequencies.empty() || rotary.query_growth != 0) return false;
  NormLayout layout = norm->layout();
  if (layout.ranks > 1 || layout.terms.residual != kNoValue || layout.rotated_parts > 0) return false;
  int64_t heads = 0;
  for (const NormPart& part : layout.parts) {
    if (heads >= shape.heads + shape.kv_heads) break;
    if (part.columns.run != shape.head_size || part.weight == kNoValue || !part.normed) return false;
    const auto same_columns = [&](const NormPart& other) { return other.columns.first == part.columns.first; };
    if (&*std::ranges::find_if(layout.parts, same_columns) != &part) return false;  // Its gradient has an addend.
    heads += part.columns.runs;
    ++layout.rotated_parts;
  }
  if (heads != shape.heads + shape.kv_heads || shape.head_size > Norm::kMostTurned) return false;
  layout.rotary = rotary;
  node.op = std::make_shared<NormOp>(std::move(layout));
  node.inputs[NormOp::kPositions] = graph.input(Input::kPositions);
  return true;
}

std::optional<Norm> whole_row_norm_of(const Op& op) {
  const auto* norm = dynamic_cast<const NormOp*>(&op);
  if (norm == nullptr) return std::nullopt;
  const auto& [parts, epsilon, terms, x_width, ranks, rotary, rotated_parts] = norm->layout();
  const NormPart& part = parts[0];
  if (parts.size() > 1 || part.columns.run != x_width || part.weight == kNoValue || !part.normed || ranks > 1 ||
      terms.residual != kNoValue || rotated_parts > 0) {
    return std::nullopt;
  }
  return Norm{
      .epsilon = epsilon, .offset = terms.offset, .scale = terms.scale, .pitch = x_width, .whole_width = x_width};
}

}  // namespace spillway::ops
