#pragma once

// From the flags to a grid of ranks that suits the model.

#include <functional>

#include "runtime/mesh.h"
#include "tools/run_options.h"

namespace spillway {

// Refuses flags that contradict each other.
MeshShape shape_of(const RunOptions& options, int ranks);

// `lay_out` builds the model on a mesh. Where it or the mesh does not divide, this refuses with the nearest --tp and
// --ep that would.
void check_layout(const MeshShape& shape, const std::function<void(const Mesh&)>& lay_out);

}  // namespace spillway
