#include "optim/library/own_policy.h"

#include "placement/policy/choices.h"
#include "placement/policy/static_policy.h"
#include "runtime/base/error.h"

namespace spillway {
namespace {

MemoryProblem plain_form(const PlacementProblem& problem) {
  const Workload& workload = problem.workload;
  MemoryProblem plain{{}, problem.budget.device, problem.budget.host, workload.batch()};
  for (const Chunk& chunk : workload.layout().chunks) {
    plain.chunks.push_back(
        {chunk.name, chunk.elements, chunk.elements * size_of(workload.format().weights), chunk.trainable});
  }
  return plain;
}

Placement placement_of(const MemoryChoice& choice, const Workload& workload) {
  const std::vector<Chunk>& chunks = workload.layout().chunks;
  if (choice.chunks.size() != chunks.size()) {
    refuse("the policy placed {} chunks, but there are {}", choice.chunks.size(), chunks.size());
  }
  if (choice.micro_batch < 1 || choice.micro_batch > workload.batch()) {
    refuse("the policy chose a micro-batch of {}; choose from 1 to {}", choice.micro_batch, workload.batch());
  }
  if (!(choice.recompute >= 0 && choice.recompute <= 1)) {
    refuse("the policy chose to recompute {}; choose from 0 to 1", choice.recompute);
  }
  Placement placement =
      StaticPolicy({}, {}).place(workload, choice.micro_batch, choice.recompute * static_cast<int>(Recompute::kAll));
  for (size_t index = 0; index < chunks.size(); ++index) {
    const auto [weights, update] = choice.chunks[index];
    if (weights == MemoryChoice::Home::kHost) placement.chunks[index].weights = Space::kHost;
    if (update == MemoryChoice::Update::kDevice) continue;
    const bool by_cpu = update == MemoryChoice::Update::kHost;
    for (int slice = chunks[index].first_slice; slice < chunks[index].end_slice; ++slice) {
      placement.slices[slice] = by_cpu ? UpdatePath::kHost : UpdatePath::kStreamed;
      if (by_cpu) placement.chunks[index].gradients = Space::kHost;
    }
  }
  return placement;
}

}  // namespace

Plan plan_with(const std::function<MemoryChoice(const MemoryProblem&)>& policy, const PlacementProblem& problem) {
  Plan plan = make_plan(problem, placement_of(policy(plain_form(problem)), problem.workload));
  if (!plan.footprint.fits(problem.budget)) {
    refuse("the policy's placement {}", describe_excess(plan.footprint, problem.budget));
  }
  return plan;
}

}  // namespace spillway
