#include <algorithm>

#include "runtime/cuda/fused/hopper/endings.cuh"
#include "runtime/cuda/fused/hopper/kernel.cuh"
#include "runtime/cuda/on_stream.h"
#include "runtime/kernels/fused_products.h"

namespace spillway {
namespace {

using namespace fused;

static_assert(FusedProductKernels::kGrain == kPanelWidth && FusedProductKernels::kThinGrain == kWide);

struct ThinParts {
  ThinPart at[FusedProductKernels::kMostParts];
};

__global__ void spread_kernel(ThinParts parts, Matrix out) {
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t row = index / static_cast<uint32_t>(out.cols);
  const uint32_t column = index % static_cast<uint32_t>(out.cols);
  if (row >= out.rows) return;
  float value = 0;
#pragma unroll
  for (const ThinPart& part : parts.at) value += part.at<Bf16>(row, column);
  out.row<Bf16>(row)[column] = narrow<Bf16>(value);
}

class HopperFusedProducts final : public OnStream<FusedProductKernels> {
 public:
  using OnStream::OnStream;

  void spread(std::span<const ThinPart> parts, Matrix out) override {
    constexpr int kThreads = 256;
    ThinParts all;
    std::ranges::copy(parts, all.at);
    spread_kernel<<<ceil_div<int64_t>(out.rows * out.cols, kThreads), kThreads, 0, stream_>>>(all, out);
    check_launch("spreading adapters");
  }

  void forward(const FusedProduct& product, Matrix addend, Matrix bias, Matrix out) override {
    if (bias) addend = {bias.data, bias.type, out.rows, out.cols, 0};
    launch<false>(product, out.cols, Store{addend, out}, {addend, out});
  }

  void forward_and_gate(const FusedProduct& product, const Gating& gating, Matrix gate_up, Matrix gated,
                        Workspace /*workspace*/) override {
    const auto width = static_cast<int>(product.weight.rows / 2);
    launch<false>(product, width, Gate{{gating, gate_up, gated, width}}, {gate_up, gated});
  }

  void backward(const FusedProduct& product, Matrix addend, Matrix out) override {
    launch<true>(product, out.cols, Store{addend, out}, {addend, out});
  }

  void backward_through_gating(const FusedProduct& product, const Gating& gating, Matrix gate_up, Matrix gated,
                               Workspace /*workspace*/) override {
    const auto width = static_cast<int>(product.weight.cols);
    launch<true>(product, width, GateGradient{{gating, gate_up, gated, width}}, {gate_up, gated});
  }

 private:
  template <bool kRightDown, class Ending>
  void launch(const FusedProduct& product, int64_t cols, const Ending& ending,
              std::initializer_list<Matrix> of_ending) const {
    if (product.x.rows == 0) return;
    const bool fits = product.x.type == DType::kBf16 && rows_aligned(of_ending) &&
                      rows_aligned({product.x, product.weight, product.thin, product.thin_weight});
    check(fits ? cudaSuccess : cudaErrorInvalidValue, "a fused product, which takes aligned rows of bf16");
    const auto term = [&](const Matrix& left, const Matrix& right) {
      return Term{maps_.of_any_width(left, kTileRows),
                  kRightDown ? maps_.of(right, kDepth, 2) : maps_.of_any_width(right, kTileRows)};
    };
    const Job job{product.thin ? term(product.thin, product.thin_weight) : Term{},
                  term(product.x, product.weight),
                  product.thin ? static_cast<int>(product.thin.cols) : 0,
                  static_cast<int>(product.x.cols / kDepth),
                  static_cast<int>(product.x.rows),
                  static_cast<int>(cols)};
    check(launch_blocks(product_kernel<kRightDown, Ending>, true, multiprocessors_, kSharedBytes, stream_, job, ending),
          "a fused product");
  }

  int multiprocessors_ = device_attribute(cudaDevAttrMultiProcessorCount);
  TileMaps maps_;
};

}  // namespace

std::unique_ptr<FusedProductKernels> FusedProductKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<HopperFusedProducts>(context);
}

}  // namespace spillway
