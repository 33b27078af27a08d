#pragma once

#include <memory>

#include "chunks/checkpoint/rank_state.h"
#include "runtime/host/host.h"

namespace spillway {

// Of host memory, for a snapshot of this state.
int64_t snapshot_bytes(const RankState& state);

// Copies the state into `memory`, in its stored types. The result keeps the memory and needs nothing else, so training
// can go on while it is written.
RankState take_snapshot(const RankState& state, std::shared_ptr<HostPages> memory);

}  // namespace spillway
