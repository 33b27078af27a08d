#include "optim/update/pending_update.h"

#include "optim/update/update.h"

namespace spillway {

void PendingUpdate::operator()(const Slice& slice, UpdatePart part, const Launch& launch) const {
  const StatePlanes planes(format, slice.elements);
  for (const Segment& segment : slice.segments) {
    const auto at = [&](size_t operand, int64_t offset) {
      return launch[operand] ? launch[operand].data + offset : nullptr;
    };
    const auto state = [&](int64_t offset) {
      return part == UpdatePart::kWhole ? at(2, offset) : at(3, offset - planes.moments[0]);
    };
    const auto moments = [&](int moment) {
      return MomentPlane{
          state(planes.moments[moment] + segment.offset * format.moment_size()),
          reinterpret_cast<uint16_t*>(state(planes.tops[moment] + StatePlanes::top_bytes(format, segment.offset)))};
    };
    const RandomKey tensor_key = key.with(segment.parameter);
    UpdateCoefficients own = coefficients;
    if (!parameters[segment.parameter].decays()) own.decay = 0;
    const UpdateSpan span{.format = format,
                          .weights = at(1, segment.offset * size_of(format.weights)),
                          .gradients = launch[0].data + segment.offset * size_of(format.gradients),
                          .extra = at(2, planes.extra + segment.offset * format.extra_size()),
                          .first_moments = moments(0),
                          .second_moments = moments(1),
                          .count = segment.count,
                          .first_index = static_cast<uint32_t>(segment.first),
                          .weight_key = tensor_key.with(0),
                          .moment_key = tensor_key.with(1)};
    if (part == UpdatePart::kWhole) {
      update(span, own, launch.cuda_stream);
    } else {
      update_on_cpu(span, own, widest_vector_unit(), part);
    }
  }
}

}  // namespace spillway
