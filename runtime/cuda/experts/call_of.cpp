#include "runtime/cuda/experts/call_of.h"

#include "runtime/base/error.h"

namespace spillway {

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

}  // namespace spillway
