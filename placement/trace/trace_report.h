#pragma once

#include <array>
#include <optional>
#include <string>

#include "placement/trace/tracer.h"
#include "runtime/ranks/mesh.h"

namespace spillway {

// A trace with what a reader needs to know of its run.
struct TraceReport {
  const Plan& plan;
  Trace trace;
  std::span<const std::string> blocks;  // The graph's names for them.
  std::string model;
  Machine machine;
  Budget budget;
  int sequences = 0;  // A step.
  int64_t sequence_length = 0;
  std::optional<Footprint> measured_peaks;
  Mesh mesh;
};

std::string trace_text(const TraceReport& report);

// What the files and the text of several ranks are joined from. Each rank makes its own parts, which are plain text.
std::string trace_page_part(const TraceReport& report);
std::string trace_perfetto_part(const TraceReport& report);
std::string trace_ranks_part(const TraceReport& report);

// One HTML page that needs no other file, with a view for each part.
std::string trace_page(std::span<const std::string> parts);
inline std::string trace_page(const TraceReport& report) { return trace_page(std::array{trace_page_part(report)}); }

// In the Trace Event format, which ui.perfetto.dev and chrome://tracing open.
std::string trace_perfetto(std::span<const std::string> parts);

// A table with a row for each part.
std::string trace_ranks_text(std::span<const std::string> parts);

// The part of a step in which compute runs collectives, or waits for them and so for other ranks.
Seconds communication_seconds(const TraceReport& report);

// "rank 3", "rank 3, stage 1".
std::string describe_rank(const Mesh& mesh);

// "micro-batch 1", "micro-batch 5, typical of 2 to 7". In layer-major order they are rounds.
std::string describe(const TracedSection& section, const Order& order);

}  // namespace spillway
