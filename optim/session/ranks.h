#pragma once

// What the ranks of a job do together outside a schedule.

#include <functional>

#include "chunks/tiers/chunk_manager.h"
#include "runtime/ranks/together.h"

namespace spillway {

// Checks the program's collectives against all other ranks', and connects the groups that any of them uses.
class Groups {
 public:
  Groups(World& world, const Mesh& mesh, const Program& program, bool on_gpu);

  Communicators communicators() const;
  int64_t bytes_sent(Group group) const;

 private:
  std::array<std::unique_ptr<Communicator>, kGroups> groups_;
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
