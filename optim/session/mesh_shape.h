#pragma once

// From the flags to a grid of ranks that suits the model.

#include <functional>

#include "optim/session/settings.h"
#include "runtime/ranks/mesh.h"

namespace spillway {

// Refuses flags that contradict each other or the number of ranks.
MeshShape shape_of(const Settings& options, int ranks);

// The end of a refusal: the nearest --tp and --ep on whose mesh `build` succeeds.
std::string nearest_layouts(const MeshShape& asked, const std::function<void(const Mesh&)>& build);

// Returns what `build` makes on that rank's mesh. Where the layout does not divide, it refuses with one that would.
template <class Build>
auto lay_out(const MeshShape& shape, int rank, const Build& build) {
  try {
    return build(Mesh(shape, rank));
  } catch (const Indivisible& refusal) {
    refuse("{}{}", refusal.what(), nearest_layouts(shape, build));
  }
}

}  // namespace spillway
