#include "placement/policy/seeds.h"

namespace spillway {

std::vector<Knobs> seed_knobs(const PlacementProblem& problem, const FixedChoices& fixed, const Solver& solver,
                              int size) {
  const Mesh& mesh = problem.workload.graph().mesh();
  const auto levels = [&](const std::vector<double>& free) {
    return fixed.recompute ? std::vector{least_recompute(fixed)} : free;
  };
  std::vector<Knobs> seeds;
  Knobs knobs{.micro_batch = size, .prefetch = fixed.prefetch.value_or(6), .pressure = 0.5, .on_cpu = 0.65};
  for (const double level : levels({0, 1, 2, 4})) {
    knobs.recompute = level;
    knobs.carried = level < 2 ? kModestCarried : 0;
    knobs.retained = 0;
    seeds.push_back(knobs);
    knobs.retained = 1;  // ZeRO-2 beside ZeRO-3.
    if (mesh.size(Group::kData) > 1) seeds.push_back(knobs);
  }
  // Otherwise the host's gradients go down and come up again for every micro-batch. The weights of the CPU's chunks
  // still come up for each, so a slow link wants fewer of those.
  if (size < problem.workload.batch() && mesh.size(Group::kPipeline) == 1) {
    for (const auto& [level, on_cpu] : {std::pair(1.0, 0.65), {0.5, 0.35}}) {
      if (solver.state_is_small() && level < 1) continue;
      seeds.push_back({.micro_batch = size,
                       .prefetch = fixed.prefetch.value_or(6),
                       .recompute = fixed.recompute ? least_recompute(fixed) : level,
                       .pressure = 0.5,
                       .carried = problem.workload.defers_update() ? kModestCarried : 0,
                       .on_cpu = on_cpu,
                       .sums_on_device = true});
    }
  }
  // Much carried state pays only where many activations are kept, whose memory it borrows.
  if (problem.workload.defers_update() && !solver.state_is_small()) {
    seeds.push_back({.micro_batch = size,
                     .prefetch = fixed.prefetch.value_or(3),
                     .recompute = fixed.recompute ? least_recompute(fixed) : 1.5,
                     .pressure = 0.5,
                     .carried = 0.25,
                     .on_cpu = 0.8});
  }
  // Offloaded activations pay only with less recomputation, which no single move reaches.
  seeds.push_back({.micro_batch = size,
                   .prefetch = fixed.prefetch.value_or(6),
                   .recompute = fixed.recompute ? least_recompute(fixed) : 2,
                   .activation_offload = 0.25,
                   .pressure = 0.5,
                   .carried = kModestCarried,
                   .on_cpu = 0.9});
  // Where a frozen base does not fit, an activation that leaves makes room for a weight, which would cross the link as
  // often. So all may as well leave, at any level.
  if (solver.base_is_frozen()) {
    for (const double level : levels({0, 1, 2, 3, 4}))
      seeds.push_back({size, fixed.prefetch.value_or(6), level, 1, 0.5});
  }
  // Where gradients go to the disk once a round, the rounds should be as large as both memories allow.
  if (problem.budget.disk > 0 && !fixed.recompute)
    seeds.push_back({size, fixed.prefetch.value_or(3), kEverything, 0.5, 0.5});
  // A long row's attention is too dear to recompute, so what it leaves goes to the host. The longest rows do not fit
  // even so.
  if (const double most = most_recompute(problem.workload); most > kEverything) {
    for (const double level : {kEverything - 1, kEverything, most}) {
      if (fixed.recompute && (level < kEverything || *fixed.recompute != Recompute::kAll)) continue;
      for (const double offload : {0.5, 0.75, 1.0}) {
        seeds.push_back({size, fixed.prefetch.value_or(2), level, offload, 0.5, 0, 0.9});
      }
    }
  }
  for (Knobs& seed : seeds) {
    seed.together = fixed.together.value_or(1);
    if (solver.state_is_small()) {
      seed.carried = 0;
      seed.on_cpu = 1;
      seed.sums_on_device = false;
    }
    if (problem.budget.disk > 0) {
      seed.host_room = problem.budget.host / 2;
      seed.carried = seed.on_cpu = 0;
    }
    seed.pressure = solver.first_pressure(seed);
  }
  return seeds;
}

}  // namespace spillway
