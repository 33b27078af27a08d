#include "tools/tune/tuning.h"

#include <algorithm>

#include "optim/run/timed_run.h"
#include "placement/policy/auto_policy.h"
#include "runtime/base/units.h"

namespace spillway {

Tuning tune(const Blueprint& blueprint) {
  const Settings& options = blueprint.options();
  const PlacementProblem problem = blueprint.problem();
  Candidate automatic =
      simulate_candidate(problem, AutoPolicy(blueprint.fixed_choices()).choose(problem), std::nullopt);
  return {.sweep = sweep_fractions(problem, blueprint.fixed_choices(),
                                   {options.shard_param_frac, options.offload_optim_frac, options.offload_param_frac,
                                    options.offload_disk_frac.value_or(0)}),
          .automatic = std::move(automatic),
          .model = options.model,
          .machine = blueprint.machine().name,
          .budget = problem.budget,
          .tokens = blueprint.step().options().batch * blueprint.step().sequence_length()};
}

void measure_best(Blueprint& blueprint, const Dataset& data, Tuning& tuning, int count) {
  const SourceModel::Weights weights = blueprint.open_weights();
  if (data.sequences() < *blueprint.options().batch) {
    refuse("--data has {} sequences, too few to time a step of --batch {}; give more, or leave out --data",
           data.sequences(), *blueprint.options().batch);
  }
  const auto measure = [&](Candidate& candidate) {
    TimedRun run(blueprint, weights, data, make_plan(blueprint.problem(), candidate.placement));
    std::vector<double> times;
    while (std::ssize(times) < std::max<int64_t>(1, blueprint.options().steps.value_or(0) - 1))
      times.push_back(run.step());
    std::ranges::sort(times);
    candidate.measured_seconds = (times[times.size() / 2] + times[(times.size() - 1) / 2]) / 2;
    blueprint.notify()(fmt::format("{} a step with {}", format_seconds(*candidate.measured_seconds),
                                   candidate.fractions ? candidate.fractions->flags() : "--placement auto"));
  };
  measure(tuning.automatic);
  const std::span best = std::span(tuning.sweep.ranked).first(std::min<size_t>(count, tuning.sweep.ranked.size()));
  std::ranges::for_each(best, measure);
  std::ranges::stable_sort(best, {}, &Candidate::measured_seconds);
}

}  // namespace spillway
