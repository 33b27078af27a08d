#include <cmath>

#include "placement/trace/trace_report.h"
#include "runtime/base/printable.h"
#include "runtime/base/table.h"
#include "runtime/base/units.h"

namespace spillway {
namespace {

class TraceText {
 public:
  explicit TraceText(const TraceReport& report) : report_(report), trace_(report.trace) {}

  std::string text() const {
    return fmt::format("{}\nMemory\n{}\nWork a step, in ms\n{}\nCompute stands still for, in ms\n{}", step(), memory(),
                       work(), stalls());
  }

 private:
  double actual(const Seconds& seconds) const { return trace_.is_measured() ? seconds.measured : seconds.predicted; }

  // The name, and the cells that compare the two times.
  Cells times(const std::string& name, const Seconds& seconds) const {
    const auto ms = [](double value) { return fmt::format("{:.2f}", 1e3 * value); };
    const std::string share = fmt::format("{:.1f}%", 100 * actual(seconds) / actual(trace_.step));
    if (!trace_.is_measured()) return {name, share, ms(seconds.predicted)};
    return {name, share, ms(seconds.measured), ms(seconds.predicted)};
  }

  Cells heading() const {
    return trace_.is_measured() ? Cells{"", "of step", "measured", "predicted"} : Cells{"", "of step", "predicted"};
  }

  std::string step() const {
    const auto tokens = static_cast<double>(report_.sequences * report_.sequence_length);
    std::string text = fmt::format("Step on {}: {:.1f} ms {}, {} tokens/s", printable(report_.machine.name),
                                   1e3 * actual(trace_.step), trace_.is_measured() ? "measured" : "predicted",
                                   with_commas(std::llround(tokens / actual(trace_.step))));
    if (trace_.is_measured()) {
      text += fmt::format("; {:.1f} ms predicted ({:+.1f}%)", 1e3 * trace_.step.predicted,
                          100 * (trace_.step.measured / trace_.step.predicted - 1));
    }
    text += "\n";
    if (trace_.sections.size() == 1) return text;
    for (const TracedSection& section : trace_.sections) {
      text +=
          fmt::format("  {}: {}{:.1f} ms predicted\n", describe(section, report_.plan.placement.order),
                      section.measured ? fmt::format("{:.1f} ms measured, ", 1e3 * section.measured->seconds()) : "",
                      1e3 * section.predicted.seconds());
    }
    return text;
  }

  std::string memory() const {
    std::vector<Cells> rows = {{"", "device", "host"}};
    const auto add = [&](std::string_view name, int64_t device, int64_t host) {
      const auto cell = [](int64_t bytes) { return bytes == 0 ? "-" : format_bytes(bytes); };
      if (device > 0 || host > 0) rows.push_back({std::string(name), cell(device), cell(host)});
    };
    const MemorySample device = trace_.peak(Space::kDevice);
    const MemorySample host = trace_.peak(Space::kHost);
    for (int kind = 0; kind < kBufferKinds; ++kind) {
      add(name_of(static_cast<BufferKind>(kind)), device.bytes[kind], host.bytes[kind]);
    }
    const Footprint& planned = report_.plan.footprint;
    add("slack and reserve", planned.device - device.total(), planned.host - host.total());
    add("planned peak", planned.device, planned.host);
    if (const std::optional<Footprint>& peaks = report_.measured_peaks) {
      const auto gap = [](int64_t got, int64_t plan) {
        return fmt::format("{:+.1f}%", 100 * static_cast<double>(got - plan) / static_cast<double>(plan));
      };
      add("measured peak", peaks->device, peaks->host);
      rows.push_back({"against the plan", gap(peaks->device, planned.device), gap(peaks->host, planned.host)});
    }
    return format_table(rows);
  }

  Cells work_row(const std::string& name, const WorkTotal& total) const {
    Cells row = times(name, total.seconds);
    row.push_back(with_commas(total.count));
    const double seconds = actual(total.seconds);
    if (seconds <= 0 || (total.flops == 0 && total.bytes == 0)) return row;
    row.push_back(total.flops > 0 ? format_rate(total.flops / seconds / 1e12) + " TFLOP/s"
                                  : fmt::format("{:.1f} GB/s", total.bytes / seconds / 1e9));
    if (total.is_copy) row.push_back(format_bytes(std::llround(total.bytes)));
    return row;
  }

  std::string work() const {
    std::vector<Cells> rows = {heading()};
    rows[0].insert(rows[0].end(), {"count", "rate", "moved"});
    for (int stream = 0; stream < kStreams; ++stream) {
      WorkTotal sum;
      std::vector<Cells> parts;
      for (const WorkTotal& total : trace_.work) {
        if (total.stream != stream) continue;
        parts.push_back(work_row("  " + total.name, total));
        sum.is_copy = total.is_copy;
        sum.count += total.count;
        sum.bytes += total.bytes;
        sum.flops += total.flops;
        sum.seconds.predicted += total.seconds.predicted;
        sum.seconds.measured += total.seconds.measured;
      }
      if (parts.empty()) continue;
      rows.push_back(work_row(std::string(name_of(static_cast<StreamId>(stream))), sum));
      rows.insert(rows.end(), parts.begin(), parts.end());
    }
    return format_table(rows);
  }

  std::string stalls() const {
    std::vector<Cells> rows = {heading()};
    Seconds sum;
    for (const StallTotal& total : trace_.stalls) {
      rows.push_back(times(total.cause, total.seconds));
      sum = {sum.predicted + total.seconds.predicted, sum.measured + total.seconds.measured};
    }
    rows.push_back(times("in all", sum));
    return format_table(rows);
  }

  const TraceReport& report_;
  const Trace& trace_;
};

}  // namespace

std::string trace_text(const TraceReport& report) { return TraceText(report).text(); }

std::string describe(const TracedSection& section, const Order& order) {
  const bool rounds = order.together > 1;
  const std::string_view noun = rounds ? "round" : "micro-batch";
  if (section.count == 1) return fmt::format("{} {}", noun, section.first + 1);
  const std::string range = fmt::format("{} to {}", section.first + 1, section.first + section.count);
  return section.measured ? fmt::format("{} {}, typical of {}", noun, section.shown + 1, range)
                          : fmt::format("each of {} {}", rounds ? "rounds" : "micro-batches", range);
}

}  // namespace spillway
