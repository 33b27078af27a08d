#pragma once

// What the times of one micro-batch, predicted or measured, say about memory and about waiting.

#include <span>
#include <vector>

#include "placement/trace/usage.h"

namespace spillway {

// A time in which the compute stream stands still. The numbers are instructions of the schedule, or -1.
struct Stall {
  Span span;
  int waiting = -1;  // None: the section is waiting for the other streams to drain.
  int awaited = -1;  // None: nothing held it back, but it had not been issued yet.
  int held_by = -1;  // What `awaited` in its turn waited for last.
  int cause = -1;    // `awaited`; but a copy that started the moment the CPU let it is the CPU's delay.
};

// A time in which one of the plan's holdings holds data.
struct Stay {
  int holding = 0;
  Span span;
};

struct MemorySample {
  double time = 0;
  BytesByKind bytes{};  // Until the next sample.

  int64_t total() const;
};

// One run of a section.
class Timeline {
 public:
  // `spans` has one for each instruction of the section. The plan must outlive it.
  Timeline(const Plan& plan, int section, std::span<const Span> spans);
  static Timeline predicted(const Plan& plan, int section);

  int section() const { return section_; }
  int begin() const { return begin_; }  // Its instructions.
  int end() const { return begin_ + static_cast<int>(spans_.size()); }
  const Span& span(int instruction) const { return spans_[instruction - begin_]; }
  double seconds() const { return span(last_).end; }

  // In order. With the compute stream's work they cover the section.
  std::vector<Stall> stalls() const;

  std::vector<Stay> stays() const;

  // A sample at the start, and wherever something changes.
  std::vector<MemorySample> memory(Space space) const;

 private:
  int later(int one, int other) const;
  int latest_awaited(int instruction) const;

  const Plan* plan_;
  int section_;
  int begin_;
  int last_;  // The instruction that ends last.
  std::vector<Span> spans_;
};

}  // namespace spillway
