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

// The elements of a run that one thread holds: kCount vectors of N.
template <class T, int N, int kCount>
struct Share {
  Vector<T, N> vectors[kCount];

  __device__ static int column(int vector) { return (vector * blockDim.x + threadIdx.x) * N; }

  // Zeros beyond `width`.
  __device__ static Share load(const T* run, int width) {
    Share share{};
    for (int v = 0; v < kCount; ++v) {
      if (column(v) < width) share.vectors[v] = Vector<T, N>::load(run + column(v));
    }
    return share;
  }

  __device__ void store(T* run, int width) const {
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

template <class T, int N, int kCount>
__global__ void __launch_bounds__(1024) norm_kernel(RunGrid grid, Norm norm, Matrix out, Matrix addend) {
  using Mine = Share<T, N, kCount>;
  const uint32_t run = blockIdx.x * blockDim.y + threadIdx.y;
  const int width = run < grid.runs ? grid.width : 0;  // Idle threads stay for the shuffles.
  const Mine x = Mine::load(grid.spaced<T>(norm.x, run), width);
  Mine y = Mine::load(grid.packed<T>(addend, run), addend.data ? width : 0);
  const Mine weight = Mine::load(norm.weight.row<T>(0), norm.weight.data ? width : 0);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < N * kCount; ++i) squares += x[i] * x[i];
  squares = sum_row(squares);
  const float inverse = inverse_rms(norm, norm.sums && width > 0 ? norm.sums[2 * run] : squares);
#pragma unroll
  for (int i = 0; i < N * kCount; ++i) y.set(i, x[i] * inverse * gain(norm, weight[i]) + y[i]);
  y.store(grid.packed<T>(out, run), width);
}

template <class T, int N, int kCount>
__global__ void __launch_bounds__(1024) norm_backward_kernel(RunGrid grid, Norm norm, NormGradients gradients) {
  using Mine = Share<T, N, kCount>;
  const auto lanes = static_cast<uint32_t>(gradients.partials.rows);
  const uint32_t lane = blockIdx.x * blockDim.y + threadIdx.y;
  const Mine weight = Mine::load(norm.weight.row<T>(0), norm.weight.data ? grid.width : 0);
  Share<float, N, kCount> weight_gradient{};
  for (uint32_t run = lane; run - lane < grid.runs; run += lanes) {
    const int width = lane < lanes && run < grid.runs ? grid.width : 0;
    const Mine x = Mine::load(grid.spaced<T>(norm.x, run), width);
    const Mine dy = Mine::load(grid.packed<T>(gradients.of_output, run), width);
    Mine dx = Mine::load(grid.spaced<T>(gradients.addend, run), gradients.addend.data ? width : 0);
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
      dx.set(i, dx[i] + (dy[i] * gain(norm, weight[i]) - x[i] * projection) * inverse);
    }
    dx.store(grid.spaced<T>(gradients.of_input, run), width);
  }
  if (lane < lanes) weight_gradient.store(gradients.partials.row<float>(lane), grid.width);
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

// Calls body.operator()<T, N, kCount>() with a share that lets at most 1,024 threads hold a run.
template <class Body>
void with_share(const Norm& norm, bool aligned, const Body& body) {
  const int64_t width = norm.weight.cols;
  const bool wide = aligned && (width | norm.pitch) % kWide == 0;
  if (width > (wide ? 32768 : 8192)) check(cudaErrorInvalidValue, "a norm wider than 32,768, or unaligned and 8,192");
  with_type(norm.x.type, [&]<class T>(T) {
    if (!wide) {
      body.template operator()<T, 1, 8>();
    } else if (width <= 8192) {
      body.template operator()<T, kWide, 1>();
    } else {
      body.template operator()<T, kWide, 4>();
    }
  });
}

class CudaNormKernels final : public OnStream<NormKernels> {
 public:
  using OnStream::OnStream;

  void rms_norm(const Norm& norm, Matrix out, Matrix addend) override {
    with_share(norm, rows_aligned({norm.x, norm.weight, out, addend}), [&]<class T, int N, int kCount>() {
      // Twice the elements a thread keeps enough loads in flight.
      constexpr int kMore = kCount == 1 ? 2 : kCount;
      const RunGrid grid(norm, N * kMore);
      norm_kernel<T, N, kMore>
          <<<ceil_div(grid.runs, grid.threads.y), grid.threads, 0, stream_>>>(grid, norm, out, addend);
    });
    check_launch("norm");
  }

  void rms_norm_backward(const Norm& norm, const NormGradients& gradients) override {
    const bool aligned = rows_aligned({norm.x, norm.weight, gradients.of_output, gradients.addend, gradients.of_input});
    with_share(norm, aligned, [&]<class T, int N, int kCount>() {
      const RunGrid grid(norm, N * kCount);
      const auto blocks = ceil_div(static_cast<uint32_t>(gradients.partials.rows), grid.threads.y);
      norm_backward_kernel<T, N, kCount><<<blocks, grid.threads, 0, stream_>>>(grid, norm, gradients);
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
