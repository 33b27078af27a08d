#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "runtime/base/error.h"

namespace spillway {

// The sets of ranks that talk to each other. Experts see the ranks of a pipeline stage as kExpertData x kExpert instead
// of kData x kTensor. kEnds joins the first stage with the last, which share tied embeddings.
enum class Group : uint8_t { kData, kTensor, kPipeline, kExpert, kExpertData, kEnds };
constexpr int kGroups = 6;

struct MeshShape {
  int ranks = 1;
  int tensor = 1;
  int pipeline = 1;
  int expert = 1;
  bool sequence_parallel = false;
};

// The ranks of a job as a grid, seen from one of them. Neighbours share a tensor group, and stages lie farthest apart.
class Mesh {
 public:
  Mesh() = default;
  Mesh(const MeshShape& shape, int rank);

  const MeshShape& shape() const { return shape_; }
  int ranks() const { return shape_.ranks; }
  int rank() const { return rank_; }
  bool splits_tokens() const { return shape_.sequence_parallel && shape_.tensor > 1; }

  int size(Group group) const { return axis(group).size; }
  int coordinate(Group group) const { return axis(group).coordinate; }
  int member(Group group, int coordinate) const;  // Its rank in the job.

 private:
  struct Axis {
    int size;
    int stride;
    int coordinate;
  };

  Axis axis(Group group) const;

  MeshShape shape_;
  int rank_ = 0;
};

// The refusal of a tensor or expert size that does not divide the ranks or the model.
class Indivisible : public Refusal {
 public:
  using Refusal::Refusal;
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
