#include "runtime/cuda/experts/hopper/kernels.cuh"
#include "runtime/cuda/on_stream.h"

namespace spillway {
namespace {

using namespace experts::hopper;

static_assert(ExpertMlpKernels::kGrain == kPanelWidth && ExpertMlpKernels::kPartColumns == kTilePanels * kPanelWidth);

class HopperExpertMlp final : public OnStream<ExpertMlpKernels> {
 public:
  using OnStream::OnStream;

  void widen_and_gate(const Gating& gating, Matrix x, const ExpertSlots& slots, Matrix matrices, Matrix gate_up,
                      Matrix gated, Workspace /*workspace*/) override {
    const int64_t width = gated ? gated.cols : gate_up.cols / 2;
    const Job job = job_of(maps_.of(matrices, kTileRows, 1), x, slots, matrices.rows / (2 * width), width, 2);
    launch<false>(widen_and_gate_kernel, job, GatingJob{{}, gating, gate_up, gated});
  }

  void gate_backward(const Gating& gating, Matrix out_gradient, const ExpertSlots& slots, Matrix matrices,
                     Matrix gate_up, Matrix gated, Matrix parts, Workspace /*workspace*/) override {
    const Job job = job_of(maps_.of(matrices, kDepth, 2), out_gradient, slots, matrices.rows / out_gradient.cols,
                           matrices.cols, kTilePanels);
    launch<false>(gate_backward_kernel, job, GatingJob{maps_.of(gate_up, kTileRows, 1), gating, gate_up, gated, parts});
  }

  void weight_gradient(Matrix tokens, const ExpertSlots& slots, Matrix sorted, bool transposed,
                       const GradientSink& sink, Workspace /*workspace*/) override {
    const int64_t experts = sink.values.rows / (transposed ? sorted.cols : tokens.cols);
    const Job job = job_of(maps_.of(sorted, kDepth, 2), tokens, slots, experts, sorted.cols, kTilePanels);
    launch<true>(transposed ? weight_gradient_kernel<true> : weight_gradient_kernel<false>, job, sink);
  }

 private:
  static Job job_of(const CUtensorMap& right, Matrix tokens, const ExpertSlots& slots, int64_t experts, int64_t width,
                    int panels_a_tile) {
    const bool fits = tokens.type == DType::kBf16 && rows_aligned({tokens}) && tokens.bytes() / 16 <= UINT32_MAX;
    check(fits ? cudaSuccess : cudaErrorInvalidValue, "the experts' products, which take aligned rows of bf16");
    const auto panels = static_cast<int>(width / kPanelWidth);
    return {right,
            tokens,
            slots,
            static_cast<int>(experts),
            static_cast<int>(tokens.cols),
            panels,
            ceil_div(panels, panels_a_tile)};
  }

  template <bool kPaired, class More>
  void launch(void (*kernel)(Job, More), const Job& job, const More& more) const {
    check(launch_blocks(kernel, kPaired, multiprocessors_, Block<kPaired>::kBytes, stream_, job, more),
          "the experts' products");
  }

  int multiprocessors_ = device_attribute(cudaDevAttrMultiProcessorCount);
  TileMaps maps_;
};

}  // namespace

std::unique_ptr<ExpertMlpKernels> ExpertMlpKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<HopperExpertMlp>(context);
}

}  // namespace spillway
