#pragma once

// The ops that talk to other ranks.

#include "runtime/graph/graph.h"

namespace spillway::ops {

enum class Transfer : uint8_t { kAllReduce, kReduceScatter, kAllGather };

// from -> to, or one operand in place for an all-reduce. Those of the tensor group run on the compute stream, unless
// overlap_tensor_sums() finds them other work to hide behind. All others run beside it.
class CollectiveOp : public Op {
 public:
  CollectiveOp(Transfer transfer, Group group, const Mesh& mesh) : transfer_(transfer), group_(group), mesh_(mesh) {}

  std::string_view name() const override;
  Cost cost(const TaskShape& task) const override;
  void run(const Launch& launch) const override;
  std::optional<Communication> communication() const override {
    return Communication{
        .group = group_, .overlaps = group_ != Group::kTensor, .sums = transfer_ != Transfer::kAllGather};
  }

 private:
  Transfer transfer_;
  Group group_;
  Mesh mesh_;
};

// Sends the operands that it reads to the neighbouring stage, and receives those that it writes from there, all at
// once.
class StageExchangeOp final : public Op {
 public:
  StageExchangeOp(const Mesh& mesh, int direction)
      : mesh_(mesh), peer_(mesh.coordinate(Group::kPipeline) + direction) {}

  std::string_view name() const override { return "stage exchange"; }
  Cost cost(const TaskShape& task) const override;
  void run(const Launch& launch) const override;
  std::optional<Communication> communication() const override { return Communication{Group::kPipeline, true, peer_}; }

 private:
  Mesh mesh_;
  int peer_;
};

// Sending that many bytes within the group.
Cost sending(double bytes, const Mesh& mesh, Group group);

// Turns one sharding along the tensor axis into another. Its derivative does the same for the gradient.
std::shared_ptr<const Op> redistribute_op(Sharding from, Sharding to, const Mesh& mesh);

}  // namespace spillway::ops
