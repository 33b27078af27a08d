#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/encoding.h"

namespace spillway {

using Shape = std::vector<int64_t>;

inline int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

// A tensor as users know it: its Hugging Face name and its whole shape.
struct TensorInfo {
  std::string name;
  Shape shape;
};

// Whole groups of an encoding's elements, counted from the block that starts at `blocks`.
struct CodeRun {
  Codes codes = Codes::kNf4;
  std::byte* blocks = nullptr;
  int64_t at = 0;
  int64_t count = 0;
};

// Tensors by name, read a piece at a time so that no second copy of a model has to exist. Values pass as fp32, which
// holds every stored type exactly.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  // Fills `out` with the elements from `first` on, in row-major order. Several threads may call it at once.
  virtual void read(const std::string& name, int64_t first, std::span<float> out) const = 0;

  // The same as codes, from the start of a group. This one quantises the values, so a source that has codes of its own
  // overrides it, and so does one that passes such a source on.
  virtual void read_codes(const std::string& name, int64_t first, const CodeRun& out) const;
};

}  // namespace spillway
