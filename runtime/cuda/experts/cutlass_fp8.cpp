#include "runtime/base/error.h"
#include "runtime/cuda/check.h"
#include "runtime/cuda/hopper/fp8_grouped_kernel.h"
#include "runtime/cuda/on_stream.h"
#include "runtime/kernels/fp8_cast.h"
#include "runtime/kernels/fp8_grouped_products.h"

namespace spillway {
namespace {

class CutlassFp8Kernels final : public OnStream<Fp8GroupedProducts> {
 public:
  explicit CutlassFp8Kernels(const KernelContext& context) : OnStream(context) {
    void* scratch = nullptr;
    check(cudaMalloc(&scratch, hopper::kScratchBytes), "allocating the experts' descriptions");
    scratch_.reset(scratch);
  }

  void multiply_experts(const Fp8ExpertProducts& products) override {
    const auto side = [](const Fp8Matrix& matrix) {
      return hopper::Fp8GroupedCall::Side{matrix.codes, matrix.stride, matrix.scale};
    };
    const hopper::Fp8GroupedCall call{.result = static_cast<GroupedCall::Result>(products.result),
                                      .a = side(products.a),
                                      .b = side(products.b),
                                      .out = products.out.data,
                                      .out_stride = products.out.stride,
                                      .fp32_out = products.out.type == DType::kFp32,
                                      .accumulate = products.accumulate,
                                      .rows = static_cast<int>(products.rows),
                                      .cols = static_cast<int>(products.cols),
                                      .run_grain = kRunGrain,
                                      .counts = products.counts,
                                      .first_expert = products.first_expert,
                                      .experts = products.experts};
    if (const char* fault = hopper::launch_grouped(call, scratch_.get(), multiprocessors_, stream_)) {
      fail("CUDA failed in the experts' fp8 products: {}", fault);
    }
  }

 private:
  int multiprocessors_ = device_attribute(cudaDevAttrMultiProcessorCount);
  Owned<void*, cudaFree> scratch_;
};

}  // namespace

std::unique_ptr<Fp8GroupedProducts> Fp8GroupedProducts::on_cuda(const KernelContext& context) {
  return std::make_unique<CutlassFp8Kernels>(context);
}

}  // namespace spillway
