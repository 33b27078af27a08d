#include "runtime/cuda/attention/sinks.h"
#include "runtime/cuda/vectors.cuh"

namespace spillway {
namespace {

constexpr int kLanesAQuery = 8;
constexpr int kQueriesABlock = 32;

// The one that this thread helps with. The last block's spare threads have one without columns.
template <class T>
struct Query {
  __device__ explicit Query(const Attended& attended) {
    const int64_t heads = attended.sinks.cols;
    const int64_t index = int64_t{blockIdx.x} * kQueriesABlock + threadIdx.y;
    const int64_t size = attended.out.cols / heads;
    const bool real = index < attended.out.rows * heads;
    token = real ? index / heads : 0;
    head = index % heads;
    begin = head * size + threadIdx.x * kWide;
    end = real ? (head + 1) * size : 0;
    leads = real && threadIdx.x == 0;
    statistic = attended.statistics + (token / attended.run * heads + head) * attended.run + token % attended.run;
    log_sum = real ? *statistic : 0;
    sink = widen(attended.sinks.row<T>(0)[head]);
  }

  int64_t token, head, begin, end;
  bool leads;
  float* statistic;
  float log_sum, sink;
};

template <class T>
__global__ void add_sinks_kernel(Attended attended) {
  const Query<T> query(attended);
  const float with_sink = fmaxf(query.log_sum, query.sink) + log1pf(expf(-fabsf(query.log_sum - query.sink)));
  const float kept = expf(query.log_sum - with_sink);
  __syncwarp();
  if (query.leads) *query.statistic = with_sink;
  for (int64_t column = query.begin; column < query.end; column += kLanesAQuery * kWide) {
    auto out = Vector<T, kWide>::load(attended.out.row<T>(query.token) + column);
    for (int i = 0; i < kWide; ++i) out.set(i, out[i] * kept);
    out.store(attended.out.row<T>(query.token) + column);
  }
}

template <class T>
__global__ void sink_terms_kernel(Attended attended, Matrix out_gradient, Matrix terms) {
  const Query<T> query(attended);
  float mean = 0;
  for (int64_t column = query.begin; column < query.end; column += kLanesAQuery * kWide) {
    const auto out = Vector<T, kWide>::load(attended.out.row<T>(query.token) + column);
    const auto gradient = Vector<T, kWide>::load(out_gradient.row<T>(query.token) + column);
    for (int i = 0; i < kWide; ++i) mean = fmaf(out[i], gradient[i], mean);
  }
  mean = sum_row(mean);
  if (query.leads) terms.row<float>(query.token)[query.head] = -expf(query.sink - query.log_sum) * mean;
}

template <class... Arguments>
void launch(void (*kernel)(Attended, Arguments...), cudaStream_t stream, const Attended& attended,
            Arguments... arguments) {
  const int64_t blocks = ceil_div<int64_t>(attended.out.rows * attended.sinks.cols, kQueriesABlock);
  kernel<<<blocks, dim3(kLanesAQuery, kQueriesABlock), 0, stream>>>(attended, arguments...);
  check_launch("attention's sinks");
}

}  // namespace

void add_sinks(const Attended& attended, cudaStream_t stream) {
  launch(attended.out.type == DType::kBf16 ? add_sinks_kernel<Bf16> : add_sinks_kernel<Fp16>, stream, attended);
}

void write_sink_terms(const Attended& attended, Matrix out_gradient, Matrix terms, cudaStream_t stream) {
  launch(attended.out.type == DType::kBf16 ? sink_terms_kernel<Bf16> : sink_terms_kernel<Fp16>, stream, attended,
         out_gradient, terms);
}

}  // namespace spillway
