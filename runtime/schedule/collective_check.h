#pragma once

// The part of verification that spans ranks.

#include <vector>

#include "runtime/ranks/mesh.h"
#include "runtime/schedule/program.h"

namespace spillway {

// One call into a communicator, as plain bytes that can be sent to other ranks.
struct CollectiveCall {
  Group group = Group::kData;
  int peer = -1;           // For an exchange with one member of the group.
  uint64_t name = 0;       // A hash of the op's.
  int64_t bytes_read = 0;  // For an exchange, sent.
  int64_t bytes_written = 0;

  bool operator==(const CollectiveCall&) const = default;
};

// In the program's order, which the streams only loosen.
std::vector<CollectiveCall> collective_calls(const Program& program);

// Plays all ranks' calls against each other. Throws Error, naming the ranks, if two calls that meet differ or if ranks
// would wait for each other for ever.
void verify_collectives(const MeshShape& shape, std::vector<std::vector<CollectiveCall>> calls_by_rank);

}  // namespace spillway
