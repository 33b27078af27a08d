#pragma once

#include "optim/session/session.h"

namespace spillway {

// The logits of a few sequences over the whole vocabulary, a row for each token in order, under any mesh and with no
// dropout. All ranks call it together, with their session's backend and machine, and all get the whole result.
//
// Training never holds all logits, so no plan has room for them: one sequence's share takes device memory beyond it.
std::vector<float> gathered_logits(Session& session, Backend& backend, const Machine& machine,
                                   std::span<const Sequence> sequences);

}  // namespace spillway
