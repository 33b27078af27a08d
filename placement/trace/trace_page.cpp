// The data of the trace page: an object for each rank. Times are whole nanoseconds. What a step has thousands of is a
// bare array, whose strings are indices into "texts" and whose instructions count from their section's first; -1 is
// none.

#include <fmt/format.h>

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "placement/trace/page/template.h"
#include "placement/trace/trace_report.h"

namespace spillway {
namespace {

using Json = nlohmann::json;

int64_t nanoseconds(double seconds) { return std::llround(1e9 * seconds); }

Json with_times(Json object, const Seconds& seconds) {
  object["predicted"] = nanoseconds(seconds.predicted);
  object["measured"] = nanoseconds(seconds.measured);
  return object;
}

class PageData {
 public:
  explicit PageData(const TraceReport& report)
      : report_(report), trace_(report.trace), schedule_(report.plan.schedule) {
    for (const ChunkMoves& chunk : trace_.chunks) chunk_numbers_.emplace(chunk.name, chunk_numbers_.size());
  }

  Json build() {
    Json data = {{"model", report_.model},
                 {"machine", report_.machine.name},
                 {"rank", describe_rank(report_.mesh)},
                 {"ranks", report_.mesh.ranks()},
                 {"communication", with_times({}, communication_seconds(report_))},
                 {"hasGpu", report_.machine.has_gpu},
                 {"sequences", report_.sequences},
                 {"sequenceLength", report_.sequence_length},
                 {"microBatch", report_.plan.placement.micro_batch},
                 {"measured", trace_.is_measured()},
                 {"step", with_times({}, trace_.step)},
                 {"memory", {memory(Space::kDevice), memory(Space::kHost)}}};
    for (int kind = 0; kind < kBufferKinds; ++kind) data["kinds"].push_back(name_of(static_cast<BufferKind>(kind)));
    for (int stream = 0; stream < kStreams; ++stream) data["streams"].push_back(name_of(static_cast<StreamId>(stream)));
    for (const ChunkMoves& chunk : trace_.chunks) data["chunks"].push_back(chunk.name);
    for (const WorkTotal& total : trace_.work) {
      data["work"].push_back(with_times({{"stream", total.stream},
                                         {"name", total.name},
                                         {"count", total.count},
                                         {"bytes", total.bytes},
                                         {"flops", total.flops}},
                                        total.seconds));
    }
    for (const StallTotal& total : trace_.stalls) {
      data["stalls"].push_back(with_times({{"cause", total.cause}, {"forRanks", total.is_for_ranks()}}, total.seconds));
    }
    for (const TracedSection& section : trace_.sections) {
      data["sections"].push_back({{"title", describe(section, report_.plan.placement.order)},
                                  {"count", section.count},
                                  {"instructions", instructions(section.predicted)},
                                  {"predicted", times(section.predicted)},
                                  {"measured", section.measured ? times(*section.measured) : Json()}});
    }
    data["texts"] = texts_;
    return data;
  }

 private:
  using Numbers = std::vector<int64_t>;

  int64_t text(std::string_view words) {
    const auto [entry, is_new] = text_numbers_.emplace(words, texts_.size());
    if (is_new) texts_.emplace_back(words);
    return entry->second;
  }

  int64_t chunk_of(BufferId buffer) const {
    const auto found = chunk_numbers_.find(schedule_.program.buffers[buffer].name);
    return found == chunk_numbers_.end() ? -1 : found->second;
  }

  Json memory(Space space) const {
    const bool device = space == Space::kDevice;
    const auto of = [&](const auto& both) { return device ? both.device : both.host; };
    const int64_t planned = of(report_.plan.footprint);
    return {{"peak", trace_.peak(space).bytes},
            {"planned", planned},
            {"reserve", device ? planned - schedule_.bytes_in(space) : planned - report_.plan.footprint.pinned},
            {"budget", of(report_.budget)},
            {"measured", report_.measured_peaks ? Json(of(*report_.measured_peaks)) : Json()}};
  }

  // It picks the colour.
  std::string_view role_of(const Instruction& instruction, int section) const {
    if (instruction.is_copy()) return work_name(schedule_, instruction);
    if (is_collective(schedule_.program.tasks[instruction.task])) return "communication";
    const auto changes_weights = [&](const Operand& operand) {
      return operand.buffer != kNoBuffer && operand.access == Access::kUpdate &&
             schedule_.program.buffers[operand.buffer].persistent();
    };
    if (std::ranges::any_of(schedule_.program.tasks[instruction.task].operands, changes_weights)) return "update";
    if (instruction.task < schedule_.program.sections[section].turn) return "forward";
    return report_.mesh.size(Group::kPipeline) > 1 ? "backward and forward in turn" : "backward";
  }

  // Each is [stream, label, role, bytes, chunk].
  std::vector<Numbers> instructions(const Timeline& timeline) {
    std::vector<Numbers> list;
    for (int i = timeline.begin(); i < timeline.end(); ++i) {
      const Instruction& instruction = schedule_.instructions[i];
      list.push_back({instruction.stream, text(label(schedule_, instruction, report_.blocks)),
                      text(role_of(instruction, timeline.section())), instruction.bytes,
                      instruction.is_copy() ? chunk_of(instruction.buffer) : -1});
    }
    return list;
  }

  // Each starts with its start and its end. A stall goes on with [cause, waiting, awaited, held by], and a stay with
  // [space, kind, name, bytes, chunk].
  Json times(const Timeline& timeline) {
    const auto during = [](Span span, std::initializer_list<int64_t> rest) {
      Numbers numbers = {nanoseconds(span.start), nanoseconds(span.end)};
      numbers.insert(numbers.end(), rest);
      return numbers;
    };
    const auto local = [&](int instruction) { return std::max(-1, instruction - timeline.begin()); };
    std::vector<Numbers> spans;
    std::vector<Numbers> stalls;
    std::vector<Numbers> stays;
    for (int i = timeline.begin(); i < timeline.end(); ++i) spans.push_back(during(timeline.span(i), {}));
    for (const Stall& stall : timeline.stalls()) {
      stalls.push_back(during(stall.span, {text(cause_of(schedule_, stall)), local(stall.waiting), local(stall.awaited),
                                           local(stall.held_by)}));
    }
    for (const Stay& stay : timeline.stays()) {
      const Holding& holding = report_.plan.holdings[stay.holding];
      const Buffer& buffer = schedule_.program.buffers[holding.buffer];
      stays.push_back(during(stay.span, {static_cast<int>(holding.space), static_cast<int>(buffer.kind),
                                         text(buffer.name), holding.bytes, chunk_of(holding.buffer)}));
    }
    return {{"length", nanoseconds(timeline.seconds())}, {"spans", spans}, {"stalls", stalls}, {"stays", stays}};
  }

  const TraceReport& report_;
  const Trace& trace_;
  const Schedule& schedule_;
  std::map<std::string_view, int64_t> chunk_numbers_;
  std::map<std::string, int64_t> text_numbers_;
  std::vector<std::string> texts_;
};

}  // namespace

std::string trace_page_part(const TraceReport& report) {
  std::string data;
  // A name could otherwise end the script element that holds the data.
  for (const char letter : PageData(report).build().dump(-1, ' ', false, Json::error_handler_t::replace)) {
    data += letter == '<' ? std::string_view("\\u003c") : std::string_view(&letter, 1);
  }
  return data;
}

std::string trace_page(std::span<const std::string> parts) {
  std::string page(trace_page_template());
  return page.replace(page.find(kTraceDataMark), kTraceDataMark.size(), fmt::format("[{}]", fmt::join(parts, ",")));
}

}  // namespace spillway
