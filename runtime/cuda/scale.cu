#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/scale.h"

namespace spillway {
namespace {

template <class T, int N>
__global__ void scale_kernel(RowGrid grid, Matrix x, float factor, Matrix out) {
  if (grid.outside()) return;
  const int64_t column = grid.vector() * N;
  auto values = Vector<T, N>::load(x.row<T>(grid.row()) + column);
  for (int i = 0; i < N; ++i) values.set(i, factor * values[i]);
  values.store(out.row<T>(grid.row()) + column);
}

class CudaScaleKernels final : public OnStream<ScaleKernels> {
 public:
  using OnStream::OnStream;

  void scale(Matrix x, float factor, Matrix out) override {
    with_vectors(x.type, x.cols % kWide == 0 && rows_aligned({x, out}), [&]<class T, int N>() {
      const RowGrid grid(x.rows, x.cols, N);
      scale_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, x, factor, out);
    });
    check_launch("scale");
  }
};

}  // namespace

std::unique_ptr<ScaleKernels> ScaleKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaScaleKernels>(context);
}

}  // namespace spillway
