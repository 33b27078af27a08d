#pragma once

#include "placement/cost/machine.h"

namespace spillway {

// What is left for each of `ranks` ranks on a machine that was measured or described as a whole. Each has a GPU and a
// link of its own, and they share the host's memory, its bandwidth and its cores.
Machine rank_share(Machine whole, int ranks);

// Leaves one rank's part of the disk's room and rates.
void share_disk(Machine& machine, int ranks);

}  // namespace spillway
