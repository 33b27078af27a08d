#pragma once

#include "optim/session/settings.h"
#include "runtime/base/error.h"
#include "runtime/ranks/world.h"

namespace spillway {

// `spillway train`. Whatever can be refused is refused before the first step.
void train(const Settings& given, World& world, const Notify& notify);

}  // namespace spillway
