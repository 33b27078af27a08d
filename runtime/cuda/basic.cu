#include "runtime/cuda/copy_rows.h"
#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/basic.h"

namespace spillway {
namespace {

template <class From, class To, int N>
__global__ void copy_kernel(RowGrid grid, Matrix from, const int32_t* rows, Matrix to) {
  if (grid.outside()) return;
  const int64_t row = rows ? rows[grid.row()] : grid.row();
  const auto in = row < 0 ? Vector<From, N>{} : Vector<From, N>::load(from.row<From>(row) + grid.vector() * N);
  Vector<To, N> out;
  for (int i = 0; i < N; ++i) out.set(i, in[i]);
  out.store(to.row<To>(grid.row()) + grid.vector() * N);
}

template <class T, int N>
__global__ void add_kernel(RowGrid grid, Matrix a, Matrix b, Matrix out) {
  if (grid.outside()) return;
  const int64_t column = grid.vector() * N;
  auto sum = Vector<T, N>::load(a.row<T>(grid.row()) + column);
  const auto term = Vector<T, N>::load(b.row<T>(grid.row()) + column);
  for (int i = 0; i < N; ++i) sum.set(i, sum[i] + term[i]);
  sum.store(out.row<T>(grid.row()) + column);
}

class CudaBasicKernels final : public OnStream<BasicKernels> {
 public:
  using OnStream::OnStream;

  void fill(std::byte* data, int64_t bytes, uint8_t value) override {
    check(cudaMemsetAsync(data, value, bytes, stream_), "cudaMemsetAsync");
  }

  void copy(Matrix from, Matrix to) override { copy_rows(from, nullptr, to, stream_); }

  void add(Matrix a, Matrix b, Matrix out) override {
    with_vectors(out.type, out.cols % kWide == 0 && rows_aligned({a, b, out}), [&]<class T, int N>() {
      const RowGrid grid(out.rows, out.cols, N);
      add_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, a, b, out);
    });
    check_launch("add");
  }
};

}  // namespace

void copy_rows(Matrix from, const int32_t* rows, Matrix to, cudaStream_t stream) {
  with_vectors(to.type, to.cols % kWide == 0 && rows_aligned({from, to}), [&]<class To, int N>() {
    const RowGrid grid(to.rows, to.cols, N);
    with_type(from.type, [&]<class From>(From) {
      copy_kernel<From, To, N><<<grid.blocks, grid.threads, 0, stream>>>(grid, from, rows, to);
    });
  });
  check_launch("copy");
}

std::unique_ptr<BasicKernels> BasicKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaBasicKernels>(context);
}

}  // namespace spillway
