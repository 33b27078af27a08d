#pragma once

#include "runtime/graph/autodiff.h"

namespace spillway {

// Saves passes over the widest values around fp8 products, whose kernels can take no other work along. It works on the
// finished graph, as fuse_products() does.
void fuse_around_fp8(TrainingGraph& graph);

}  // namespace spillway
