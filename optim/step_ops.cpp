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

int64_t ChunkNormOp::workspace_bytes(const TaskShape& /*task*/) const { return kNormPartials * sizeof(double); }

void ChunkNormOp::run(const Launch& launch) const {
  auto* share = launch.data<double>(1);
  for (const int parameter : chunk_.parameters) {
    const ParameterPlace& place = layout_.places[parameter];
    if (place.primary && place.begin < place.end) {
      launch.kernels.power_sum(
          launch[0].columns(place.offset + place.begin - chunk_.shard_start, place.end - place.begin), p_,
          {reinterpret_cast<double*>(launch.workspace.data()), kNormPartials}, share);
    } else {
      launch.kernels.fill(reinterpret_cast<std::byte*>(share), sizeof(double), 0);
    }
    ++share;
  }
}

double join_shares(std::span<const double> shares, double p) {
  double total = 0;
  with_power(p, [&]<Power kPower>() {
    for (const double share : shares) total = join<kPower>(total, share);
  });
  return total;
}

double norm_from_share(double share, double p) { return std::isinf(p) ? share : std::pow(share, 1 / p); }

}  // namespace spillway
