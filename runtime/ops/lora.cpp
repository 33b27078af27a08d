#include "runtime/ops/lora.h"

#include <algorithm>
#include <array>

#include "runtime/graph/autodiff.h"
#include "runtime/kernels/low_rank.h"
#include "runtime/kernels/product.h"
#include "runtime/ops/weight_gradient.h"

namespace spillway::ops {
namespace {

using Window = LowRankWindow;

// Such thin products are bound by their passes over the wide operand.
Cost thin_cost(const TaskShape& task, std::span<const Window> windows, DType type, double passes) {
  Cost cost;
  for (const Window& window : windows) {
    const auto elements = static_cast<double>(task.extent.tokens * window.width);
    cost.product_flops += 2 * elements * static_cast<double>(window.rank);
    cost.bytes += elements * passes * static_cast<double>(size_of(type));
  }
  return cost;
}

// Otherwise each adapter takes the library's products, whose higher ranks hide their traffic better.
bool fits_own_kernels(const Graph& graph, std::span<const Window> windows, int64_t product_width) {
  constexpr int kGrain = LowRankKernels::kGrain;
  const auto fits = [](const Window& window) {
    return window.rank <= LowRankKernels::kMostRank && window.rank % kGrain == 0 && window.column % kGrain == 0 &&
           window.width % kGrain == 0;
  };
  return (graph.type() != DType::kFp32 || !graph.device().is_gpu()) && product_width % kGrain == 0 &&
         windows.size() <= LowRankKernels::kMostParts && std::ranges::all_of(windows, fits);
}

using Parts = std::array<LowRankPart, LowRankKernels::kMostParts>;

// out_gradient, down, each B... -> the gradients of down and of each B, of which any may be left out
class LowRankGradients final : public Op {
 public:
  LowRankGradients(std::vector<Window> windows, DType type) : windows_(std::move(windows)), type_(type) {}
  std::string_view name() const override { return "lora gradients"; }
  bool tokenwise() const override { return true; }
  Cost cost(const TaskShape& task) const override { return thin_cost(task, windows_, type_, 1.5); }

  int64_t workspace_bytes(const TaskShape& task) const override {
    int64_t strips = 0;
    for (const Window& window : windows_) strips += LowRankKernels::strips(window.width, window.rank);
    return LowRankKernels::workspace_bytes(std::min(task.extent.tokens, kMostTokens), strips);
  }

  void run(const Launch& launch) const override {
    const size_t count = windows_.size();
    for (int64_t first = 0; first < launch[0].rows; first += kMostTokens) {
      const auto piece = [&](size_t operand) {
        return launch[operand].row_range(first, std::min(kMostTokens, launch[0].rows - first));
      };
      Parts parts;
      for (size_t i = 0; i < count; ++i) {
        const Window& window = windows_[i];
        const GradientSink sink = launch.sink(3 + count + i);
        parts[i] = {window.wide(piece(0)),
                    window.narrow(piece(1)),
                    launch[2 + i],
                    window.scale,
                    window.narrow(piece(2 + count)),
                    {sink.values, sink.accumulate || first > 0, sink.key.with(first)}};
      }
      launch.kernels.of<LowRankKernels>().gradients(std::span(parts).first(count), launch.workspace);
    }
  }

 private:
  static constexpr int64_t kMostTokens = 16384;  // At once, which bounds the workspace.
  std::vector<Window> windows_;
  DType type_;
};

// out_gradient, down -> the gradient of one B
class UpGradient final : public Op {
 public:
  UpGradient(Window window, DType type, DType gradient_type)
      : window_(window), type_(type), gradient_type_(gradient_type) {}
  std::string_view name() const override { return "lora weight gradient"; }
  bool tokenwise() const override { return true; }
  Cost cost(const TaskShape& task) const override { return thin_cost(task, {&window_, 1}, type_, 1); }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return task.accumulates ? product_into_workspace(gradient_type_, window_.width, window_.rank) : 0;
  }

  void run(const Launch& launch) const override {
    product_into(launch.kernels, window_.wide(launch[0]), window_.narrow(launch[1]), launch.sink(2),
                 Workspace(launch.workspace), window_.scale);
  }

 private:
  Window window_;
  DType type_, gradient_type_;
};

// out_gradient, each B... -> the gradient of down
class DownGradient final : public Op {
 public:
  DownGradient(std::vector<Window> windows, DType type) : windows_(std::move(windows)), type_(type) {}
  std::string_view name() const override { return "lora input gradient"; }
  bool tokenwise() const override { return true; }
  Cost cost(const TaskShape& task) const override { return thin_cost(task, windows_, type_, 1); }

  void run(const Launch& launch) const override {
    const Matrix out = launch[1 + windows_.size()];
    for (size_t i = 0; i < windows_.size(); ++i) {
      launch.kernels.of<ProductKernels>().multiply({.a = windows_[i].wide(launch[0]),
                                                    .b = launch[1 + i],
                                                    .out = windows_[i].narrow(out),
                                                    .scale = windows_[i].scale});
    }
  }

 private:
  std::vector<Window> windows_;
  DType type_;
};

// product, down, each B... -> product
class AddLowRank final : public Op {
 public:
  AddLowRank(std::vector<Window> windows, DType type, bool own_kernels)
      : windows_(std::move(windows)), type_(type), own_kernels_(own_kernels) {}
  std::string_view name() const override { return "lora"; }
  bool tokenwise() const override { return true; }
  Cost cost(const TaskShape& task) const override { return thin_cost(task, windows_, type_, accumulates_ ? 2 : 1); }
  std::span<const Window> windows() const { return windows_; }

  std::shared_ptr<const Op> alone() const {
    auto op = std::make_shared<AddLowRank>(*this);
    op->accumulates_ = false;
    return op;
  }

  void run(const Launch& launch) const override {
    if (own_kernels_) {
      Parts parts;
      for (size_t i = 0; i < windows_.size(); ++i) {
        parts[i] = {windows_[i].wide(launch[kFirstUp + windows_.size()]), windows_[i].narrow(launch[1]),
                    launch[kFirstUp + i], windows_[i].scale};
      }
      return launch.kernels.of<LowRankKernels>().terms(std::span(parts).first(windows_.size()), accumulates_);
    }
    for (size_t i = 0; i < windows_.size(); ++i) {
      const Matrix out = windows_[i].wide(launch[kFirstUp + windows_.size()]);
      launch.kernels.of<ProductKernels>().multiply({.a = windows_[i].narrow(launch[1]),
                                                    .b = launch[kFirstUp + i],
                                                    .out = out,
                                                    .transpose_b = true,
                                                    .scale = windows_[i].scale,
                                                    .addend = accumulates_ ? out : Matrix{}});
    }
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId down = node.inputs[1];
    const ValueId out_gradient = backward.take(node.outputs[0]);
    if (own_kernels_) {
      Node gradients{std::make_shared<LowRankGradients>(windows_, type_), node.inputs};
      gradients.inputs[0] = out_gradient;
      for (size_t i = 1; i < node.inputs.size(); ++i)
        gradients.outputs.push_back(backward.gradient_like(node.inputs[i]));
      if (std::ranges::max(gradients.outputs) != kNoValue) backward.add_node(gradients);
      backward.give(down, gradients.outputs[0]);
      return backward.give(node.inputs[0], out_gradient);
    }
    std::vector<ValueId> inputs = {out_gradient};
    for (size_t i = 0; i < windows_.size(); ++i) {
      inputs.push_back(node.inputs[kFirstUp + i]);
      if (const ValueId gradient = backward.gradient_like(inputs.back()); gradient != kNoValue) {
        backward.add_node({std::make_shared<UpGradient>(windows_[i], type_, backward.graph().gradient_type()),
                           {out_gradient, down},
                           {gradient}});
      }
    }
    if (const ValueId gradient = backward.gradient_like(down); gradient != kNoValue) {
      backward.add_node({std::make_shared<DownGradient>(windows_, type_), inputs, {gradient}});
      backward.give(down, gradient);
    }
    backward.give(node.inputs[0], out_gradient);
  }

 private:
  static constexpr size_t kFirstUp = 2;
  std::vector<Window> windows_;
  DType type_;
  bool own_kernels_;
  bool accumulates_ = true;
};

}  // namespace

std::span<const Window> windows_of(const Op& op) {
  const auto* adds = dynamic_cast<const AddLowRank*>(&op);
  return adds != nullptr ? adds->windows() : std::span<const Window>();
}

void write_terms_alone(Node& adds) {
  adds.op = dynamic_cast<const AddLowRank&>(*adds.op).alone();
  adds.inputs[0] = kNoValue;
  adds.in_place = false;
}

ValueId add_low_rank(Graph& graph, ValueId product, ValueId down, const std::vector<LowRankTerm>& terms,
                     Recompute dropped_at) {
  std::vector<ValueId> inputs = {product, down};
  std::vector<Window> windows;
  int64_t down_column = 0;
  for (const LowRankTerm& term : terms) {
    const Parameter& up = graph.parameter_of(term.up);
    windows.push_back({term.column, up.rows, down_column, up.cols, term.scale});
    down_column += up.cols;
    inputs.push_back(term.up);
  }
  const bool own_kernels = fits_own_kernels(graph, windows, graph.value(product).cols);
  const ValueId out = graph.activation("adapted", graph.value(product).cols, graph.value(product).sharding);
  graph.add_node({.op = std::make_shared<AddLowRank>(std::move(windows), graph.type(), own_kernels),
                  .inputs = inputs,
                  .outputs = {out},
                  .dropped_at = dropped_at,
                  .in_place = true});
  return out;
}

}  // namespace spillway::ops
