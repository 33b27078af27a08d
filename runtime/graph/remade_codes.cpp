#include "runtime/graph/remade_codes.h"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "runtime/ops/fp8_casts.h"

namespace spillway {

void remake_gated_codes(TrainingGraph& graph) {
  std::map<ValueId, std::pair<const Op*, ops::Fp8Casting>> casts;  // Of the forward pass, by their source.
  for (const Node& node : graph.model.nodes()) {
    if (const auto casting = ops::casting_of(*node.op)) casts[casting->source] = {node.op.get(), *casting};
  }
  auto block = graph.backward.begin();
  for (auto node = block; node != graph.backward.end(); ++node) {
    if (node->block != block->block) block = node;
    const auto own = ops::casting_of(*node->op);
    const auto found = casts.find(node->remakes);
    if (!own || found == casts.end()) continue;
    const auto& [forward, casting] = found->second;
    const ValueId kept = casting.codes.transposed;
    const auto reads_kept = [&](const Node& other) { return std::ranges::count(other.inputs, kept) > 0; };
    if (casting.rows != own->rows || std::none_of(block, node, reads_kept)) continue;
    const ValueId remade = graph.model.add_value(graph.model.value(kept));
    ops::remake_codes(*node, *forward, remade);
    // The readers are weight gradients: nothing in the pass waits for them, or overwrites the codes that they read.
    for (Node& reader : std::ranges::stable_partition(block, node + 1, std::not_fn(reads_kept)))
      std::ranges::replace(reader.inputs, kept, remade);
  }
}

}  // namespace spillway
