#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/scale.h"

namespace spillway {
namespace {

template <class T, int N>
__global__ void scale_kernel(RowGrid grid, Scaling s) {
  if (grid.outside()) return;
  const uint32_t run = grid.vector() * N / static_cast<uint32_t>(s.run);
  const int64_t within = grid.vector() * N - run * s.run;
  const int64_t to = run * s.out_pitch + within;
  const float factor = s.scalar.data ? s.factor * widen(*s.scalar.row<T>(0)) : s.factor;
  const auto x = Vector<T, N>::load(s.x.row<T>(grid.row()) + run * s.x_pitch + within);
  Vector<T, N> sum{};
  if (s.addend.data) sum = Vector<T, N>::load(s.addend.row<T>(grid.row()) + to);
  for (int i = 0; i < N; ++i) sum.set(i, factor * x[i] + sum[i]);
  sum.store(s.out.row<T>(grid.row()) + to);
}

class CudaScaleKernels final : public OnStream<ScaleKernels> {
 public:
  using OnStream::OnStream;

  void scale(const Scaling& s) override {
    const bool wide = (s.run | s.x_pitch | s.out_pitch) % kWide == 0 && rows_aligned({s.x, s.out, s.addend});
    with_vectors(s.x.type, wide, [&]<class T, int N>() {
      const RowGrid grid(s.x.rows, s.run * s.runs, N);
      scale_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, s);
    });
    check_launch("scale");
  }
};

}  // namespace

std::unique_ptr<ScaleKernels> ScaleKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaScaleKernels>(context);
}

}  // namespace spillway
