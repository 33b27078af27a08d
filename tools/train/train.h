#pragma once

#include "runtime/error.h"
#include "runtime/world.h"
#include "tools/run_options.h"

namespace spillway {

// `spillway train`. Whatever can be refused is refused before the first step.
void train(const RunOptions& given, World& world, const Notify& notify);

}  // namespace spillway
