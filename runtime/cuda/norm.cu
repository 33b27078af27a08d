#include <array>

#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/norm.h"

namespace spillway {
namespace {

// A row of threads holds one run in registers, so each element is read once. Short runs share a block.
struct RunGrid {
  RunGrid(const Norm& norm, int elements_a_thread)
      : width(static_cast<int>(norm.weight.cols)),
        pitch(static_cast<int>(norm.pitch)),
        runs_a_row(static_cast<uint32_t>(norm.runs_a_row())),
        runs(static_cast<uint32_t>(norm.x.rows * runs_a_row)) {
    const unsigned needed = ceil_div(width, elements_a_thread);
    while (threads.x < needed) threads.x += threads.x < 32 ? threads.x : 32;
    if (threads.x <= 32) threads.y = 256 / threads.x;
  }

  template <class T>
  __device__ T* packed(const Matrix& matrix, uint32_t run) const {
    return matrix.row<T>(run / runs_a_row) + run % runs_a_row * width;
  }

  template <class T>
  __device__ T* spaced(const Matrix& matrix, uint32_t run) const {
    return matrix.row<T>(run / runs_a_row) + run % runs_a_row * pitch;
  }

  int width, pitch;
  uint32_t runs_a_row, runs;
  dim3 threads{1, 1};
};

// The columns of a run at which a thread's vectors of N start. With pairs to turn, vectors 2i and 2i + 1 are partners.
template <int N, bool kTurns>
struct Columns {
  __device__ int operator()(int vector) const {
    if (!kTurns) return (vector * blockDim.x + threadIdx.x) * N;
    const int first = (vector / 2 * blockDim.x + threadIdx.x) * N;
    return first < pairs ? first + vector % 2 * pairs : 2 * first + vector % 2 * N;
  }

  int pairs;
};

// The elements of a run that one thread holds: kCount vectors of N.
template <class T, int N, int kCount>
struct Share {
  Vector<T, N> vectors[kCount];

  // Zeros beyond `width`.
  template <class Column>
  __device__ static Share load(const T* run, int width, Column column) {
    Share share{};
    for (int v = 0; v < kCount; ++v) {
      if (column(v) < width) share.vectors[v] = Vector<T, N>::load(run + column(v));
    }
    return share;
  }

  template <class Column>
  __device__ void store(T* run, int width, Column column) const {
    for (int v = 0; v < kCount; ++v) {
      if (column(v) < width) vectors[v].store(run + column(v));
    }
  }

  __device__ float operator[](int i) const { return vectors[i / N][i % N]; }
  __device__ void set(int i, float value) { vectors[i / N].set(i % N, value); }
};

__device__ float gain(const Norm& norm, float weight) { return norm.scale * (norm.offset + weight); }

__device__ float inverse_rms(const Norm& norm, float squares) {
  return 1 / sqrtf(squares / static_cast<float>(norm.whole_width) + norm.epsilon);
}

// The rotation of a thread's share. A row of the table is cosines and then sines, so it lies as the pairs do.
template <int N, int kCount, bool kTurns>
struct Turns {
  __device__ Turns(const Norm& norm, uint32_t row, int width, Columns<N, kTurns> column)
      : end(kTurns ? min(width, 2 * column.pairs) : 0),
        table(Share<float, N, kCount>::load(norm.turns.row<float>(row), end, column)) {}

  __device__ void apply(float (&values)[N * kCount], float sign, Columns<N, kTurns> column) const {
#pragma unroll
    for (int v = 0; kTurns && v < kCount; v += 2) {
      if (column(v) >= end) continue;
#pragma unroll
      for (int i = v * N; i < (v + 1) * N; ++i) {
        const float first = values[i];
        const float sine = sign * table[i + N];
        values[i] = first * table[i] - values[i + N] * sine;
        values[i + N] = values[i + N] * table[i] + first * sine;
      }
    }
  }

  int end;
  Share<float, N, kCount> table;
};

template <class T, int N, int kCount, bool kTurns>
__global__ void __launch_bounds__(kTurns ? 256 : 1024) norm_kernel(RunGrid grid, Norm norm, Matrix out, Matrix addend) {
  using Mine = Share<T, N, kCount>;
  const Columns<N, kTurns> columns{static_cast<int>(norm.turns.cols) / 2};
  const uint32_t run = blockIdx.x * blockDim.y + threadIdx.y;
  const int width = run < grid.runs ? grid.width : 0;  // Idle threads stay for the shuffles.
  const Mine x = Mine::load(grid.spaced<T>(norm.x, run), width, columns);
  Mine y = Mine::load(grid.packed<T>(addend, run), addend.data && !kTurns ? width : 0, columns);
  const Mine weight = Mine::load(norm.weight.row<T>(0), norm.weight.data ? width : 0, columns);
  const Turns<N, kCount, kTurns> turns(norm, run / grid.runs_a_row, width, columns);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < N * kCount; ++i) squares += x[i] * x[i];
  squares = sum_row(squares);
  const float inverse = inverse_rms(norm, norm.sums && width > 0 ? norm.sums[2 * run] : squares);
  float values[N * kCount];
#pragma unroll
  for (int i = 0; i < N * kCount; ++i) values[i] = x[i] * inverse * gain(norm, weight[i]) + (kTurns ? -0.0F : y[i]);
  turns.apply(values, 1, columns);
#pragma unroll
  for (int i = 0; i < N * kCount; ++i) y.set(i, values[i]);
  y.store(grid.packed<T>(out, run), width, columns);
}

template <class T, int N, int kCount, bool kTurns>
__global__ void __launch_bounds__(kTurns ? 256 : 1024, kTurns ? 2 : 1)
    norm_backward_kernel(RunGrid grid, Norm norm, NormGradients gradients) {
  using Mine = Share<T, N, kCount>;
  const Columns<N, kTurns> columns{static_cast<int>(norm.turns.cols) / 2};
  const auto lanes = static_cast<uint32_t>(gradients.partials.rows);
  const uint32_t lane = blockIdx.x * blockDim.y + threadIdx.y;
  const auto width_of = [&](uint32_t run) { return lane < lanes && run < grid.runs ? grid.width : 0; };
  const auto load = [&](uint32_t run) {
    const int width = width_of(run);
    return std::array{
        Mine::load(grid.spaced<T>(norm.x, run), width, columns),
        Mine::load(grid.packed<T>(gradients.of_output, run), width, columns),
        Mine::load(grid.spaced<T>(gradients.addend, run), gradients.addend.data && !kTurns ? width : 0, columns)};
  };
  // Few threads are resident with all that turning needs, so each loads its next run while it works on this one.
  constexpr bool kAhead = kTurns;
  const Mine weight = Mine::load(norm.weight.row<T>(0), norm.weight.data ? grid.width : 0, columns);
  Share<float, N, kCount> weight_gradient{};
  std::array<Mine, 3> next;
  if (kAhead) next = load(lane);
  for (uint32_t run = lane; run - lane < grid.runs; run += lanes) {
    const int width = width_of(run);
    auto [x, of_output, dx] = kAhead ? next : load(run);
    const Turns<N, kCount, kTurns> turns(norm, run / grid.runs_a_row, width, columns);
    if (kAhead) next = load(run + lanes);
    float dy[N * kCount];
#pragma unroll
    for (int i = 0; i < N * kCount; ++i) dy[i] = of_output[i];
    turns.apply(dy, -1, columns);
    float2 sums{};
#pragma unroll
    for (int i = 0; i < N * kCount; ++i) {
      sums.x += x[i] * x[i];
      sums.y += dy[i] * gain(norm, weight[i]) * x[i];
    }
    sums = sum_row(sums);
    if (norm.sums && width > 0) sums = {norm.sums[2 * run], norm.sums[2 * run + 1]};
    const float inverse =
        width > 0 ? inverse_rms(norm, sums.x) : 0;  // An idle thread's is infinite where epsilon is 0.
    const float projection = sums.y / static_cast<float>(norm.whole_width) * inverse * inverse;
#pragma unroll
    for (int i = 0; i < N * kCount; ++i) {
      weight_gradient.set(i, weight_gradient[i] + dy[i] * x[i] * (inverse * norm.scale));
      dx.set(i, (kTurns ? -0.0F : dx[i]) + (dy[i] * gain(norm, weight[i]) - x[i] * projection) * inverse);
    }
    dx.store(grid.spaced<T>(gradients.of_input, run), width, columns);
  }
  if (lane < lanes) weight_gradient.store(gradients.partials.row<float>(lane), grid.width, columns);
}

// A block a run.
template <class T>
__global__ void sum_runs_kernel(RunGrid grid, Norm norm, Matrix of_output, float2* out) {
  float2 sums{};
  for (int i = threadIdx.x; i < grid.width; i += blockDim.x) {
    const float x = widen(grid.spaced<T>(norm.x, blockIdx.x)[i]);
    const float weight = norm.weight.data ? widen(norm.weight.row<T>(0)[i]) : 0;
    sums.x += x * x;
    if (of_output.data) sums.y += widen(grid.packed<T>(of_output, blockIdx.x)[i]) * gain(norm, weight) * x;
  }
  sums = sum_row(sums);
  if (threadIdx.x == 0) out[blockIdx.x] = sums;
}

// Calls body.operator()<T, N, kCount, kTurns>() with a share that lets a block's threads hold a run.
template <class Body>
void with_share(const Norm& norm, bool aligned, const Body& body) {
  const int64_t width = norm.weight.cols;
  const bool wide = aligned && (width | norm.pitch | norm.turns.cols / 2) % kWide == 0;
  if (width > (wide ? 32768 : 8192)) check(cudaErrorInvalidValue, "a norm wider than 32,768, or unaligned and 8,192");
  with_type(norm.x.type, [&]<class T>(T) {
    if (norm.turns)
      return wide ? body.template operator()<T, kWide, 2, true>() : body.template operator()<T, 1, 8, true>();
    if (!wide) return body.template operator()<T, 1, 8, false>();
    width <= 8192 ? body.template operator()<T, kWide, 1, false>() : body.template operator()<T, kWide, 4, false>();
  });
}

class CudaNormKernels final : public OnStream<NormKernels> {
 public:
  using OnStream::OnStream;

  void rms_norm(const Norm& norm, Matrix out, Matrix addend) override {
    with_share(norm, rows_aligned({norm.x, norm.weight, out, addend}), [&]<class T, int N, int kCount, bool kTurns>() {
      // Twice the elements a thread keeps enough loads in flight.
      constexpr int kMore = kCount == 1 ? 2 : kCount;
      const RunGrid grid(norm, N * kMore);
      norm_kernel<T, N, kMore, kTurns>
          <<<ceil_div(grid.runs, grid.threads.y), grid.threads, 0, stream_>>>(grid, norm, out, addend);
    });
    check_launch("norm");
  }

  void rms_norm_backward(const Norm& norm, const NormGradients& gradients) override {
    const bool aligned = rows_aligned({norm.x, norm.weight, gradients.of_output, gradients.addend, gradients.of_input});
    with_share(norm, aligned, [&]<class T, int N, int kCount, bool kTurns>() {
      const RunGrid grid(norm, N * kCount);
      const auto blocks = ceil_div(static_cast<uint32_t>(gradients.partials.rows), grid.threads.y);
      norm_backward_kernel<T, N, kCount, kTurns><<<blocks, grid.threads, 0, stream_>>>(grid, norm, gradients);
    });
    check_launch("norm backward");
  }

  void sum_runs(const Norm& norm, Matrix of_output, float* sums) override {
    const RunGrid grid(norm, kWide);
    with_type(norm.x.type, [&]<class T>(T) {
      sum_runs_kernel<T><<<grid.runs, 256, 0, stream_>>>(grid, norm, of_output, reinterpret_cast<float2*>(sums));
    });
    check_launch("a norm's sums");
  }
};

}  // namespace

std::unique_ptr<NormKernels> NormKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaNormKernels>(context);
}

}  // namespace spillway
