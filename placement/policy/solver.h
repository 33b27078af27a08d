#pragma once

#include <atomic>
#include <cmath>
#include <optional>

#include "placement/plan.h"
#include "placement/policy/knobs.h"

namespace spillway {

// Carried state is held on both sides at once. This share of it adds under half a byte a parameter, and gives nearly
// all of the gain.
constexpr double kModestCarried = 0.04;

struct SolvedKnobs {
  Knobs knobs;
  double seconds = INFINITY;  // Expected of a step, with the gain that it owes.
  int64_t excess = INT64_MAX;

  bool fits() const { return excess <= 0; }
  bool given_up() const { return excess == INT64_MAX; }  // As too slow, before its size was known.

  // Fitting comes first, and coming nearer to it. A gain too small to measure is not worth more memory or copies.
  bool beats(const SolvedKnobs& other) const {
    return fits() && other.fits() ? seconds < 0.999 * other.seconds : excess < other.excess && !other.fits();
  }
};

// Completes knobs with the least pressure and the most room on the host that keep the budgets, and times the result.
class Solver {
 public:
  Solver(const PlacementProblem& problem, bool keep_gathered);

  // It starts from the knobs' own values, and gives up once it is clear that a step would take `bar` seconds or more.
  // Several threads may call it.
  SolvedKnobs solve(Knobs knobs, double bar = INFINITY) const;

  // No draft is spent on a pressure at which the model alone is far too large.
  double first_pressure(const Knobs& knobs) const;

  // Whether the optimizer's state is too small for its path to matter, as under LoRA.
  bool state_is_small() const { return state_bytes_ < weight_bytes_ / 10; }

  // And the gradients too, which is not so under SGD in full.
  bool base_is_frozen() const { return state_is_small() && trained_bytes_ < weight_bytes_ / 10; }

  int64_t tasks_drafted() const { return tasks_drafted_; }  // The work so far, whatever the threads.

  bool estimates = false;  // See Draft::estimate.

 private:
  struct Probe {
    double pressure = 0;
    double surplus = 0;  // Bytes above the target.
  };
  struct Relief;

  Placement place(const Knobs& knobs) const;
  std::optional<Draft> draft_of(const Knobs& knobs, double bar) const;
  double seconds_of(const Draft& draft, const Knobs& knobs) const;
  void fill_host(SolvedKnobs& result, Draft& kept) const;
  Relief relief(const Knobs& knobs) const;
  double next_pressure(const Knobs& knobs, const std::optional<Probe>& over, const std::optional<Probe>& under,
                       int step) const;

  const PlacementProblem& problem_;
  bool keep_gathered_;
  double weight_bytes_ = 0;
  double trained_bytes_ = 0;  // Of those.
  double state_bytes_ = 0;
  mutable std::atomic<int64_t> tasks_drafted_ = 0;
};

}  // namespace spillway
