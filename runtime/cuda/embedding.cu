#include "runtime/cuda/copy_rows.h"
#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/embedding.h"

namespace spillway {
namespace {

constexpr int kThreads = 512;

template <class T, class G>
__global__ void sum_by_position_kernel(RowGrid grid, Matrix x, RowStarts rows, GradientSink sink) {
  if (grid.outside()) return;
  const int64_t position = grid.row();
  float sum = 0;
  for (int64_t row = 0; row < rows.rows; ++row) {
    const int64_t token = rows.starts[row] + position;
    if (token < rows.starts[row + 1]) sum += widen(x.row<T>(token)[grid.vector()]);
  }
  G& out = sink.values.row<G>(position)[grid.vector()];
  const auto counter = static_cast<uint32_t>(position * x.cols + grid.vector());
  out = sink.accumulate ? narrow_randomly<G>(widen(out) + sum, sink.key.bits(counter)) : narrow<G>(sum);
}

__global__ void localize_kernel(const int32_t* ids, int64_t tokens, int32_t first, int32_t count, int32_t* out) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < tokens) out[i] = ids[i] >= first && ids[i] - first < count ? ids[i] - first : -1;
}

// The first token of each id sums for all of them, so no two threads share a result and the order is fixed.
template <class T, class G, int N>
__global__ void embed_backward_kernel(RowGrid grid, const int32_t* ids, const int32_t* order, Matrix out_gradient,
                                      int32_t padding_id, GradientSink sink) {
  const int64_t first = grid.row();
  const int32_t id = ids[order[first]];
  if (grid.outside() || id < 0 || id == padding_id || (first > 0 && ids[order[first - 1]] == id)) return;
  const int64_t column = grid.vector() * N;
  float sums[N] = {};
  for (int64_t use = first; use < out_gradient.rows && ids[order[use]] == id; ++use) {
    const auto term = Vector<T, N>::load(out_gradient.row<T>(order[use]) + column);
    for (int i = 0; i < N; ++i) sums[i] += term[i];
  }
  auto total = Vector<G, N>::load(sink.values.row<G>(id) + column);
  const auto counter = static_cast<uint32_t>(id * out_gradient.cols + column);
  for (int i = 0; i < N; ++i) total.at[i] = narrow_randomly<G>(total[i] + sums[i], sink.key.bits(counter + i));
  total.store(sink.values.row<G>(id) + column);
}

class CudaEmbeddingKernels final : public OnStream<EmbeddingKernels> {
 public:
  using OnStream::OnStream;

  void embed(const int32_t* ids, Matrix table, Matrix out) override { copy_rows(table, ids, out, stream_); }

  void embed_backward(const int32_t* ids, const int32_t* order, Matrix out_gradient, int32_t padding_id,
                      const GradientSink& sink) override {
    with_vectors(out_gradient.type, rows_aligned({out_gradient, sink.values}), [&]<class T, int N>() {
      const RowGrid grid(out_gradient.rows, out_gradient.cols, N);
      with_type(sink.values.type, [&]<class G>(G) {
        embed_backward_kernel<T, G, N>
            <<<grid.blocks, grid.threads, 0, stream_>>>(grid, ids, order, out_gradient, padding_id, sink);
      });
    });
    check_launch("embedding backward");
  }

  void localize_ids(const int32_t* ids, int64_t tokens, int32_t first, int32_t count, int32_t* out) override {
    localize_kernel<<<ceil_div<int64_t>(tokens, kThreads), kThreads, 0, stream_>>>(ids, tokens, first, count, out);
    check_launch("localizing ids");
  }

  void sum_by_position(Matrix x, const RowStarts& rows, const GradientSink& sink) override {
    const RowGrid grid(sink.values.rows, x.cols, 1);
    with_type(x.type, [&]<class T>(T) {
      with_type(sink.values.type, [&]<class G>(G) {
        sum_by_position_kernel<T, G><<<grid.blocks, grid.threads, 0, stream_>>>(grid, x, rows, sink);
      });
    });
    check_launch("sum by position");
  }
};

}  // namespace

std::unique_ptr<EmbeddingKernels> EmbeddingKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaEmbeddingKernels>(context);
}

}  // namespace spillway
