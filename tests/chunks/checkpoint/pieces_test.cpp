#include "chunks/checkpoint/reader.h"
#include "runtime/host/parallel.h"
#include "runtime/io/safetensors_reader.h"
#include "tests/chunks/checkpoint/hand_cut.h"
#include "tests/runtime/io/refusal.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;

bool reads_right(const CheckpointReader& checkpoint, Field field, int64_t first, int64_t count) {
  std::vector<float> values(count, -1);
  checkpoint.read(field, "w", first, values);
  for (const float value : values) {
    if (value != unique_value(field, first++)) return false;
  }
  return true;
}

// One rank a piece.
void save_cut(const fs::path& folder, const Shape& shape, const std::vector<Piece>& pieces) {
  std::vector<RankState> ranks;
  ranks.reserve(pieces.size());
  for (const Piece& piece : pieces) ranks.push_back(cut_state({"w", shape}, {piece}));
  save_ranks(folder, ranks);
}

void expect_every_range(const Shape& shape, const std::vector<Piece>& pieces) {
  const ScratchFolder scratch;
  save_cut(scratch / "c", shape, pieces);
  const CheckpointReader checkpoint(scratch / "c");
  const int64_t elements = element_count(shape);
  for (const Field field : kSavedFields) {
    for (int64_t first = 0; first <= elements; ++first) {
      for (int64_t count = 0; first + count <= elements; ++count) {
        ASSERT_TRUE(reads_right(checkpoint, field, first, count)) << count << " from " << first;
      }
    }
  }
}

TEST(CheckpointPieces, Rows) { expect_every_range({5, 6}, {{{3, 0}, {2, 6}, 0, 12}, {{0, 0}, {3, 6}, 0, 18}}); }

TEST(CheckpointPieces, Columns) {
  expect_every_range({5, 6}, {{{0, 0}, {5, 1}, 0, 5}, {{0, 1}, {5, 3}, 0, 15}, {{0, 4}, {5, 2}, 0, 10}});
}

TEST(CheckpointPieces, FlatRuns) {
  expect_every_range({5, 6}, {{{0, 0}, {5, 6}, 0, 7}, {{0, 0}, {5, 6}, 7, 1}, {{0, 0}, {5, 6}, 8, 22}});
}

TEST(CheckpointPieces, FlatRunsWithinColumns) {
  expect_every_range({5, 6},
                     {{{0, 0}, {5, 3}, 0, 8}, {{0, 0}, {5, 3}, 8, 7}, {{0, 3}, {5, 3}, 0, 4}, {{0, 3}, {5, 3}, 4, 11}});
}

TEST(CheckpointPieces, BoxesOfThreeAxesVectorsAndScalars) {
  expect_every_range({2, 3, 4}, {{{0, 0, 0}, {2, 1, 4}, 0, 8},
                                 {{0, 1, 0}, {2, 2, 3}, 0, 5},
                                 {{0, 1, 0}, {2, 2, 3}, 5, 7},
                                 {{0, 1, 3}, {2, 2, 1}, 0, 4}});
  expect_every_range({7}, {{{0}, {3}, 0, 3}, {{3}, {4}, 0, 4}});
  expect_every_range({}, {Piece::whole({})});
}

TEST(CheckpointPieces, ARankMayHoldSeveralPiecesOfATensorOrNone) {
  const ScratchFolder scratch;
  const TensorInfo fused{"w", {2, 4}};
  save_ranks(scratch / "c", {cut_state(fused, {{{0, 0}, {2, 1}, 0, 2}, {{0, 2}, {2, 1}, 0, 2}}), cut_state(fused, {}),
                             cut_state(fused, {{{0, 1}, {2, 1}, 0, 2}, {{0, 3}, {2, 1}, 0, 2}})});
  EXPECT_TRUE(reads_right(CheckpointReader(scratch / "c"), Field::kSecondMoment, 0, 8));
}

TEST(CheckpointPieces, ThreadsReadLargePiecesWithEachByteReadOnce) {
  const ScratchFolder scratch;
  constexpr int64_t kRows = 1500;
  save_cut(scratch / "c", {kRows, 1001},
           {{{0, 0}, {kRows, 800}, 0, kRows * 800}, {{0, 800}, {kRows, 201}, 0, kRows * 201}});
  const CheckpointReader checkpoint(scratch / "c");
  parallel_blocks(kRows * 1001, 30011, [&](int64_t begin, int64_t end) {
    EXPECT_TRUE(reads_right(checkpoint, Field::kFirstMoment, begin, end - begin)) << begin;
  });
  EXPECT_EQ(checkpoint.bytes_read(), kRows * 1001 * 4);
}

TEST(CheckpointPieces, AGapOrAnOverlapIsNeverCommitted) {
  const ScratchFolder scratch;
  const Piece left{{0, 0}, {4, 2}, 0, 8};
  const Piece top{{0, 0}, {2, 4}, 0, 8};
  for (const std::vector<Piece>& pieces :
       {std::vector{left}, {left, left}, {left, top}, {left, Piece::whole({4, 4})}}) {
    EXPECT_THAT([&] { save_cut(scratch / "c", {4, 4}, pieces); }, Fails("w has pieces", "overlap or leave a gap"));
    EXPECT_TRUE(fs::is_empty(scratch.path()));
  }
}

TEST(CheckpointPieces, WholeTensorsAreOrdinarySafetensors) {
  const ScratchFolder scratch;
  save_cut(scratch / "c", {2, 2}, {Piece::whole({2, 2})});
  const SafetensorsReader file(scratch / "c/exp_avg-00000.safetensors");
  EXPECT_EQ(file.read_all("w"), (std::vector<float>{1, 4, 7, 10}));
  EXPECT_EQ(file.find("w")->shape, (Shape{2, 2}));
}

TEST(CheckpointPieces, RunsAreRightBeyondTwoToThe32) {
  constexpr int64_t kSide = 100'000;
  const Piece right_half{{0, kSide / 2}, {kSide, kSide / 2}, 0, kSide * kSide / 2};
  std::vector<std::array<int64_t, 3>> runs;
  for_each_run({kSide, kSide}, right_half, kSide * kSide - kSide - 3, kSide * kSide - 1, [&](const PieceRun& run) {
    runs.push_back({run.in_tensor, run.in_piece, run.count});
  });
  const std::vector<std::array<int64_t, 3>> expected = {{9'999'899'997, 4'999'949'997, 3},
                                                        {9'999'950'000, 4'999'950'000, 49'999}};
  EXPECT_EQ(runs, expected);
}

TEST(CheckpointPieces, RefusesWhatItDoesNotHave) {
  const ScratchFolder scratch;
  save_cut(scratch / "c", {2, 2}, {Piece::whole({2, 2})});
  const CheckpointReader checkpoint(scratch / "c", kWeightsOnly);
  EXPECT_THAT([&] { reads_right(checkpoint, Field::kWeight, 2, 3); }, IsRefused("[2, 2]", "3 elements from 2"));
  EXPECT_THAT([&] { reads_right(checkpoint, Field::kFirstMoment, 0, 1); }, IsRefused("no exp_avg of w"));
  const auto require = [&](const std::vector<TensorInfo>& tensors) {
    return [&, tensors] { checkpoint.require_tensors(tensors); };
  };
  EXPECT_THAT(require({{"w", {4}}}), IsRefused("w with shape [2, 2]", "[4]"));
  EXPECT_THAT(require({{"w", {2, 2}}, {"v", {1}}}), IsRefused("no tensor v"));
  EXPECT_THAT(require({}), IsRefused("w, which the model lacks"));
}

}  // namespace
}  // namespace spillway::test
