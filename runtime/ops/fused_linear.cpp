#include "runtime/ops/fused_linear.h"

#include <array>

#include "runtime/kernels/fused_products.h"

namespace spillway::ops {
namespace {

class FusedOp : public Op {
 public:
  FusedOp(const FusedLinear& linear, int64_t width) : linear_(linear), width_(width) {}
  bool tokenwise() const override { return true; }

 protected:
  // `exposed` is the share of the operands' traffic that the product does not hide.
  Cost cost_of(const TaskShape& task, double exposed) const {
    const int64_t elements = linear_.weights.rows() * linear_.weights.cols() + linear_.rank * width_;
    Cost cost{.product_flops = 2 * static_cast<double>(task.extent.tokens) * static_cast<double>(elements),
              .bytes = exposed * static_cast<double>(task.operand_bytes)};
    linear_.weights.add_decoding(cost, task.extent, exposed);
    return cost;
  }

  int64_t gating_workspace(const Extent& extent) const {
    if (linear_.on_gpu || !linear_.gating) return 0;
    return FusedProductKernels::cpu_workspace(linear_.type, extent.tokens, width_);
  }

  const FusedLinear linear_;
  const int64_t width_;  // Of the product.
};

class Forward final : public FusedOp {
 public:
  explicit Forward(const FusedLinear& linear) : FusedOp(linear, linear.weights.rows()) {}
  std::string_view name() const override { return linear_.gating ? "linear and gating" : "linear with lora"; }
  bool skips_results() const override { return linear_.gating.has_value(); }

  Cost cost(const TaskShape& task) const override {
    Cost cost = cost_of(task, linear_.gating ? 0.25 : 0.1);
    cost.more_launches += linear_.rank > 0 ? 1 : 0;
    return cost;
  }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return gating_workspace(task.extent) + Workspace::bytes_for(linear_.type, width_, linear_.rank) +
           linear_.weights.workspace_bytes(task.extent);
  }

  void run(const Launch& launch) const override {
    auto& kernels = launch.kernels.of<FusedProductKernels>();
    const size_t out = first_up_ + linear_.adapters.size();
    Workspace rest(launch.workspace.subspan(gating_workspace(launch.batch.extent)));
    const Matrix ups = linear_.rank > 0 ? spread(launch, rest.take(linear_.type, width_, linear_.rank)) : Matrix{};
    linear_.weights.for_each_piece(launch, kWeights, rest, [&](const StoredWeights::Piece& piece) {
      const FusedProduct product{launch[kX], piece.matrix, launch[kDown],
                                 ups.row_range(piece.first_row, piece.matrix.rows)};
      const auto columns = [&](size_t argument) {
        return launch[argument].columns(piece.first_row, piece.matrix.rows);
      };
      if (linear_.gating) {
        kernels.forward_and_gate(product, *linear_.gating, launch[out], launch[out + 1], Workspace(launch.workspace));
      } else {
        kernels.forward(product, columns(kResidual), columns(kBias), columns(out));
      }
    });
  }

 private:
  enum Argument : uint8_t { kX, kResidual, kBias, kDown, kWeights };

  Matrix spread(const Launch& launch, Matrix ups) const {
    std::array<ThinPart, FusedProductKernels::kMostParts> parts;
    for (size_t i = 0; i < linear_.adapters.size(); ++i) {
      const LowRankWindow& window = linear_.adapters[i];
      parts[i] = {launch[first_up_ + i], window.column, window.down_column, window.scale};
    }
    launch.kernels.of<FusedProductKernels>().spread(std::span(parts).first(linear_.adapters.size()), ups);
    return ups;
  }

  size_t first_up_ = kWeights + linear_.weights.size();
};

class InputGradient final : public FusedOp {
 public:
  explicit InputGradient(const FusedLinear& linear) : FusedOp(linear, linear.weights.cols()) {}

  std::string_view name() const override {
    return linear_.gating ? "input and gating gradient" : "input gradient with lora";
  }

  Cost cost(const TaskShape& task) const override { return cost_of(task, linear_.gating ? 0.4 : 0.1); }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return gating_workspace(task.extent) + linear_.weights.workspace_bytes(task.extent);
  }

  void run(const Launch& launch) const override {
    auto& kernels = launch.kernels.of<FusedProductKernels>();
    const size_t out = kWeights + linear_.weights.size();
    const Workspace rest(launch.workspace.subspan(gating_workspace(launch.batch.extent)));
    linear_.weights.for_each_piece(launch, kWeights, rest, [&](const StoredWeights::Piece& piece) {
      const bool is_first = piece.first_row == 0;
      const FusedProduct product{launch[kOutGradient].columns(piece.first_row, piece.matrix.rows), piece.matrix,
                                 is_first ? launch[kDownGradient] : Matrix{}, is_first ? launch[kDowns] : Matrix{}};
      if (linear_.gating) {
        kernels.backward_through_gating(product, *linear_.gating, launch[out], launch[out + 1],
                                        Workspace(launch.workspace));
      } else {
        kernels.backward(product, is_first ? launch[kAddend] : launch[out], launch[out]);
      }
    });
  }

 private:
  enum Argument : uint8_t { kGateUp, kOutGradient, kAddend, kDownGradient, kDowns, kWeights };
};

}  // namespace

std::shared_ptr<const Op> fused_linear_op(const FusedLinear& linear) { return std::make_shared<Forward>(linear); }

std::shared_ptr<const Op> fused_input_gradient_op(const FusedLinear& linear) {
  return std::make_shared<InputGradient>(linear);
}

}  // namespace spillway::ops
