#pragma once

#include <memory>

#include "optim/session/settings.h"
#include "runtime/ranks/world.h"

namespace spillway {

// The ranks of a command that runs steps: those that --nproc starts here, those of mpirun, or this process alone.
struct OwnRanks {
  OwnRanks(const Settings& options, const Notify& on_any_rank);

  std::unique_ptr<World> world;
  Notify notify;  // Silent on all but the first.
};

}  // namespace spillway
