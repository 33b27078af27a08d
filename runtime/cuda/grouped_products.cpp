#include "runtime/kernels/grouped_products.h"

#include "runtime/base/error.h"
#include "runtime/cuda/check.h"
#include "runtime/cuda/hopper/grouped_kernel.h"
#include "runtime/cuda/on_stream.h"
#include "runtime/kernels/routing.h"

namespace spillway {
namespace {

static_assert(kMostExperts <= hopper::kMostGroups);

GroupedCall call_of(const ExpertProducts& products) {
  const auto& [result, inputs, outputs, weights, counts, first_expert, accumulate] = products;
  for (const Matrix& matrix : {inputs, outputs, weights}) {
    if (reinterpret_cast<uintptr_t>(matrix.data) % 16 != 0 || matrix.stride % 8 != 0) {
      fail("the experts' grouped product was given rows that are not aligned");
    }
  }
  return {static_cast<GroupedCall::Result>(result),
          inputs.row<uint16_t>(0),
          inputs.stride,
          outputs.row<uint16_t>(0),
          outputs.stride,
          weights.data,
          weights.type == DType::kFp32,
          accumulate,
          static_cast<int>(outputs.cols),
          static_cast<int>(inputs.cols),
          counts,
          first_expert,
          static_cast<int>(weights.rows / outputs.cols)};
}

class CudaGroupedProductKernels final : public OnStream<GroupedProductKernels> {
 public:
  explicit CudaGroupedProductKernels(const KernelContext& context) : OnStream(context) {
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

std::unique_ptr<GroupedProductKernels> GroupedProductKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaGroupedProductKernels>(context);
}

}  // namespace spillway
