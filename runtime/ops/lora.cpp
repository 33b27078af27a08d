#include "runtime/ops/lora.h"

#include "runtime/graph/autodiff.h"
#include "runtime/kernels/product.h"
#include "runtime/ops/weight_gradient.h"

namespace spillway::ops {
namespace {

// Where a term lies in the product and in `down`.
struct Window {
  int64_t column = 0;
  int64_t width = 0;
  int64_t down_column = 0;
  int64_t rank = 0;
  float scale = 1;

  Matrix wide(Matrix product) const { return product.columns(column, width); }
  Matrix narrow(Matrix down) const { return down.columns(down_column, rank); }
};

// Such thin products are bound by their passes over the wide operand.
Cost thin_cost(const TaskShape& task, std::span<const Window> windows, DType type, int passes) {
  Cost cost;
  for (const Window& window : windows) {
    const auto elements = static_cast<double>(task.extent.tokens * window.width);
    cost.product_flops += 2 * elements * static_cast<double>(window.rank);
    cost.bytes += elements * static_cast<double>(passes * size_of(type));
  }
  return cost;
}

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
  AddLowRank(std::vector<Window> windows, DType type) : windows_(std::move(windows)), type_(type) {}
  std::string_view name() const override { return "lora"; }
  bool tokenwise() const override { return true; }
  Cost cost(const TaskShape& task) const override { return thin_cost(task, windows_, type_, 2); }

  void run(const Launch& launch) const override {
    for (size_t i = 0; i < windows_.size(); ++i) {
      const Matrix out = windows_[i].wide(launch[kFirstUp + windows_.size()]);
      launch.kernels.of<ProductKernels>().multiply({.a = windows_[i].narrow(launch[1]),
                                                    .b = launch[kFirstUp + i],
                                                    .out = out,
                                                    .transpose_b = true,
                                                    .scale = windows_[i].scale,
                                                    .addend = out});
    }
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId down = node.inputs[1];
    const ValueId out_gradient = backward.take(node.outputs[0]);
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
};

}  // namespace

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
  const ValueId out = graph.activation("adapted", graph.value(product).cols, graph.value(product).sharding);
  graph.add_node({.op = std::make_shared<AddLowRank>(std::move(windows), graph.type()),
                  .inputs = inputs,
                  .outputs = {out},
                  .dropped_at = dropped_at,
                  .in_place = true});
  return out;
}

}  // namespace spillway::ops
