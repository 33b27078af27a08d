#include "runtime/graph/fp8_fusion.h"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "runtime/ops/fp8_casts.h"
#include "runtime/ops/fp8_products.h"
#include "runtime/ops/lora.h"

namespace spillway {
namespace {

auto reads(ValueId value) {
  return [value](const Node& node) { return std::ranges::count(node.inputs, value) > 0; };
}

// The adapters' term becomes the product's addend. Writing it is one pass, where adding it afterwards takes two.
void write_adapters_first(Graph& model) {
  std::vector<Node>& nodes = model.nodes();
  for (auto product = nodes.begin(); product != nodes.end(); ++product) {
    if (!ops::is_fp8_linear(*product->op) || product->inputs[1] != kNoValue) continue;
    const ValueId bare = product->outputs[0];
    const auto adds = std::find_if(product, nodes.end(), reads(bare));
    if (adds == nodes.end()) continue;
    int64_t adapted = 0;
    for (const ops::LowRankWindow& window : ops::windows_of(*adds->op)) adapted += window.width;
    if (adapted != model.value(bare).cols) continue;
    product->inputs[1] = bare;
    std::swap(product->outputs, adds->outputs);
    ops::write_terms_alone(*adds);
    adds->dropped_at = Recompute::kNone;  // Only the product reads it.
    product = std::rotate(product, product + 1, adds + 1);
  }
}

// The weight gradient of an MLP's second product reads the transposed codes of the gating's result. The gating's
// gradient has that result at hand, so it writes them, and the weight gradient moves behind it.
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
    if (casting.rows != own->rows || std::none_of(block, node, reads(kept))) continue;
    // A wide gradient that is read, as for biases, has to stay in place, or it would double the widest value.
    if (std::any_of(node, graph.backward.end(), reads(node->outputs[0]))) continue;
    const ValueId remade = graph.model.add_value(graph.model.value(kept));
    ops::remake_codes(*node, *forward, remade);
    // The readers are weight gradients: nothing in the pass waits for them, or overwrites the codes that they read.
    for (Node& reader : std::ranges::stable_partition(block, node + 1, std::not_fn(reads(kept))))
      std::ranges::replace(reader.inputs, kept, remade);
  }
}

}  // namespace

void fuse_around_fp8(TrainingGraph& graph) {
  write_adapters_first(graph.model);
  remake_gated_codes(graph);
}

}  // namespace spillway
