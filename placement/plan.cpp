#include "placement/plan.h"

#include <algorithm>

#include "chunks/tiers/chunk_manager.h"
#include "placement/cost/rank_reserve.h"
#include "placement/cost/simulator.h"
#include "runtime/base/units.h"
#include "runtime/schedule/verifier.h"

namespace spillway {
namespace {

constexpr double kSecondsBetweenSections = 300e-6;  // The streams drain, and their threads wake again.
constexpr int64_t kHeapBytesATask = 48 * kKiB;      // How the process grows with the program, measured on 16 cores.

// Each direction's share of one's rate alone. This explains the step times of a host whose probe gave 0.71.
constexpr double kCrowdedDuplex = 0.52;

// Of the CPU's update in the probe. Steps on shared hosts have had 0.7 to 1, and work that the CPU does not finish in
// time costs more than it would have on the GPU.
constexpr double kCrowdedHostSpeed = 0.85;

// The time from the end of the slot before to the end of this one.
double seconds_of_slot(int slot, const Program& program, const WorkGraph& graph, const Simulation& simulation) {
  std::vector<double> ends(program.slots);
  for (size_t i = 0; i < graph.work.size(); ++i) {
    const Work& work = graph.work[i];
    if (work.stream == kComputeStream) ends[program.tasks[work.index].slot] = simulation.spans[i].end;
  }
  return ends[slot] - ends[slot - 1];
}

class Emitter {
 public:
  Emitter(Plan& plan, const Lowered& lowered) : plan_(plan), schedule_(plan.schedule), lowered_(lowered) {
    schedule_.program = lowered.program;
    schedule_.space_bytes = lowered.space_bytes;
    schedule_.section_starts = {0};
    for (const Location& location : lowered.operands) {
      schedule_.addresses.push_back(location.storage < 0 ? kNoAddress : lowered.address(location));
    }
    for (const int home : lowered.homes) schedule_.homes.push_back(home < 0 ? kNoAddress : lowered.address({home}));
    for (const Storage& storage : lowered.storages) {
      plan.holdings.push_back({storage.buffer, storage.space, storage.bytes, storage.fixed});
    }
  }

  void emit(const WorkGraph& graph, const Simulation& simulation) {
    std::vector<int> emitted_as(graph.work.size());
    std::array<std::array<int, kStreams>, kStreams> awaited{};
    for (auto& of_stream : awaited) of_stream.fill(-1);
    for (const int index : simulation.order) {
      const Work& work = graph.work[index];
      emitted_as[index] = static_cast<int>(schedule_.instructions.size());
      Instruction instruction = work.is_copy() ? copy(lowered_.transfers[work.index]) : run(work.index);
      instruction.stream = work.stream;
      for (const int dependency : graph.dependencies_of(work)) {
        const StreamId other = graph.work[dependency].stream;
        if (other != work.stream && emitted_as[dependency] > awaited[work.stream][other]) {
          instruction.waits[other] = awaited[work.stream][other] = emitted_as[dependency];
        }
      }
      if (work.follows >= 0) {
        instruction.follows = emitted_as[work.follows];
        schedule_.instructions[instruction.follows].records = true;
      }
      for (const int producer : instruction.waits) {
        if (producer >= 0) schedule_.instructions[producer].records = true;
      }
      schedule_.instructions.push_back(instruction);
      plan_.predicted.push_back(simulation.spans[index]);
    }
    schedule_.section_starts.push_back(static_cast<int>(schedule_.instructions.size()));
  }

 private:
  Instruction copy(const Transfer& transfer) {
    hold(transfer.from, transfer.task, false);
    hold(transfer.to, transfer.task, true);
    return {.phases = transfer.phases,
            .buffer = lowered_.storages[transfer.from.storage].buffer,
            .from = lowered_.address(transfer.from),
            .to = lowered_.address(transfer.to),
            .bytes = transfer.bytes};
  }

  Instruction run(int index) {
    const Task& task = lowered_.program.tasks[index];
    const int first = lowered_.first_operand[index];
    for (size_t i = 0; i < task.operands.size(); ++i) {
      if (task.operands[i].buffer != kNoBuffer)
        hold(lowered_.operands[first + i], index, task.operands[i].access != Access::kRead);
    }
    return {.phases = task.phases, .task = index, .first_address = first};
  }

  // Notes that the next instruction, which belongs to that task, touches the location.
  void hold(Location location, int task, bool writes) {
    const Storage& storage = lowered_.storages[location.storage];
    Holding& holding = plan_.holdings[location.storage];
    const int instruction = static_cast<int>(schedule_.instructions.size());
    if (writes && holding.first < 0 && task >= storage.begin) holding.first = instruction;
    if (task <= storage.end) holding.last = instruction;
  }

  Plan& plan_;
  Schedule& schedule_;
  const Lowered& lowered_;
};

}  // namespace

Draft::Draft(const PlacementProblem& problem, const Placement& placement)
    : Draft(problem, problem.workload.program(placement), placement.prefetch) {}

Draft::Draft(const PlacementProblem& problem, Program program, int prefetch)
    : rates_(problem.machine.rates), lowered_(lower(std::move(program))) {
  for (const Task& task : lowered_.program.tasks) {
    lowered_.task_seconds.push_back(seconds_for(task, rates_, problem.workload.format().weights));
  }
  lengthen_lifetimes(lowered_, rates_, prefetch);
  pass_through_ring(lowered_, prefetch);
  assign_addresses(lowered_);
  const int stages = problem.workload.graph().mesh().size(Group::kPipeline);
  bubble_factor_ = 1 + static_cast<double>((stages - 1) * lowered_.program.rounds) / lowered_.program.micro_batches;
  const int64_t arena = lowered_.space_bytes[static_cast<int>(Space::kDevice)];
  const int64_t pool = lowered_.space_bytes[static_cast<int>(Space::kHost)];
  const int64_t pinned = pool + ChunkManager::transfer_bytes(problem.workload.layout());
  const RankReserve ranks = rank_reserve(problem.machine, problem.workload.graph().mesh(), problem.workload.layout());
  const int64_t heap = problem.machine.has_gpu ? kHeapBytesATask * std::ssize(lowered_.program.tasks) : 0;
  footprint_ = {arena + device_reserve(problem.machine, pinned) + ranks.device,
                pinned + heap + host_reserve(problem.machine) + ranks.host, pinned,
                lowered_.space_bytes[static_cast<int>(Space::kDisk)]};
}

Draft Draft::estimate(const PlacementProblem& problem, const Placement& placement) {
  const Mesh& mesh = problem.workload.graph().mesh();
  const int in_flight = mesh.size(Group::kPipeline) - mesh.coordinate(Group::kPipeline);
  // Those that fill the pipeline have memory of their own, those that drain it have no forward pass beside them, and
  // the very last sums the gradients over ranks. One between them sets the pace.
  const int steady_slot = in_flight + 2;
  Draft draft(problem, problem.workload.abridged_program(placement, steady_slot + std::max(in_flight, 2)),
              placement.prefetch);
  if (mesh.size(Group::kPipeline) > 1) draft.steady_slot_ = steady_slot;
  return draft;
}

double Draft::step_seconds() const { return mean_seconds(std::array{Case{rates_}}); }

double Draft::expected_seconds() const {
  Rates crowded = rates_;
  crowded.duplex_bytes =
      std::min(rates_.duplex_bytes, kCrowdedDuplex * std::max(rates_.upload_bytes, rates_.download_bytes));
  crowded.contended_duplex_bytes = std::min(crowded.contended_duplex_bytes, crowded.duplex_bytes);
  return mean_seconds(std::array{Case{rates_}, Case{crowded, kCrowdedHostSpeed}});
}

double Draft::mean_seconds(std::span<const Case> cases) const {
  const Program& program = lowered_.program;
  double seconds = 0;
  for (int section = 0; section < std::ssize(program.sections); ++section) {
    const WorkGraph graph = derive_dependencies(lowered_, program.sections[section], rates_);
    for (const auto& [rates, host_speed] : cases) {
      const Simulation simulation = simulate(graph, rates, host_speed);
      seconds += program.repeats(section) * (simulation.seconds + kSecondsBetweenSections);
      if (steady_slot_ > 0 && program.sections.size() == 1 && program.slots < program.micro_batches) {
        seconds += (program.micro_batches - program.slots) * seconds_of_slot(steady_slot_, program, graph, simulation);
      }
    }
  }
  return seconds * bubble_factor_ / static_cast<double>(cases.size());
}

Plan make_plan(const Lowered& lowered, const Footprint& footprint, const Rates& rates) {
  Plan plan{.footprint = footprint};
  const Program& program = lowered.program;
  Emitter emitter(plan, lowered);
  for (int section = 0; section < std::ssize(program.sections); ++section) {
    const WorkGraph graph = derive_dependencies(lowered, program.sections[section], rates);
    const Simulation simulation = simulate(graph, rates);
    emitter.emit(graph, simulation);
    plan.section_seconds.push_back(simulation.seconds);
    plan.step_seconds += program.repeats(section) * (simulation.seconds + kSecondsBetweenSections);
  }
  verify(plan.schedule, plan.footprint.device, plan.footprint.host);
  return plan;
}

Plan make_plan(const PlacementProblem& problem, const Placement& placement) {
  const Draft draft(problem, placement);
  Plan plan = make_plan(draft.lowered(), draft.footprint(), problem.machine.rates);
  plan.step_seconds *= draft.bubble_factor();
  plan.placement = placement;
  return plan;
}

}  // namespace spillway
