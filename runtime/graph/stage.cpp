#include "runtime/graph/stage.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/error.h"

namespace spillway {
namespace {

// For each stage its first block, and then the end.
std::vector<int> cut_blocks(const Graph& graph, int stages) {
  const auto blocks = static_cast<int>(graph.blocks().size());
  if (stages > 1 && stages > blocks - 2) {
    refuse("--pp {} needs a layer for each stage, and the model has {}; use --pp {} or less", stages, blocks - 2,
           std::max(1, blocks - 2));
  }
  std::vector<double> work_before(blocks + 1);
  for (const Node& node : graph.nodes()) work_before[node.block + 1] += node.op->cost({.extent = {1, 1}}).product_flops;
  std::partial_sum(work_before.begin(), work_before.end(), work_before.begin());
  std::vector<int> starts = {0};
  for (int stage = 1; stage < stages; ++stage) {
    const double wanted = work_before.back() * stage / stages;
    int start = std::max(starts.back() + 1, 2);
    while (start < blocks - 1 - (stages - stage) && work_before[start] + work_before[start + 1] < 2 * wanted) ++start;
    starts.push_back(start);
  }
  starts.push_back(blocks);
  return starts;
}

}  // namespace

Stage stage_of(const TrainingGraph& graph) {
  const Graph& model = graph.model;
  const int stages = model.mesh().size(Group::kPipeline);
  const int mine = model.mesh().coordinate(Group::kPipeline);
  const std::vector<int> starts = cut_blocks(model, stages);
  const size_t parameters = model.parameters().size();
  Stage stage{starts[mine], starts[mine + 1], {}, {}, std::vector<bool>(parameters), std::vector<bool>(parameters)};

  std::vector<int> origins(model.values().size(), -1);  // The stage that makes each value, or first uses each weight.
  const auto follow = [&](const Node& node) {
    const auto here = static_cast<int>(std::ranges::upper_bound(starts, node.block) - starts.begin()) - 1;
    for (const ValueId id : node.inputs) {
      if (id == kNoValue) continue;
      const Value& value = model.value(id);
      int& origin = origins[id];
      if (value.kind == Value::Kind::kWeight) {
        if (origin < 0) origin = here;
        if (here == mine) stage.holds[value.index] = true;
        if (origin == here) continue;
        if (origin != 0 || here != stages - 1) refuse("only the first stage and the last can share {}", value.name);
        stage.tied[value.index] = true;
      } else if (value.kind == Value::Kind::kActivation && origin != here) {
        // The stages between pass it on.
        const auto [low, high] = std::minmax(origin, here);
        for (Boundary* boundary : {low < mine && mine <= high ? &stage.before : nullptr,
                                   low <= mine && mine < high ? &stage.after : nullptr}) {
          if (boundary == nullptr) continue;
          std::vector<ValueId>& crossing = origin < here ? boundary->forward : boundary->backward;
          if (std::ranges::count(crossing, id) == 0) crossing.push_back(id);
        }
      }
    }
    for (const ValueId id : node.outputs) {
      if (id != kNoValue) origins[id] = here;
    }
  };
  std::ranges::for_each(model.nodes(), follow);
  std::ranges::for_each(graph.backward, follow);
  // A frozen tensor that nothing uses is still saved, so the first stage keeps it.
  for (size_t id = 0; id < origins.size(); ++id) {
    const Value& value = model.values()[id];
    if (value.kind == Value::Kind::kWeight && origins[id] < 0) stage.holds[value.index] = mine == 0;
  }
  return stage;
}

}  // namespace spillway
