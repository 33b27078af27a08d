#include "placement/policy/spill.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "placement/policy/choices.h"

namespace spillway {
namespace {

enum Kind : uint8_t { kState, kGradients, kTrainedWeights, kFrozenWeights };

// Of a slice's state, or of a chunk's gradients or weights.
struct Home {
  int index = 0;
  int64_t bytes = 0;
};

using Homes = std::array<std::vector<Home>, 4>;

// Those on the host, in that order of chunks.
Homes homes_on_host(const Workload& workload, const Placement& placement, std::span<const int> order) {
  const ChunkLayout& layout = workload.layout();
  // Otherwise each is used up as soon as it is whole.
  const bool gradients_last =
      workload.defers_update() || int64_t{placement.micro_batch} * placement.order.together < workload.batch();
  Homes homes;
  for (const int index : order) {
    const Chunk& chunk = layout.chunks[index];
    if (placement.chunks[index].weights == Space::kHost)
      homes[chunk.trainable ? kTrainedWeights : kFrozenWeights].push_back({index, chunk.weight_bytes()});
    if (placement.chunks[index].gradients == Space::kHost && chunk.trainable && gradients_last)
      homes[kGradients].push_back({index, chunk.elements * size_of(workload.format().gradients)});
    for (int slice = chunk.end_slice - 1; slice >= chunk.first_slice; --slice) {
      if (home_of(placement.slices[slice]) == Space::kHost)
        homes[kState].push_back({slice, StatePlanes(workload.format(), layout.slices[slice].elements).bytes});
    }
  }
  return homes;
}

int64_t total(std::span<const Home> homes) {
  int64_t bytes = 0;
  for (const Home& home : homes) bytes += home.bytes;
  return bytes;
}

int64_t total(const Homes& homes) {
  int64_t bytes = 0;
  for (const std::vector<Home>& of_kind : homes) bytes += total(of_kind);
  return bytes;
}

void move_to_disk(Kind kind, int index, Placement& placement) {
  if (kind == kState) {
    UpdatePath& path = placement.slices[index];
    path = site_of(path) == Space::kHost ? UpdatePath::kDiskHost : UpdatePath::kDiskStreamed;
  } else {
    (kind == kGradients ? placement.chunks[index].gradients : placement.chunks[index].weights) = Space::kDisk;
  }
}

}  // namespace

int64_t bytes_at_home_on_host(const Workload& workload, const Placement& placement) {
  return total(homes_on_host(workload, placement, last_first(placement.chunks.size())));
}

void spill_share(const Workload& workload, double share, Placement& placement) {
  const Homes homes = homes_on_host(workload, placement, last_first(placement.chunks.size()));
  for (const Kind kind : {kState, kGradients, kTrainedWeights, kFrozenWeights}) {
    std::vector<int64_t> sizes(homes[kind].size());
    std::ranges::transform(homes[kind], sizes.begin(), &Home::bytes);
    std::vector<int> order(sizes.size());
    std::iota(order.begin(), order.end(), 0);
    const std::vector<bool> taken = take_share(sizes, order, share);
    for (const int item : order) {
      if (taken[item]) move_to_disk(kind, homes[kind][item].index, placement);
    }
  }
}

// State crosses once each way in a step, and gradients once in a round. Weights are read twice in a round, but frozen
// ones are never written, so an adapter's small state stays and the disk does not wear. Each kind is spread over the
// model, so that the disk works from the start of a pass to its end.
void spill_down_to(const Workload& workload, int64_t room, Placement& placement) {
  const Homes homes = homes_on_host(workload, placement, spread_order(placement.chunks.size()));
  std::array kinds = {kState, kFrozenWeights, kGradients, kTrainedWeights};
  if (total(homes[kFrozenWeights]) > total(homes[kState])) std::swap(kinds[0], kinds[1]);
  int64_t left = total(homes);
  for (const Kind kind : kinds) {
    for (const Home& home : homes[kind]) {
      if (left <= room) return;
      move_to_disk(kind, home.index, placement);
      left -= home.bytes;
    }
  }
}

}  // namespace spillway
