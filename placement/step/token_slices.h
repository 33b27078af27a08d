#pragma once

#include "placement/step/pass.h"

namespace spillway {

// In blocks whose plan asks for it, each run of tokenwise tasks is done for one slice of the tokens after another. What
// only the run touches then needs room for one slice. Every such task is cut, even alone, so what is recomputed changes
// no bit.
void slice_tokens(Program& program, Pass& pass, std::span<const ActivationPlan> blocks);

}  // namespace spillway
