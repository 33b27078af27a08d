#pragma once

#include "runtime/graph/autodiff.h"

namespace spillway {

// Where the device has the kernels, a dense product takes over its adapters' term and the gating that follows it, in
// both passes. It works on the finished graph, so neither models nor derivatives know of it, and no placement changes
// what is fused.
void fuse_products(TrainingGraph& graph);

}  // namespace spillway
