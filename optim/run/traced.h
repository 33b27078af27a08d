#pragma once

#include "optim/session/blueprint.h"
#include "placement/trace/trace_report.h"

namespace spillway {

// The trace with what its page and its text say of the run. The blueprint and the plan must outlive it.
inline TraceReport trace_report(const Blueprint& blueprint, const Plan& plan, Trace trace) {
  return {.plan = plan,
          .trace = std::move(trace),
          .blocks = blueprint.step().graph().blocks(),
          .model = blueprint.options().model,
          .machine = blueprint.machine(),
          .budget = blueprint.problem().budget,
          .sequences = blueprint.step().options().batch,
          .sequence_length = blueprint.step().sequence_length(),
          .mesh = blueprint.step().graph().mesh()};
}

}  // namespace spillway
