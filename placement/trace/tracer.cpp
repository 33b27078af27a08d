#include "placement/trace/tracer.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "runtime/base/error.h"

namespace spillway {
namespace {

std::vector<ChunkMoves> chunk_moves(const Schedule& schedule) {
  std::vector<ChunkMoves> chunks;
  std::map<std::string_view, size_t> by_name;
  const auto in_chunk = [](const Buffer& buffer) {
    return buffer.kind == BufferKind::kWeight || buffer.kind == BufferKind::kGradient ||
           buffer.kind == BufferKind::kState;
  };
  for (const Buffer& buffer : schedule.program.buffers) {
    if (in_chunk(buffer) && by_name.emplace(buffer.name, chunks.size()).second) chunks.push_back({buffer.name});
  }
  for (int i = 0; i < std::ssize(schedule.instructions); ++i) {
    if (!schedule.instructions[i].is_copy()) continue;
    const Buffer& buffer = schedule.program.buffers[schedule.instructions[i].buffer];
    if (in_chunk(buffer)) chunks[by_name.at(buffer.name)].copies.push_back(i);
  }
  return chunks;
}

class Tracer {
 public:
  explicit Tracer(const Plan& plan) : plan_(plan), schedule_(plan.schedule) {
    double in_sections = 0;
    int runs = 0;
    for (int section = 0; section < std::ssize(plan.section_seconds); ++section) {
      in_sections += schedule_.program.repeats(section) * plan.section_seconds[section];
      runs += schedule_.program.repeats(section);
    }
    pause_ = (plan.step_seconds - in_sections) / runs;
  }

  // Adds the next `count` micro-batches, and their times if they ran.
  void add(int section, int count, std::span<const MeasuredSection> runs) {
    std::vector<std::pair<double, int>> lengths;
    for (const MeasuredSection& run : runs) {
      const Timeline timeline(plan_, section, run.spans);
      add_times(timeline, &Seconds::measured, 1);
      lengths.emplace_back(timeline.seconds(), lengths.size());
    }
    TracedSection traced{micro_batches_, count, micro_batches_, Timeline::predicted(plan_, section)};
    if (!runs.empty()) {
      std::ranges::sort(lengths);
      const int median = lengths[lengths.size() / 2].second;
      traced.shown += median;
      traced.measured.emplace(plan_, section, runs[median].spans);
    }
    add_times(traced.predicted, &Seconds::predicted, count);
    add_amounts(traced.predicted, count);
    micro_batches_ += count;
    trace_.sections.push_back(std::move(traced));
  }

  Trace finish(double wall_seconds) {
    const Seconds between{micro_batches_ * pause_, std::max(0.0, wall_seconds - trace_.step.measured)};
    trace_.step = {trace_.step.predicted + between.predicted, trace_.step.measured + between.measured};
    trace_.stalls.push_back({std::nullopt, std::string(kBetweenMicroBatches), between});
    for (const auto& [cause, total] : stalls_) trace_.stalls.push_back(total);
    for (const auto& [key, total] : work_) trace_.work.push_back(total);
    const auto longest_first = [](const auto& total) {
      return std::pair(-total.seconds.measured, -total.seconds.predicted);
    };
    std::ranges::stable_sort(trace_.stalls, {}, longest_first);
    std::ranges::stable_sort(trace_.work, {},
                             [&](const WorkTotal& total) { return std::pair(total.stream, longest_first(total)); });
    trace_.chunks = chunk_moves(schedule_);
    return std::move(trace_);
  }

 private:
  WorkTotal& total_of(const Instruction& instruction) {
    const std::string_view name = work_name(schedule_, instruction);
    const auto [entry, is_new] = work_.try_emplace({instruction.stream, name});
    if (is_new) entry->second = {instruction.stream, std::string(name), instruction.is_copy()};
    return entry->second;
  }

  void add_amounts(const Timeline& timeline, int count) {
    for (int i = timeline.begin(); i < timeline.end(); ++i) {
      const Instruction& instruction = schedule_.instructions[i];
      const Cost cost = instruction.is_copy() ? Cost{.bytes = static_cast<double>(instruction.bytes)}
                                              : schedule_.program.tasks[instruction.task].cost;
      WorkTotal& total = total_of(instruction);
      total.count += count;
      total.bytes += count * cost.bytes;
      total.flops += count * (cost.product_flops + cost.attention_flops);
    }
  }

  void add_times(const Timeline& timeline, double Seconds::*side, int count) {
    trace_.step.*side += count * timeline.seconds();
    for (int i = timeline.begin(); i < timeline.end(); ++i) {
      total_of(schedule_.instructions[i]).seconds.*side += count * (timeline.span(i).end - timeline.span(i).start);
    }
    for (const Stall& stall : timeline.stalls()) {
      const std::string cause = cause_of(schedule_, stall);
      StallTotal& total = stalls_[cause];
      total.cause = cause;
      if (stall.cause >= 0) total.stream = schedule_.instructions[stall.cause].stream;
      total.seconds.*side += count * (stall.span.end - stall.span.start);
    }
  }

  const Plan& plan_;
  const Schedule& schedule_;
  double pause_;  // What the plan allows after each micro-batch.
  int micro_batches_ = 0;
  std::map<std::pair<StreamId, std::string_view>, WorkTotal> work_;
  std::map<std::string, StallTotal> stalls_;
  Trace trace_;
};

}  // namespace

MemorySample Trace::peak(Space space) const {
  MemorySample peak;
  for (const TracedSection& section : sections) {
    for (const MemorySample& sample : section.actual().memory(space)) {
      if (sample.total() > peak.total()) peak = sample;
    }
  }
  return peak;
}

Trace trace_step(const Plan& plan) {
  Tracer tracer(plan);
  for (int section = 0; section < std::ssize(plan.section_seconds); ++section) {
    if (const int repeats = plan.schedule.program.repeats(section); repeats > 0) tracer.add(section, repeats, {});
  }
  return tracer.finish(0);
}

Trace trace_step(const Plan& plan, const MeasuredStep& measured) {
  const std::span runs(measured.micro_batches);
  if (runs.empty()) refuse("there are no times to trace; run a step with ExecutorOptions::timed first");
  Tracer tracer(plan);
  for (size_t first = 0, end = 0; first < runs.size(); first = end) {
    while (end < runs.size() && runs[end].section == runs[first].section) ++end;
    tracer.add(runs[first].section, static_cast<int>(end - first), runs.subspan(first, end - first));
  }
  return tracer.finish(measured.seconds);
}

std::string_view work_name(const Schedule& schedule, const Instruction& instruction) {
  return instruction.is_copy() ? name_of(schedule.program.buffers[instruction.buffer].kind)
                               : schedule.program.tasks[instruction.task].op->name();
}

std::string cause_of(const Schedule& schedule, const Stall& stall) {
  if (stall.cause < 0) return std::string(kLaunchGaps);
  const Instruction& cause = schedule.instructions[stall.cause];
  const std::string_view name = work_name(schedule, cause);
  if (cause.is_copy()) return fmt::format("{} of {}", name_of(cause.stream), name);
  return cause.stream == kHostStream ? fmt::format("{} on the host", name) : std::string(name);
}

}  // namespace spillway
