#include "placement/policy/solver.h"

#include <algorithm>
#include <utility>

#include "placement/policy/spill.h"

namespace spillway {
namespace {

// A plan that carries more than a modest share has to save this share of a round's time, which is what an update lies
// under.
constexpr double kGainForMoreCarried = 0.015;
constexpr double kGainForHalves = 0.005;  // They keep the CPU busy for longer, which delays launches.

// Beside a frozen base, activations can be most of what a run pins. All of them have to save this share of a step.
constexpr double kGainForOffload = 0.01;

// A step takes at least as long as its compute stream is busy.
double compute_seconds(const Program& program, const PlacementProblem& problem) {
  const DType type = problem.workload.format().weights;
  double seconds = 0;
  for (const Section& section : program.sections) {
    for (const Task& task : std::span(program.tasks).subspan(section.begin, section.end - section.begin)) {
      if (task.stream() == kComputeStream) seconds += section.repeats * seconds_for(task, problem.machine.rates, type);
    }
  }
  return seconds;
}

}  // namespace

// Roughly the bytes that leave the device as the pressure goes from 0 to 1, and from 1 to 2.
struct Solver::Relief {
  double first = 0;
  double second = 0;

  double at(double pressure) const { return std::min(pressure, 1.0) * first + std::max(pressure - 1, 0.0) * second; }
  double pressure_for(double bytes) const {
    return std::clamp(bytes <= first ? bytes / first : 1 + (bytes - first) / second, 0.0, kMostPressure);
  }
};

Solver::Solver(const PlacementProblem& problem, bool keep_gathered) : problem_(problem), keep_gathered_(keep_gathered) {
  for (const Chunk& chunk : problem.workload.layout().chunks) {
    weight_bytes_ += static_cast<double>(chunk.weight_bytes());
    if (!chunk.trainable) continue;
    state_bytes_ += static_cast<double>(StatePlanes(problem.workload.format(), chunk.elements).bytes);
    trained_bytes_ += static_cast<double>(chunk.weight_bytes());
  }
}

Placement Solver::place(const Knobs& knobs) const { return placement_for(problem_.workload, knobs, keep_gathered_); }

std::optional<Draft> Solver::draft_of(const Knobs& knobs, double bar) const {
  const Placement placement = place(knobs);
  if (estimates) return Draft::estimate(problem_, placement);
  Program program = problem_.workload.program(placement);
  const bool hopeless = compute_seconds(program, problem_) >= bar;
  tasks_drafted_ += std::ssize(program.tasks) / (hopeless ? 4 : 1);
  if (hopeless) return std::nullopt;
  Draft draft(problem_, std::move(program), placement.prefetch);
  tasks_drafted_ += std::ssize(draft.lowered().transfers) / 4;
  return draft;
}

double Solver::seconds_of(const Draft& draft, const Knobs& knobs) const {
  const bool pipelined = problem_.workload.graph().mesh().size(Group::kPipeline) > 1;
  const int rounds = ceil_div(problem_.workload.batch(), knobs.micro_batch * knobs.together);
  const double owed =
      ((knobs.carried > kModestCarried ? kGainForMoreCarried : 0) + (knobs.in_halves ? kGainForHalves : 0)) / rounds +
      (base_is_frozen() ? kGainForOffload * knobs.activation_offload : 0);
  tasks_drafted_ += (std::ssize(draft.lowered().program.tasks) + std::ssize(draft.lowered().transfers)) / 2;
  return (pipelined ? draft.step_seconds() : draft.expected_seconds()) * (1 + owed);
}

// Memory falls nearly linearly with the pressure, so a few secant steps do.
SolvedKnobs Solver::solve(Knobs knobs, double bar) const {
  constexpr int kMostSteps = 7;
  const double fine = std::min(state_bytes_ + weight_bytes_, static_cast<double>(problem_.budget.device)) / 200;
  // Weights move a chunk at a time, so no pressure need come nearer than that.
  const double coarse = std::max(fine, weight_bytes_ / static_cast<double>(problem_.workload.layout().chunks.size()));
  std::optional<Draft> kept;
  SolvedKnobs result{knobs};
  std::optional<Probe> over;
  std::optional<Probe> under;
  for (int step = 0; step < kMostSteps; ++step) {
    std::optional<Draft> draft = draft_of(knobs, kept ? INFINITY : bar);
    if (!draft) return result;
    const auto spare = static_cast<double>(problem_.budget.device - draft->footprint().device);
    // More pressure would only make it slower.
    if (step == 0 && spare < 0 && std::isfinite(bar) && seconds_of(*draft, knobs) >= bar) return result;
    const double tolerance = knobs.pressure > 1 ? coarse : fine;
    (spare < 0 ? over : under) = Probe{knobs.pressure, tolerance / 2 - spare};
    if (spare >= 0 || !under) {
      result = {knobs, INFINITY, draft->footprint().excess(problem_.budget)};
      kept = std::move(draft);
    }
    if (spare < 0 ? knobs.pressure == kMostPressure : spare <= tolerance || knobs.pressure == 0) break;
    if (over && under && under->pressure - over->pressure < 0.004) break;
    knobs.pressure = !under && step == kMostSteps - 2 ? kMostPressure : next_pressure(knobs, over, under, step);
  }
  if (problem_.budget.disk > 0 && under) fill_host(result, *kept);
  if (result.fits()) result.seconds = seconds_of(*kept, result.knobs);
  return result;
}

// A byte more of room for homes is about a byte more on the host.
void Solver::fill_host(SolvedKnobs& result, Draft& kept) const {
  constexpr int kMostSteps = 4;
  const int64_t tolerance = problem_.budget.host / 50;
  Knobs knobs = result.knobs;
  Footprint used = kept.footprint();
  for (int step = 0; step < kMostSteps; ++step) {
    const int64_t spare = problem_.budget.host - used.host;
    if (spare >= 0 && (spare <= tolerance || used.disk == 0)) break;
    const int64_t at_home = bytes_at_home_on_host(problem_.workload, place(knobs));
    knobs.host_room = std::max<int64_t>(0, at_home + spare * (spare < 0 ? 1 + step / 2 : 1));
    if (bytes_at_home_on_host(problem_.workload, place(knobs)) == at_home) break;
    Draft draft = *draft_of(knobs, INFINITY);
    used = draft.footprint();
    const int64_t excess = used.excess(problem_.budget);
    if (excess > 0 && excess >= result.excess) continue;
    result = {knobs, INFINITY, excess};
    kept = std::move(draft);
  }
}

// The CPU's chunks leave with their state, and the other trained ones take their gradients along later.
Solver::Relief Solver::relief(const Knobs& knobs) const {
  const StateFormat& format = problem_.workload.format();
  const double gradients =
      trained_bytes_ * static_cast<double>(size_of(format.gradients)) / static_cast<double>(size_of(format.weights));
  return {state_bytes_ + knobs.on_cpu * trained_bytes_ + 1,
          weight_bytes_ - trained_bytes_ + (1 - knobs.on_cpu) * (trained_bytes_ + gradients) + 1};
}

double Solver::first_pressure(const Knobs& knobs) const {
  const Relief gone = relief(knobs);
  const double all = gone.at(kMostPressure);
  const auto budget = static_cast<double>(problem_.budget.device);
  return all - gone.at(knobs.pressure) > 1.5 * budget ? gone.pressure_for(all - budget / 2) : knobs.pressure;
}

// By bytes, since a step of pressure above 1 may move a hundredth of what it does below.
double Solver::next_pressure(const Knobs& knobs, const std::optional<Probe>& over, const std::optional<Probe>& under,
                             int step) const {
  const Relief gone = relief(knobs);
  if (over && under) {
    const double share = std::clamp(over->surplus / (over->surplus - under->surplus), 0.1, 0.9);
    return gone.pressure_for(std::lerp(gone.at(over->pressure), gone.at(under->pressure), share));
  }
  const Probe& last = over ? *over : *under;
  return gone.pressure_for(gone.at(last.pressure) + last.surplus * (1 + 0.5 * step));
}

}  // namespace spillway
