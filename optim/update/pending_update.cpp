#include "optim/update/pending_update.h"

#include "optim/update/update.h"

namespace spillway {

void PendingUpdate::operator()(const Slice& slice, const Launch& launch) const {
  const StatePlanes planes(format, slice.elements);
  for (const Segment& segment : slice.segments) {
    const auto state = [&](int64_t offset) { return launch[2] ? launch[2].data + offset : nullptr; };
    const auto moments = [&](int moment) {
      return MomentPlane{
          state(planes.moments[moment] + segment.offset * format.moment_size()),
          reinterpret_cast<uint16_t*>(state(planes.tops[moment] + StatePlanes::top_bytes(format, segment.offset)))};
    };
    const RandomKey tensor_key = key.with(segment.parameter);
    UpdateCoefficients own = coefficients;
    if (!parameters[segment.parameter].decays()) own.decay = 0;
    update({.format = format,
            .weights = launch[1].data + segment.offset * size_of(format.weights),
            .gradients = launch[0].data + segment.offset * size_of(format.gradients),
            .extra = state(planes.extra + segment.offset * format.extra_size()),
            .first_moments = moments(0),
            .second_moments = moments(1),
            .count = segment.count,
            .first_index = static_cast<uint32_t>(segment.first),
            .weight_key = tensor_key.with(0),
            .moment_key = tensor_key.with(1)},
           own, launch.cuda_stream);
  }
}

}  // namespace spillway
