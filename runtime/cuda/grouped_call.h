#pragma once

#include <cstddef>
#include <cstdint>

namespace spillway {

// ExpertProducts in plain numbers, for kernels that take long to compile and so include nothing else of the project.
struct GroupedCall {
  enum class Result : uint8_t { kOutputs, kInputGradient, kWeightGradient };

  Result result = Result::kOutputs;
  uint16_t* inputs = nullptr;
  int64_t input_stride = 0;
  uint16_t* outputs = nullptr;
  int64_t output_stride = 0;
  std::byte* weights = nullptr;
  bool fp32_weights = false;  // Only their gradient can be.
  bool accumulate = false;
  int rows = 0;  // Of one expert's matrix.
  int cols = 0;
  const int32_t* counts = nullptr;
  int first_expert = 0;
  int experts = 0;
};

}  // namespace spillway
