#pragma once

// The ops that a step adds to its model's.

#include <functional>

#include "chunks/layout/layout.h"
#include "chunks/state/state_format.h"
#include "chunks/state/update_part.h"
#include "runtime/kernels/sums.h"

namespace spillway {

// The optimizer's arithmetic for one slice. The step decides where and when it runs, and the session what it does.
using SliceUpdate = std::function<void(const Slice& slice, UpdatePart part, const Launch& launch)>;

// gradients -> weights, state, of one slice. For a half, the state is two operands: the master's extra, and the
// moments.
class UpdateOp final : public Op {
 public:
  // All but the format must outlive it.
  UpdateOp(const Slice& slice, const StateFormat& format, const SliceUpdate& update, UpdatePart part)
      : slice_(slice), format_(format), part_(part), update_(update) {}

  std::string_view name() const override { return part_ == UpdatePart::kMoments ? "update of moments" : "update"; }
  UpdatePart part() const { return part_; }
  Cost cost(const TaskShape& task) const override;
  void run(const Launch& launch) const override { update_(slice_, part_, launch); }

 private:
  const Slice& slice_;
  StateFormat format_;
  UpdatePart part_;
  const SliceUpdate& update_;
};

// A shard's gradients -> each parameter's share of the p-norm, as doubles. It always runs on the device, one parameter
// at a time, so no placement changes the order of the sum. A copy that is not the primary one has a share of 0.
class ChunkNormOp final : public Op {
 public:
  ChunkNormOp(const ChunkLayout& layout, int chunk, double p) : layout_(layout), chunk_(layout.chunks[chunk]), p_(p) {}

  std::string_view name() const override { return "gradient norm"; }
  int64_t workspace_bytes(const TaskShape& task) const override;
  void run(const Launch& launch) const override;

  int64_t shares() const { return chunk_.trainable ? std::ssize(chunk_.parameters) : 0; }

 private:
  const ChunkLayout& layout_;
  const Chunk& chunk_;
  double p_;
};

// Shares of a p-norm as one share, and that as the norm. Neither is finite if any share is not.
double join_shares(std::span<const double> shares, double p);
double norm_from_share(double share, double p);

// term -> sum, of gradients
class AccumulateOp final : public Op {
 public:
  std::string_view name() const override { return "accumulate"; }
  void run(const Launch& launch) const override {
    launch.kernels.of<SumKernels>().accumulate(launch[0], launch[1], launch.sink(1).key, 0);
  }
};

}  // namespace spillway
