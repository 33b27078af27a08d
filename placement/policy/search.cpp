#include "placement/policy/search.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "placement/policy/spill.h"
#include "runtime/base/units.h"
#include "runtime/host/parallel.h"

namespace spillway {
namespace {

constexpr int kDeepPrefetch = 32;  // A block offloads several activations, and each counts as a copy.
constexpr size_t kMostBlocksForFullSearch = 128;

// Carried state is held on both sides at once. This share of it adds under half a byte a parameter, and gives nearly
// all of the gain. A plan that carries more has to save this share of a micro-batch's time, which is what an update
// lies under.
constexpr double kModestCarried = 0.04;
constexpr double kGainForMoreCarried = 0.015;

struct Candidate {
  Knobs knobs;
  double seconds = INFINITY;  // Expected of a step, with the gain that it owes.
  int64_t excess = INT64_MAX;

  bool fits() const { return excess <= 0; }

  // Fitting comes first, and coming nearer to it. A gain too small to measure is not worth more memory or copies.
  bool beats(const Candidate& other) const {
    return fits() && other.fits() ? seconds < 0.999 * other.seconds : excess < other.excess && !other.fits();
  }
};

class Search {
 public:
  Search(const PlacementProblem& problem, const FixedChoices& fixed)
      : problem_(problem), fixed_(fixed), estimates_(pipelined()) {
    const StateFormat& format = problem.workload.format();
    for (const Chunk& chunk : problem.workload.layout().chunks) {
      weight_bytes_ += static_cast<double>(chunk.weight_bytes());
      if (chunk.trainable) state_bytes_ += static_cast<double>(StatePlanes(format, chunk.elements).bytes);
    }
  }

  // A pipeline is searched by estimates, and only their winner is worked out in full.
  Candidate run() {
    const Candidate found = search();
    if (!std::exchange(estimates_, false) || !found.fits()) return found;
    if (const Candidate exact = solve(found.knobs); exact.fits()) return exact;
    tried_.clear();
    return search();
  }

 private:
  Candidate search() {
    std::vector<Candidate> starts = solve_all(seeds());
    std::ranges::stable_sort(starts, {},
                             [](const Candidate& c) { return std::pair(std::max<int64_t>(c.excess, 0), c.seconds); });
    Candidate best = starts.front();
    if (best.fits() && best.knobs.pressure == 0 && best.knobs.recompute == least_recompute()) return trim(best);
    // A pipeline's drafts are several times as large, and its stages are planned in turn, so it gets a shorter search.
    // So does a very deep model, which seldom fits in one micro-batch, and whose drafts outgrow the CPU's caches.
    if (pipelined() || problem_.workload.graph().blocks().size() > kMostBlocksForFullSearch) return trim(descend(best));
    // Those that offload activations start nearer their best, so they would crowd out the others. Polishing suits them.
    std::erase_if(starts, [](const Candidate& start) { return start.knobs.activation_offload > 0; });
    // No move leads to or from those that sum on the device, so their best gets a turn of its own if it is near.
    const auto summing =
        std::ranges::stable_partition(starts, [](const Candidate& c) { return !c.knobs.sums_on_device; });
    const auto try_from = [&](const Candidate& start) {
      if (const Candidate reached = descend(start); reached.beats(best)) best = reached;
    };
    std::for_each_n(starts.begin(), std::min<int64_t>(summing.begin() - starts.begin(), 2), try_from);
    const auto roomy = std::ranges::find_if(summing, [](const Candidate& c) { return c.knobs.pressure < 1; });
    if (roomy != summing.end() && roomy->seconds < 1.1 * best.seconds) try_from(*roomy);
    return best.fits() ? trim(polish(best)) : best;
  }

  bool pipelined() const { return problem_.workload.graph().mesh().size(Group::kPipeline) > 1; }
  double least_recompute() const { return static_cast<int>(fixed_.recompute.value_or(Recompute::kNone)); }

  std::vector<Knobs> seeds() const {
    std::vector<int> sizes = micro_batch_choices(problem_.workload, fixed_);
    constexpr size_t kMostSizes = 6;
    if (sizes.size() > kMostSizes) sizes.erase(sizes.begin() + 1, sizes.end() - (kMostSizes - 1));
    std::vector<Knobs> seeds;
    for (const int size : sizes) {
      Knobs knobs{.micro_batch = size, .prefetch = fixed_.prefetch.value_or(6), .pressure = 0.5, .on_cpu = 0.65};
      for (const double level : fixed_.recompute ? std::vector{least_recompute()} : std::vector<double>{0, 1, 2, 4}) {
        knobs.recompute = level;
        knobs.carried = level < 2 ? kModestCarried : 0;
        knobs.retained = 0;
        seeds.push_back(knobs);
        knobs.retained = 1;  // ZeRO-2 beside ZeRO-3.
        if (problem_.workload.graph().mesh().size(Group::kData) > 1) seeds.push_back(knobs);
      }
      // Otherwise the host's gradients go down and come up again for every micro-batch.
      if (size < problem_.workload.batch() && !pipelined()) {
        seeds.push_back({.micro_batch = size,
                         .prefetch = fixed_.prefetch.value_or(6),
                         .recompute = fixed_.recompute ? least_recompute() : 1,
                         .pressure = 0.5,
                         .carried = problem_.workload.defers_update() ? kModestCarried : 0,
                         .on_cpu = 0.65,
                         .sums_on_device = true});
      }
      // Much carried state pays only where many activations are kept, whose memory it borrows.
      if (problem_.workload.defers_update()) {
        seeds.push_back({.micro_batch = size,
                         .prefetch = fixed_.prefetch.value_or(3),
                         .recompute = fixed_.recompute ? least_recompute() : 1.5,
                         .pressure = 0.5,
                         .carried = 0.25,
                         .on_cpu = 0.8});
      }
      // Offloaded activations pay only with a deep queue and less recomputation, which no single move reaches.
      seeds.push_back({.micro_batch = size,
                       .prefetch = fixed_.prefetch.value_or(kDeepPrefetch),
                       .recompute = fixed_.recompute ? least_recompute() : 2,
                       .activation_offload = 0.25,
                       .pressure = 0.5,
                       .carried = kModestCarried,
                       .on_cpu = 0.9});
    }
    for (Knobs& seed : seeds) {
      seed.together = fixed_.together.value_or(1);
      if (problem_.budget.disk > 0) {
        seed.host_room = problem_.budget.host / 2;
        seed.carried = seed.on_cpu = 0;
      }
      seed.pressure = first_pressure(seed);
    }
    return seeds;
  }

  // Moves one knob at a time, takes all the moves that helped together if that is better still, and then refines.
  Candidate descend(Candidate best) {
    constexpr int kMostRounds = 8;
    double stride = 1;
    for (int round = 0; round < kMostRounds && stride > 0.2; ++round) {
      const Candidate from = best;
      std::vector<Candidate> gains = solve_all(neighbours(from.knobs, stride));
      std::erase_if(gains, [&](const Candidate& candidate) { return !candidate.beats(from); });
      Knobs joint = from.knobs;
      for (const Candidate& gain : gains) {
        if (gain.beats(best)) best = gain;
        adopt(joint, from.knobs, gain.knobs);
      }
      for (const Candidate& together : solve_all(gains.size() > 1 ? std::vector{joint} : std::vector<Knobs>{})) {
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
    constexpr int kTrialsARound = 12;
    uint32_t draws = 0;
    const auto draw = [&] { return static_cast<double>(RandomKey{1}.bits(draws++)) * 0x1p-31 - 1; };
    for (int round = 0; round < kRounds; ++round) {
      std::vector<Knobs> trials(kTrialsARound, best.knobs);
      for (Knobs& trial : trials) {
        for (const Axis& axis : axes()) {
          trial.*axis.knob = std::clamp(trial.*axis.knob + draw() * axis.step * 2 / (round + 3), 0.0, axis.most);
        }
        if (best.knobs.carried <= kModestCarried) trial.carried = std::min(trial.carried, kModestCarried);
        if (!fixed_.prefetch && trial.activation_offload > 0) trial.prefetch = kDeepPrefetch;
      }
      for (const Candidate& trial : solve_all(trials)) {
        if (trial.beats(best)) best = trial;
      }
    }
    return best;
  }

  // Carried state and offloaded activations take memory on both sides, and their copies delay launches by more than the
  // simulator knows. So each is cut back for as long as that is predicted to cost nothing.
  Candidate trim(Candidate best) {
    const double most_seconds = 1.0001 * best.seconds;
    for (const auto knob : {&Knobs::carried, &Knobs::activation_offload}) {
      const Knobs from = best.knobs;
      for (const double share : {0.0, 0.5, 0.75}) {
        if (from.*knob == 0) break;
        Knobs less = from;
        less.*knob *= share;
        if (const Candidate trimmed = solve(less); trimmed.seconds <= most_seconds) {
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
    std::vector<Axis> all = {
        {&Knobs::activation_offload, 0.4, 1}, {&Knobs::on_cpu, 0.25, 1}, {&Knobs::retained, 0.8, 1}};
    if (!fixed_.recompute) all.push_back({&Knobs::recompute, 0.75, 4});
    if (problem_.workload.defers_update()) all.push_back({&Knobs::carried, 0.06, 1});
    return all;
  }

  static void adopt(Knobs& joint, const Knobs& from, const Knobs& moved) {
    for (const auto knob :
         {&Knobs::recompute, &Knobs::activation_offload, &Knobs::carried, &Knobs::on_cpu, &Knobs::retained}) {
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
  std::vector<Candidate> solve_all(std::vector<Knobs> all) {
    std::erase_if(all, [&](Knobs knobs) {
      knobs.pressure = 0;
      knobs.host_room = kAllOnHost;
      return !tried_.insert(knobs).second;
    });
    std::vector<Candidate> solved(all.size());
    parallel_blocks(std::ssize(all), 1, [&](int64_t i, int64_t /*end*/) { solved[i] = solve(all[i]); });
    return solved;
  }

  // Finds the least pressure at which the device's budget holds. Memory falls nearly linearly with the pressure, so a
  // few secant steps do.
  Candidate solve(Knobs knobs) const {
    constexpr int kMostSteps = 7;
    const auto tolerance =
        static_cast<int64_t>(std::min(state_bytes_ + weight_bytes_, static_cast<double>(problem_.budget.device)) / 200);
    std::optional<Draft> kept;
    Candidate result{knobs};
    std::optional<Probe> over;
    std::optional<Probe> under;
    for (int step = 0; step < kMostSteps; ++step) {
      Draft draft = draft_of(knobs);
      const int64_t spare = problem_.budget.device - draft.footprint().device;
      (spare < 0 ? over : under) =
          Probe{knobs.pressure, static_cast<double>(-spare) + static_cast<double>(tolerance) / 2};
      if (spare >= 0 || !under) {
        result = {knobs, INFINITY, draft.footprint().excess(problem_.budget)};
        kept = std::move(draft);
      }
      if (spare < 0 ? knobs.pressure == kMostPressure : spare <= tolerance || knobs.pressure == 0) break;
      if (over && under && under->pressure - over->pressure < 0.004) break;
      knobs.pressure = !under && step == kMostSteps - 2 ? kMostPressure : next_pressure(knobs, over, under, step);
    }
    if (problem_.budget.disk > 0 && kept->footprint().device <= problem_.budget.device) fill_host(result, *kept);
    if (!result.fits()) return result;
    result.seconds = (pipelined() ? kept->step_seconds() : kept->expected_seconds()) * (1 + gain_owed(knobs));
    return result;
  }

  Placement place(const Knobs& knobs) const { return placement_for(problem_.workload, knobs, fixed_.keep_gathered); }

  Draft draft_of(const Knobs& knobs) const {
    return estimates_ ? Draft::estimate(problem_, place(knobs)) : Draft(problem_, place(knobs));
  }

  // Finds the most room for homes at which the host's budget holds. A byte more of it is about a byte more there.
  void fill_host(Candidate& result, Draft& kept) const {
    constexpr int kMostSteps = 4;
    const int64_t tolerance = problem_.budget.host / 50;
    Knobs knobs = result.knobs;
    Footprint used = kept.footprint();
    for (int step = 0; step < kMostSteps; ++step) {
      const int64_t spare = problem_.budget.host - used.host;
      if (spare >= 0 && (spare <= tolerance || used.disk == 0)) break;
      const int64_t at_home = bytes_at_home_on_host(problem_.workload, place(knobs));
      if (spare < 0 && at_home == 0) break;
      knobs.host_room = std::max<int64_t>(0, at_home + spare * (spare < 0 ? 1 + step : 1) - tolerance / 4);
      if (bytes_at_home_on_host(problem_.workload, place(knobs)) == at_home) break;
      Draft draft = draft_of(knobs);
      used = draft.footprint();
      const int64_t excess = used.excess(problem_.budget);
      if (excess > 0 && excess >= result.excess) continue;
      result = {knobs, INFINITY, excess};
      kept = std::move(draft);
    }
  }

  double gain_owed(const Knobs& knobs) const {
    if (knobs.carried <= kModestCarried) return 0;
    return kGainForMoreCarried / ceil_div(problem_.workload.batch(), knobs.micro_batch);
  }

  struct Probe {
    double pressure = 0;
    double surplus = 0;  // Bytes above the target.
  };

  // Roughly the bytes that leave the device as the pressure goes from 0 to 1, and from 1 to 2.
  struct Relief {
    double first = 0;
    double second = 0;

    double at(double pressure) const { return std::min(pressure, 1.0) * first + std::max(pressure - 1, 0.0) * second; }
    double pressure_for(double bytes) const {
      return std::clamp(bytes <= first ? bytes / first : 1 + (bytes - first) / second, 0.0, kMostPressure);
    }
  };

  Relief relief(const Knobs& knobs) const {
    return {state_bytes_ + knobs.on_cpu * weight_bytes_ + 1, (1 - knobs.on_cpu) * 2 * weight_bytes_ + 1};
  }

  // No draft is spent on a pressure at which the model alone is far too large.
  double first_pressure(const Knobs& knobs) const {
    const Relief gone = relief(knobs);
    const double all = gone.at(kMostPressure);
    const auto budget = static_cast<double>(problem_.budget.device);
    return all - gone.at(knobs.pressure) > 4 * budget ? gone.pressure_for(all - budget / 2) : knobs.pressure;
  }

  // By bytes, since a step of pressure above 1 may move a hundredth of what it does below.
  double next_pressure(const Knobs& knobs, const std::optional<Probe>& over, const std::optional<Probe>& under,
                       int step) const {
    const Relief gone = relief(knobs);
    if (over && under) {
      const double share = std::clamp(over->surplus / (over->surplus - under->surplus), 0.1, 0.9);
      return gone.pressure_for(std::lerp(gone.at(over->pressure), gone.at(under->pressure), share));
    }
    const Probe& last = over ? *over : *under;
    return gone.pressure_for(gone.at(last.pressure) + last.surplus * (1 + 0.5 * step));
  }

  const PlacementProblem& problem_;
  const FixedChoices& fixed_;
  bool estimates_;
  double weight_bytes_ = 0;
  double state_bytes_ = 0;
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
