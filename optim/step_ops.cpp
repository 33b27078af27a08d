#include "optim/step_ops.h"

#include "optim/update.h"
#include "runtime/power_sum.h"

namespace spillway {
namespace {

constexpr size_t kNormPartials = 1056;

}  // namespace

Cost UpdateOp::cost(const TaskShape& task) const {
  const bool compact = format_.moments == Moments::kInt8 || format_.moments == Moments::kBf16;
  return {.bytes = static_cast<double>(task.operand_bytes),
          .coded_elements = compact ? static_cast<double>(slice_.elements) : 0};
}

void UpdateOp::run(const Launch& launch) const {
  const StatePlanes planes(format_, slice_.elements);
  for (const Segment& segment : slice_.segments) {
    const auto state = [&](int64_t offset) { return launch[2] ? launch[2].data + offset : nullptr; };
    const auto moments = [&](int moment) {
      return MomentPlane{
          state(planes.moments[moment] + segment.offset * format_.moment_size()),
          reinterpret_cast<uint16_t*>(state(planes.tops[moment] + StatePlanes::top_bytes(format_, segment.offset)))};
    };
    const RandomKey key = pending_.key.with(segment.parameter);
    UpdateCoefficients coefficients = pending_.coefficients;
    if (!parameters_[segment.parameter].decays()) coefficients.decay = 0;
    update({.format = format_,
            .weights = launch[1].data + segment.offset * size_of(format_.weights),
            .gradients = launch[0].data + segment.offset * size_of(format_.gradients),
            .extra = state(planes.extra + segment.offset * format_.extra_size()),
            .first_moments = moments(0),
            .second_moments = moments(1),
            .count = segment.count,
            .first_index = static_cast<uint32_t>(segment.first),
            .weight_key = key.with(0),
            .moment_key = key.with(1)},
           coefficients, launch.cuda_stream);
  }
}

int64_t PowerSumOp::workspace_bytes(const TaskShape& /*task*/) const { return kNormPartials * sizeof(double); }

void PowerSumOp::run(const Launch& launch) const {
  launch.kernels.power_sum(launch[0], p_, {reinterpret_cast<double*>(launch.workspace.data()), kNormPartials},
                           launch.data<double>(1));
}

double PowerSumOp::norm(std::span<const double> shares) const {
  double total = 0;
  with_power(p_, [&]<Power kPower>() {
    for (const double share : shares) total = join<kPower>(total, share);
  });
  return std::isinf(p_) ? total : std::pow(total, 1 / p_);
}

}  // namespace spillway
