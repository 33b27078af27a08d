#include "placement/step/pipeline.h"

namespace spillway {

PipelineOrder::PipelineOrder(const Mesh& mesh)
    : later_stages_(mesh.size(Group::kPipeline) - 1 - mesh.coordinate(Group::kPipeline)),
      with_previous_(mesh, -1),
      with_next_(mesh, 1) {}

// A send and the receive that follows it are one call. Apart, two neighbours would both wait in their sends.
Weave PipelineOrder::order(Program& program, std::vector<Pass> passes) const {
  Weave weave;
  const auto count = static_cast<int>(passes.size());
  const auto exchange = [&](const Op& op, Crossings Pass::*side, int forward, int backward) {
    std::vector<Operand> operands;
    if (forward >= 0 && forward < count) operands = (passes[forward].*side).forward;
    if (backward >= 0) std::ranges::copy((passes[backward].*side).backward, std::back_inserter(operands));
    if (!operands.empty()) weave.append({make_task(program, op, std::move(operands))});
  };
  const int ahead = std::min(later_stages_, count);
  exchange(with_previous_, &Pass::before, 0, -1);
  for (int forward = 0; forward < count + ahead; ++forward) {
    const int backward = forward - ahead;
    if (forward < count) weave.append(std::move(passes[forward].forward));
    exchange(with_next_, &Pass::after, forward, backward);
    if (backward >= 0) {
      weave.mark_turn();
      weave.append(std::move(passes[backward].backward));
    }
    exchange(with_previous_, &Pass::before, forward + 1, backward);
  }
  return weave;
}

}  // namespace spillway
