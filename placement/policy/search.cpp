#include "placement/policy/search.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include "placement/policy/seeds.h"
#include "placement/policy/solver.h"
#include "runtime/host/parallel.h"

namespace spillway {
namespace {

constexpr size_t kMostBlocksForFullSearch = 128;

// Once drafts of so many tasks are made, which takes a few seconds of CPU, each stage of the search stops early. A step
// that needs the disk is slow enough to deserve more. LoRA has few knobs, with the disk or without.
constexpr int64_t kEffort = 4'000'000;
constexpr int64_t kEffortWithDisk = 12'000'000;
constexpr int64_t kEffortForFrozenBase = 2'200'000;
constexpr size_t kMostStarts = 5;
constexpr int kMostTogether = 16;
constexpr int64_t kMostTasksTogether = 40'000;  // About, in a program.

using Candidate = SolvedKnobs;

// Whether one of these, which keeps its activations as the seed does, is far from fitting. A near miss says nothing,
// since copies queue up less behind a larger micro-batch.
bool outgrew(const std::vector<Candidate>& earlier, const Knobs& seed, const Budget& budget) {
  return std::ranges::any_of(earlier, [&](const Candidate& other) {
    return !other.given_up() && other.excess > budget.device / 4 && other.knobs.recompute == seed.recompute &&
           other.knobs.activation_offload == seed.activation_offload && other.knobs.retained == seed.retained;
  });
}

class Search {
 public:
  Search(const PlacementProblem& problem, const FixedChoices& fixed)
      : problem_(problem), fixed_(fixed), solver_(problem, fixed.keep_gathered) {
    solver_.estimates = pipelined();
  }

  // A pipeline is searched by estimates, and only their winner is worked out in full.
  Candidate run() {
    const Candidate found = search();
    if (!std::exchange(solver_.estimates, false) || !found.fits()) return found;
    if (const Candidate exact = solver_.solve(found.knobs); exact.fits()) return exact;
    tried_.clear();
    return search();
  }

 private:
  Candidate search() {
    std::vector<Candidate> starts = solve_seeds();
    Candidate best = starts.front();
    if (best.fits() && best.knobs.pressure == 0 && best.knobs.recompute == least_recompute(fixed_)) return trim(best);
    // A pipeline's drafts are several times as large, and its stages are planned in turn, so it gets a shorter search.
    // So does a very deep model, which seldom fits in one micro-batch, and whose drafts outgrow the CPU's caches.
    if (pipelined() || problem_.workload.graph().blocks().size() > kMostBlocksForFullSearch) return trim(descend(best));
    std::optional<Candidate> to_halve;  // The best whose gradients stay on the host, which halves need.
    const auto try_from = [&](const Candidate& start, double effort) {
      if (spent(effort)) return;
      const Candidate reached = descend(start, effort);
      if (reached.beats(best)) best = reached;
      if (!reached.knobs.sums_on_device && (!to_halve || reached.beats(*to_halve))) to_halve = reached;
    };
    // No single move leads from one kind of seed to another, so each kind's best gets a turn if it is near.
    std::set<std::tuple<int, bool, bool>> kinds;
    for (const Candidate& start : starts) {
      const Knobs& knobs = start.knobs;
      if (kinds.size() == kMostStarts || (kinds.size() > 1 && !(start.seconds < 1.1 * best.seconds))) break;
      if (kinds.emplace(knobs.micro_batch, knobs.sums_on_device, knobs.activation_offload > 0).second)
        try_from(start, 0.55);
    }
    if (!best.fits()) return best;
    if (const std::optional<Candidate> halved = halve_updates(to_halve.value_or(best), best)) try_from(*halved, 0.7);
    if (const std::optional<Candidate> spread = spread_updates(best)) try_from(*spread, 0.7);
    if (const std::optional<Candidate> grouped = regroup(best)) {
      if (grouped->beats(best)) best = *grouped;
      try_from(*grouped, 0.9);
    }
    return trim(polish(best));
  }

  bool spent(double share) const {
    const int64_t in_full = problem_.budget.disk > 0 ? kEffortWithDisk : kEffort;
    const int64_t effort = solver_.base_is_frozen() ? kEffortForFrozenBase : in_full;
    return static_cast<double>(solver_.tasks_drafted()) > share * static_cast<double>(effort);
  }

  // The best first.
  std::vector<Candidate> solve_seeds() {
    std::vector<int> sizes = micro_batch_choices(problem_.workload, fixed_);
    constexpr size_t kMostSizes = 6;
    if (sizes.size() > kMostSizes) sizes.erase(sizes.begin() + 1, sizes.end() - (kMostSizes - 1));
    std::vector<Candidate> starts;
    double fastest = INFINITY;
    for (const int size : sizes) {
      std::vector<Knobs> all = seed_knobs(problem_, fixed_, solver_, size);
      // In full, a single micro-batch may save the memory of all gradients.
      if (solver_.base_is_frozen())
        std::erase_if(all, [&](const Knobs& seed) { return outgrew(starts, seed, problem_.budget); });
      for (const Candidate& start : solve_all(all, 1.2 * fastest)) {
        starts.push_back(start);
        fastest = std::min(fastest, start.seconds);
      }
    }
    std::ranges::stable_sort(starts, {},
                             [](const Candidate& c) { return std::pair(std::max<int64_t>(c.excess, 0), c.seconds); });
    return starts;
  }

  // The CPU then does more before the forward pass needs it, so it gets a larger share.
  std::optional<Candidate> halve_updates(const Candidate& from, const Candidate& best) {
    const Workload& workload = problem_.workload;
    if (!workload.defers_update() || workload.format().moments != Moments::kFp32 || solver_.state_is_small() ||
        problem_.machine.rates.weights_only_speedup == 1 || from.knobs.on_cpu == 0 || from.knobs.pressure == 0 ||
        from.knobs.sums_on_device) {
      return {};
    }
    Knobs knobs = from.knobs;
    knobs.in_halves = true;
    knobs.on_cpu = std::min(1.0, knobs.on_cpu + 0.06);
    // Where nothing waits for the CPU yet, it pays only with less recomputation.
    Knobs keeping_more = knobs;
    keeping_more.recompute = std::max(least_recompute(fixed_), knobs.recompute - 0.2);
    keeping_more.on_cpu = std::min(1.0, knobs.on_cpu + 0.1);
    return best_near({knobs, keeping_more}, best);
  }

  // The same where the CPU would otherwise rest during the forward pass, which is about a third of a step.
  std::optional<Candidate> spread_updates(const Candidate& best) {
    if (!may_update_later() || solver_.state_is_small() || best.knobs.on_cpu == 0 || best.knobs.pressure == 0)
      return {};
    Knobs knobs = best.knobs;
    knobs.on_cpu = std::min(1.0, 1.3 * (1 - knobs.later) * knobs.on_cpu);
    knobs.later = 0.25;
    Knobs retaining = knobs;
    retaining.retained = std::max(knobs.retained, 0.1);
    return best_near({knobs, retaining}, best);
  }

  // The best of these starts, unless it is clearly slower.
  std::optional<Candidate> best_near(const std::vector<Knobs>& starts, const Candidate& best) {
    const double bar = 1.03 * best.seconds;
    std::optional<Candidate> found;
    for (const Candidate& start : solve_all(starts, bar)) {
      if (start.seconds < bar && (!found || start.beats(*found))) found = start;
    }
    return found;
  }

  // How many micro-batches of that size may go through a block together, fewest first. Each count splits them as evenly
  // as its rounds allow.
  std::vector<int> group_sizes(int micro_batch) const {
    const int count = ceil_div(problem_.workload.batch(), micro_batch);
    const int64_t tasks = 3 * std::ssize(problem_.workload.graph().nodes());
    std::vector<int> sizes = {1};
    for (int most = 2; most <= std::min(count, kMostTogether); most += std::max(1, most / 3)) {
      const int rounds = ceil_div(count, most);
      const int size = ceil_div(count, rounds);
      if (size > sizes.back() && size * std::min(rounds, 3) * tasks <= kMostTasksTogether) sizes.push_back(size);
    }
    return sizes;
  }

  // Larger rounds move the weights and gradients less often, and smaller micro-batches in the same round need less
  // memory while they work. The result may be a little slower, since the other knobs have yet to use that.
  std::optional<Candidate> regroup(const Candidate& best) {
    // A gradient that several blocks write would be summed in another order, and only a free micro-batch changes bits.
    if (fixed_.together || (fixed_.micro_batch && blocks_share_gradients(problem_.workload.graph()))) return {};
    std::optional<Candidate> reached;
    for (Knobs from = best.knobs; !spent(0.75);) {
      std::vector<Knobs> moves;
      const int round = from.micro_batch * from.together;
      for (const int size : micro_batch_choices(problem_.workload, fixed_)) {
        if (size > from.micro_batch || 2 * size < from.micro_batch) continue;
        const std::vector<int> groups = group_sizes(size);
        const auto same = std::ranges::lower_bound(groups, ceil_div(round, size));
        for (auto group = same; group != groups.end() && group - same < (size == from.micro_batch ? 3 : 2); ++group) {
          Knobs move = from;
          move.micro_batch = size;
          move.together = *group;
          if (move == from) continue;
          moves.push_back(move);
          // The other knobs have used up the memory that a larger round needs.
          if (!fixed_.recompute) move.recompute = std::max(move.recompute, kEverything);
          move.retained = 0;
          if (size * *group > round) moves.push_back(move);
        }
      }
      const Knobs before = from;
      const double bar = reached ? reached->seconds : 1.02 * best.seconds;
      for (const Candidate& move : solve_all(moves, bar)) {
        if (move.seconds < bar && (!reached || move.beats(*reached))) from = reached.emplace(move).knobs;
      }
      if (from == before || !reached->beats(best)) break;
    }
    return reached;
  }

  bool pipelined() const { return problem_.workload.graph().mesh().size(Group::kPipeline) > 1; }
  bool sharded() const { return problem_.workload.graph().mesh().size(Group::kData) > 1; }
  bool may_update_later() const { return !problem_.workload.defers_update() && problem_.budget.disk == 0; }

  // Moves one knob at a time, takes all the moves that helped together if that is better still, and then refines.
  Candidate descend(Candidate best, double effort = INFINITY) {
    constexpr int kMostRounds = 8;
    double stride = 1;
    for (int round = 0; round < kMostRounds && stride > 0.2 && !spent(effort); ++round) {
      const Candidate from = best;
      std::vector<Candidate> gains = solve_all(neighbours(from.knobs, stride), from.seconds);
      std::erase_if(gains, [&](const Candidate& candidate) { return !candidate.beats(from); });
      Knobs joint = from.knobs;
      for (const Candidate& gain : gains) {
        if (gain.beats(best)) best = gain;
        adopt(joint, from.knobs, gain.knobs);
      }
      for (const Candidate& together :
           solve_all(gains.size() > 1 ? std::vector{joint} : std::vector<Knobs>{}, best.seconds)) {
        if (together.beats(best)) best = together;
      }
      if (!best.fits() || !from.fits() ? gains.empty() : best.seconds > 0.99 * from.seconds) stride /= 2;
    }
    return best;
  }

  // Less recomputation needs more offload, which needs another mix of update paths. So this moves many knobs at once,
  // in directions that are scattered but always the same.
  Candidate polish(Candidate best) {
    constexpr int kRounds = 6;
    const size_t trials_a_round = solver_.base_is_frozen() ? 6 : 12;
    uint32_t draws = 0;
    const auto draw = [&] { return static_cast<double>(RandomKey{1}.bits(draws++)) * 0x1p-31 - 1; };
    for (int round = 0; round < kRounds && !spent(1); ++round) {
      std::vector<Knobs> trials(trials_a_round, best.knobs);
      for (Knobs& trial : trials) {
        for (const Axis& axis : axes()) {
          trial.*axis.knob = std::clamp(trial.*axis.knob + draw() * axis.step * 2 / (round + 3), 0.0, axis.most);
        }
        if (best.knobs.carried <= kModestCarried) trial.carried = std::min(trial.carried, kModestCarried);
      }
      for (const Candidate& trial : solve_all(trials, best.seconds)) {
        if (trial.beats(best)) best = trial;
      }
    }
    return best;
  }

  // Carried state and offloaded activations take memory on both sides, and their copies delay launches by more than the
  // simulator knows. So each is cut back for as long as that is predicted to cost nothing.
  Candidate trim(Candidate best) {
    const double most_seconds = 1.0001 * best.seconds;
    for (const auto knob : {&Knobs::carried, &Knobs::activation_offload, &Knobs::later}) {
      const Knobs from = best.knobs;
      for (const double share : {0.0, 0.5, 0.75}) {
        if (from.*knob == 0) break;
        Knobs less = from;
        less.*knob *= share;
        if (const Candidate trimmed = solver_.solve(less, 1.01 * most_seconds); trimmed.seconds <= most_seconds) {
          best = trimmed;
          break;
        }
      }
    }
    return best;
  }

  struct Axis {
    double Knobs::*knob;
    double step;
    double most;
  };

  std::vector<Axis> axes() const {
    std::vector<Axis> all = {{&Knobs::activation_offload, 0.4, 1}};
    // A retained weight fills the device at its peak, so one that is frozen and whole might as well live there.
    if (!solver_.base_is_frozen() || sharded()) all.push_back({&Knobs::retained, 0.8, 1});
    if (!fixed_.recompute) all.push_back({&Knobs::recompute, 0.75, most_recompute(problem_.workload)});
    if (solver_.state_is_small()) return all;
    all.push_back({&Knobs::on_cpu, 0.25, 1});
    if (problem_.workload.defers_update()) all.push_back({&Knobs::carried, 0.06, 1});
    if (may_update_later()) all.push_back({&Knobs::later, 0.15, 1});
    return all;
  }

  static void adopt(Knobs& joint, const Knobs& from, const Knobs& moved) {
    for (const auto knob : {&Knobs::recompute, &Knobs::activation_offload, &Knobs::carried, &Knobs::on_cpu,
                            &Knobs::retained, &Knobs::later}) {
      if (moved.*knob != from.*knob) joint.*knob = moved.*knob;
    }
    if (moved.prefetch != from.prefetch) joint.prefetch = moved.prefetch;
  }

  std::vector<Knobs> neighbours(const Knobs& from, double stride) const {
    std::vector<Knobs> all;
    for (const Axis& axis : axes()) {
      for (const double change : {-axis.step, axis.step}) {
        all.push_back(from);
        all.back().*axis.knob = std::clamp(from.*axis.knob + change * stride, 0.0, axis.most);
      }
    }
    if (!fixed_.prefetch) {
      for (const int prefetch : {from.prefetch / 2, std::min(std::max(1, 2 * from.prefetch), 48)}) {
        all.push_back(from);
        all.back().prefetch = prefetch;
      }
    }
    return all;
  }

  // Those that were not tried before, in parallel.
  std::vector<Candidate> solve_all(std::vector<Knobs> all, double bar) {
    std::erase_if(all, [&](Knobs knobs) {
      knobs.pressure = 0;
      knobs.host_room = kAllOnHost;
      return !tried_.insert(knobs).second;
    });
    std::vector<Candidate> solved(all.size());
    parallel_blocks(std::ssize(all), 1, [&](int64_t i, int64_t /*end*/) { solved[i] = solver_.solve(all[i], bar); });
    return solved;
  }

  const PlacementProblem& problem_;
  const FixedChoices& fixed_;
  Solver solver_;
  std::set<Knobs> tried_;
};

}  // namespace

std::optional<Knobs> search_knobs(const PlacementProblem& problem, const FixedChoices& fixed) {
  PlacementProblem apart = problem;
  // Where both sides come out of one memory, only the disk relieves it, and each side gets its part to fill.
  if (Budget& budget = apart.budget; budget.disk > 0 && budget.device > budget.together - budget.host) {
    budget.device = std::min(budget.device, budget.together - std::min(budget.host, budget.together / 2));
    budget.host = budget.together - budget.device;
  }
  const Candidate best = Search(apart, fixed).run();
  return best.fits() ? std::optional(best.knobs) : std::nullopt;
}

}  // namespace spillway
