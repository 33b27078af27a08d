#pragma once

// One step's memory and time, predicted beside measured.

#include <optional>
#include <string>

#include "placement/trace/timeline.h"

namespace spillway {

// What a timed executor measured of one micro-batch.
struct MeasuredSection {
  int section = 0;
  std::span<const Span> spans;
};

struct MeasuredStep {
  std::vector<MeasuredSection> micro_batches;
  double seconds = 0;  // On the wall clock.
};

struct Seconds {
  double predicted = 0;
  double measured = 0;  // 0 if nothing ran.
};

// All of a step's instructions with one stream and one name: an op's, or for copies their kind's.
struct WorkTotal {
  StreamId stream = kComputeStream;
  std::string name;
  bool is_copy = false;
  int64_t count = 0;
  double bytes = 0;  // Copied, or moved by memory-bound kernels.
  double flops = 0;
  Seconds seconds;
};

// All of a step's stalls with one cause.
struct StallTotal {
  std::optional<StreamId> stream;  // Whose work it waited for, if anyone's.
  std::string cause;               // "upload of weights", "adamw on the host", or one of the two below.
  Seconds seconds;

  bool is_for_ranks() const { return stream == kCollectiveStream || stream == kLayerStream; }
};

constexpr std::string_view kLaunchGaps = "gaps between launches";
constexpr std::string_view kBetweenMicroBatches = "between micro-batches";

// Micro-batches that run the same section, shown by the one of median length. So a trace does not grow with the batch.
struct TracedSection {
  int first = 0;  // Micro-batches are counted from 0.
  int count = 1;
  int shown = 0;
  Timeline predicted;
  std::optional<Timeline> measured;

  const Timeline& actual() const { return measured ? *measured : predicted; }
};

// The copies of one chunk's weights, gradients and optimizer state.
struct ChunkMoves {
  std::string_view name;
  std::vector<int> copies;  // Instructions, whose times the timelines have.
};

// It refers to the plan, which must outlive it.
struct Trace {
  std::vector<TracedSection> sections;
  std::vector<ChunkMoves> chunks;
  Seconds step;
  std::vector<WorkTotal> work;     // By stream, and there the longest first.
  std::vector<StallTotal> stalls;  // The longest first. With the compute stream's work they add up to the step.

  bool is_measured() const { return sections.front().measured.has_value(); }

  // What holds data when the most does: by the measured times, if there are any.
  MemorySample peak(Space space) const;
};

// The prediction alone.
Trace trace_step(const Plan& plan);

// The prediction is for the same micro-batches, even if the step was shorter than planned.
Trace trace_step(const Plan& plan, const MeasuredStep& measured);

// The head also talks to other ranks, but its time goes to its products.
inline bool is_collective(const Task& task) { return task.op->communication() && task.cost.product_flops == 0; }

// The names under which they are totalled.
std::string_view work_name(const Schedule& schedule, const Instruction& instruction);
std::string cause_of(const Schedule& schedule, const Stall& stall);

}  // namespace spillway
