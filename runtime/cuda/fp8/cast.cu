#include <algorithm>
#include <map>

#include "runtime/cuda/fp8/sources.cuh"
#include "runtime/cuda/on_stream.h"

namespace spillway {
namespace {

using namespace fp8;

void require_castable(std::initializer_list<Matrix> matrices) {
  const auto fits = [](const Matrix& matrix) { return !matrix || matrix.type == DType::kBf16; };
  const bool castable = rows_aligned(matrices) && std::ranges::all_of(matrices, fits);
  check(castable ? cudaSuccess : cudaErrorInvalidValue, "a cast to fp8, which takes aligned rows of bf16");
}

class CudaFp8CastKernels final : public OnStream<Fp8CastKernels> {
 public:
  explicit CudaFp8CastKernels(const KernelContext& context) : OnStream(context) {
    void* ledger = nullptr;
    check(cudaMalloc(&ledger, sizeof(Ledger)), "allocating the scales of fp8 casts");
    ledger_.reset(static_cast<Ledger*>(ledger));
    check(cudaMemsetAsync(ledger, 0, sizeof(Ledger), stream_), "cudaMemsetAsync");
  }

  void cast(Matrix x, const Fp8Cast& to) override {
    require_castable({x});
    for (const bool again : {false, true}) launch_stored(x, to, again);
  }

  void cast_decoded(Matrix x, int64_t first, const Fp8Cast& to) override {
    require_castable({x});
    for (const bool again : {false, true}) launch<Fp8Format::kE4m3>(Decoded{x, first}, x.rows, x.cols, to, again);
  }

  // A second pass reads the wide result if there is one, since that may have taken the inputs' place.
  void cast_glu(const Gating& gating, Matrix gate_up, Matrix out, const Fp8Cast& to) override {
    require_castable({gate_up, out});
    const Glu source{gating, gate_up, out};
    launch<Fp8Format::kE4m3>(source, gate_up.rows, gate_up.cols / 2, to, false);
    if (out) return launch_stored(out, to, true);
    launch<Fp8Format::kE4m3>(source, gate_up.rows, gate_up.cols / 2, to, true);
  }

  void cast_glu_backward(const Gating& gating, Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient, Matrix out,
                         const Fp8Cast& to) override {
    require_castable({gate_up, out_gradient, gate_up_gradient, out});
    const GluGradient source{gating, gate_up, out_gradient, gate_up_gradient, out};
    launch<Fp8Format::kE5m2>(source, gate_up.rows, out_gradient.cols, to, false);
    if (gate_up_gradient) return launch_stored(gate_up_gradient, to, true);
    launch<Fp8Format::kE5m2>(source, gate_up.rows, out_gradient.cols, to, true);
  }

 private:
  void launch_stored(Matrix x, const Fp8Cast& to, bool again) {
    if (to.format() == Fp8Format::kE4m3) return launch<Fp8Format::kE4m3>(Stored{x}, x.rows, x.cols, to, again);
    launch<Fp8Format::kE5m2>(Stored{x}, x.rows, x.cols, to, again);
  }

  template <Fp8Format kFormat, class Source>
  void launch(const Source& source, int64_t rows, int64_t cols, const Fp8Cast& to, bool again) {
    const int site = sites_.try_emplace(to.site, static_cast<int>(sites_.size() % kSites)).first->second;
    const int64_t tiles = transposed_width(rows, to.runs) / kSide * ceil_div<int64_t>(cols, kSide);
    const auto blocks = static_cast<int>(std::clamp<int64_t>(tiles, 1, multiprocessors_ * Source::kBlocksAtOnce));
    cast_kernel<kFormat><<<blocks, kThreads, 0, stream_>>>(
        source, Job{to, static_cast<int>(rows), static_cast<int>(cols), ledger_.get(), site, again});
    check_launch("a cast to fp8");
  }

  int multiprocessors_ = device_attribute(cudaDevAttrMultiProcessorCount);
  Owned<Ledger*, cudaFree> ledger_;
  std::map<Fp8Cast::Site, int> sites_;
};

}  // namespace

std::unique_ptr<Fp8CastKernels> Fp8CastKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaFp8CastKernels>(context);
}

}  // namespace spillway
