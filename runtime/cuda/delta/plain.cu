#include "runtime/cuda/check.h"
#include "runtime/kernels/delta_plain.h"

namespace spillway {
namespace {

constexpr int kThreads = 256;

struct Block {
  static constexpr bool kRunsAlongColumns = true;

  // The shared code is compiled for the host too, where nothing calls this.
  template <class Index, class Body>
  static SPILLWAY_INLINE void each([[maybe_unused]] Index count, [[maybe_unused]] const Body& body) {
#ifdef __CUDA_ARCH__
    for (Index i = threadIdx.x; i < count; i += kThreads) body(i);
    __syncthreads();
#endif
  }
};

template <class T, class Work>
__global__ void plain_delta_items_kernel(int64_t count, const __grid_constant__ Work work) {
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item < count) work.template run<T>(item);
}

template <class T, class Work>
__global__ void __launch_bounds__(kThreads) plain_delta_teams_kernel(const __grid_constant__ Work work) {
  work.template run<T, Block>(static_cast<int>(blockIdx.x));
}

struct CudaRunner {
  template <class Work>
  void items(DType type, int64_t count, const Work& work) const {
    with_type(type, [&]<class T>(T) {
      plain_delta_items_kernel<T><<<ceil_div<int64_t>(count, kThreads), kThreads, 0, stream>>>(count, work);
    });
    check_launch("plain DeltaNet");
  }

  template <class Work>
  void teams(DType type, int64_t count, const Work& work) const {
    with_type(type, [&]<class T>(T) { plain_delta_teams_kernel<T><<<count, kThreads, 0, stream>>>(work); });
    check_launch("plain delta rule");
  }

  cudaStream_t stream;
};

}  // namespace

std::unique_ptr<PlainDeltaKernels> PlainDeltaKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<delta::PlainKernels<CudaRunner>>(CudaRunner{static_cast<cudaStream_t>(context.cuda_stream)});
}

}  // namespace spillway
