#pragma once

#include <vector>

#include "chunks/layout/layout.h"
#include "placement/cost/machine.h"
#include "runtime/ranks/mesh.h"

namespace spillway {

// The groups in which this rank talks to others, under any placement.
std::vector<Group> groups_of(const Mesh& mesh, const ChunkLayout& layout);

// The members to which it sends messages of its own there: all among experts, and the neighbours in a pipeline.
std::vector<int> peers_in(const Mesh& mesh, Group group);

// What NCCL holds for those groups: as measured where they are connected, and otherwise an estimate.
RankReserve rank_reserve(const Machine& machine, const Mesh& mesh, const ChunkLayout& layout);

}  // namespace spillway
