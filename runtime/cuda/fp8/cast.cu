#include <algorithm>
#include <map>

#include "runtime/cuda/fp8/norm.cuh"
#include "runtime/cuda/fp8/slots.cuh"
#include "runtime/cuda/on_stream.h"

namespace spillway {
namespace {

using namespace fp8;

constexpr int kSites = 1 << 16;

// What casts keep on the device.
struct Ledger {
  Tally own, remade;
  int guesses[kSites];
};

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

  void cast_glu(const Gating& gating, Matrix gate_up, Matrix out, const Fp8Cast& to) override {
    require_castable({gate_up, out});
    launch_maker<Fp8Format::kE4m3>(Glu{gating, gate_up, out}, gate_up.rows, gate_up.cols / 2, out, to);
  }

  void cast_glu_backward(const Gating& gating, Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient, Matrix out,
                         const Fp8Cast& to, const Fp8Cast& remade) override {
    require_castable({gate_up, out_gradient, gate_up_gradient, out});
    const GluGradient source{gating, gate_up, out_gradient, gate_up_gradient, out};
    launch_gradient(source, Glu{gating, gate_up}, to, remade);
  }

  void cast_dispatched(Matrix x, const Slots& slots, Matrix sorted, const Fp8Cast& to) override {
    require_castable({x, sorted});
    const Dispatched source{x, slots, sorted};
    const int64_t rows = x.rows * slots.top_k;
    if (to.format() == Fp8Format::kE4m3) return launch_maker<Fp8Format::kE4m3>(source, rows, x.cols, sorted, to);
    launch_maker<Fp8Format::kE5m2>(source, rows, x.cols, sorted, to);
  }

  void cast_weighted_glu(const Gating& gating, Matrix gate_up, const Slots& slots, Matrix out,
                         const Fp8Cast& to) override {
    require_castable({gate_up, out});
    launch_maker<Fp8Format::kE4m3>(WeightedGlu{{gating, gate_up, out}, slots}, gate_up.rows, gate_up.cols / 2, out, to);
  }

  void cast_weighted_glu_backward(const Gating& gating, Matrix gate_up, const Slots& slots, Matrix out_gradient,
                                  Matrix gate_up_gradient, Matrix out, Matrix parts, const Fp8Cast& to,
                                  const Fp8Cast& remade) override {
    require_castable({gate_up, out_gradient, gate_up_gradient, out});
    const WeightedGluGradient source{{gating, gate_up, out_gradient, gate_up_gradient, out}, slots, parts};
    launch_gradient(source, WeightedGlu{{gating, gate_up}, slots}, to, remade);
  }

  void cast_norm(const Norm& norm, Matrix out, const Fp8Cast& to, float* inverses) override {
    require_castable({norm.x, norm.weight, out});
    const Normed source{norm, out, inverses};
    const auto blocks = static_cast<int>(std::min<int64_t>(norm.x.rows, multiprocessors_ * kNormBlocksAtOnce));
    const auto by_rows = [&](bool again) {
      norm_rows_kernel<<<blocks, kThreads, 0, stream_>>>(source, job_of(norm.x.rows, norm.x.cols, to, again));
      check_launch("a norm in fp8");
    };
    by_rows(false);
    if (to.transposed) {
      for (const bool again : {false, true}) launch<Fp8Format::kE4m3>(source, norm.x.rows, norm.x.cols, to, again);
    } else if (to.straight) {
      by_rows(true);
    }
  }

 private:
  Job job_of(int64_t rows, int64_t cols, const Fp8Cast& to, bool again) {
    const int site = sites_.try_emplace(to.site, static_cast<int>(sites_.size() % kSites)).first->second;
    return {to, static_cast<int>(rows), static_cast<int>(cols), &ledger_->own, &ledger_->guesses[site], again};
  }

  template <Fp8Format kFormat, class Source>
  void launch_maker(const Source& source, int64_t rows, int64_t cols, Matrix wide, const Fp8Cast& to) {
    launch<kFormat>(source, rows, cols, to, false);
    launch_again<kFormat>(source, rows, cols, wide, to);
  }

  // The second pass reads the wide result if there is one, since that may have taken the inputs' place.
  template <Fp8Format kFormat, class Source>
  void launch_again(const Source& source, int64_t rows, int64_t cols, Matrix wide, const Fp8Cast& to) {
    wide ? launch<kFormat>(Stored{wide}, wide.rows, wide.cols, to, true)
         : launch<kFormat>(source, rows, cols, to, true);
  }

  // Each of the two casts has a second pass of its own, so a wrong guess repeats only that one.
  template <class Gradient, class Forward>
  void launch_gradient(const Gradient& source, const Forward& forward, const Fp8Cast& to, const Fp8Cast& remade) {
    const int64_t rows = source.gate_up.rows;
    const int64_t cols = source.out_gradient.cols;
    if (!remade.transposed) return launch_maker<Fp8Format::kE5m2>(source, rows, cols, source.gate_up_gradient, to);
    Job of_remade = job_of(rows, cols, remade, false);
    of_remade.tally = &ledger_->remade;
    launch<Fp8Format::kE5m2>(Remaking<Gradient>{source, of_remade}, rows, cols, to, false);
    launch_again<Fp8Format::kE5m2>(source, rows, cols, source.gate_up_gradient, to);
    of_remade.again = true;
    launch<Fp8Format::kE4m3>(forward, of_remade);
  }

  void launch_stored(Matrix x, const Fp8Cast& to, bool again) {
    if (to.format() == Fp8Format::kE4m3) return launch<Fp8Format::kE4m3>(Stored{x}, x.rows, x.cols, to, again);
    launch<Fp8Format::kE5m2>(Stored{x}, x.rows, x.cols, to, again);
  }

  template <Fp8Format kFormat, class Source>
  void launch(const Source& source, int64_t rows, int64_t cols, const Fp8Cast& to, bool again) {
    launch<kFormat>(source, job_of(rows, cols, to, again));
  }

  template <Fp8Format kFormat, class Source>
  void launch(const Source& source, const Job& job) const {
    const int64_t tiles = transposed_width(job.rows, job.to.runs) / kSide * ceil_div(job.cols, kSide);
    const auto blocks = static_cast<int>(std::clamp<int64_t>(tiles, 1, multiprocessors_ * Source::kBlocksAtOnce));
    const auto kernel = cast_kernel<kFormat, Source>;
    if (kRemakes<Source>) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes<Source>),
            "shared memory for a cast to fp8");
    }
    kernel<<<blocks, kThreads, kSharedBytes<Source>, stream_>>>(source, job);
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
