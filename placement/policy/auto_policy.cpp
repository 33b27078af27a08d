#include "placement/policy/auto_policy.h"

#include <algorithm>

#include "placement/policy/search.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace spillway {
namespace {

std::string smaller_requests(const Workload& workload, const FixedChoices& fixed) {
  std::string flags = fixed.keep_gathered ? "leaving out --keep-gathered, " : "";
  if (fixed.micro_batch.value_or(1) > 1) flags += "a smaller --micro-batch, ";
  if (std::ranges::all_of(workload.layout().chunks, &Chunk::trainable)) {
    flags += "--moments int8, --no-master-weights, --max-grad-norm 0, --lora-rank, ";
  }
  return flags + "--freeze, a shorter --seq-len, more ranks";
}

}  // namespace

// The device's budget plays no part here, so a refusal's figure is the one that the next attempt finds.
Placement AutoPolicy::leanest(const PlacementProblem& problem) const {
  Knobs knobs{.micro_batch = micro_batch_choices(problem.workload, fixed_).front(),
              .prefetch = fixed_.prefetch.value_or(0),
              .recompute = static_cast<double>(fixed_.recompute.value_or(Recompute::kAll)),
              .activation_offload = 1,
              .pressure = kMostPressure,
              .on_cpu = 1};
  const auto placement = [&] { return placement_for(problem.workload, knobs, fixed_.keep_gathered); };
  const auto suits_host = [&] {
    return Draft(problem, placement())
        .footprint()
        .fits({.host = problem.budget.host, .together = problem.budget.together});
  };
  if (suits_host()) return placement();
  knobs.activation_offload = 0;
  double low = 0;
  for (double stride = 0.5; stride > 1e-3; stride /= 2) {
    knobs.pressure = low + stride;
    if (suits_host()) low = knobs.pressure;
  }
  knobs.pressure = low;
  return placement();
}

Footprint AutoPolicy::least_footprint(const PlacementProblem& problem) const {
  return Draft(problem, leanest(problem)).footprint();
}

Placement AutoPolicy::choose(const PlacementProblem& problem) const {
  if (const std::optional<Knobs> knobs = search_knobs(problem, fixed_)) {
    return placement_for(problem.workload, *knobs, fixed_.keep_gathered);
  }
  Placement placement = leanest(problem);
  if (Draft(problem, placement).footprint().fits(problem.budget)) return placement;
  throw Refusal(why_not({&problem, 1}));
}

std::string AutoPolicy::why_not(std::span<const PlacementProblem> stages) const {
  const auto least_within = [&](const Budget& budget) {
    Footprint most;
    for (const PlacementProblem& stage : stages) most.cover(least_footprint({stage.workload, stage.machine, budget}));
    return most;
  };
  const auto& [workload, machine, budget] = stages.front();
  const Footprint need = least_within(budget);
  // What the host could not take counts against the device above, though more host memory is easier to find.
  std::string more_host;
  if (machine.has_gpu && need.device > budget.device) {
    if (const Footprint roomy = least_within({.device = budget.device}); roomy.device <= budget.device) {
      more_host = fmt::format(", or on this GPU with --host-memory {}", format_bytes_flag(roomy.host));
    }
  }
  return fmt::format(
      "even the leanest placement {}. It fits with --gpu-memory {} --host-memory {}{}. These need less: {}",
      describe_excess(need, budget), format_bytes_flag(need.device), format_bytes_flag(need.host), more_host,
      smaller_requests(workload, fixed_));
}

}  // namespace spillway
