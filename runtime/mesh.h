#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace spillway {

// From the axis whose ranks lie farthest apart to the one whose ranks are neighbours.
enum class Axis : uint8_t { kPipeline, kData, kTensor };

// The ranks of a job as a grid, seen from one of them.
class Mesh {
 public:
  Mesh() = default;
  Mesh(int ranks, int rank, int tensor, int pipeline);

  int size(Axis axis) const { return sizes_[static_cast<int>(axis)]; }
  int coordinate(Axis axis) const { return coordinates_[static_cast<int>(axis)]; }
  int ranks() const { return sizes_[0] * sizes_[1] * sizes_[2]; }

 private:
  std::array<int, 3> sizes_{1, 1, 1};
  std::array<int, 3> coordinates_{};
};

// How a matrix lies along the tensor axis. The two kinds of "equal on all ranks" differ in their gradients, and mixing
// them up gives a right forward pass with wrong gradients.
enum class Sharding : uint8_t {
  kReplicated,  // Equal, and so is its gradient.
  kShared,      // Equal, but each rank uses it differently, so its gradient is partial.
  kPartial,     // The true value is the sum over the ranks.
  kRows,
  kColumns,
};

std::string_view name_of(Sharding sharding);
Sharding gradient_sharding(Sharding sharding);

// The sharding of x * weight^T. Fails where the two do not go together.
Sharding product_sharding(Sharding x, Sharding weight);

}  // namespace spillway
