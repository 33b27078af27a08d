#include "runtime/ops/collectives.h"

#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"

namespace spillway::ops {
namespace {

// from -> to
class Redistribute final : public Op {
 public:
  Redistribute(Sharding from, Sharding to, const Mesh& mesh) : from_(from), to_(to), mesh_(mesh) {
    const bool to_whole = to == Sharding::kReplicated || to == Sharding::kShared;
    if (from == Sharding::kPartial && (to == Sharding::kReplicated || to == Sharding::kRows)) {
      collective_.emplace(to_whole ? Transfer::kAllReduce : Transfer::kReduceScatter, Group::kTensor, mesh);
    } else if (from == Sharding::kRows && to_whole) {
      collective_.emplace(Transfer::kAllGather, Group::kTensor, mesh);
    } else if (from != Sharding::kReplicated || (to != Sharding::kShared && to != Sharding::kRows)) {
      fail("no collective turns a value that is {} into one that is {}", name_of(from), name_of(to));
    }
  }

  std::string_view name() const override { return collective_ ? collective_->name() : "share"; }
  Cost cost(const TaskShape& task) const override { return collective_ ? collective_->cost(task) : Op::cost(task); }
  std::optional<Communication> communication() const override {
    return collective_ ? collective_->communication() : std::nullopt;
  }

  void run(const Launch& launch) const override {
    if (collective_) return collective_->run(launch);
    const int64_t first = to_ == Sharding::kRows ? mesh_.coordinate(Group::kTensor) * launch[1].rows : 0;
    launch.kernels.of<BasicKernels>().copy(launch[0].row_range(first, launch[1].rows), launch[1]);
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId gradient = backward.gradient_like(node.inputs[0]);
    backward.add_node({redistribute_op(gradient_sharding(to_), gradient_sharding(from_), mesh_),
                       {backward.take(node.outputs[0])},
                       {gradient}});
    backward.give(node.inputs[0], gradient);
  }

 private:
  Sharding from_, to_;
  Mesh mesh_;
  std::optional<CollectiveOp> collective_;
};

}  // namespace

Cost sending(double bytes, const Mesh& mesh, Group group) {
  return {.sent_bytes = bytes, .reach = mesh.member(group, mesh.size(group) - 1) - mesh.member(group, 0) + 1};
}

std::string_view CollectiveOp::name() const {
  if (transfer_ == Transfer::kAllReduce) return "all-reduce";
  return transfer_ == Transfer::kAllGather ? "all-gather" : "reduce-scatter";
}

// A ring sends (n - 1) / n of the whole, and twice that to all-reduce. The operands add up to (n + 1) / n and 2 wholes.
Cost CollectiveOp::cost(const TaskShape& task) const {
  const double n = mesh_.size(group_);
  return sending(static_cast<double>(task.operand_bytes) * (n - 1) / (transfer_ == Transfer::kAllReduce ? n : n + 1),
                 mesh_, group_);
}

void CollectiveOp::run(const Launch& launch) const {
  const Matrix from = launch[0];
  const Matrix to = launch.arguments.back().matrix;
  Communicator& group = launch.group(group_);
  if (transfer_ == Transfer::kAllGather) return group.all_gather(from.data, to.data, from.bytes(), launch.cuda_stream);
  const auto sum = transfer_ == Transfer::kAllReduce ? &Communicator::all_reduce : &Communicator::reduce_scatter;
  (group.*sum)(from.data, to.data, to.type, to.rows * to.cols, launch.cuda_stream);
}

Cost StageExchangeOp::cost(const TaskShape& task) const {
  return sending(static_cast<double>(task.operand_bytes) / 2, mesh_, Group::kPipeline);
}

void StageExchangeOp::run(const Launch& launch) const {
  constexpr size_t kMost = 8;
  std::array<std::array<Message, kMost>, 2> messages;
  std::array<size_t, 2> counts{};
  for (const Argument& argument : launch.arguments) {
    const size_t side = argument.written ? 1 : 0;
    messages[side].at(counts[side]++) = {peer_, argument.matrix.data, argument.matrix.bytes()};
  }
  launch.group(Group::kPipeline)
      .exchange({messages[0].data(), counts[0]}, {messages[1].data(), counts[1]}, launch.cuda_stream);
}

std::shared_ptr<const Op> redistribute_op(Sharding from, Sharding to, const Mesh& mesh) {
  return std::make_shared<Redistribute>(from, to, mesh);
}

}  // namespace spillway::ops
