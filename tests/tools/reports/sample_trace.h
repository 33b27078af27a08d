#pragma once

#include "optim/session/blueprint.h"
#include "placement/trace/trace_report.h"
#include "tests/support/files.h"

namespace spillway::test {

// A tiny model with everything offloaded, on the reference machine, "measured" at twice the predicted times.
class SampleTrace {
 public:
  explicit SampleTrace(int micro_batches)
      : blueprint_(options(micro_batches), Blueprint::Purpose::kPlan, [](const std::string&) {}),
        plan_(blueprint_.plan()) {
    for (const Span& span : plan_.predicted) doubled_.push_back({2 * span.start, 2 * span.end});
  }

  const Plan& plan() const { return plan_; }

  TraceReport report(bool measured = true) const {
    const int count = *blueprint_.options().batch;
    const std::vector<int>& starts = plan_.schedule.section_starts;
    MeasuredStep step{.seconds = 2 * plan_.step_seconds};
    for (int index = 0; index < count; ++index) {
      const int section = index == 0 ? 0 : (index == count - 1 ? plan_.schedule.program.last_section() : 1);
      step.micro_batches.push_back(
          {section, std::span(doubled_).subspan(starts[section], starts[section + 1] - starts[section])});
    }
    return {.plan = plan_,
            .trace = measured ? trace_step(plan_, step) : trace_step(plan_),
            .blocks = blueprint_.step().graph().blocks(),
            .model = "tiny",
            .machine = blueprint_.machine(),
            .budget = blueprint_.problem().budget,
            .sequences = count,
            .sequence_length = blueprint_.step().sequence_length(),
            .measured_peaks = measured ? std::optional(plan_.footprint) : std::nullopt};
  }

 private:
  static Settings options(int micro_batches) {
    Settings options{.model = fixture("models/llama"), .batch = micro_batches, .machine = "h100", .micro_batch = 1};
    options.shard_param_frac = options.offload_optim_frac = options.offload_param_frac = 1;
    return options;
  }

  Blueprint blueprint_;
  Plan plan_;
  std::vector<Span> doubled_;
};

}  // namespace spillway::test
