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

}  // namespace

Footprint AutoPolicy::least_footprint(const PlacementProblem& problem) const {
  LeanPlacements lean(problem, fixed_);
  const std::optional<Footprint> least = lean.least_device();
  return least ? *least : lean.all_on_device();
}

bool AutoPolicy::surely_fits(const PlacementProblem& problem) const {
  return LeanPlacements(problem, fixed_).fitting().has_value();
}

Placement AutoPolicy::choose(const PlacementProblem& problem) const {
  LeanPlacements lean(problem, fixed_);
  std::optional<Knobs> knobs = lean.fitting();
  if (knobs || lean.came_near()) {
    if (const std::optional<Knobs> faster = search_knobs(problem, fixed_)) knobs = faster;
  }
  if (!knobs) throw Refusal(explain({&lean, 1}, problem.machine, problem.budget));
  return placement_for(problem.workload, *knobs, fixed_.keep_gathered);
}

std::string AutoPolicy::why_not(std::span<const PlacementProblem> stages) const {
  std::vector<LeanPlacements> lean;
  for (const PlacementProblem& stage : stages) lean.emplace_back(stage, fixed_);
  return explain(lean, stages.front().machine, stages.front().budget);
}

}  // namespace spillway
