#include "runtime/kernels/decode.h"

#include <array>

#include "runtime/base/quantise.h"
#include "runtime/host/parallel.h"

namespace spillway {
namespace {

class CpuDecodeKernels final : public DecodeKernels {
 public:
  void decode(Codes codes, const std::byte* blocks, int64_t first, Matrix out) override {
    constexpr int64_t kRun = 8192;
    parallel_blocks(out.rows * out.cols, kRun, [&](int64_t begin, int64_t end) {
      std::array<float, kRun> values;
      dequantise({DType::kFp32, codes}, blocks, first + begin, std::span(values).first(end - begin));
      convert(values.data(), DType::kFp32, out.data + begin * size_of(out.type), out.type, end - begin);
    });
  }
};

}  // namespace

std::unique_ptr<DecodeKernels> DecodeKernels::on_cpu() { return std::make_unique<CpuDecodeKernels>(); }

}  // namespace spillway
