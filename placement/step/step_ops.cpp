#include "placement/step/step_ops.h"

#include "runtime/base/power_sum.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/sums.h"

namespace spillway {
namespace {

constexpr size_t kNormPartials = 1056;

}  // namespace

Cost UpdateOp::cost(const TaskShape& task) const {
  const bool compact = format_.moments == Moments::kInt8 || format_.moments == Moments::kBf16;
  // The weights' half counts as the whole here, since what it saves depends on the machine.
  const int64_t not_stored = part_ == UpdatePart::kWeights ? 2 * slice_.elements * format_.moment_size() : 0;
  return {.bytes = static_cast<double>(task.operand_bytes + not_stored),
          .coded_elements = compact ? static_cast<double>(slice_.elements) : 0};
}

int64_t ChunkNormOp::workspace_bytes(const TaskShape& /*task*/) const { return kNormPartials * sizeof(double); }

void ChunkNormOp::run(const Launch& launch) const {
  auto* share = launch.data<double>(1);
  for (const int parameter : chunk_.parameters) {
    const ParameterPlace& place = layout_.places[parameter];
    if (place.primary && place.begin < place.end) {
      launch.kernels.of<SumKernels>().power_sum(
          launch[0].columns(place.offset + place.begin - chunk_.shard_start, place.end - place.begin), p_,
          {reinterpret_cast<double*>(launch.workspace.data()), kNormPartials}, share);
    } else {
      launch.kernels.of<BasicKernels>().fill(reinterpret_cast<std::byte*>(share), sizeof(double), 0);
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
