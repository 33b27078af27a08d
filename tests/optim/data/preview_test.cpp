#include "optim/data/preview.h"

#include "optim/data/progress.h"
#include "runtime/base/printable.h"
#include "tests/optim/data/support.h"

namespace spillway::test {
namespace {

using Preview = DataTest;

TEST_F(Preview, ShowsIdsWhenThereIsNoTokenizer) {
  open(R"({"input_ids": [1, 2, 3, 4, 5], "labels": [1, 2, 3, -100, 5]} {"input_ids": [6]} {"input_ids": [7, 8]})");
  EXPECT_EQ(preview_data(Dataset::open(options, notify), options, 1, notify),
            "Targets are marked ⟦like this⟧.\n\nrow 1: 5 tokens, 3 of them targets\n  1 ⟦2 3⟧ 4 ⟦5⟧\n\n"
            "2 rows, 7 tokens, 4 targets, in 2 sequences of 8 (43% full); 1 row dropped\n");
}

TEST(Printable, EscapesWhatCouldSteerATerminal) {
  EXPECT_EQ(printable("é水😀\n\r\x1b\x7f\xc2\x9b\xe2\x80\xae⟧"), R"(é水😀\n\u000d\u001b\u007f\u009b\u202e\u27e7)");
  EXPECT_EQ(printable("\xc0\x80\xed\xa0\x80\xe6"), R"(\xc0\x80\xed\xa0\x80\xe6)");
  EXPECT_EQ(printable("水水水", 4), "水水...");
}

TEST_F(Preview, ProgressIsShownByTenthsAndNotForQuickWork) {
  using namespace std::chrono_literals;
  const data::Progress::Clock::time_point start;
  data::Progress("quick", 100, notify, start).reach(100, start + 1s);
  data::Progress progress("slow", 100, notify, start);
  progress.reach(25, start + 10s);
  progress.reach(30, start + 20s);
  progress.reach(100, start + 21s);
  EXPECT_THAT(notes, testing::ElementsAre("slow [#####...............]  25% of 100 B, 30.0 s left",
                                          "slow [####################] 100% of 100 B, in 21.0 s"));
}

}  // namespace
}  // namespace spillway::test
