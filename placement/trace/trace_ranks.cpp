#include <set>

#include "placement/trace/trace_report.h"
#include "runtime/base/table.h"
#include "runtime/base/units.h"
#include "runtime/host/files.h"

namespace spillway {

std::string describe_rank(const Mesh& mesh) {
  if (mesh.size(Group::kPipeline) == 1) return fmt::format("rank {}", mesh.rank());
  return fmt::format("rank {}, stage {}", mesh.rank(), mesh.coordinate(Group::kPipeline));
}

Seconds communication_seconds(const TraceReport& report) {
  std::set<std::string_view> collectives;
  for (const Task& task : report.plan.schedule.program.tasks) {
    if (is_collective(task)) collectives.insert(task.op->name());
  }
  Seconds sum;
  const auto add = [&](const Seconds& more) { sum = {sum.predicted + more.predicted, sum.measured + more.measured}; };
  for (const WorkTotal& work : report.trace.work) {
    if (work.stream == kComputeStream && collectives.contains(work.name)) add(work.seconds);
  }
  for (const StallTotal& stall : report.trace.stalls) {
    if (stall.is_for_ranks()) add(stall.seconds);
  }
  return sum;
}

std::string trace_ranks_part(const TraceReport& report) {
  const Trace& trace = report.trace;
  const auto side = trace.is_measured() ? &Seconds::measured : &Seconds::predicted;
  const double step = trace.step.*side;
  const double talking = communication_seconds(report).*side;
  double waiting = 0;
  for (const StallTotal& stall : trace.stalls) waiting += stall.is_for_ranks() ? 0 : stall.seconds.*side;
  const Footprint peaks = report.measured_peaks.value_or(report.plan.footprint);
  return fmt::format("{}\t{:.1f} ms\t{:.1f}%\t{:.1f}%\t{:.1f}%\t{}\t{}", describe_rank(report.mesh), 1e3 * step,
                     100 * (step - talking - waiting) / step, 100 * talking / step, 100 * waiting / step,
                     format_bytes(peaks.device), format_bytes(peaks.host));
}

std::string trace_ranks_text(std::span<const std::string> parts) {
  std::vector<Cells> rows = {{"", "step", "computing", "with other ranks", "other stalls", "device", "host"}};
  for (const std::string& part : parts) rows.push_back(split_fields(part, "\t"));
  return "Ranks\n" + format_table(rows);
}

}  // namespace spillway
