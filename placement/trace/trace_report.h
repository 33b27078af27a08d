#pragma once

#include <optional>
#include <string>

#include "placement/trace/tracer.h"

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
};

std::string trace_text(const TraceReport& report);

// One HTML page that needs no other file.
std::string trace_page(const TraceReport& report);

// In the Trace Event format, which ui.perfetto.dev and chrome://tracing open.
std::string trace_perfetto(const TraceReport& report);

// "micro-batch 1", "micro-batch 5, typical of 2 to 7".
std::string describe(const TracedSection& section);

}  // namespace spillway
