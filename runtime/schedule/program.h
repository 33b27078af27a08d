#pragma once

// One rank's step as plain data: tasks in order, with what each reads and writes. No addresses and no events.

#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/graph/op.h"
#include "runtime/schedule/tiers.h"

namespace spillway {

enum class BufferKind : uint8_t { kWeight, kGradient, kState, kActivation, kWorkspace, kInput, kResult };
constexpr int kBufferKinds = 7;

std::string_view name_of(BufferKind kind);

using BufferId = int32_t;
constexpr BufferId kNoBuffer = -1;

// Bytes with one meaning and one home. Weights and state last for the whole run. The host writes inputs before each
// section and reads results after it.
struct Buffer {
  std::string_view name;  // Lives as long as the graph and the chunk layout do.
  BufferKind kind = BufferKind::kActivation;
  int64_t bytes = 0;
  Space home = Space::kDevice;
  bool outlasts_step = false;  // A gradient that the next step's update reads.
  bool retained = false;       // A device copy stays until its last use in a section.
  bool carried = false;        // Its first device copy is loaded at the end of the step before.
  bool gathered = false;       // A whole copy of weights whose shards live elsewhere.
  bool borrowed = false;       // Another program holds it across this one, at the same address.

  bool persistent() const {
    return borrowed || (kind == BufferKind::kWeight && !gathered) || kind == BufferKind::kState;
  }
};

enum class Access : uint8_t { kRead, kWrite, kUpdate };

struct Operand {
  static constexpr int64_t kRowAToken = -1;  // And -n is a row for every n tokens.

  BufferId buffer = kNoBuffer;
  Access access = Access::kRead;
  int64_t offset = 0;
  int64_t bytes = 0;  // The planned capacity. A micro-batch may use less.
  DType type = DType::kFp32;
  int64_t rows = kRowAToken;
  int64_t cols = 0;
  uint32_t salt = 0;
  int slot = 0;  // The micro-batch whose tokens its rows are.
};

inline Operand flat_operand(BufferId buffer, Access access, DType type, int64_t count, int64_t first = 0) {
  return {buffer, access, first * size_of(type), count * size_of(type), type, 1, count};
}

// A section runs with any of its phases. The update is that of the step before: the first step has none to finish, and
// reading the state needs nothing else. Closing is what follows a step's last pass: sums over ranks, norms, and what
// the update needs.
enum Phases : uint8_t { kPassPhase = 1, kUpdatePhase = 2, kClosingPhase = 4, kAllPhases = 7 };

constexpr Phases operator|(Phases a, Phases b) { return static_cast<Phases>(int{a} | int{b}); }

// A run of a micro-batch's tokens.
struct TokenSlice {
  int64_t first = 0;
  int64_t most = 0;  // 0 is all of them.
};

struct Task {
  const Op* op = nullptr;
  std::vector<Operand> operands;  // The op's arguments, then its workspace if it has one.
  Cost cost;
  Space site = Space::kDevice;
  Phases phases = kPassPhase;
  bool has_workspace = false;
  int block = 0;
  int visit = 0;  // Goes up each time the step moves to another block.
  int slot = 0;   // Which of its section's micro-batches it belongs to.
  StreamId device_stream = kComputeStream;
  TokenSlice slice;  // Its op sees these tokens as the whole micro-batch.

  StreamId stream() const { return site == Space::kHost ? kHostStream : device_stream; }
  bool overlaps() const { return device_stream != kComputeStream; }
};

// The tasks of one or more micro-batches. All streams drain between sections.
struct Section {
  int begin = 0;
  int turn = 0;  // The first task of the backward pass.
  int end = 0;
  int slots = 1;    // Its micro-batches.
  int repeats = 1;  // In a step of the planned batch.
};

// The first section starts the gradients, and the last closes them. Between those may lie one that repeats as often as
// needed, so the size of a program does not grow with the batch.
struct Program {
  Extent extent;
  int micro_batches = 1;  // In a step of the planned batch,
  int rounds = 1;         // and the runs of sections that they take.
  int slots = 1;          // The most of any section.
  // Of an open-ended step: a section with a forward pass alone, which may run between any two others.
  int forward_section = -1;
  std::vector<Buffer> buffers;
  std::vector<Task> tasks;
  std::vector<Section> sections;

  BufferId add(const Buffer& buffer) {
    buffers.push_back(buffer);
    return static_cast<BufferId>(buffers.size() - 1);
  }

  int repeats(int section) const { return sections[section].repeats; }
  int last_section() const { return static_cast<int>(sections.size()) - 1; }

  // Whether more passes may follow the last section. That holds if closing changes no gradient and no weight, and
  // the section gives up nothing that the others pass on.
  bool can_reopen() const;
};

// Of a task with these operands, which leave out its workspace.
TaskShape shape_of(const Program& program, std::span<const Operand> operands);

// Completes a task whose operands are known: its cost, and a workspace if its op wants one.
Task make_task(Program& program, const Op& op, std::vector<Operand> operands);

}  // namespace spillway
