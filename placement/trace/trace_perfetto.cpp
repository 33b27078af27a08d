#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "placement/trace/trace_report.h"

namespace spillway {
namespace {

using Json = nlohmann::json;

// The measured step and the predicted one are two processes, whose threads are these and then the streams.
enum Track : uint8_t { kMicroBatchTrack = 1, kStallTrack, kFirstStreamTrack };

class PerfettoWriter {
 public:
  explicit PerfettoWriter(const TraceReport& report)
      : report_(report), schedule_(report.plan.schedule), process_(2 * report.mesh.rank()) {}

  void add_process(bool measured) {
    ++process_;
    const std::string rank = report_.mesh.ranks() > 1 ? describe_rank(report_.mesh) + ", " : "";
    add({{"ph", "M"}, {"name", "process_name"}, {"args", {{"name", rank + (measured ? "measured" : "predicted")}}}});
    name_track(kMicroBatchTrack, "micro-batches");
    name_track(kStallTrack, "stalls");
    for (int stream = 0; stream < kStreams; ++stream) {
      if (stream == kLayerStream && report_.mesh.size(Group::kTensor) == 1) continue;
      if (stream >= kDiskReadStream && schedule_.bytes_in(Space::kDisk) == 0) continue;
      name_track(kFirstStreamTrack + stream, name_of(static_cast<StreamId>(stream)));
    }
    origin_ = 0;
    for (const TracedSection& section : report_.trace.sections) {
      const Timeline& timeline = measured ? section.actual() : section.predicted;
      add_slice(kMicroBatchTrack, describe(section, report_.plan.placement.order), {0, timeline.seconds()},
                {{"count", section.count}});
      add_work(timeline, section.predicted);
      add_stalls(timeline);
      for (const Tier& tier : kTiers) {
        if (schedule_.bytes_in(tier.space) > 0) add_memory(timeline, tier.space);
      }
      // Both processes start each micro-batch at the same time, so that they can be read side by side.
      origin_ += std::max(section.predicted.seconds(), section.actual().seconds());
    }
  }

  const std::string& events() const { return events_; }

 private:
  void add(Json event) {
    event["pid"] = process_;
    events_ += (events_.empty() ? "" : ",\n") + event.dump(-1, ' ', false, Json::error_handler_t::replace);
  }

  // Whole nanoseconds, so that a slice ends where the next begins: Perfetto drops slices that overlap.
  double nanoseconds(double seconds) const { return std::round(1e9 * (origin_ + seconds)); }

  std::string label_of(int index) const { return label(schedule_, schedule_.instructions[index], report_.blocks); }

  void name_track(int track, std::string_view name) {
    add({{"ph", "M"}, {"tid", track}, {"name", "thread_name"}, {"args", {{"name", name}}}});
  }

  void add_slice(int track, std::string_view name, Span span, Json details) {
    const double start = nanoseconds(span.start);
    add({{"ph", "X"},
         {"tid", track},
         {"name", name},
         {"ts", start / 1e3},
         {"dur", (nanoseconds(span.end) - start) / 1e3},
         {"args", std::move(details)}});
  }

  void add_work(const Timeline& timeline, const Timeline& predicted) {
    for (int i = timeline.begin(); i < timeline.end(); ++i) {
      const Instruction& instruction = schedule_.instructions[i];
      Json details = {{"instruction", i}, {"what", label_of(i)}};
      if (instruction.is_copy()) details["bytes"] = instruction.bytes;
      if (&timeline != &predicted) {
        details["predicted_us"] = std::round(1e7 * (predicted.span(i).end - predicted.span(i).start)) / 10;
      }
      add_slice(kFirstStreamTrack + static_cast<int>(instruction.stream), work_name(schedule_, instruction),
                timeline.span(i), std::move(details));
    }
  }

  void add_stalls(const Timeline& timeline) {
    constexpr double kOrdinaryGap = 20e-6;  // Nearly every launch has one, and the compute track shows it.
    for (const Stall& stall : timeline.stalls()) {
      if (stall.awaited < 0 && stall.span.end - stall.span.start < kOrdinaryGap) continue;
      Json details = {{"waiting", stall.waiting < 0 ? "the end of the micro-batch" : label_of(stall.waiting)}};
      if (stall.awaited >= 0) details["waits_for"] = label_of(stall.awaited);
      if (stall.held_by >= 0) details["which_came_after"] = label_of(stall.held_by);
      add_slice(kStallTrack, cause_of(schedule_, stall), stall.span, std::move(details));
    }
  }

  void add_memory(const Timeline& timeline, Space space) {
    BytesByKind before;
    before.fill(-1);
    for (const MemorySample& sample : timeline.memory(space)) {
      for (int kind = 0; kind < kBufferKinds; ++kind) {
        if (std::exchange(before[kind], sample.bytes[kind]) == sample.bytes[kind]) continue;
        add({{"ph", "C"},
             {"name", fmt::format("{} {}", tier_of(space).name, name_of(static_cast<BufferKind>(kind)))},
             {"ts", nanoseconds(sample.time) / 1e3},
             {"args", {{"bytes", sample.bytes[kind]}}}});
      }
    }
  }

  const TraceReport& report_;
  const Schedule& schedule_;
  std::string events_;
  int process_;
  double origin_ = 0;
};

}  // namespace

std::string trace_perfetto_part(const TraceReport& report) {
  PerfettoWriter writer(report);
  if (report.trace.is_measured()) writer.add_process(true);
  writer.add_process(false);
  return writer.events();
}

std::string trace_perfetto(std::span<const std::string> parts) {
  return fmt::format("{{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n{}\n]}}\n", fmt::join(parts, ",\n"));
}

}  // namespace spillway
