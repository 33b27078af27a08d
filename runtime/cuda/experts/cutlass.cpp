#include "runtime/base/error.h"
#include "runtime/cuda/check.h"
#include "runtime/cuda/experts/call_of.h"
#include "runtime/cuda/hopper/grouped_kernel.h"
#include "runtime/cuda/on_stream.h"
#include "runtime/kernels/routing.h"

namespace spillway {
namespace {

static_assert(kMostExperts <= hopper::kMostGroups);

class CutlassKernels final : public OnStream<HopperGroupedProducts> {
 public:
  explicit CutlassKernels(const KernelContext& context) : OnStream(context) {
    void* scratch = nullptr;
    check(cudaMalloc(&scratch, hopper::kScratchBytes), "allocating the experts' descriptions");
    scratch_.reset(scratch);
  }

  void multiply_experts(const ExpertProducts& products) override {
    if (const char* fault = hopper::launch_grouped(call_of(products), scratch_.get(), multiprocessors_, stream_)) {
      fail("CUDA failed in the experts' products: {}", fault);
    }
  }

 private:
  int multiprocessors_ = device_attribute(cudaDevAttrMultiProcessorCount);
  Owned<void*, cudaFree> scratch_;
};

}  // namespace

std::unique_ptr<HopperGroupedProducts> HopperGroupedProducts::on_cuda(const KernelContext& context) {
  return std::make_unique<CutlassKernels>(context);
}

}  // namespace spillway
