#include "placement/policy/auto_policy.h"

#include <fmt/format.h>

#include <algorithm>

#include "placement/policy/lean.h"
#include "placement/policy/search.h"
#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace spillway {
namespace {

// What holds the footprint that `of` gives for each stage, if it gives one for all.
template <class Of>
std::optional<Footprint> covering(std::span<LeanPlacements> stages, Of of) {
  Footprint most;
  for (LeanPlacements& stage : stages) {
    const std::optional<Footprint> footprint = std::invoke(of, stage);
    if (!footprint) return std::nullopt;
    most.cover(*footprint);
  }
  return most;
}

std::string explain(std::span<LeanPlacements> stages, const Machine& machine, const Budget& budget) {
  const auto lack = [&](const Footprint& need) {
    return "even the leanest placement " + describe_excess(need, budget);
  };
  const std::optional<Footprint> more_host = covering(stages, &LeanPlacements::least_host);
  const std::optional<Footprint> more_device = covering(stages, &LeanPlacements::least_device);
  // What a small host cannot take adds up to a GPU that nobody makes.
  const bool device_can_grow =
      more_device && more_device->device / 2 <= std::max(machine.device_bytes / 2, budget.device);
  std::vector<std::string> ways;
  if (more_host) {
    ways.push_back(fmt::format("{}with --host-memory {}", machine.has_gpu ? "on this GPU " : "",
                               format_bytes_flag(more_host->host)));
  }
  if (device_can_grow) {
    ways.push_back(fmt::format("{}with --gpu-memory {}", machine.has_gpu ? "on this host " : "",
                               format_bytes_flag(more_device->device)));
  }
  if (!ways.empty()) {
    return fmt::format("{}. It fits {}", lack(more_host ? *more_host : *more_device), fmt::join(ways, ", or "));
  }
  const Footprint whole = *covering(stages, &LeanPlacements::all_on_device);
  if (!whole.fits({.together = budget.together})) return lack(whole);
  const Footprint offloaded = *covering(stages, &LeanPlacements::all_on_host);
  const Footprint& need = offloaded.fits({.together = budget.together}) ? offloaded : whole;
  return fmt::format("{}. It fits with --gpu-memory {} --host-memory {}", lack(need), format_bytes_flag(need.device),
                     format_bytes_flag(need.host));
}

std::string lack_of_disk(int64_t bytes, const Budget& budget) {
  return fmt::format("what does not fit in memory {}. Free some space, or give another --offload-dir",
                     describe_excess({.disk = bytes}, budget));
}

PlacementProblem with_disk(PlacementProblem problem, int64_t bytes) {
  problem.budget.disk = bytes;
  return problem;
}

Footprint footprint_of(const PlacementProblem& problem, const Knobs& knobs, const FixedChoices& fixed) {
  return Draft(problem, placement_for(problem.workload, knobs, fixed.keep_gathered)).footprint();
}

// A lean placement that keeps the budgets of both memories, with the host as full as it goes.
std::optional<Knobs> lean_with_disk(const PlacementProblem& problem, const FixedChoices& fixed) {
  const std::optional<Knobs> empty = LeanPlacements(problem, fixed, true).fitting();
  if (!empty) return std::nullopt;
  const Budget budget = with_disk(problem, INT64_MAX).budget;
  const Footprint used = footprint_of(problem, *empty, fixed);
  Knobs full = *empty;
  full.host_room = std::min(budget.host - used.host, budget.together - used.host - used.device);
  return footprint_of(problem, full, fixed).fits(budget) ? full : *empty;
}

}  // namespace

Footprint AutoPolicy::least_footprint(const PlacementProblem& problem) const {
  LeanPlacements lean(problem, fixed_, problem.budget.disk > 0);
  const std::optional<Footprint> least = lean.least_device();
  return least ? *least : lean.all_on_device();
}

std::optional<int64_t> AutoPolicy::enough_disk(const PlacementProblem& problem) const {
  if (LeanPlacements(problem, fixed_).fitting()) return 0;
  const std::optional<Knobs> knobs = lean_with_disk(problem, fixed_);
  return knobs ? std::optional(footprint_of(problem, *knobs, fixed_).disk) : std::nullopt;
}

bool AutoPolicy::surely_fits(const PlacementProblem& problem) const {
  if (problem.budget.disk == 0) return LeanPlacements(problem, fixed_).fitting().has_value();
  const std::optional<int64_t> bytes = enough_disk(problem);
  return bytes && *bytes <= problem.budget.disk;
}

Placement AutoPolicy::choose(const PlacementProblem& problem) const {
  LeanPlacements lean(problem, fixed_);
  std::optional<Knobs> knobs = lean.fitting();
  if (knobs || lean.came_near()) {
    if (const std::optional<Knobs> faster = search_knobs(with_disk(problem, 0), fixed_)) knobs = faster;
  }
  if (!knobs && problem.budget.disk == 0) throw Refusal(explain({&lean, 1}, problem.machine, problem.budget));
  return placement_for(problem.workload, knobs ? *knobs : choose_with_disk(problem), fixed_.keep_gathered);
}

// The disk's room changes with everything that is written there, so it has a say only where it must.
Knobs AutoPolicy::choose_with_disk(const PlacementProblem& problem) const {
  const std::optional<Knobs> lean = lean_with_disk(problem, fixed_);
  if (!lean) throw Refusal(why_not({&problem, 1}));
  const auto need = [&](const Knobs& knobs) { return footprint_of(problem, knobs, fixed_).disk; };
  const Knobs fastest = search_knobs(with_disk(problem, INT64_MAX), fixed_).value_or(*lean);
  if (need(fastest) <= problem.budget.disk) return fastest;
  if (const std::optional<Knobs> smaller = search_knobs(problem, fixed_)) return *smaller;
  if (need(*lean) <= problem.budget.disk) return *lean;
  throw Refusal(lack_of_disk(std::min(need(fastest), need(*lean)), problem.budget));
}

std::string AutoPolicy::why_not(std::span<const PlacementProblem> stages) const {
  const Budget& budget = stages.front().budget;
  if (budget.disk > 0) {
    std::optional<int64_t> most = 0;
    for (const PlacementProblem& stage : stages) {
      const std::optional<int64_t> bytes = enough_disk(stage);
      most = most && bytes ? std::max(most, bytes) : std::nullopt;
    }
    if (most) return lack_of_disk(*most, budget);
  }
  std::vector<LeanPlacements> lean;
  for (const PlacementProblem& stage : stages) lean.emplace_back(stage, fixed_, budget.disk > 0);
  return explain(lean, stages.front().machine, budget);
}

}  // namespace spillway
