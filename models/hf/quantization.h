#pragma once

#include <string>
#include <vector>

#include "models/hf/tensor_names.h"
#include "runtime/base/encoding.h"
#include "runtime/io/json.h"

namespace spillway {

constexpr const char* kQuantizationKey = "quantization_config";

// What config.json says of a folder that is quantised.
struct Quantization {
  Codes codes = Codes::kPlain;
  bool of_dense = true;  // Which projections the scheme is for,
  bool of_experts = true;
  std::vector<std::string> skipped;  // but for these modules.
  int64_t block_rows = 0;            // That share a scale in fp8. 0 is the whole matrix.
  int64_t block_cols = 0;

  // Of a projection's weight, as far as the config alone can tell.
  Codes codes_of(const std::string& tensor, const TensorNames& names) const;
};

// Refuses a scheme that cannot be read.
Quantization read_quantization(const Json& config);

}  // namespace spillway
