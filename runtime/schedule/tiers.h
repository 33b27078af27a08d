#pragma once

// The memories, the streams, and the links that join the memories. Everything that moves or counts bytes reads these
// tables, so another memory is a row in each, its rates (placement/cost/machine.cpp), and streams that do its copies.

#include <array>
#include <cstdint>
#include <string_view>

namespace spillway {

enum class Space : uint8_t { kDevice, kHost, kDisk };

struct Tier {
  Space space;
  std::string_view name;
  // A task here works on a whole copy of a buffer from elsewhere, which later tasks share. Otherwise it gets a copy of
  // just its range.
  bool caches;
};

inline constexpr std::array kTiers = {Tier{Space::kDevice, "device", true}, Tier{Space::kHost, "host", false},
                                      Tier{Space::kDisk, "disk", false}};

constexpr const Tier& tier_of(Space space) { return kTiers[static_cast<int>(space)]; }

template <class T>
using ByTier = std::array<T, kTiers.size()>;

// The layer stream has the tensor group's sums that run beside compute. They cannot queue behind ZeRO's long
// collectives.
enum StreamId : uint8_t {
  kComputeStream,
  kUploadStream,
  kDownloadStream,
  kHostStream,
  kCollectiveStream,
  kLayerStream,
  kDiskReadStream,
  kDiskWriteStream
};
constexpr int kStreams = 8;

// Its thread does the work itself, and the device knows nothing of it.
constexpr bool runs_on_host(StreamId stream) {
  return stream == kHostStream || stream == kDiskReadStream || stream == kDiskWriteStream;
}

// One direction between two memories, with a stream that does nothing else.
struct Link {
  Space from;
  Space to;
  StreamId stream;
};

inline constexpr std::array kLinks = {
    Link{Space::kHost, Space::kDevice, kUploadStream}, Link{Space::kDevice, Space::kHost, kDownloadStream},
    Link{Space::kDisk, Space::kHost, kDiskReadStream}, Link{Space::kHost, Space::kDisk, kDiskWriteStream}};

template <class T>
using ByLink = std::array<T, kLinks.size()>;

// Null for a stream that runs tasks.
constexpr const Link* link_on(StreamId stream) {
  for (const Link& link : kLinks) {
    if (link.stream == stream) return &link;
  }
  return nullptr;
}

// The link that begins the route of fewest hops. Throws Error if there is no route.
const Link& first_hop(Space from, Space to);

}  // namespace spillway
