#pragma once

// A program with addresses, copies, streams and events.

#include <array>
#include <string>
#include <vector>

#include "runtime/schedule/program.h"

namespace spillway {

std::string_view name_of(StreamId stream);

constexpr int64_t kNoAddress = -1;
constexpr std::array<int, kStreams> kNoInstructions = [] {
  std::array<int, kStreams> none{};
  none.fill(-1);
  return none;
}();

// Runs a task, or on a link's stream copies part of a buffer.
struct Instruction {
  StreamId stream = kComputeStream;
  Phases phases = kPassPhase;
  int task = -1;
  int first_address = 0;  // Of the task's operands, in Schedule::addresses.

  BufferId buffer = kNoBuffer;
  int64_t from = 0;
  int64_t to = 0;
  int64_t bytes = 0;

  std::array<int, kStreams> waits = kNoInstructions;  // On each other stream, the instruction that must be done first.
  bool records = false;                               // An event follows it.

  // The collective before this one, if that is on another stream: it must be issued first, though it need not be done.
  // CUDA loads a kernel only once the GPU has drained, so ranks that issue collectives in different orders deadlock.
  int follows = -1;

  bool is_copy() const { return task < 0; }
  Space from_space() const { return link_on(stream)->from; }
  Space to_space() const { return link_on(stream)->to; }
};

// When an instruction ran, in seconds from the start of its section.
struct Span {
  double start = 0;
  double end = 0;
};

struct Schedule {
  Program program;
  std::vector<Instruction> instructions;  // Each stream runs its own in this order.
  std::vector<int> section_starts;        // With the end of the last section.
  std::vector<int64_t> addresses;         // Offsets into the space where the task runs.
  std::vector<int64_t> homes;             // For each buffer, its offset in its home space, or kNoAddress.
  ByTier<int64_t> space_bytes{};

  int64_t bytes_in(Space space) const { return space_bytes[static_cast<int>(space)]; }
};

// "upload weights of model.norm.weight", "layer 3 attention".
std::string label(const Schedule& schedule, const Instruction& instruction, std::span<const std::string> blocks = {});

// One line an instruction.
std::string to_text(const Schedule& schedule, std::span<const std::string> blocks = {});

}  // namespace spillway
