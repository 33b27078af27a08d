#pragma once

// Moving homes from the host to the disk.

#include "placement/placement.h"

namespace spillway {

// What lives on the host from one micro-batch to the next: weights, gradients and state.
int64_t bytes_at_home_on_host(const Workload& workload, const Placement& placement);

// Moves that share of each kind, the last layers first.
void spill_share(const Workload& workload, double share, Placement& placement);

// Moves what costs the disk the least traffic, until at most `room` bytes are left or nothing more can go.
void spill_down_to(const Workload& workload, int64_t room, Placement& placement);

}  // namespace spillway
