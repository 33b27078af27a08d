#pragma once

// What the reader and the writer of safetensors files share. A file is the length of its header as 8 little-endian
// bytes, the header as JSON, and the bytes of the tensors with no gaps.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/base/dtype.h"
#include "runtime/base/tensor_source.h"

namespace spillway {

constexpr int64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr int64_t kMaxStoredTensors = 500'000;
constexpr int64_t kMaxStoredDimensions = 16;
constexpr int64_t kHeaderLengthBytes = 8;

struct StoredTensor {
  std::string name;
  std::string type;  // As the format spells it: "F32", "BF16", "I64" and so on.
  Shape shape;
  int64_t offset = 0;  // In the file. The writer works out this and `bytes`.
  int64_t bytes = 0;
};

using StoredMetadata = std::map<std::string, std::string>;

// Between the format's names and the types that can be trained.
std::string stored_name_of(DType type);
std::optional<DType> dtype_of_stored(std::string_view type);

// The bits of one element; 0 for a name that the format does not have.
int stored_bits(std::string_view type);

// Empty for an unknown type, a negative extent, a size that overflows or one that is no whole number of bytes.
std::optional<int64_t> stored_bytes(std::string_view type, const Shape& shape);

// "[4096, 128]".
std::string format_shape(const Shape& shape);

}  // namespace spillway
