#include "placement/trace/timeline.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/error.h"

namespace spillway {

int64_t MemorySample::total() const { return std::reduce(bytes.begin(), bytes.end()); }

Timeline::Timeline(const Plan& plan, int section, std::span<const Span> spans)
    : plan_(&plan), section_(section), spans_(spans.begin(), spans.end()) {
  const std::vector<int>& starts = plan.schedule.section_starts;
  if (section < 0 || section + 1 >= std::ssize(starts) || std::ssize(spans) != starts[section + 1] - starts[section]) {
    refuse("{} times for section {} do not belong to this plan; trace the plan that ran them", spans.size(), section);
  }
  begin_ = last_ = starts[section];
  for (int i = begin_; i < end(); ++i) last_ = later(i, last_);
}

Timeline Timeline::predicted(const Plan& plan, int section) {
  const std::vector<int>& starts = plan.schedule.section_starts;
  return {plan, section, std::span(plan.predicted).subspan(starts[section], starts[section + 1] - starts[section])};
}

// The one that ends later, and the first if they end together. What belongs to an earlier section is long done.
int Timeline::later(int one, int other) const {
  if (one < begin_) return other < begin_ ? -1 : other;
  return other < begin_ || span(one).end >= span(other).end ? one : other;
}

int Timeline::latest_awaited(int instruction) const {
  int latest = -1;
  for (const int awaited : plan_->schedule.instructions[instruction].waits) latest = later(latest, awaited);
  return latest;
}

std::vector<Stall> Timeline::stalls() const {
  const std::vector<Instruction>& instructions = plan_->schedule.instructions;
  std::vector<int> previous(spans_.size());  // On the same stream.
  std::array<int, kStreams> last_on{};
  last_on.fill(-1);
  for (int i = begin_; i < end(); ++i) previous[i - begin_] = std::exchange(last_on[instructions[i].stream], i);

  std::vector<Stall> stalls;
  double free_since = 0;
  const auto stand_until = [&](double time, int waiting, int awaited) {
    if (time <= free_since) return;
    Stall stall{{std::exchange(free_since, time), time}, waiting, awaited, -1, awaited};
    if (awaited >= 0) stall.held_by = later(latest_awaited(awaited), previous[awaited - begin_]);
    if (stall.held_by >= 0 && instructions[awaited].is_copy() && instructions[stall.held_by].stream == kHostStream) {
      stall.cause = stall.held_by;
    }
    // Whatever lies between, it is the disk that the step waits for, if that held up the chain during this stall.
    for (int link = awaited;
         link >= 0 && instructions[link].stream != kComputeStream && span(link).end > stall.span.start;
         link = later(latest_awaited(link), previous[link - begin_])) {
      if (!instructions[link].is_copy() || !runs_on_host(instructions[link].stream)) continue;
      stall.cause = link;
      break;
    }
    stalls.push_back(stall);
  };
  for (int i = begin_; i < end(); ++i) {
    if (instructions[i].stream != kComputeStream) continue;
    if (const int awaited = latest_awaited(i); awaited >= 0) {
      stand_until(std::min(span(awaited).end, span(i).start), i, awaited);
    }
    stand_until(span(i).start, i, -1);
    free_since = std::max(free_since, span(i).end);
  }
  stand_until(seconds(), -1, last_);
  return stalls;
}

std::vector<Stay> Timeline::stays() const {
  std::vector<Stay> stays;
  for (int index = 0; index < std::ssize(plan_->holdings); ++index) {
    const Holding& holding = plan_->holdings[index];
    const auto hold = [&](int first, int last, double not_before) {
      if (first >= end() || last < begin_) return not_before;
      const Span held{std::max(not_before, first < begin_ ? 0 : span(first).start),
                      last >= end() ? seconds() : span(last).end};
      if (held.start < held.end) stays.push_back({index, held});
      return held.end;
    };
    if (holding.fixed) {
      hold(-1, end(), 0);
    } else if (holding.first <= holding.last) {
      hold(holding.first, holding.last, 0);
    } else {
      hold(holding.first, end(), hold(-1, holding.last, 0));
    }
  }
  return stays;
}

std::vector<MemorySample> Timeline::memory(Space space) const {
  struct Change {
    double time;
    BufferKind kind;
    int64_t bytes;
  };
  std::vector<Change> changes;
  for (const Stay& stay : stays()) {
    const Holding& holding = plan_->holdings[stay.holding];
    if (holding.space != space) continue;
    const BufferKind kind = plan_->schedule.program.buffers[holding.buffer].kind;
    changes.push_back({stay.span.start, kind, holding.bytes});
    if (stay.span.end < seconds()) changes.push_back({stay.span.end, kind, -holding.bytes});
  }
  std::ranges::sort(changes, {}, &Change::time);
  std::vector<MemorySample> samples(1);
  for (const Change& change : changes) {
    if (change.time > samples.back().time) samples.push_back({change.time, samples.back().bytes});
    samples.back().bytes[static_cast<int>(change.kind)] += change.bytes;
  }
  return samples;
}

}  // namespace spillway
