#include "runtime/ops/dropout.h"

#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/dropout.h"

namespace spillway::ops {
namespace {

// x, addend -> out. It is its own derivative.
class DropoutOp final : public Op {
 public:
  DropoutOp(const DropoutSite& site, int token_share) : site_(site), token_share_(token_share) {}
  std::string_view name() const override { return "dropout"; }
  bool tokenwise() const override { return true; }
  void run(const Launch& launch) const override {
    launch.kernels.of<DropoutKernels>().dropout(launch[0], site_.in(launch.batch, token_share_ * launch[0].rows),
                                                launch[1], launch[2]);
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId x = node.inputs[0];
    const ValueId out_gradient = backward.take(node.outputs[0]);
    if (backward.wants(x)) {
      const ValueId gradient = backward.gradient_like(x);
      backward.add_node({node.op, {out_gradient, backward.take(x)}, {gradient}});
      backward.give(x, gradient);
    }
    backward.give(node.inputs[1], out_gradient);
  }

 private:
  DropoutSite site_;
  int token_share_;  // Which run of the tokens this rank has, under sequence parallelism.
};

}  // namespace

DropoutSite::DropoutSite(std::string_view name, float rate) : rate_(rate) {
  if (!(rate >= 0 && rate < 1)) fail("the dropout rate of {} is {}, but must be at least 0 and below 1", name, rate);
  for (const char letter : name) identity_ = identity_.with(static_cast<unsigned char>(letter));
}

Dropout DropoutSite::in(const MicroBatch& batch, int64_t first_token) const {
  return {batch.training ? rate_ : 0, batch.dropout_key.with(identity_.value), batch.first_token + first_token,
          batch.tokens, first_head_};
}

DropoutSite DropoutSite::from_head(int64_t first_head) const {
  DropoutSite site = *this;
  site.first_head_ = first_head;
  return site;
}

ValueId dropout(Graph& graph, ValueId x, const DropoutSite& site, ValueId residual) {
  if (site.rate() == 0 && residual == kNoValue) return x;
  const ValueId out = graph.activation("after dropout", graph.value(x).cols, graph.value(x).sharding);
  const int share = graph.value(x).sharding == Sharding::kRows ? graph.mesh().coordinate(Group::kTensor) : 0;
  graph.add_node({std::make_shared<DropoutOp>(site, share), {x, residual}, {out}});
  return out;
}

}  // namespace spillway::ops
