#include "runtime/ops/delta_net.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/ops/delta_pass.h"

namespace spillway::ops {
namespace {

// The rule's operands. The gradient's begin alike.
enum Operand : uint8_t { kProjected, kGates, kConvolution, kLogRates, kStepBiases, kOut, kStates, kRuleOperands };

// Empty if the chunked kernels take the layer.
std::string why_plain(const DeltaNet& shape, DType type) {
  using Chunked = ChunkedDeltaKernels;
  if (type == DType::kFp32) return "fp32";
  if (shape.key_size != Chunked::kHeadSize) return fmt::format("keys of {}", shape.key_size);
  if (shape.value_size != Chunked::kHeadSize) return fmt::format("values of {}", shape.value_size);
  if (shape.group() > Chunked::kLargestGroup) return fmt::format("{} value heads for a key head", shape.group());
  if (shape.convolution_width != Chunked::kConvolutionWidth) {
    return fmt::format("a convolution of width {}", shape.convolution_width);
  }
  return {};
}

int64_t gates_column(const DeltaNet& shape) { return shape.qkv_width() + shape.value_width(); }
Matrix z_in(Matrix projected, const DeltaNet& shape) {
  return projected.columns(shape.qkv_width(), shape.value_width());
}
Matrix gates_in(Matrix projected, const DeltaNet& shape) {
  return projected.columns(gates_column(shape), 2 * int64_t{shape.value_heads});
}

DeltaOperands operands_of(const Launch& launch, const DeltaNet& shape) {
  return {launch.batch.row_starts,
          launch[kProjected].columns(0, shape.qkv_width()),
          launch[kGates] ? launch[kGates] : gates_in(launch[kProjected], shape),
          {launch[kConvolution], launch[kLogRates], launch[kStepBiases]},
          launch[kOut],
          launch[kStates]};
}

// The chunked kernels are bound by memory. Their times on an H100 are given as passes over a matrix like the values.
double chunked_passes(const DeltaPass& pass, const Extent& extent, bool backward) {
  constexpr double kMultiprocessors = 132;
  const DeltaNet& shape = pass.shape;
  const double keys = 1.0 / shape.group();
  const auto row = static_cast<double>(extent.typical_row());
  const auto piece = static_cast<double>(std::min<int64_t>(extent.tokens, pass.tokens_a_piece));
  const double longest = std::min({piece, static_cast<double>(extent.longest_row), 2 * row});
  // A row's last chunk costs as much as a full one. A scan takes a multiprocessor for a row and a head, and lasts at
  // least as long as its longest row.
  const bool ragged = extent.typical_row() < extent.longest_row;
  const double padding =
      (ragged ? row + kDeltaChunk : static_cast<double>(round_up(extent.longest_row, kDeltaChunk))) / row;
  const double waiting = kMultiprocessors * longest / (piece * shape.value_heads);
  const double convolution = 2.3 * (1 + 2 * keys);
  const double records = (1.1 + 1.8 * keys) * padding;
  if (!backward) return convolution + records + std::max(5.1 * padding, 4.55 * waiting);
  const double norm = 5.5;
  const double scans = std::max(12.6 * padding, 8.8 * waiting);
  return norm + 2.5 * convolution + records + scans + (10 + 4.6 * keys) * padding;
}

// The plain kernels' bytes for a token. On a GPU they wait for one token after another, in a few rows at once, so their
// times on an H100 are given as what it could have moved meanwhile.
double plain_bytes(const DeltaPass& pass, bool on_gpu, const Extent& extent, bool backward) {
  constexpr double kBytesAMicrosecond = 3e6;
  const DeltaNet& shape = pass.shape;
  const auto elements = static_cast<double>(shape.state_elements());
  if (!on_gpu) return (backward ? 80 : 16) * elements;
  const double of_a_team = elements / shape.key_heads;
  const double step = backward ? 5.3 + of_a_team / 216 : 1.6 + of_a_team / 4200;
  const int64_t piece = std::min<int64_t>(extent.tokens, pass.tokens_a_piece);
  const int64_t rows = std::clamp<int64_t>(piece / extent.typical_row(), 1, PlainDeltaKernels::kMostRowsAtOnce);
  const double around =
      static_cast<double>(shape.value_width()) / (backward ? 400 : 8000);  // The convolution and norm.
  return kBytesAMicrosecond * (step / static_cast<double>(rows) + around);
}

Cost rule_cost(const DeltaPass& pass, bool on_gpu, const Extent& extent, bool backward) {
  const auto tokens = static_cast<double>(extent.tokens);
  const auto pieces = static_cast<double>(ceil_div<int64_t>(extent.tokens, pass.tokens_a_piece));
  const auto values = static_cast<double>(pass.shape.value_width() * size_of(pass.type));
  return {.bytes = tokens * (pass.chunked ? values * chunked_passes(pass, extent, backward)
                                          : plain_bytes(pass, on_gpu, extent, backward)),
          .more_launches = on_gpu ? (backward ? 7 * pieces + 5 : 3 * pieces - 1) : 0};
}

// The rule's operands, the norm's weight, the result's gradient -> the gradients of the rule's inputs and of that
// weight.
class DeltaGradient final : public Op {
 public:
  DeltaGradient(const DeltaPass& pass, bool on_gpu, int64_t unwanted_columns)
      : pass_(pass), on_gpu_(on_gpu), unwanted_columns_(unwanted_columns) {}
  std::string_view name() const override { return "delta rule gradient"; }
  Cost cost(const TaskShape& task) const override { return rule_cost(pass_, on_gpu_, task.extent, true); }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return pass_.workspace_bytes(task.extent.tokens, true) + 2 * kAlignment +
           Workspace::bytes_for(pass_.type, task.extent.tokens, unwanted_columns_);
  }

  void run(const Launch& launch) const override {
    constexpr size_t kOutputs = kRuleOperands + 2;
    const DeltaNet& shape = pass_.shape;
    Workspace workspace(launch.workspace);
    // The kernels write a projection's gradient even if nothing behind it trains.
    const auto gradient_of = [&](Operand input) {
      const Matrix wanted = launch[kOutputs + input];
      return wanted ? wanted : workspace.take(pass_.type, launch[input].rows, launch[input].cols);
    };
    const Matrix projected = gradient_of(kProjected);
    const DeltaGradients gradients{launch[kRuleOperands + 1],
                                   projected.columns(0, shape.qkv_width()),
                                   z_in(projected, shape),
                                   launch[kGates] ? gradient_of(kGates) : gates_in(projected, shape),
                                   launch.sink(kOutputs + kConvolution),
                                   launch.sink(kOutputs + kLogRates),
                                   launch.sink(kOutputs + kStepBiases),
                                   launch.sink(kOutputs + kStepBiases + 1)};
    pass_.backward(launch.kernels, pass_.kernels_in(launch.kernels), operands_of(launch, shape),
                   {launch[kOut], z_in(launch[kProjected], shape), launch[kRuleOperands], shape.norm_epsilon},
                   gradients, workspace.rest());
  }

 private:
  DeltaPass pass_;
  bool on_gpu_;
  int64_t unwanted_columns_;
};

// The convolution and the rule. Their derivative is part of the norm's.
class DeltaRule final : public Op {
 public:
  DeltaRule(const DeltaPass& pass, bool on_gpu) : pass_(pass), on_gpu_(on_gpu) {}
  std::string_view name() const override { return "delta rule"; }
  Cost cost(const TaskShape& task) const override { return rule_cost(pass_, on_gpu_, task.extent, false); }
  int64_t workspace_bytes(const TaskShape& task) const override {
    return pass_.workspace_bytes(task.extent.tokens, false);
  }

  void run(const Launch& launch) const override {
    pass_.forward(pass_.kernels_in(launch.kernels), operands_of(launch, pass_.shape), launch.workspace);
  }

  std::string slow_path() const override {
    if (!on_gpu_ || pass_.chunked) return {};
    return "Gated DeltaNet goes a token at a time, since no chunked kernel takes " + why_plain(pass_.shape, pass_.type);
  }

 private:
  DeltaPass pass_;
  bool on_gpu_;
};

// out, projected, weight -> result. It is a node of its own because it is cheap to compute again. One op makes its
// gradients and the rule's, since they fill one matrix.
class DeltaNorm final : public Op {
 public:
  DeltaNorm(const DeltaPass& pass, Node rule) : pass_(pass), rule_(std::move(rule)) {}
  std::string_view name() const override { return "gated norm"; }

  Cost cost(const TaskShape& task) const override {
    return {.bytes = static_cast<double>(3 * task.extent.tokens * pass_.shape.value_width() * size_of(pass_.type))};
  }

  void run(const Launch& launch) const override {
    const DeltaNet& shape = pass_.shape;
    pass_.kernels_in(launch.kernels)
        .gated_norm({launch[0], z_in(launch[1], shape), launch[2], shape.norm_epsilon}, launch[3]);
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId weight = node.inputs[2];
    Node gradient{.inputs = rule_.inputs};
    gradient.inputs.insert(gradient.inputs.end(),
                           {rule_.outputs[0], rule_.outputs[1], weight, backward.take(node.outputs[0])});
    for (const ValueId input : rule_.inputs) gradient.outputs.push_back(backward.gradient_like(input));
    gradient.outputs.push_back(backward.gradient_like(weight));
    int64_t unwanted_columns = 0;
    for (const Operand operand : {kProjected, kGates}) {
      const ValueId input = rule_.inputs[operand];
      if (input != kNoValue && !backward.wants(input)) unwanted_columns += backward.graph().value(input).cols;
    }
    gradient.op = std::make_shared<DeltaGradient>(pass_, backward.graph().device().is_gpu(), unwanted_columns);
    backward.add_node(gradient);
    for (const Operand operand : {kProjected, kGates}) backward.give(rule_.inputs[operand], gradient.outputs[operand]);
  }

 private:
  DeltaPass pass_;
  Node rule_;
};

}  // namespace

ValueId delta_net(Graph& graph, const DeltaInputs& inputs, const DeltaNet& shape) {
  const int64_t columns = graph.value(inputs.projected).cols;
  if (columns != gates_column(shape) + (inputs.gates == kNoValue ? 2 * shape.value_heads : 0)) {
    fail("{} columns do not make {} key heads and {} value heads", columns, shape.key_heads, shape.value_heads);
  }
  const bool on_gpu = graph.device().is_gpu();
  const DeltaPass pass{shape, graph.type(), on_gpu && why_plain(shape, graph.type()).empty()};
  const Sharding sharding = graph.value(inputs.projected).sharding;
  const ValueId out = graph.activation("delta rule", shape.value_width(), sharding);
  const ValueId states = graph.add_value({.name = graph.value(out).name + " states", .cols = pass.state_columns()});
  const Node rule{std::make_shared<DeltaRule>(pass, on_gpu),
                  {inputs.projected, inputs.gates, inputs.convolution, inputs.log_rates, inputs.step_biases},
                  {out, states}};
  graph.add_node(rule);
  const ValueId result = graph.activation("gated norm", shape.value_width(), sharding);
  graph.add_node({std::make_shared<DeltaNorm>(pass, rule),
                  {out, inputs.projected, inputs.norm_weight},
                  {result},
                  Recompute::kCheap});
  return result;
}

}  // namespace spillway::ops
