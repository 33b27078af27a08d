#include "tools/tune/sweep.h"

#include <algorithm>
#include <map>

#include "runtime/host/parallel.h"

namespace spillway {
namespace {

constexpr int kWhole = 100;

// In hundredths, so that the printed flags are short and mean exactly what was tried.
struct Point {
  int param = 0;
  int optim = 0;
  int shard = 0;

  auto operator<=>(const Point&) const = default;
};

class Sweeper {
 public:
  Sweeper(const PlacementProblem& problem, const FixedChoices& fixed, const HeldFractions& held)
      : problem_(problem), fixed_(fixed), held_(held) {}

  Sweep run() {
    // Where both budgets are tight, what fits can lie between the points of a coarse grid.
    for (const int step : {25, 10, 5}) {
      if (ranking().empty()) try_all(grid(step));
    }
    for (const int step : {12, 6, 3, 1}) refine(step, step > 3 ? 2 : 1);
    look_past_the_budget();
    refine(1, 1);

    Sweep sweep{.tried = static_cast<int>(results_.size())};
    for (const Point& point : ranking()) sweep.ranked.push_back(*results_.at(point));
    for (const auto& [point, result] : results_) sweep.fitted += result ? 1 : 0;
    return sweep;
  }

 private:
  // Within range, and 0 in each fraction that is held or has no effect.
  Point normal(Point point) const {
    point.optim = held_.offload_optim ? 0 : std::clamp(point.optim, 0, kWhole);
    point.param = held_.offload_param || fixed_.keep_gathered ? 0 : std::clamp(point.param, 0, kWhole);
    const bool sharded = problem_.workload.graph().mesh().size(Group::kData) > 1;
    const bool can_release = !fixed_.keep_gathered && (sharded || fractions(point).offload_param > 0);
    point.shard = held_.shard_param || !can_release ? 0 : std::clamp(point.shard, 0, kWhole);
    return point;
  }

  Fractions fractions(Point point) const {
    return {held_.shard_param.value_or(point.shard / double{kWhole}),
            held_.offload_optim.value_or(point.optim / double{kWhole}),
            held_.offload_param.value_or(point.param / double{kWhole}), held_.offload_disk};
  }

  // Releasing weights after each use costs no host memory, so its two ends tell enough at first.
  static std::vector<Point> grid(int step) {
    std::vector<Point> points;
    for (int param = 0; param <= kWhole; param += step) {
      for (int optim = 0; optim <= kWhole; optim += step) {
        points.push_back({param, optim, kWhole});
        if (step > 10) points.push_back({param, optim, 0});
      }
    }
    return points;
  }

  // The best setting lies against a budget, so two of the moves trade one fraction for another along it.
  void refine(int step, size_t starts) {
    for (bool moved = true; moved;) {
      const std::vector<Point> before = ranking();
      std::vector<Point> points;
      for (const auto& [param, optim, shard] : std::span(before).first(std::min(starts, before.size()))) {
        for (const int by : {-step, step}) {
          points.push_back({param, optim + by, shard});
          points.push_back({param + 2 * by, optim, shard});
          points.push_back({param, optim, shard + 4 * by});
          points.push_back({param + 4 * by, optim - by, shard});
        }
      }
      try_all(points);
      constexpr double kWorthwhile = 0.998;
      moved = !before.empty() && seconds(ranking().front()) < kWorthwhile * seconds(before.front());
    }
  }

  // Buffers pack better at some sizes, so a setting may fit although one that offloads a little more does not.
  void look_past_the_budget() {
    constexpr int kReach = 8;
    const std::vector<Point> ranked = ranking();
    std::vector<Point> points;
    for (int by = 1; by <= kReach && !ranked.empty(); ++by)
      points.push_back({ranked[0].param, ranked[0].optim - by, ranked[0].shard});
    try_all(points);
  }

  void try_all(std::span<const Point> points) {
    std::vector<std::pair<const Point, std::optional<Candidate>>*> fresh;
    for (const Point& point : points) {
      if (const auto [entry, is_new] = results_.try_emplace(normal(point)); is_new) fresh.push_back(&*entry);
    }
    parallel_blocks(std::ssize(fresh), 1, [&](int64_t i, int64_t /*end*/) {
      auto& [point, result] = *fresh[i];
      if (auto placement = StaticPolicy(fractions(point), fixed_).fastest_that_fits(problem_)) {
        result = simulate_candidate(problem_, *std::move(placement), fractions(point));
      }
    });
  }

  double seconds(Point point) const { return results_.at(point)->predicted_seconds; }

  // The points that fit, the fastest first. Of equals, the one that offloads least stays.
  std::vector<Point> ranking() const {
    std::vector<Point> points;
    for (const auto& [point, result] : results_) {
      if (result) points.push_back(point);
    }
    const auto outcome = [&](const Point& point) {
      const Candidate& candidate = *results_.at(point);
      return std::tuple(candidate.predicted_seconds, candidate.footprint.device, candidate.footprint.host);
    };
    std::ranges::stable_sort(points, {}, outcome);
    points.erase(std::ranges::unique(points, {}, outcome).begin(), points.end());
    return points;
  }

  const PlacementProblem& problem_;
  FixedChoices fixed_;
  HeldFractions held_;
  std::map<Point, std::optional<Candidate>> results_;
};

}  // namespace

Candidate simulate_candidate(const PlacementProblem& problem, Placement placement, std::optional<Fractions> fractions) {
  const Draft draft(problem, placement);
  return {fractions, std::move(placement), draft.footprint(), draft.step_seconds()};
}

Sweep sweep_fractions(const PlacementProblem& problem, const FixedChoices& fixed, const HeldFractions& held) {
  return Sweeper(problem, fixed, held).run();
}

Candidate with_shard_fraction(const PlacementProblem& problem, const FixedChoices& fixed, const Candidate& candidate,
                              double shard) {
  Fractions fractions = candidate.fractions.value();
  fractions.shard_param = shard;
  Placement placement = candidate.placement;
  placement.chunks = StaticPolicy(fractions, fixed).place(problem.workload, placement.micro_batch, 0).chunks;
  return simulate_candidate(problem, std::move(placement), fractions);
}

std::vector<Candidate> shard_series(const PlacementProblem& problem, const FixedChoices& fixed,
                                    const Candidate& candidate) {
  constexpr int kParts = 8;
  std::vector<Candidate> series(kParts + 1);
  parallel_blocks(kParts + 1, 1, [&](int64_t part, int64_t /*end*/) {
    series[part] = with_shard_fraction(problem, fixed, candidate, static_cast<double>(part) / kParts);
  });
  const bool alike = std::ranges::equal(series.front().placement.chunks, series.back().placement.chunks, {},
                                        &ChunkPlacement::retained, &ChunkPlacement::retained);
  return alike ? std::vector<Candidate>() : series;
}

}  // namespace spillway
