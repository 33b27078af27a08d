#include <algorithm>
#include <array>

#include "optim/session/ranks.h"
#include "placement/cost/rank_reserve.h"
#include "runtime/base/numeric.h"
#include "runtime/base/units.h"
#include "runtime/host/host.h"
#include "runtime/schedule/collective_check.h"

namespace spillway {
namespace {

constexpr int64_t kWarmBytes = 4 * kMiB;

// NCCL picks its kernels by the size of a message, and connects two ranks at the first one between them.
void exercise(Communicator& group, std::span<const int> peers, std::byte* from, std::byte* to) {
  for (const int64_t bytes : {kKiB, kWarmBytes / group.size() / kKiB * kKiB}) {
    const int64_t count = bytes / size_of(DType::kFp32);
    group.all_reduce(from, to, DType::kFp32, count, nullptr);
    group.reduce_scatter(from, to, DType::kFp32, count, nullptr);
    group.all_gather(from, to, bytes, nullptr);
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (const int peer : peers) {
      sends.push_back({peer, from + peer * bytes, bytes});
      receives.push_back({peer, to + peer * bytes, bytes});
    }
    group.exchange(sends, receives, nullptr);
  }
}

}  // namespace

Groups::Groups(World& world, const Mesh& mesh, bool on_gpu) : world_(world), mesh_(mesh), on_gpu_(on_gpu) {
  if (world.size() != mesh.ranks() || world.rank() != mesh.rank()) {
    refuse("the model was laid out for rank {} of {}, but this is rank {} of {}", mesh.rank(), mesh.ranks(),
           world.rank(), world.size());
  }
  // Ranks that disagree on their groups would wait in them for ever.
  const MeshShape& shape = mesh.shape();
  const auto layouts = all_gather_value(world, std::array{shape.tensor, shape.pipeline, shape.expert, int{on_gpu}});
  if (std::ranges::count(layouts, layouts.front()) != world.size())
    refuse("--tp, --pp, --ep or the kind of device differs between the ranks; give all the same");
}

// The whole world takes part in connecting a kind of group, if any rank needs it.
void Groups::connect(std::span<const Group> mine) {
  for (int index = 0; index < kGroups; ++index) {
    const auto group = static_cast<Group>(index);
    if (connected_[index] || !on_any_rank(world_, std::ranges::count(mine, group) > 0)) continue;
    connected_[index] = true;
    groups_[index] = world_.connect(mesh_.member(group, 0), mesh_.coordinate(group), on_gpu_);
    if (mesh_.size(group) == 1) groups_[index].reset();
  }
}

RankReserve Groups::warm_up(Backend& backend, const ChunkLayout& layout) {
  const int64_t bytes = std::max(kWarmBytes, mesh_.ranks() * kKiB);
  const MemoryHold scratch = backend.allocate(2 * bytes);
  on_any_rank(world_, false);  // Where only the whole GPU's memory is known, the others' start must not count.
  const RankReserve before{backend.used_bytes(), resident_bytes()};
  connect(groups_of(mesh_, layout));
  for (int index = 0; index < kGroups; ++index) {
    if (!groups_[index]) continue;
    exercise(*groups_[index], peers_in(mesh_, static_cast<Group>(index)), scratch.get(), scratch.get() + bytes);
  }
  constexpr int64_t kLater = 64 * kMiB;  // The kernels for other types and sizes.
  RankReserve most;
  for (const RankReserve& taken :
       all_gather_value(world_, RankReserve{backend.used_bytes() - before.device, resident_bytes() - before.host})) {
    most = {std::max(most.device, taken.device), std::max(most.host, taken.host)};
  }
  // In round figures, so that a budget which a refusal names still fits on the next run.
  return {round_up(most.device + kLater, 2 * kLater), round_up(most.host + kLater, 2 * kLater)};
}

Communicators Groups::connect_for(const Program& program) {
  const std::vector<CollectiveCall> calls = collective_calls(program);
  verify_collectives(mesh_.shape(), all_gather_values<CollectiveCall>(world_, calls));
  std::vector<Group> used(calls.size());
  std::ranges::transform(calls, used.begin(), &CollectiveCall::group);
  connect(used);
  Communicators pointers{};
  for (int index = 0; index < kGroups; ++index) {
    pointers[index] = groups_[index].get();
    if (groups_[index]) sent_before_[index] = groups_[index]->bytes_sent();
  }
  return pointers;
}

int64_t Groups::bytes_sent(Group group) const {
  const int index = static_cast<int>(group);
  return groups_[index] ? groups_[index]->bytes_sent() - sent_before_[index] : 0;
}

}  // namespace spillway
