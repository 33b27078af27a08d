#include "placement/trace/usage.h"

#include <algorithm>
#include <numeric>

#include "placement/trace/timeline.h"

namespace spillway {
namespace {

// Calls body(index, instruction, how often a step runs it).
template <class Body>
void for_each_instruction(const Schedule& schedule, const Body& body) {
  for (int section = 0; section + 1 < std::ssize(schedule.section_starts); ++section) {
    for (int i = schedule.section_starts[section]; i < schedule.section_starts[section + 1]; ++i) {
      body(i, schedule.instructions[i], schedule.program.repeats(section));
    }
  }
}

// The compute stream does nothing but wait during these.
bool is_unhidden_collective(const Schedule& schedule, const Instruction& instruction) {
  if (instruction.stream != kComputeStream) return false;
  const Cost& cost = schedule.program.tasks[instruction.task].cost;
  return cost.sent_bytes > 0 && cost.product_flops == 0;
}

int64_t total(const BytesByKind& bytes) { return std::reduce(bytes.begin(), bytes.end()); }

// Of the holdings for which counts(space, kind) is true.
template <class Filter>
BytesByKind peak_of(const Plan& plan, const Filter& counts) {
  std::vector<BytesByKind> changes(plan.schedule.instructions.size() + 1);
  for (const Holding& holding : plan.holdings) {
    const Buffer& buffer = plan.schedule.program.buffers[holding.buffer];
    if (!counts(holding.space, buffer.kind)) continue;
    const auto kind = static_cast<int>(buffer.kind);
    if (holding.fixed || holding.last < holding.first) changes[0][kind] += holding.bytes;
    if (holding.fixed) continue;
    changes[holding.first][kind] += holding.bytes;
    changes[holding.last + 1][kind] -= holding.bytes;
  }
  BytesByKind now{};
  BytesByKind peak{};
  for (const BytesByKind& change : changes) {
    std::ranges::transform(now, change, now.begin(), std::plus<>());
    if (total(now) > total(peak)) peak = now;
  }
  return peak;
}

}  // namespace

BytesByKind peak_contents(const Plan& plan, Space space) {
  return peak_of(plan, [&](Space held_in, BufferKind /*kind*/) { return held_in == space; });
}

int64_t peak_state_bytes(const Plan& plan) {
  return total(peak_of(
      plan, [](Space held_in, BufferKind kind) { return held_in != Space::kDisk && kind <= BufferKind::kState; }));
}

std::array<double, kStreams> busy_seconds(const Plan& plan) {
  std::array<double, kStreams> busy{};
  for_each_instruction(plan.schedule, [&](int i, const Instruction& instruction, int repeats) {
    busy[is_unhidden_collective(plan.schedule, instruction) ? kLayerStream : instruction.stream] +=
        repeats * (plan.predicted[i].end - plan.predicted[i].start);
  });
  return busy;
}

std::array<double, kStreams> stall_seconds(const Plan& plan) {
  const Schedule& schedule = plan.schedule;
  std::array<double, kStreams> stalls{};
  for (int section = 0; section < std::ssize(plan.section_seconds); ++section) {
    for (const Stall& stall : Timeline::predicted(plan, section).stalls()) {
      const StreamId stream = stall.cause < 0 ? kComputeStream : schedule.instructions[stall.cause].stream;
      stalls[stream] += schedule.program.repeats(section) * (stall.span.end - stall.span.start);
    }
  }
  for_each_instruction(schedule, [&](int i, const Instruction& instruction, int repeats) {
    if (!is_unhidden_collective(schedule, instruction)) return;
    stalls[kLayerStream] += repeats * (plan.predicted[i].end - plan.predicted[i].start);
  });
  return stalls;
}

int64_t moved_bytes(const Plan& plan, StreamId stream) {
  int64_t bytes = 0;
  for_each_instruction(plan.schedule, [&](int, const Instruction& instruction, int repeats) {
    if (instruction.stream == stream) bytes += repeats * instruction.bytes;
  });
  return bytes;
}

}  // namespace spillway
