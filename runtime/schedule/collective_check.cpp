#include "runtime/schedule/collective_check.h"

#include <functional>

#include "runtime/base/error.h"

namespace spillway {
namespace {

class Rehearsal {
 public:
  Rehearsal(const MeshShape& shape, std::vector<std::vector<CollectiveCall>> calls)
      : shape_(shape), calls_(std::move(calls)), next_(calls_.size()) {}

  void run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (int rank = 0; rank < shape_.ranks; ++rank) {
        while (current(rank) != nullptr && (current(rank)->peer < 0 ? meet(rank) : exchange(rank))) moved = true;
      }
    }
    for (int rank = 0; rank < shape_.ranks; ++rank) {
      if (current(rank) != nullptr)
        fail("the schedule is wrong: rank {} would wait for ever in its collective {}", rank, next_[rank]);
    }
  }

 private:
  CollectiveCall* current(int rank) { return next_[rank] < calls_[rank].size() ? &calls_[rank][next_[rank]] : nullptr; }

  [[noreturn]] void mismatch(int rank, int other) const {
    fail("the schedule is wrong: collective {} of rank {} does not match collective {} of rank {}", next_[rank], rank,
         next_[other], other);
  }

  bool meet(int rank) {
    const Mesh mesh(shape_, rank);
    const CollectiveCall call = *current(rank);
    for (int i = 0; i < mesh.size(call.group); ++i) {
      const int other = mesh.member(call.group, i);
      if (current(other) == nullptr || current(other)->group != call.group) return false;
      if (*current(other) != call) mismatch(rank, other);
    }
    for (int i = 0; i < mesh.size(call.group); ++i) ++next_[mesh.member(call.group, i)];
    return true;
  }

  // Each direction is done as soon as both sides have asked for it, and a call ends when both of its own are.
  bool exchange(int rank) {
    const Mesh mesh(shape_, rank);
    CollectiveCall& mine = *current(rank);
    const int other = mesh.member(mine.group, mine.peer);
    CollectiveCall* theirs = current(other);
    bool moved = false;
    const auto deliver = [&](int64_t& sent, int64_t& received) {
      if (sent == 0 || received == 0) return;
      if (sent != received) mismatch(rank, other);
      sent = received = 0;
      moved = true;
    };
    if (theirs != nullptr && theirs->group == mine.group && theirs->peer == mesh.coordinate(mine.group)) {
      deliver(mine.bytes_read, theirs->bytes_written);
      deliver(theirs->bytes_read, mine.bytes_written);
    }
    if (mine.bytes_read != 0 || mine.bytes_written != 0) return moved;
    ++next_[rank];
    return true;
  }

  MeshShape shape_;
  std::vector<std::vector<CollectiveCall>> calls_;
  std::vector<size_t> next_;
};

}  // namespace

std::vector<CollectiveCall> collective_calls(const Program& program) {
  std::vector<CollectiveCall> calls;
  for (const Task& task : program.tasks) {
    const std::optional<Communication> communication = task.op->communication();
    if (!communication) continue;
    CollectiveCall call{communication->group, communication->peer, std::hash<std::string_view>()(task.op->name())};
    for (const Operand& operand : task.operands) {
      if (operand.buffer != kNoBuffer)
        (operand.access == Access::kRead ? call.bytes_read : call.bytes_written) += operand.bytes;
    }
    calls.push_back(call);
  }
  return calls;
}

void verify_collectives(const MeshShape& shape, std::vector<std::vector<CollectiveCall>> calls_by_rank) {
  Rehearsal(shape, std::move(calls_by_rank)).run();
}

}  // namespace spillway
