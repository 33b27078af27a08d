#pragma once

// The optimizer's two ops.

#include "chunks/layout.h"
#include "optim/update_rule.h"

namespace spillway {

// What the next update does. The trainer sets it between steps.
struct PendingUpdate {
  UpdateCoefficients coefficients;
  RandomKey key;
};

// gradients -> weights, state, of one slice
class UpdateOp final : public Op {
 public:
  // All but the format must outlive it.
  UpdateOp(const Slice& slice, std::span<const Parameter> parameters, const StateFormat& format,
           const PendingUpdate& pending)
      : slice_(slice), parameters_(parameters), format_(format), pending_(pending) {}

  std::string_view name() const override { return "update"; }
  Cost cost(const TaskShape& task) const override;
  void run(const Launch& launch) const override;

 private:
  const Slice& slice_;
  std::span<const Parameter> parameters_;
  StateFormat format_;
  const PendingUpdate& pending_;
};

// gradient -> its share of the p-norm, as one double. It always runs on the device, one parameter at a time, so neither
// the placement nor the chunk size changes the order of the sum.
class PowerSumOp final : public Op {
 public:
  explicit PowerSumOp(double p) : p_(p) {}

  std::string_view name() const override { return "gradient norm"; }
  int64_t workspace_bytes(const TaskShape& task) const override;
  void run(const Launch& launch) const override;

  // The norm, from all the shares. Not finite if any of them is not.
  double norm(std::span<const double> shares) const;

 private:
  double p_;
};

}  // namespace spillway
