#include <gmock/gmock.h>

#include <map>
#include <nlohmann/json.hpp>

#include "tests/tools/reports/sample_trace.h"

namespace spillway {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

std::string perfetto_of(const TraceReport& report) { return trace_perfetto(std::array{trace_perfetto_part(report)}); }

TEST(TraceText, ComparesMeasuredWithPredicted) {
  const test::SampleTrace sample(5);
  const std::string text = trace_text(sample.report());
  EXPECT_THAT(text, HasSubstr("predicted (+100.0%)"));
  EXPECT_THAT(text, HasSubstr("micro-batch 3, typical of 2 to 4"));
  EXPECT_THAT(text, ContainsRegex("attention gradient +[0-9.]+% +[0-9.]+ +[0-9.]+ +10 ")) << "two layers, five times";
  EXPECT_THAT(text, ContainsRegex("against the plan +\\+0.0% +\\+0.0%"));
  EXPECT_THAT(text, HasSubstr("update on the host"));
  EXPECT_THAT(trace_text(sample.report(false)), Not(HasSubstr("measured")));
}

TEST(TracePerfetto, HasEveryInstructionTwiceAndNoSlicesThatOverlap) {
  const test::SampleTrace sample(5);
  const TraceReport report = sample.report();
  const nlohmann::json file = nlohmann::json::parse(perfetto_of(report));
  std::map<std::pair<int, int>, int64_t> busy_until;
  std::map<int, std::vector<double>> lengths;
  int64_t most_activations = 0;
  for (const nlohmann::json& event : file.at("traceEvents")) {
    if (event.at("name") == "device activations") {
      most_activations = std::max(most_activations, event.at("args").at("bytes").get<int64_t>());
    }
    if (event.at("ph") != "X") continue;
    const auto nanoseconds = [&](const char* key) { return std::llround(1e3 * event.at(key).get<double>()); };
    int64_t& until = busy_until[{event.at("pid"), event.at("tid")}];
    ASSERT_GE(nanoseconds("ts"), until) << event;
    until = nanoseconds("ts") + nanoseconds("dur");
    if (event.at("args").contains("instruction")) lengths[event["args"]["instruction"]].push_back(event.at("dur"));
  }
  ASSERT_EQ(lengths.size(), sample.plan().schedule.instructions.size());
  for (const auto& [instruction, both] : lengths) {
    const Span span = sample.plan().predicted[instruction];
    const double microseconds = 1e6 * (span.end - span.start);
    ASSERT_THAT(both, ::testing::Pointwise(::testing::DoubleNear(2e-3), {2 * microseconds, microseconds}));
  }
  EXPECT_GE(most_activations, report.trace.peak(Space::kDevice).bytes[static_cast<int>(BufferKind::kActivation)]);
}

TEST(TraceFiles, DoNotGrowWithTheMicroBatches) {
  const test::SampleTrace few(32);
  const test::SampleTrace many(700);
  EXPECT_LT(trace_page(many.report()).size(), trace_page(few.report()).size() * 101 / 100);
  EXPECT_LT(perfetto_of(many.report()).size(), perfetto_of(few.report()).size() * 101 / 100);
}

TEST(TracePage, NamesNoOtherResource) {
  const test::SampleTrace sample(1);
  EXPECT_THAT(trace_page(sample.report()), Not(ContainsRegex("://|src=|href=|url\\(|@import")));
}

}  // namespace
}  // namespace spillway
