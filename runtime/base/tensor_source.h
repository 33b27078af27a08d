#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <string>
#include <vector>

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

// Tensors by name, read a piece at a time so that no second copy of a model has to exist. Values pass as fp32, which
// holds every stored type exactly.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  // Fills `out` with the elements from `first` on, in row-major order. Several threads may call it at once.
  virtual void read(const std::string& name, int64_t first, std::span<float> out) const = 0;
};

}  // namespace spillway
