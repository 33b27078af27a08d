#include <gmock/gmock.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "tests/support/command.h"
#include "tests/tools/reports/sample_trace.h"

namespace spillway {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using Texts = std::vector<std::string>;

class TracePageInBrowser : public ::testing::Test {
 protected:
  void SetUp() override {
    for (const char* name : {"chromium", "google-chrome"}) {
      browser_ = name;
      if (test::Command({name, "--version"}).wait().status == 0) return;
    }
    GTEST_SKIP() << "neither chromium nor google-chrome is on the PATH";
  }

  // What use_page.js sees.
  nlohmann::json use(const std::string& page, int width = 1280) const {
    const std::string script = test::read_file(test::fixture("../tools/reports/use_page.js"));
    test::write_file(folder_ / "trace.html", page + "<script>" + script + "</script>");
    Texts words = {browser_,
                   "--headless",
                   "--disable-gpu",
                   "--disable-background-networking",
                   "--enable-logging=stderr",
                   "--user-data-dir=" + (folder_ / "profile").string(),
                   fmt::format("--window-size={},1000", width),
                   "--dump-dom",
                   "file://" + (folder_ / "trace.html").string()};
    if (geteuid() == 0) words.emplace_back("--no-sandbox");  // Chromium does not start as root otherwise.
    const std::string output = test::Command(words).wait().output;
    EXPECT_THAT(output, Not(HasSubstr("Uncaught")));
    const size_t begin = output.find("seen:{");
    if (begin == std::string::npos) fail("the page did not work: {}", output.substr(0, 2000));
    return nlohmann::json::parse(output.substr(begin + 5, output.rfind("}:end") - begin - 4));
  }

  std::string browser_;
  test::ScratchFolder folder_;
};

TEST_F(TracePageInBrowser, AnswersBothQuestionsAndRespondsToThePointer) {
  const test::SampleTrace sample(5);
  const TraceReport report = sample.report();
  const nlohmann::json seen = use(trace_page(report));
  const BytesByKind peak = report.trace.peak(Space::kDevice).bytes;
  const auto largest = static_cast<BufferKind>(std::ranges::max_element(peak) - peak.begin());
  EXPECT_THAT(seen["memory"], HasSubstr(fmt::format("first {}", name_of(largest))));
  EXPECT_THAT(seen["idle"], HasSubstr("cause: " + report.trace.stalls.front().cause));
  EXPECT_THAT(seen["idleTable"], HasSubstr("measuredpredicted"));
  EXPECT_EQ(seen["peak"], report.trace.peak(Space::kDevice).total());
  EXPECT_THAT(seen["tabs"].get<Texts>(),
              ElementsAre("micro-batch 1", "micro-batch 3, typical of 2 to 4", "micro-batch 5"));
  EXPECT_THAT(seen["lanes"].get<Texts>(), ElementsAre("time", "GPU memory", "compute", "stalls", "upload", "download",
                                                      "host", "chunks", "host memory"));
  EXPECT_THAT(seen["tips"]["GPU memory"], HasSubstr("activations: "));
  EXPECT_THAT(seen["tips"]["stalls"], HasSubstr("waits for→ upload weights: model."));
  EXPECT_THAT(seen["tips"]["chunks"], HasSubstr("model.embed_tokens.weight"));
  for (const char* key : {"dragZooms", "zoomsOut", "stallZooms"}) EXPECT_EQ(seen[key], true) << key;
  EXPECT_EQ(seen["tabPictures"], 3);
  EXPECT_TRUE(seen["rankViews"].empty());
}

TEST_F(TracePageInBrowser, ShowsTheRankThatIsChosen) {
  Texts parts;
  for (const int rank : {0, 1}) {
    const test::SampleTrace sample(rank == 0 ? 5 : 1);
    TraceReport report = sample.report();
    report.mesh = Mesh({.ranks = 2, .pipeline = 2}, rank);
    parts.push_back(trace_page_part(report));
  }
  const nlohmann::json seen = use(trace_page(parts), 520);
  const nlohmann::json& views = seen["rankViews"];
  ASSERT_EQ(views.size(), 2);
  EXPECT_EQ(views[1][0], "rank 1, stage 1");
  EXPECT_THAT(views[1][1], HasSubstr("rank 1, stage 1, of 2 ranks"));
  EXPECT_EQ(views[0][2], 3);
  EXPECT_EQ(views[1][2], 0);
  EXPECT_EQ(seen["scrollsSideways"], false);
}

TEST_F(TracePageInBrowser, ShowsAPredictionInANarrowWindowAndKeepsNamesAsText) {
  const test::SampleTrace sample(1);
  TraceReport report = sample.report(false);
  const std::string name = "</script><!--<marquee>\"&amp;' TRACE_DATA 模型";
  const Texts blocks(report.blocks.size(), name);
  report.model = name + "\xff";
  report.machine.name = name;
  report.blocks = blocks;
  const nlohmann::json seen = use(trace_page(report), 520);
  EXPECT_EQ(seen["model"], name + "\uFFFD");
  EXPECT_THAT(seen["run"], HasSubstr(name));
  EXPECT_THAT(seen["run"], HasSubstr("nothing was run"));
  EXPECT_THAT(seen["tips"]["compute"], HasSubstr(name));
  EXPECT_EQ(seen["marquees"], 0);
  EXPECT_THAT(seen["idleTable"], Not(HasSubstr("measured")));
  EXPECT_EQ(seen["scrollsSideways"], false);
}

}  // namespace
}  // namespace spillway
