#include "tools/tune/tuning.h"

#include <algorithm>

#include "optim/run/timed_run.h"
#include "placement/policy/auto_policy.h"
#include "runtime/base/units.h"

namespace spillway {
namespace {

// So that all ranks time the same settings, whatever their own simulations say.
std::vector<Fractions> fractions_of_first_rank(World& world, std::span<const Candidate> candidates) {
  std::vector<Fractions> mine;
  for (const Candidate& candidate : candidates) mine.push_back(candidate.fractions.value());
  return all_gather_values<Fractions>(world, mine).front();
}

class Measurer {
 public:
  Measurer(Blueprint& blueprint, const Dataset& data)
      : blueprint_(blueprint), data_(data), weights_(blueprint.open_weights()) {}

  // The placement that `train` takes with these flags.
  Candidate candidate_for(const Fractions& fractions) const {
    Placement placement;
    fail_together(blueprint_.world(), [&] {
      placement = StaticPolicy(fractions, blueprint_.fixed_choices()).choose(blueprint_.problem());
    });
    return simulate_candidate(blueprint_.problem(), std::move(placement), fractions);
  }

  void measure(Candidate& candidate) const {
    TimedRun run(blueprint_, weights_, data_, make_plan(blueprint_.problem(), candidate.placement));
    std::vector<double> times;
    while (std::ssize(times) < std::max<int64_t>(1, blueprint_.options().steps.value_or(0) - 1))
      times.push_back(run.step());
    std::ranges::sort(times);
    candidate.measured_seconds = (times[times.size() / 2] + times[(times.size() - 1) / 2]) / 2;
    blueprint_.notify()(fmt::format("{} a step with {}", format_seconds(*candidate.measured_seconds),
                                    candidate.fractions ? candidate.fractions->flags() : "--placement auto"));
  }

 private:
  Blueprint& blueprint_;
  const Dataset& data_;
  SourceModel::Weights weights_;
};

std::vector<Candidate> by_shard(const Blueprint& blueprint, const std::vector<Candidate>& ranked) {
  if (ranked.empty() || blueprint.options().shard_param_frac) return {};
  return shard_series(blueprint.problem(), blueprint.fixed_choices(), ranked.front());
}

}  // namespace

Tuning tune(const Blueprint& blueprint) {
  const Settings& options = blueprint.options();
  const PlacementProblem problem = blueprint.problem();
  Tuning tuning{.model = options.model,
                .machine = blueprint.machine().name,
                .budget = problem.budget,
                .tokens = blueprint.step().options().batch * blueprint.step().sequence_length(),
                .sharded = std::ranges::any_of(problem.workload.layout().chunks,
                                               [](const Chunk& chunk) { return chunk.shards > 1; })};
  fail_together(blueprint.world(), [&] {
    tuning.automatic = simulate_candidate(problem, AutoPolicy(blueprint.fixed_choices()).choose(problem), std::nullopt);
    if (blueprint.world().rank() != 0) return;
    tuning.sweep = sweep_fractions(problem, blueprint.fixed_choices(),
                                   {options.shard_param_frac, options.offload_optim_frac, options.offload_param_frac,
                                    options.offload_disk_frac.value_or(0)});
  });
  tuning.by_shard = by_shard(blueprint, tuning.sweep.ranked);
  return tuning;
}

void measure_best(Blueprint& blueprint, const Dataset& data, Tuning& tuning, int count) {
  if (data.sequences() < *blueprint.options().batch) {
    refuse("--data has {} sequences, too few to time a step of --batch {}; give more, or leave out --data",
           data.sequences(), *blueprint.options().batch);
  }
  World& world = blueprint.world();
  const Measurer measurer(blueprint, data);
  measurer.measure(tuning.automatic);
  std::vector<Candidate>& ranked = tuning.sweep.ranked;
  const std::vector<Fractions> best =
      fractions_of_first_rank(world, std::span(ranked).first(std::min<size_t>(count, ranked.size())));
  ranked.resize(std::max(ranked.size(), best.size()));
  for (size_t i = 0; i < best.size(); ++i) {
    ranked[i] = measurer.candidate_for(best[i]);
    measurer.measure(ranked[i]);
  }
  // Every rank has the slowest one's times, and so the same order.
  std::ranges::stable_sort(std::span(ranked).first(best.size()), {}, &Candidate::measured_seconds);

  tuning.by_shard = by_shard(blueprint, ranked);
  if (!tuning.sharded) return;
  std::vector<Candidate*> fitting;
  for (Candidate& candidate : tuning.by_shard) {
    if (!on_any_rank(world, !candidate.footprint.fits(tuning.budget))) fitting.push_back(&candidate);
  }
  if (fitting.empty()) return;
  for (Candidate* candidate : {fitting.front(), fitting[fitting.size() / 2], fitting.back()}) {
    if (!candidate->measured_seconds) measurer.measure(*candidate);
  }
}

}  // namespace spillway
