#include "placement/policy/static_policy.h"

#include <algorithm>

#include "placement/policy/choices.h"
#include "placement/policy/spill.h"
#include "runtime/base/error.h"

namespace spillway {
namespace {

constexpr int kDefaultPrefetch = 3;

template <class Item>
std::vector<int64_t> elements_of(const std::vector<Item>& items) {
  std::vector<int64_t> sizes(items.size());
  std::ranges::transform(items, sizes.begin(), &Item::elements);
  return sizes;
}

}  // namespace

std::string Fractions::flags() const {
  return fmt::format("--offload-optim-frac {:g} --offload-param-frac {:g} --shard-param-frac {:g}{}", offload_optim,
                     offload_param, shard_param,
                     offload_disk == 0 ? "" : fmt::format(" --offload-disk-frac {:g}", offload_disk));
}

StaticPolicy::StaticPolicy(const Fractions& fractions, const FixedChoices& fixed)
    : fractions_(fractions), fixed_(fixed) {
  for (const double fraction :
       {fractions.shard_param, fractions.offload_optim, fractions.offload_param, fractions.offload_disk}) {
    if (!(fraction >= 0 && fraction <= 1)) refuse("each fraction must be from 0 to 1: {}", fractions.flags());
  }
}

Placement StaticPolicy::place(const Workload& workload, int micro_batch, double recompute) const {
  const ChunkLayout& layout = workload.layout();
  Placement placement{micro_batch,
                      fixed_.prefetch.value_or(kDefaultPrefetch),
                      std::vector<ChunkPlacement>(layout.chunks.size()),
                      std::vector(layout.slices.size(), UpdatePath::kResident),
                      activation_plans(workload, recompute, 0),
                      {fixed_.together.value_or(1)}};

  const std::vector<bool> on_cpu =
      take_share(elements_of(layout.slices), last_first(layout.slices.size()), fractions_.offload_optim);
  for (size_t slice = 0; slice < on_cpu.size(); ++slice) {
    if (!on_cpu[slice]) continue;
    placement.slices[slice] = UpdatePath::kHost;
    placement.chunks[layout.slices[slice].chunk].gradients = Space::kHost;
  }

  const std::vector<int64_t> sizes = elements_of(layout.chunks);
  std::vector<int> order = last_first(sizes.size());
  const std::vector<bool> offloaded = take_share(sizes, order, fixed_.keep_gathered ? 0 : fractions_.offload_param);
  std::erase_if(order, [&](int chunk) { return !offloaded[chunk] && layout.chunks[chunk].shards == 1; });
  const std::vector<bool> retained = take_share(sizes, order, fixed_.keep_gathered ? 1 : 1 - fractions_.shard_param);
  for (const int chunk : order) {
    if (offloaded[chunk]) placement.chunks[chunk].weights = Space::kHost;
    placement.chunks[chunk].retained = retained[chunk];
  }
  spill_share(workload, fractions_.offload_disk, placement);
  return placement;
}

std::optional<Placement> StaticPolicy::fastest_that_fits(const PlacementProblem& problem) const {
  const int least = static_cast<int>(fixed_.recompute.value_or(Recompute::kNone));
  const int most = static_cast<int>(fixed_.recompute.value_or(Recompute::kAll));
  std::optional<Placement> best;
  double best_seconds = 0;
  for (const int micro_batch : micro_batch_choices(problem.workload, fixed_)) {
    for (int level = least; level <= most; ++level) {
      Placement placement = place(problem.workload, micro_batch, level);
      const Draft draft(problem, placement);
      if (!draft.footprint().fits(problem.budget)) continue;
      if (const double seconds = draft.step_seconds(); !best || seconds < 0.995 * best_seconds) {
        best = std::move(placement);
        best_seconds = seconds;
      }
      break;
    }
  }
  return best;
}

Placement StaticPolicy::leanest(const Workload& workload) const {
  return place(workload, micro_batch_choices(workload, fixed_).front(),
               static_cast<int>(fixed_.recompute.value_or(Recompute::kAll)));
}

Footprint StaticPolicy::least_footprint(std::span<const PlacementProblem> stages) const {
  Footprint most;
  for (const PlacementProblem& stage : stages) most.cover(Draft(stage, leanest(stage.workload)).footprint());
  return most;
}

// Offloads more and more, state before weights and the disk last, and then gives up the user's other choices.
std::string StaticPolicy::remedy(std::span<const PlacementProblem> stages) const {
  constexpr int kSteps = 20;
  for (const bool keeps_choices : {true, false}) {
    for (int step = 0; step <= (stages.front().budget.disk > 0 ? 3 : 2) * kSteps; ++step) {
      const auto share = [&](int part) { return std::clamp(step - part * kSteps, 0, kSteps) / double{kSteps}; };
      const Fractions fractions{step > kSteps ? 1.0 : 0.0, share(0), share(1), share(2)};
      const StaticPolicy other(fractions, keeps_choices ? fixed_ : FixedChoices{.prefetch = 0});
      if (!other.least_footprint(stages).fits(stages.front().budget)) continue;
      // The flags are added to the user's, so they must also undo those that this leaves out.
      return fmt::format("This would fit: {}{}{}{}{}; or use --placement auto", fractions.flags(),
                         fractions.offload_disk == 0 && fractions_.offload_disk > 0 ? " --offload-disk-frac 0" : "",
                         keeps_choices ? "" : " --micro-batch 1 --recompute all --prefetch 0",
                         !keeps_choices && fixed_.together > 1 ? " --layer-major 1" : "",
                         !keeps_choices && fixed_.keep_gathered ? ", without --keep-gathered" : "");
    }
  }
  return "No fractions fit these budgets; --placement auto may, and says what it needs if not";
}

Placement StaticPolicy::choose(const PlacementProblem& problem) const {
  if (std::optional<Placement> placement = fastest_that_fits(problem)) return *std::move(placement);
  // Collectives that run beside compute take memory, and the user did not ask for that.
  if (!fixed_.prefetch && problem.workload.graph().mesh().ranks() > 1) {
    FixedChoices in_turn = fixed_;
    in_turn.prefetch = 0;
    if (std::optional<Placement> placement = StaticPolicy(fractions_, in_turn).fastest_that_fits(problem))
      return *std::move(placement);
  }
  throw Refusal(why_not({&problem, 1}));
}

std::string StaticPolicy::why_not(std::span<const PlacementProblem> stages) const {
  return fmt::format("this placement {}. {}", describe_excess(least_footprint(stages), stages.front().budget),
                     remedy(stages));
}

}  // namespace spillway
