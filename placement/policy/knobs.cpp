#include "placement/policy/knobs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "placement/policy/choices.h"
#include "placement/policy/spill.h"

namespace spillway {
namespace {

// A deferred update has until the forward pass reaches a layer. So the slow paths get the last layers, and carried
// state, which must leave again before activations need its memory, gets the first.
void choose_offloaded_state(const Workload& workload, const Knobs& knobs, Placement& placement) {
  const ChunkLayout& layout = workload.layout();
  std::vector<int> order;
  if (workload.defers_update()) {
    order.resize(layout.slices.size());
    std::iota(order.rbegin(), order.rend(), 0);
  } else {
    for (const int chunk : spread_order(layout.chunks.size())) {
      for (int slice = layout.chunks[chunk].first_slice; slice < layout.chunks[chunk].end_slice; ++slice)
        order.push_back(slice);
    }
  }
  double total = 0;
  for (const Slice& slice : layout.slices) total += static_cast<double>(slice.elements);
  const auto assign = [&](auto next, const auto& end, double share, UpdatePath path) {
    for (double left = share * total; next != end && left > 0.5; ++next) {
      if (placement.slices[*next] != UpdatePath::kResident) continue;
      placement.slices[*next] = path;
      left -= static_cast<double>(layout.slices[*next].elements);
    }
  };
  const double offloaded = std::min(knobs.pressure, 1.0);
  const double carried = workload.defers_update() ? std::min(knobs.carried, offloaded) : 0;
  assign(order.rbegin(), order.rend(), carried, UpdatePath::kCarried);
  assign(order.begin(), order.end(), offloaded - carried, UpdatePath::kStreamed);
}

// The CPU takes whole chunks, in turn with the streamed path so that both are always busy. Their weights and gradients
// live on the host with their state, so an update moves nothing, unless the gradients are summed on the device.
void give_chunks_to_cpu(const Workload& workload, const Knobs& knobs, Placement& placement) {
  const ChunkLayout& layout = workload.layout();
  const auto chunks = static_cast<int>(layout.chunks.size());
  // A step would end with a wait for the CPU's update of the first ones. They are left out unless the CPU gets all.
  const int first = workload.defers_update() || knobs.on_cpu == 1 ? 0 : chunks / 12;
  double owed = 0;
  for (int index = chunks - 1; index >= first; --index) {
    const Chunk& chunk = layout.chunks[index];
    const std::span paths(placement.slices.data() + chunk.first_slice, placement.slices.data() + chunk.end_slice);
    if (paths.empty() || std::ranges::count(paths, UpdatePath::kStreamed) < std::ssize(paths)) continue;
    const auto elements = static_cast<double>(chunk.elements);
    owed += knobs.on_cpu * elements;
    if (owed < elements / 2) continue;
    owed -= elements;
    std::ranges::fill(paths, knobs.in_halves ? UpdatePath::kHostInHalves : UpdatePath::kHost);
    placement.chunks[index] = {Space::kHost, knobs.sums_on_device ? Space::kDevice : Space::kHost};
  }
}

// The later chunks are spread over the model, but for its first layers, which the forward pass reaches too soon.
void leave_chunks_for_later(const ChunkLayout& layout, double share, Placement& placement) {
  constexpr double kDensity = 1.25;
  const auto on_cpu = [&](const Chunk& chunk) {
    return chunk.first_slice < chunk.end_slice && placement.slices[chunk.first_slice] == UpdatePath::kHost;
  };
  double left = 0;
  for (const Chunk& chunk : layout.chunks) left += on_cpu(chunk) ? share * static_cast<double>(chunk.elements) : 0;
  double owed = 0;
  for (auto chunk = layout.chunks.rbegin(); chunk != layout.chunks.rend(); ++chunk) {
    if (!on_cpu(*chunk)) continue;
    const auto elements = static_cast<double>(chunk->elements);
    owed += kDensity * share * elements;
    if (owed <= 0 || left < elements / 2) continue;
    owed -= elements;
    left -= elements;
    std::fill(placement.slices.begin() + chunk->first_slice, placement.slices.begin() + chunk->end_slice,
              UpdatePath::kHostLater);
  }
}

void offload_weights(const ChunkLayout& layout, const Knobs& knobs, bool keep_gathered, Placement& placement) {
  std::vector<int64_t> sizes(layout.chunks.size());
  std::ranges::transform(layout.chunks, sizes.begin(), &Chunk::elements);
  std::vector<int> order = spread_order(sizes.size());
  std::erase_if(order, [&](int chunk) { return placement.chunks[chunk].weights == Space::kHost; });
  const std::vector<bool> offloaded = take_share(sizes, order, std::max(knobs.pressure - 1, 0.0));

  // Those whose backward pass comes soonest are the ones to keep.
  order.clear();
  for (int chunk = static_cast<int>(sizes.size()) - 1; chunk >= 0; --chunk) {
    if (offloaded[chunk]) placement.chunks[chunk] = {Space::kHost, Space::kHost};
    if (keep_gathered) placement.chunks[chunk].weights = Space::kDevice;
    if (placement.chunks[chunk].weights == Space::kHost || layout.chunks[chunk].shards > 1) order.push_back(chunk);
  }
  const std::vector<bool> retained = take_share(sizes, order, keep_gathered ? 1 : knobs.retained);
  for (const int chunk : order) placement.chunks[chunk].retained = retained[chunk];
}

}  // namespace

Placement placement_for(const Workload& workload, const Knobs& knobs, bool keep_gathered) {
  const ChunkLayout& layout = workload.layout();
  Placement placement{knobs.micro_batch,
                      knobs.prefetch,
                      std::vector<ChunkPlacement>(layout.chunks.size()),
                      std::vector(layout.slices.size(), UpdatePath::kResident),
                      activation_plans(workload, knobs.recompute, knobs.activation_offload),
                      {knobs.together}};
  choose_offloaded_state(workload, knobs, placement);
  give_chunks_to_cpu(workload, knobs, placement);
  leave_chunks_for_later(layout, knobs.later, placement);
  offload_weights(layout, knobs, keep_gathered, placement);
  if (knobs.host_room != kAllOnHost) spill_down_to(workload, knobs.host_room, placement);
  return placement;
}

}  // namespace spillway
