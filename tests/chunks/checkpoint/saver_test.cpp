#include "chunks/checkpoint/saver.h"

#include "chunks/checkpoint/reader.h"
#include "chunks/checkpoint/snapshot.h"
#include "tests/runtime/io/file_size_limit.h"
#include "tests/runtime/io/refusal.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

class CheckpointSaving : public testing::Test {
 protected:
  // A tensor whose elements all have the present value of `value_`.
  RankState state(int64_t elements = 5001) const {
    return {{{"w", {elements}}},
            {{"w", Field::kWeight, DType::kBf16, Piece::whole({elements})}},
            [this](size_t, int64_t, std::span<float> out) { std::ranges::fill(out, value_); }};
  }

  std::vector<float> saved(int64_t step) const {
    std::vector<float> values(5001);
    CheckpointReader(series_.path_of(step)).read(Field::kWeight, "w", 0, values);
    return values;
  }

  int64_t entries() const { return std::distance(fs::directory_iterator(series_.folder()), {}); }

  ScratchFolder scratch_;
  CheckpointSeries series_{scratch_ / kSeriesFolder};
  float value_ = 1;
};

TEST_F(CheckpointSaving, ABackgroundSaveHoldsTheStateOfItsStep) {
  std::promise<void> trained_on;
  const std::shared_future<void> may_write = trained_on.get_future();
  CheckpointSaver saver(
      series_, {.spare_bytes = snapshot_bytes(state()), .add_files = [&](const fs::path&) { may_write.wait(); }});
  saver.save_in_background(state(), {.step = 3});
  value_ = 2;
  saver.poll();
  EXPECT_TRUE(series_.steps().empty());
  trained_on.set_value();
  saver.wait();
  EXPECT_THAT(saved(3), testing::Each(1));
}

TEST_F(CheckpointSaving, WithoutTheMemoryASaveEndsBeforeItReturns) {
  CheckpointSaver saver(series_, {.spare_bytes = snapshot_bytes(state()) - 1});
  saver.save_in_background(state(), {.step = 3});
  EXPECT_FALSE(saver.is_writing());
  EXPECT_THAT(saved(3), testing::Each(1));
}

TEST_F(CheckpointSaving, KeepsTheLastByNumberAndLeavesOtherFoldersAlone) {
  for (const char* name : {"step-1-best", "step-02", "step-", "notes"}) fs::create_directories(series_.folder() / name);
  CheckpointSaver saver(series_, {.keep_last = 2});
  for (const int64_t step : {8, 9, 10, 100}) saver.save(state(), {.step = step});
  EXPECT_THAT(series_.steps(), ElementsAre(100, 10));
  EXPECT_EQ(entries(), 6);
  EXPECT_EQ(find_checkpoint(scratch_.path()), series_.path_of(100));
  EXPECT_EQ(find_checkpoint(series_.path_of(10)), series_.path_of(10));
  EXPECT_THAT([&] { find_checkpoint(series_.folder() / "notes"); }, IsRefused("neither a checkpoint"));
}

TEST_F(CheckpointSaving, AFullDiskLeavesTheOnlyCheckpointAndNoLitter) {
  CheckpointSaver saver(series_, {.keep_last = 1, .spare_bytes = 1 << 20});
  saver.save(state(), {.step = 1});
  value_ = 2;
  {
    const FileSizeLimit limit(4000);
    EXPECT_THAT([&] { saver.save(state(), {.step = 2}); }, Fails("step 2 was not saved", "weight-00000"));
    saver.save_in_background(state(), {.step = 3});
    EXPECT_THAT([&] { saver.wait(); }, Fails("step 3 was not saved"));
  }
  EXPECT_EQ(entries(), 1);
  EXPECT_THAT(saved(1), testing::Each(1));
  saver.save(state(), {.step = 4});
  EXPECT_THAT(series_.steps(), ElementsAre(4));
}

TEST_F(CheckpointSaving, AFailureInTheMiddleOfALargeTensorStopsEveryWriter) {
  RankState failing = state(int64_t{6} << 20);
  failing.read = [](size_t, int64_t first, std::span<float>) {
    if (first > 0) fail("the device is lost");
  };
  EXPECT_THAT([&] { CheckpointSaver(series_, {}).save(failing, {.step = 1}); }, Fails("the device is lost"));
  EXPECT_EQ(entries(), 0);
}

TEST_F(CheckpointSaving, LeftoversAreClearedAndDamageIsKept) {
  CheckpointSaver(series_, {}).save(state(), {.step = 5});
  for (const char* name : {".step-6.spillway-partial", ".step-4.spillway-old", "step-5.damaged"}) {
    fs::copy(series_.path_of(5), series_.folder() / name);
  }
  EXPECT_THAT(series_.steps(), ElementsAre(5));
  series_.clear_leftovers();
  EXPECT_EQ(series_.set_aside(5).filename(), "step-5.damaged-2");
  EXPECT_TRUE(series_.steps().empty());
  EXPECT_EQ(entries(), 2);
}

}  // namespace
}  // namespace spillway::test
