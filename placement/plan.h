#pragma once

#include "placement/lower/lowering.h"
#include "placement/placement.h"

namespace spillway {

// The most memory that a run holds, reserves included.
struct Footprint {
  int64_t device = 0;
  int64_t host = 0;
  int64_t pinned = 0;  // The part of that which is not reserve.
  int64_t disk = 0;

  // By how many bytes the worst of the limits is passed; at most 0 if it fits.
  int64_t excess(const Budget& budget) const {
    const int64_t in_memory = std::max({device - budget.device, host - budget.host, device + host - budget.together});
    return disk > budget.disk ? std::max(in_memory, disk - budget.disk) : in_memory;
  }
  bool fits(const Budget& budget) const { return excess(budget) <= 0; }

  // Grows until it holds the other too.
  void cover(const Footprint& other) {
    *this = {std::max(device, other.device), std::max(host, other.host), std::max(pinned, other.pinned),
             std::max(disk, other.disk)};
  }
};

// A placement with its memory worked out. Policies make many, and time only those that fit.
class Draft {
 public:
  Draft(const PlacementProblem& problem, const Placement& placement);
  Draft(const PlacementProblem& problem, Program program, int prefetch);

  // A pipeline soon repeats itself, so a few micro-batches stand for all. The figures are close, but not exact.
  static Draft estimate(const PlacementProblem& problem, const Placement& placement);

  const Footprint& footprint() const { return footprint_; }
  const Lowered& lowered() const { return lowered_; }
  Lowered& lowered() { return lowered_; }
  double step_seconds() const;

  // In a step, whatever the probe saw, both directions of the link together may move little more than one does alone,
  // and the CPU's update may be slower. This is the mean of the times with and without those limits, so that no plan
  // fills the link or the CPU for a small gain.
  double expected_seconds() const;

  // A stage is simulated alone. This adds the time that a pipeline takes to fill and to drain.
  double bubble_factor() const { return bubble_factor_; }

 private:
  struct Case {
    Rates rates;
    double host_speed = 1;
  };

  double mean_seconds(std::span<const Case> cases) const;

  Rates rates_;
  Lowered lowered_;
  Footprint footprint_;
  double bubble_factor_ = 1;
  int steady_slot_ = 0;  // Of an estimate: the one that stands for those left out.
};

// Memory that holds data from the start of one instruction to the end of another.
struct Holding {
  BufferId buffer = kNoBuffer;
  Space space = Space::kDevice;
  int64_t bytes = 0;
  bool fixed = false;  // For the whole run.
  int first = -1;
  int last = -1;  // Before `first`, if it is held across the end of the step.
};

struct Plan {
  Placement placement;
  Schedule schedule;
  Footprint footprint;
  std::vector<Holding> holdings;
  std::vector<Span> predicted;  // For each instruction.
  std::vector<double> section_seconds;
  double step_seconds = 0;
};

// Orders the copies, derives the events, and has the verifier prove the result.
Plan make_plan(const Lowered& lowered, const Footprint& footprint, const Rates& rates);
Plan make_plan(const PlacementProblem& problem, const Placement& placement);

}  // namespace spillway
