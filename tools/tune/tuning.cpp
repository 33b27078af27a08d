#include "tools/tune/tuning.h"

#include <algorithm>

#include "placement/auto_policy.h"
#include "runtime/units.h"
#include "tools/reports/timed_run.h"

namespace spillway {

Tuning tune(const Job& job) {
  const RunOptions& options = job.options();
  const PlacementProblem problem = job.problem();
  Candidate automatic = simulate_candidate(problem, AutoPolicy(job.fixed_choices()).choose(problem), std::nullopt);
  return {.sweep = sweep_fractions(problem, job.fixed_choices(),
                                   {options.shard_param_frac, options.offload_optim_frac, options.offload_param_frac}),
          .automatic = std::move(automatic),
          .model = options.model,
          .machine = job.machine().name,
          .budget = problem.budget,
          .tokens = options.batch * job.step().sequence_length()};
}

void measure_best(Job& job, Tuning& tuning, int count) {
  const Job::Weights weights = job.open_weights();
  const Dataset data = job.open_data();
  if (data.sequences() < job.options().batch) {
    refuse("{} has {} sequences, too few to time a step of --batch {}; give more, or leave out --data",
           job.options().data.string(), data.sequences(), job.options().batch);
  }
  const auto measure = [&](Candidate& candidate) {
    TimedRun run(job, weights, data, make_plan(job.problem(), candidate.placement));
    std::vector<double> times;
    while (std::ssize(times) < std::max<int64_t>(1, job.options().steps.value_or(0) - 1)) times.push_back(run.step());
    std::ranges::sort(times);
    candidate.measured_seconds = (times[times.size() / 2] + times[(times.size() - 1) / 2]) / 2;
    job.notify()(fmt::format("{} a step with {}", format_seconds(*candidate.measured_seconds),
                             candidate.fractions ? candidate.fractions->flags() : "--placement auto"));
  };
  measure(tuning.automatic);
  const std::span best = std::span(tuning.sweep.ranked).first(std::min<size_t>(count, tuning.sweep.ranked.size()));
  std::ranges::for_each(best, measure);
  std::ranges::stable_sort(best, {}, &Candidate::measured_seconds);
}

}  // namespace spillway
