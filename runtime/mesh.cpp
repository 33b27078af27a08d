#include "runtime/mesh.h"

#include "runtime/error.h"

namespace spillway {

Mesh::Mesh(int ranks, int rank, int tensor, int pipeline) {
  if (tensor < 1 || pipeline < 1 || ranks < 1 || ranks % (tensor * pipeline) != 0) {
    refuse("{} ranks do not divide into tensor parallelism {} times pipeline parallelism {}", ranks, tensor, pipeline);
  }
  if (rank < 0 || rank >= ranks) refuse("there is no rank {} among {}", rank, ranks);
  const int data = ranks / (tensor * pipeline);
  sizes_ = {pipeline, data, tensor};
  coordinates_ = {rank / (data * tensor), rank / tensor % data, rank % tensor};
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
  if (x == Sharding::kShared && weight == Sharding::kRows) return Sharding::kColumns;
  if (x == Sharding::kColumns && weight == Sharding::kColumns) return Sharding::kPartial;
  fail("an input that is {} cannot meet a weight that is {}; redistribute it first", name_of(x), name_of(weight));
}

}  // namespace spillway
