#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/norm.h"

namespace spillway {
namespace {

// A row of threads holds one run in registers, so each element is read once. Short runs share a block.
struct RunGrid {
  RunGrid(const Norm& norm, int elements_a_thread)
      : width(static_cast<int>(norm.weight.cols)),
        runs_a_row(static_cast<uint32_t>(norm.x.cols / width)),
        runs(static_cast<uint32_t>(norm.x.rows * runs_a_row)) {
    const unsigned needed = ceil_div(width, elements_a_thread);
    while (threads.x < needed) threads.x += threads.x < 32 ? threads.x : 32;
    if (threads.x <= 32) threads.y = 256 / threads.x;
  }

  template <class T>
  __device__ T* run_of(const Matrix& matrix, uint32_t run) const {
    return matrix.row<T>(run / runs_a_row) + run % runs_a_row * width;
  }

  int width;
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

template <class T, int N, int kCount>
__device__ float inverse_rms(const Share<T, N, kCount>& x, int width, float epsilon) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < N * kCount; ++i) squares += x[i] * x[i];
  return 1 / sqrtf(sum_row(squares) / static_cast<float>(width) + epsilon);
}

template <class T, int N, int kCount>
__global__ void __launch_bounds__(1024) norm_kernel(RunGrid grid, Norm norm, Matrix out) {
  using Mine = Share<T, N, kCount>;
  const uint32_t run = blockIdx.x * blockDim.y + threadIdx.y;
  const int width = run < grid.runs ? grid.width : 0;  // Idle threads stay for the shuffles.
  Mine x = Mine::load(grid.run_of<T>(norm.x, run), width);
  const Mine weight = Mine::load(norm.weight.row<T>(0), width);
  const float scale = inverse_rms(x, grid.width, norm.epsilon);
#pragma unroll
  for (int i = 0; i < N * kCount; ++i) x.set(i, x[i] * scale * weight[i]);
  x.store(grid.run_of<T>(out, run), width);
}

template <class T, int N, int kCount>
__global__ void __launch_bounds__(1024) norm_backward_kernel(RunGrid grid, Norm norm, NormGradients gradients) {
  using Mine = Share<T, N, kCount>;
  const auto lanes = static_cast<uint32_t>(gradients.partials.rows);
  const uint32_t lane = blockIdx.x * blockDim.y + threadIdx.y;
  const Mine weight = Mine::load(norm.weight.row<T>(0), grid.width);
  Share<float, N, kCount> weight_gradient{};
  for (uint32_t run = lane; run - lane < grid.runs; run += lanes) {
    const int width = lane < lanes && run < grid.runs ? grid.width : 0;
    const Mine x = Mine::load(grid.run_of<T>(norm.x, run), width);
    const Mine dy = Mine::load(grid.run_of<T>(gradients.of_output, run), width);
    Mine dx = Mine::load(grid.run_of<T>(gradients.addend, run), gradients.addend.data ? width : 0);
    float2 sums{};
#pragma unroll
    for (int i = 0; i < N * kCount; ++i) {
      sums.x += x[i] * x[i];
      sums.y += dy[i] * weight[i] * x[i];
    }
    const auto [squares, along] = sum_row(sums);
    const float inverse = 1 / sqrtf(squares / static_cast<float>(grid.width) + norm.epsilon);
    const float scale = width > 0 ? inverse : 0;  // An idle thread's is infinite where epsilon is 0.
    const float projection = along / static_cast<float>(grid.width) * scale * scale;
#pragma unroll
    for (int i = 0; i < N * kCount; ++i) {
      weight_gradient.set(i, weight_gradient[i] + dy[i] * x[i] * scale);
      dx.set(i, dx[i] + (dy[i] * weight[i] - x[i] * projection) * scale);
    }
    dx.store(grid.run_of<T>(gradients.of_input, run), width);
  }
  if (lane < lanes) weight_gradient.store(gradients.partials.row<float>(lane), grid.width);
}

// Calls body.operator()<T, N, kCount>() with a share that lets at most 1,024 threads hold a run.
template <class Body>
void with_share(const Norm& norm, bool aligned, const Body& body) {
  const int64_t width = norm.weight.cols;
  const bool wide = aligned && width % kWide == 0;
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

  void rms_norm(const Norm& norm, Matrix out) override {
    with_share(norm, rows_aligned({norm.x, norm.weight, out}), [&]<class T, int N, int kCount>() {
      // Twice the elements a thread keeps enough loads in flight.
      constexpr int kMore = kCount == 1 ? 2 : kCount;
      const RunGrid grid(norm, N * kMore);
      norm_kernel<T, N, kMore><<<ceil_div(grid.runs, grid.threads.y), grid.threads, 0, stream_>>>(grid, norm, out);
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
};

}  // namespace

std::unique_ptr<NormKernels> NormKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaNormKernels>(context);
}

}  // namespace spillway
