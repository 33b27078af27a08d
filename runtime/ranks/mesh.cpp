#include "runtime/ranks/mesh.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/numeric.h"

namespace spillway {

Mesh::Mesh(const MeshShape& shape, int rank) : shape_(shape), rank_(rank) {
  if (std::min({shape.ranks, shape.tensor, shape.pipeline, shape.expert}) < 1)
    refuse("every size of a mesh must be at least 1");
  if (const int replica = shape.tensor * shape.pipeline; shape.ranks % replica != 0) {
    refuse("--tp {} times --pp {} does not divide {} rank{}; {} ranks would (--nproc)", shape.tensor, shape.pipeline,
           shape.ranks, shape.ranks == 1 ? "" : "s", round_up(shape.ranks, replica));
  }
  if (const int stage = shape.ranks / shape.pipeline; stage % shape.expert != 0) {
    throw Indivisible(fmt::format("--ep {} does not divide the {} ranks of a stage", shape.expert, stage));
  }
  if (rank < 0 || rank >= shape.ranks) refuse("there is no rank {} among {}", rank, shape.ranks);
}

Mesh::Axis Mesh::axis(Group group) const {
  const int stage = shape_.ranks / shape_.pipeline;
  const auto along = [&](int size, int stride) { return Axis{size, stride, rank_ / stride % size}; };
  switch (group) {
    case Group::kTensor:
      return along(shape_.tensor, 1);
    case Group::kData:
      return along(stage / shape_.tensor, shape_.tensor);
    case Group::kExpert:
      return along(shape_.expert, 1);
    case Group::kExpertData:
      return along(stage / shape_.expert, shape_.expert);
    case Group::kPipeline:
      return along(shape_.pipeline, stage);
    case Group::kEnds:
      break;
  }
  const int apart = shape_.ranks - stage;
  return apart > 0 && (rank_ < stage || rank_ >= apart) ? along(2, apart) : along(1, 1);
}

int Mesh::member(Group group, int coordinate) const {
  const Axis mine = axis(group);
  return rank_ + (coordinate - mine.coordinate) * mine.stride;
}

std::string_view name_of(Sharding sharding) {
  constexpr std::array kNames = {"replicated", "shared", "partial", "sharded by rows", "sharded by columns"};
  return kNames[static_cast<int>(sharding)];
}

Sharding gradient_sharding(Sharding sharding) {
  if (sharding == Sharding::kShared) return Sharding::kPartial;
  return sharding == Sharding::kPartial ? Sharding::kShared : sharding;
}

Sharding product_sharding(Sharding x, Sharding weight) {
  if (x == Sharding::kReplicated && weight == Sharding::kReplicated) return Sharding::kReplicated;
  if (x == Sharding::kRows && weight == Sharding::kShared) return Sharding::kRows;
  if (x == Sharding::kShared && weight == Sharding::kShared) return Sharding::kShared;
  if (x == Sharding::kShared && weight == Sharding::kRows) return Sharding::kColumns;
  if (x == Sharding::kColumns && weight == Sharding::kColumns) return Sharding::kPartial;
  if (x == Sharding::kPartial && weight == Sharding::kShared) return Sharding::kPartial;
  fail("an input that is {} cannot meet a weight that is {}; redistribute it first", name_of(x), name_of(weight));
}

}  // namespace spillway
