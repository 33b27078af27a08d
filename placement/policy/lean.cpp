#include "placement/policy/lean.h"

#include <algorithm>

#include "placement/policy/choices.h"

namespace spillway {
namespace {

constexpr double kPathLength = kMostPressure + 1;  // The pressure, and the share of activations.
constexpr int kHalvings = 11;
constexpr int kFewSequences = 4;
constexpr double kNear = 1.02;

double ratio(int64_t bytes, int64_t limit) { return static_cast<double>(bytes) / static_cast<double>(limit); }

}  // namespace

LeanPlacements::LeanPlacements(const PlacementProblem& problem, const FixedChoices& fixed, bool spills)
    : problem_(problem), fixed_(fixed), spills_(spills) {
  const Workload& workload = problem.workload;
  const auto add_paths = [&](int micro_batch) {
    paths_.push_back({micro_batch, 1, 0});
    // Weights that leave the device need room there to come back to. State and activations need less.
    paths_.push_back({micro_batch, 0, 1});
    if (micro_batch < workload.batch() || !workload.defers_update()) return;
    // A lone micro-batch's gradients take the place of its activations, so each side should hold as much of both.
    for (const double share : {0.25, 0.5, 0.75, 1.0}) {
      paths_.push_back({micro_batch, 1, share});
      paths_.push_back({micro_batch, 0, 1 - share});
    }
  };
  const std::vector<int> sizes = micro_batch_choices(workload, fixed);
  add_paths(sizes.front());
  // That can pay for a few more sequences at once. With no barrier before the update it can pay for many, since the
  // gradients then need only a small ring.
  const bool whole_may_pay = workload.batch() <= kFewSequences || !workload.defers_update();
  if (sizes.size() > 1 && sizes.back() == workload.batch() && whole_may_pay) add_paths(sizes.back());
}

Knobs LeanPlacements::knobs_at(const Path& path, double position) const {
  const double pressure = std::clamp(position - path.early_activations, 0.0, kMostPressure);
  return {.micro_batch = path.micro_batch,
          .prefetch = fixed_.prefetch.value_or(0),
          .recompute = fixed_.recompute.value_or(Recompute::kAll) == Recompute::kAll
                           ? most_recompute(problem_.workload)
                           : static_cast<double>(*fixed_.recompute),
          .activation_offload = position - pressure,
          .pressure = pressure,
          .on_cpu = position == 0 ? 0 : path.on_cpu,
          .together = fixed_.together.value_or(1),
          .host_room = spills_ ? 0 : kAllOnHost};
}

const Footprint& LeanPlacements::footprint_of(const Knobs& knobs) {
  if (const auto known = seen_.find(knobs); known != seen_.end()) return known->second;
  const Draft draft(problem_, placement_for(problem_.workload, knobs, fixed_.keep_gathered));
  Footprint& footprint = seen_[knobs] = draft.footprint();
  footprint.disk = 0;
  return footprint;
}

// Where both sides come out of one memory, a move to the host only adds copies. So their sum counts as the host's.
bool LeanPlacements::keeps(Side side, const Footprint& footprint) const {
  const Budget& budget = problem_.budget;
  return footprint.fits(side == &Footprint::device ? Budget{.device = budget.device}
                                                   : Budget{.host = budget.host, .together = budget.together});
}

template <class Visit>
void LeanPlacements::walk(const Path& path, Side side, const Visit& visit) {
  // The end at which this side has the most, and the other.
  double full = side == &Footprint::device ? 0 : kPathLength;
  double empty = kPathLength - full;
  for (int step = 0; step < 2 + kHalvings && full != empty; ++step) {
    const double position = step == 0 ? full : (step == 1 ? empty : (full + empty) / 2);
    const Knobs knobs = knobs_at(path, position);
    const Footprint& footprint = footprint_of(knobs);
    if (!visit(knobs, footprint)) return;
    (keeps(side, footprint) ? empty : full) = position;
  }
}

std::optional<Knobs> LeanPlacements::fitting() {
  const Budget& budget = problem_.budget;
  std::optional<Knobs> found;
  const auto visit = [&](const Knobs& knobs, const Footprint& footprint) {
    if (footprint.fits(budget)) found = knobs;
    // No move helps a placement that is too large on both sides.
    return !found && std::min(ratio(footprint.device, budget.device), ratio(footprint.host, budget.host)) <= kNear;
  };
  for (const Path& path : paths_) {
    for (const Side side : {&Footprint::host, &Footprint::device}) {
      if (!found) walk(path, side, visit);
    }
  }
  return found;
}

bool LeanPlacements::came_near() const {
  const Budget& budget = problem_.budget;
  return std::ranges::any_of(seen_, [&](const auto& entry) {
    const Footprint& footprint = entry.second;
    return std::max({ratio(footprint.device, budget.device), ratio(footprint.host, budget.host),
                     ratio(footprint.device + footprint.host, budget.together)}) <= kNear;
  });
}

std::optional<Footprint> LeanPlacements::least(Side side, Side kept_side) {
  std::optional<Footprint> best;
  for (const Path& path : paths_) {
    walk(path, kept_side, [&](const Knobs& /*knobs*/, const Footprint& footprint) {
      const bool suits = keeps(kept_side, footprint) && footprint.fits({.together = problem_.budget.together});
      if (suits && (!best || footprint.*side < (*best).*side)) best = footprint;
      return true;
    });
  }
  return best;
}

std::optional<Footprint> LeanPlacements::least_host() { return least(&Footprint::host, &Footprint::device); }

std::optional<Footprint> LeanPlacements::least_device() {
  if (keeps(&Footprint::host, all_on_host())) return all_on_host();
  return least(&Footprint::device, &Footprint::host);
}

Footprint LeanPlacements::all_on_host() { return footprint_of(knobs_at(paths_.front(), kPathLength)); }

Footprint LeanPlacements::all_on_device() {
  const Footprint& first = footprint_of(knobs_at(paths_.front(), 0));
  const Footprint& last = footprint_of(knobs_at(paths_.back(), 0));
  return last.device < first.device ? last : first;
}

}  // namespace spillway
