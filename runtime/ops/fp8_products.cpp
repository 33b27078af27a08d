#include "runtime/ops/fp8_products.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/kernels/fp8_matrix.h"

namespace spillway::ops {
namespace {

constexpr const char* kOddWidths = "products whose widths are not multiples of 16 are not in fp8";

}  // namespace

void require_fp8(const Abilities& device, DType type) {
  if (!device.multiplies_fp8()) {
    refuse("--matmul fp8 needs a GPU of compute capability 8.9 or more, and this one has {}.{}; leave the flag out",
           device.generation(), device.compute_capability % 10);
  }
  if (device.is_gpu() && type != DType::kBf16) {
    refuse("on a GPU, --matmul fp8 does not go with --precision {}; use --precision bf16", name_of(type));
  }
}

std::string why_not_fp8(const Graph& graph, const Linear& linear) {
  const auto odd_cols = [&](ValueId id) { return graph.parameter_of(id).cols % kFp8Grain != 0; };
  const auto odd = [&](ValueId id) { return odd_cols(id) || graph.parameter_of(id).rows % kFp8Grain != 0; };
  return std::ranges::any_of(linear.weights, odd) || std::ranges::any_of(linear.biases, odd_cols) ? kOddWidths : "";
}

std::string why_not_fp8(const Graph& graph, const GroupedLinear& linear, int64_t rows_an_expert) {
  if (rows_an_expert % kFp8Grain != 0 || graph.value(linear.weights.at(0)).cols % kFp8Grain != 0) return kOddWidths;
  const auto cuts = [&](ValueId weight) { return graph.parameter_of(weight).rows % rows_an_expert != 0; };
  return std::ranges::any_of(linear.weights, cuts)
             ? "experts take a product each and not in fp8, since only part of an expert is frozen"
             : "";
}

}  // namespace spillway::ops
