#pragma once

#include <string>

#include "runtime/base/dtype.h"
#include "runtime/graph/op.h"
#include "runtime/kernels/abilities.h"

namespace spillway::ops {

// kApart reads the experts' counts, and launches a product for each.
enum class ExpertPath : uint8_t { kApart, kPortable, kHopper };

struct ExpertChoice {
  ExpertPath path = ExpertPath::kApart;
  std::string why_slow;     // Empty where the device has nothing much faster.
  double bytes_a_flop = 0;  // What a grouped product takes longer than cuBLASLt's, in the time of that much traffic.
};

// For experts whose matrices are rows x cols.
ExpertChoice choose_experts(const Abilities& device, DType type, int64_t rows, int64_t cols);

// An argument with a row for every slot that it has room for. The micro-batch's own tokens are no bound, since slots
// arrive from ranks that may have more.
Matrix slot_room(const Launch& launch, size_t argument, int slots_a_token);

// A library takes longer to choose a kernel for a new shape than the GPU takes to run it. So an expert's own product
// runs up to a sixteenth further, into the rows that are left and that later experts then overwrite, and few shapes
// occur.
int64_t padded_slots(int64_t slots, int64_t slots_left);

// What a GPU pays for a product each, in launches.
double launches_apart(int64_t experts);

}  // namespace spillway::ops
