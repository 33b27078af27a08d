#include "runtime/kernels/delta_net.h"

#include <algorithm>

#include "runtime/kernels/delta_plain_rule.h"
#include "runtime/kernels/workspace.h"

namespace spillway {

int64_t PlainDeltaKernels::workspace_bytes(const DeltaNet& shape, int64_t tokens, bool backward) {
  const delta::PlainRoom room(shape, tokens, backward);
  return Workspace::bytes_for(DType::kFp32, room.teams, room.floats_a_team) +
         Workspace::bytes_for(DType::kFp32, room.slots, shape.state_elements());
}

int64_t ChunkedDeltaKernels::workspace_bytes(const DeltaNet& shape, int64_t tokens, bool backward) {
  const int64_t records = std::min(tokens, tokens / kDeltaChunk + kMostDeltaRows) * shape.value_heads;
  if (!backward) return records * kRecordBytes;
  // The chunks' states, their gradients, and what each token writes to the state.
  return records * (kRecordBytes + kTermBytes) +
         2 * Workspace::bytes_for(DType::kBf16, ceil_div<int64_t>(tokens, kDeltaChunk), shape.state_elements()) +
         Workspace::bytes_for(DType::kBf16, tokens, shape.value_width());
}

}  // namespace spillway
