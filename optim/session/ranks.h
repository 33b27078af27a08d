#pragma once

// What the ranks of a job do together outside a schedule.

#include <functional>

#include "chunks/tiers/chunk_manager.h"
#include "placement/cost/machine.h"
#include "runtime/ranks/together.h"

namespace spillway {

// The communicators of a rank. All ranks make the same calls.
class Groups {
 public:
  Groups(World& world, const Mesh& mesh, bool on_gpu);

  // Connects the groups that a step with this layout uses, and sends each kind of message through them once, since NCCL
  // takes memory on first use. Returns the most that this took on any rank.
  RankReserve warm_up(Backend& backend, const ChunkLayout& layout);

  // Checks the program's collectives against all other ranks', and connects what they use if it is not yet.
  Communicators connect_for(const Program& program);

  int64_t bytes_sent(Group group) const;  // Since then.

 private:
  void connect(std::span<const Group> mine);

  World& world_;
  Mesh mesh_;
  bool on_gpu_;
  std::array<bool, kGroups> connected_{};
  std::array<std::unique_ptr<Communicator>, kGroups> groups_;  // Null where this rank is alone.
  std::array<int64_t, kGroups> sent_before_{};
};

// Whole tensors from the pieces on all ranks. Every rank makes the same calls in the same order, from one thread.
class GatheredSource final : public TensorSource {
 public:
  GatheredSource(World& world, const ChunkManager& chunks, Field field)
      : world_(world), chunks_(chunks), field_(field) {}
  void read(const std::string& name, int64_t first, std::span<float> out) const override;

 private:
  World& world_;
  const ChunkManager& chunks_;
  Field field_;
};

// Runs `body` on rank 0 alone, with a source of whole tensors that the other ranks serve meanwhile.
void read_on_first_rank(World& world, const ChunkManager& chunks, Field field,
                        const std::function<void(const TensorSource&)>& body);

}  // namespace spillway
