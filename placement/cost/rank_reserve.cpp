#include "placement/cost/rank_reserve.h"

#include <algorithm>
#include <cstdlib>

#include "runtime/base/units.h"

namespace spillway {
namespace {

// Users of NCCL report 0.5 to 0.7 GB for a communicator over NVLink, and 3.3 GB more at the first all-to-all of eight
// H100s: each pair of GPUs gets 32 channels with buffers of their own. Over PCIe or a network a pair gets a few.
constexpr RankReserve kLibrary = {256 * kMiB, 768 * kMiB};
constexpr RankReserve kCommunicator = {672 * kMiB, 256 * kMiB};
constexpr int64_t kPeerOverNvlink = 448 * kMiB;
constexpr int64_t kOtherPeer = 56 * kMiB;
constexpr double kFastestPcie = 64e9;

}  // namespace

std::vector<Group> groups_of(const Mesh& mesh, const ChunkLayout& layout) {
  const auto is_used = [&](Group group) {
    if (group == Group::kEnds) return std::ranges::any_of(layout.chunks, &Chunk::tied);
    if (group != Group::kData && group != Group::kExpertData) return true;
    return std::ranges::count(layout.chunks, group, &Chunk::replicas) > 0;
  };
  std::vector<Group> groups;
  for (int index = 0; index < kGroups; ++index) {
    if (const auto group = static_cast<Group>(index); mesh.size(group) > 1 && is_used(group)) groups.push_back(group);
  }
  return groups;
}

std::vector<int> peers_in(const Mesh& mesh, Group group) {
  std::vector<int> peers;
  for (int member = 0; member < mesh.size(group); ++member) {
    const int apart = std::abs(member - mesh.coordinate(group));
    if ((group == Group::kExpert && apart > 0) || (group == Group::kPipeline && apart == 1)) peers.push_back(member);
  }
  return peers;
}

RankReserve rank_reserve(const Machine& machine, const Mesh& mesh, const ChunkLayout& layout) {
  if (!machine.has_gpu || mesh.ranks() == 1) return {};
  if (machine.found_rank_reserve) return *machine.found_rank_reserve;
  const int together = machine.rates.ranks_a_machine;
  RankReserve reserve = kLibrary;
  for (const Group group : groups_of(mesh, layout)) {
    reserve.device += kCommunicator.device;
    reserve.host += kCommunicator.host;
    for (const int peer : peers_in(mesh, group)) {
      const bool near = mesh.member(group, peer) / together == mesh.rank() / together;
      reserve.device += near && machine.rates.near_rank_bytes > kFastestPcie ? kPeerOverNvlink : kOtherPeer;
    }
  }
  return reserve;
}

}  // namespace spillway
