#include "runtime/graph/fusion.h"

#include <algorithm>
#include <utility>

#include "runtime/kernels/fused_products.h"
#include "runtime/ops/fused_linear.h"
#include "runtime/ops/glu_form.h"
#include "runtime/ops/linear_form.h"

namespace spillway {
namespace {

// Wider terms are products in their own right, and the library's are as fast.
constexpr int64_t kMostRank = 256;

// A gating needs its weight in one piece, and a larger one in codes would take too much workspace.
constexpr int64_t kMostDecodedElements = int64_t{1} << 27;

// A product, and the nodes beside it that it can take over.
struct Chain {
  Node* product = nullptr;
  Node* thin = nullptr;
  Node* gating = nullptr;

  Node& last() const { return gating != nullptr ? *gating : *std::max(product, thin != nullptr ? thin : product); }
};

// Nodes keep their addresses until the end: those that are taken over lose their op, and those that move wait aside.
class Fuser {
 public:
  explicit Fuser(TrainingGraph& graph)
      : graph_(graph),
        model_(graph.model),
        makers_(model_.values().size()),
        readers_(model_.values().size()),
        backward_readers_(model_.values().size()),
        moved_behind_(graph.backward.size()) {
    for (Node& node : model_.nodes()) note(node, readers_);
    for (Node& node : graph.backward) note(node, backward_readers_);
  }

  void run() {
    for (Node& node : model_.nodes()) {
      if (!suits(node)) continue;
      Chain chain{&node, adapters_of(node)};
      chain.gating = gating_after(chain);
      // Nothing could make a gating's result again but its gradient or the whole product, so both passes fuse or none.
      if (chain.gating != nullptr && !fuse_gradient_of(*chain.gating)) chain.gating = nullptr;
      if (chain.thin != nullptr || chain.gating != nullptr) fuse_forward(chain);
    }
    for (Node& node : graph_.backward) {
      Node* thin = suits(node) ? thin_gradient_before(node) : nullptr;
      if (thin != nullptr) fuse_backward({&node, thin});
    }
    std::vector<Node> backward;
    for (size_t i = 0; i < graph_.backward.size(); ++i) {
      backward.push_back(std::move(graph_.backward[i]));
      backward.insert(backward.end(), moved_behind_[i].begin(), moved_behind_[i].end());
    }
    graph_.backward = std::move(backward);
    for (std::vector<Node>* nodes : {&model_.nodes(), &graph_.backward})
      std::erase_if(*nodes, [](const Node& node) { return node.op == nullptr; });
  }

 private:
  using Readers = std::vector<std::vector<Node*>>;

  void note(Node& node, Readers& readers) {
    for (const ValueId id : node.inputs) {
      if (id != kNoValue) readers[id].push_back(&node);
    }
    for (const ValueId id : node.outputs) {
      if (id != kNoValue) makers_[id] = &node;
    }
  }

  static Node* only_reader(const Readers& readers, const Node& maker) {
    const std::vector<Node*>& all = readers[maker.outputs[0]];
    return all.size() == 1 && all[0]->op != nullptr && all[0]->block == maker.block ? all[0] : nullptr;
  }

  static const ops::StoredWeights* stored(const Node& node) { return node.op ? ops::weights_of(*node.op) : nullptr; }
  static std::span<const ValueId> weights(const Node& node) { return {&node.inputs[2], stored(node)->size()}; }
  static std::span<const ValueId> biases(const Node& node) {
    return std::span(node.inputs).subspan(2 + stored(node)->size());
  }

  static bool suits_rank(int64_t rank) { return rank % FusedProductKernels::kThinGrain == 0 && rank <= kMostRank; }

  bool suits(const Node& node) const {
    return stored(node) != nullptr && biases(node).size() + (node.inputs[1] != kNoValue ? 1 : 0) <= 1 &&
           std::ranges::all_of(weights(node), [&](ValueId id) {
             const Parameter& weight = model_.parameter_of(id);
             return weight.rows % FusedProductKernels::kGrain == 0 && weight.cols % FusedProductKernels::kGrain == 0;
           });
  }

  bool can_gate(const Node& product) const {
    const Parameter& weight = model_.parameter_of(product.inputs[2]);
    return product.inputs.size() == 3 && (weight.encoding.is_plain() || weight.elements() <= kMostDecodedElements);
  }

  Node* adapters_of(const Node& product) const {
    Node* next = only_reader(readers_, product);
    const size_t count = next != nullptr ? ops::windows_of(*next->op).size() : 0;
    const bool fits = count > 0 && count <= FusedProductKernels::kMostParts && next->inputs[0] == product.outputs[0];
    return fits && suits_rank(model_.value(next->inputs[1]).cols) ? next : nullptr;
  }

  Node* gating_after(const Chain& chain) const {
    Node* next = only_reader(readers_, chain.last());
    if (next == nullptr || !can_gate(*chain.product) || chain.product->inputs[1] != kNoValue) return nullptr;
    const std::optional<Gating> gating = ops::gating_of(*next->op);
    const bool fits = model_.value(next->outputs[0]).cols % FusedProductKernels::kGrain == 0;
    return gating && gating->is_simple() && fits ? next : nullptr;
  }

  // The gradient through an adapter's A, which is the product's addend.
  Node* thin_gradient_before(const Node& product) const {
    Node* thin = product.inputs[1] != kNoValue ? makers_[product.inputs[1]] : nullptr;
    if (thin == nullptr || stored(*thin) == nullptr || stored(*thin)->size() != 1) return nullptr;
    const Parameter& downs = model_.parameter_of(thin->inputs[2]);
    const bool fits = downs.encoding.is_plain() && suits_rank(downs.rows);
    return fits && only_reader(backward_readers_, *thin) == &product ? thin : nullptr;
  }

  // False if the backward pass has to stay as it is. The weight gradients that read the gating's result move behind
  // the node that now makes it.
  bool fuse_gradient_of(const Node& gating) {
    const std::vector<Node*>& of_gate_up = backward_readers_[gating.inputs[0]];
    const std::vector<Node*>& of_gated = backward_readers_[gating.outputs[0]];
    if (of_gate_up.empty()) return of_gated.empty();
    Chain chain{.gating = of_gate_up[0]};
    if (of_gate_up.size() != 1 || !ops::gating_of(*chain.gating->op)) return false;
    chain.product = makers_[chain.gating->inputs[1]];
    if (!suits(*chain.product) || !can_gate(*chain.product)) return false;
    chain.thin = thin_gradient_before(*chain.product);
    const auto can_move = [&](const Node* node) {
      return node->outputs.size() == 1 && model_.value(node->outputs[0]).kind == Value::Kind::kWeightGradient &&
             node < chain.gating && node->block == chain.gating->block &&
             std::none_of(node, static_cast<const Node*>(chain.gating), [](const Node& at) { return at.in_place; });
    };
    if ((chain.thin != nullptr ? chain.thin : chain.product)->inputs[1] != kNoValue ||
        only_reader(backward_readers_, *chain.product) != chain.gating || !std::ranges::all_of(of_gated, can_move))
      return false;
    const ValueId gated = of_gated.empty() ? kNoValue : model_.add_value(model_.value(gating.outputs[0]));
    for (Node* node : of_gated) {
      std::ranges::replace(node->inputs, gating.outputs[0], gated);
      moved_behind_[chain.gating - graph_.backward.data()].push_back(std::exchange(*node, {}));
    }
    fuse_backward(chain, gated);
    return true;
  }

  ops::FusedLinear form_of(const Chain& chain) const {
    ops::FusedLinear form{
        .weights = *stored(*chain.product), .type = model_.type(), .on_gpu = model_.device().is_gpu()};
    if (chain.gating == nullptr) return form;
    form.weights = {model_, weights(*chain.product), form.weights.rows()};
    form.gating = ops::gating_of(*chain.gating->op);
    return form;
  }

  void fuse_forward(const Chain& chain) {
    const Node& product = *chain.product;
    ops::FusedLinear form = form_of(chain);
    Node fused{.inputs = {product.inputs[0], product.inputs[1], biases(product).empty() ? kNoValue : biases(product)[0],
                          chain.thin != nullptr ? chain.thin->inputs[1] : kNoValue},
               .outputs = chain.last().outputs,
               .dropped_at = product.dropped_at};
    std::ranges::copy(weights(product), std::back_inserter(fused.inputs));
    if (chain.thin != nullptr) {
      std::ranges::copy(ops::windows_of(*chain.thin->op), std::back_inserter(form.adapters));
      form.rank = model_.value(chain.thin->inputs[1]).cols;
      fused.inputs.insert(fused.inputs.end(), chain.thin->inputs.begin() + 2, chain.thin->inputs.end());
    }
    if (chain.gating != nullptr) fused.outputs.insert(fused.outputs.begin(), chain.gating->inputs[0]);
    fused.op = ops::fused_linear_op(form);
    replace(chain, std::move(fused));
  }

  void fuse_backward(const Chain& chain, ValueId gated = kNoValue) {
    const Node& product = *chain.product;
    ops::FusedLinear form = form_of(chain);
    Node fused{.inputs = {chain.gating != nullptr ? chain.gating->inputs[0] : kNoValue, product.inputs[0]},
               .outputs = {chain.last().outputs[0], gated},
               .in_place = chain.gating != nullptr};
    if (chain.thin != nullptr) {
      const std::vector<ValueId>& thin = chain.thin->inputs;
      fused.inputs.insert(fused.inputs.end(), {thin[1], thin[0], thin[2]});
      form.rank = model_.value(thin[0]).cols;
    } else {
      fused.inputs.insert(fused.inputs.end(), {product.inputs[1], kNoValue, kNoValue});
    }
    std::ranges::copy(weights(product), std::back_inserter(fused.inputs));
    fused.op = ops::fused_input_gradient_op(form);
    replace(chain, std::move(fused));
  }

  static void replace(const Chain& chain, Node fused) {
    Node& last = chain.last();
    fused.block = last.block;
    for (Node* node : {chain.product, chain.thin, chain.gating}) {
      if (node != nullptr) *node = {};
    }
    last = std::move(fused);
  }

  TrainingGraph& graph_;
  Graph& model_;
  std::vector<Node*> makers_;
  Readers readers_, backward_readers_;
  std::vector<std::vector<Node>> moved_behind_;  // For each node of the backward pass.
};

}  // namespace

void fuse_products(TrainingGraph& graph) {
  const Abilities& device = graph.model.device();
  const bool has_kernels = !device.is_gpu() || (device.generation() == 9 && graph.model.type() == DType::kBf16);
  if (has_kernels && graph.model.fused_products()) Fuser(graph).run();
}

}  // namespace spillway
