#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/dropout.h"

namespace spillway {
namespace {

template <class T, int N>
__global__ void dropout_kernel(RowGrid grid, Matrix x, Dropout dropout, Matrix addend, Matrix out) {
  if (grid.outside()) return;
  const int64_t column = grid.vector() * N;
  const auto values = Vector<T, N>::load(x.row<T>(grid.row()) + column);
  Vector<T, N> result{};
  if (addend.data) result = Vector<T, N>::load(addend.row<T>(grid.row()) + column);
  const RandomKey key = dropout.row_key(grid.row());
  for (int i = 0; i < N; ++i) result.set(i, values[i] * dropout.factor(key, column + i) + result[i]);
  result.store(out.row<T>(grid.row()) + column);
}

class CudaDropoutKernels final : public OnStream<DropoutKernels> {
 public:
  using OnStream::OnStream;

  void dropout(Matrix x, const Dropout& dropout, Matrix addend, Matrix out) override {
    with_vectors(x.type, x.cols % kWide == 0 && rows_aligned({x, addend, out}), [&]<class T, int N>() {
      const RowGrid grid(x.rows, x.cols, N);
      dropout_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, x, dropout, addend, out);
    });
    check_launch("dropout");
  }
};

}  // namespace

std::unique_ptr<DropoutKernels> DropoutKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaDropoutKernels>(context);
}

}  // namespace spillway
