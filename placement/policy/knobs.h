#pragma once

#include "placement/placement.h"

namespace spillway {

constexpr int64_t kAllOnHost = INT64_MAX;

// The few numbers that the automatic policy searches over. Together they stand for a whole placement.
struct Knobs {
  int micro_batch = 1;
  int prefetch = 0;
  double recompute = 0;  // As activation_plans takes them.
  double activation_offload = 0;

  // From 0 to 1, the share of the optimizer state that leaves the device. From 1 to 2, the share of the weights and
  // gradients that follows. The search does not vary this one: it solves for the least that fits.
  double pressure = 0;

  double carried = 0;   // The share of all state that is carried, as far as that much has left.
  double on_cpu = 0;    // Of the other state that has left, the share that the CPU updates. The rest is streamed.
  double retained = 0;  // Of the host's weights, the share that stays on the device for the backward pass.
  double later = 0;     // Of the CPU's chunks, the share that takes UpdatePath::kHostLater.

  // The CPU's chunks sum their gradients on the device, so that these cross the link once a step.
  bool sums_on_device = false;

  bool in_halves = false;  // See UpdatePath::kHostInHalves.
  int together = 1;        // As in Order.

  // The most bytes of homes on the host. The others go to the disk. Like the pressure, this is solved for.
  int64_t host_room = kAllOnHost;

  auto operator<=>(const Knobs&) const = default;
};

constexpr double kMostPressure = 2;

Placement placement_for(const Workload& workload, const Knobs& knobs, bool keep_gathered);

}  // namespace spillway
