#include "runtime/cuda/check.h"
#include "runtime/cuda/experts/call_of.h"
#include "runtime/cuda/experts/products.cuh"
#include "runtime/cuda/on_stream.h"
#include "runtime/kernels/routing.h"

namespace spillway {
namespace {

using namespace experts;

// A thread an expert of the run.
__global__ void starts_kernel(GroupedCall call, Start* starts) {
  __shared__ int counts[kMostExperts];
  for (int i = threadIdx.x; i < call.first_expert + call.experts; i += blockDim.x) counts[i] = call.counts[i];
  __syncthreads();
  Start start{};
  for (int i = 0; i < call.first_expert; ++i) start.slot += counts[i];
  if (threadIdx.x == 0) starts[0] = start;
  for (int i = call.first_expert; i <= call.first_expert + threadIdx.x; ++i) {
    start.slot += counts[i];
    start.tile += ceil_div(counts[i], kSide);
  }
  starts[threadIdx.x + 1] = start;
}

class PortableKernels final : public OnStream<PortableGroupedProducts> {
 public:
  explicit PortableKernels(const KernelContext& context) : OnStream(context) {
    void* starts = nullptr;
    check(cudaMalloc(&starts, (kMostExperts + 1) * sizeof(Start)), "allocating the experts' starts");
    starts_.reset(static_cast<Start*>(starts));
  }

  void multiply_experts(const ExpertProducts& products) override {
    const GroupedCall call = call_of(products);
    starts_kernel<<<1, call.experts, 0, stream_>>>(call, starts_.get());
    const auto tiles = static_cast<int>(products.inputs.rows / kSide) + call.experts;
    products.inputs.type == DType::kBf16 ? multiply_in<Bf16>(call, tiles) : multiply_in<Fp16>(call, tiles);
    check_launch("the experts' products");
  }

 private:
  template <class T>
  void multiply_in(const GroupedCall& call, int slot_tiles) {
    const auto launch = [&](void (*kernel)(GroupedCall, const Start*), dim3 grid) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
            "the experts' products");
      kernel<<<grid, kThreads, kSharedBytes, stream_>>>(call, starts_.get());
    };
    const int down = ceil_div(call.rows, kSide);
    const int across = ceil_div(call.cols, kSide);
    if (call.result == Result::kOutputs) launch(slots_kernel<T, false>, slot_tiles * down);
    if (call.result == Result::kInputGradient) launch(slots_kernel<T, true>, slot_tiles * across);
    if (call.result == Result::kWeightGradient) launch(weight_gradient_kernel<T>, dim3(across, down, call.experts));
  }

  Owned<Start*, cudaFree> starts_;
};

}  // namespace

std::unique_ptr<PortableGroupedProducts> PortableGroupedProducts::on_cuda(const KernelContext& context) {
  return std::make_unique<PortableKernels>(context);
}

}  // namespace spillway
