#include <algorithm>
#include <numeric>
#include <set>

#include "optim/data/shuffle.h"
#include "tests/optim/data/support.h"

namespace spillway::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Datasets = DataTest;

// The number of each row of each sequence.
std::vector<Ids> layout(const std::vector<Sequence>& sequences) {
  std::vector<Ids> result;
  for (const Sequence& sequence : sequences) {
    result.emplace_back();
    for (const Row& row : sequence) result.back().push_back(row.ids[0]);
  }
  return result;
}

Ids row_order(const Dataset& dataset, int64_t epoch) {
  Ids order;
  for (const Ids& rows : layout(dataset.batch(epoch, 0, dataset.sequences()))) {
    order.insert(order.end(), rows.begin(), rows.end());
  }
  return order;
}

std::vector<int> random_lengths(int rows, int longest) {
  std::vector<int> lengths;
  for (int i = 0; i < rows; ++i) lengths.push_back(2 + data::random_bits(1, i) % (longest - 1));
  return lengths;
}

TEST_F(Datasets, PackInFileOrderWithoutShuffling) {
  options.pack = true;
  const Dataset dataset = open(numbered_rows({3, 5, 4, 5, 2, 8}));
  EXPECT_THAT(layout(dataset.batch(3, 0, 10)), ElementsAre(Ids{0, 1}, Ids{2}, Ids{3, 4}, Ids{5}));
  EXPECT_THAT(layout(dataset.batch(0, 3, 2)), ElementsAre(Ids{5}));
  EXPECT_TRUE(dataset.batch(0, 4, 2).empty());
}

TEST_F(Datasets, PackEveryRowOnceWholeAndTightly) {
  options = {.vocabulary = 5000, .seq_len = 64};
  const std::vector<int> lengths = random_lengths(5000, 64);
  const Dataset dataset = open(numbered_rows(lengths));
  for (const int64_t epoch : {0, 1}) {
    std::vector<int> seen(lengths.size());
    for (const Sequence& sequence : dataset.batch(epoch, 0, dataset.sequences())) {
      size_t tokens = 0;
      for (const Row& row : sequence) {
        seen[row.ids[0]] += static_cast<int>(row.ids.size());
        tokens += row.ids.size();
      }
      ASSERT_LE(tokens, 64u);
    }
    EXPECT_EQ(seen, lengths);
  }
  EXPECT_GT(dataset.stats().tokens, dataset.sequences() * 64 * 95 / 100);
}

TEST_F(Datasets, GiveTheSameBatchInANewProcessWhateverCameBefore) {
  options = {.vocabulary = 100, .seq_len = 16, .seed = 5};
  const Dataset dataset = open(numbered_rows(random_lengths(100, 16)));
  const std::vector<Ids> epoch = layout(dataset.batch(2, 0, dataset.sequences()));
  EXPECT_EQ(layout(Dataset::open(options, notify).batch(2, 7, 3)), std::vector(epoch.begin() + 7, epoch.begin() + 10));
  EXPECT_NE(row_order(dataset, 2), row_order(dataset, 3));
  options.seed = 6;
  EXPECT_NE(row_order(dataset, 2), row_order(Dataset::open(options, notify), 2));
}

// If these change, runs that resume across the change see other rows.
TEST_F(Datasets, ShuffleTheSameWayEverywhere) {
  EXPECT_EQ(data::random_bits(0, 0), 0xe220a8397b1dcdafu);  // SplitMix64's first output for the seed 0.
  options.shuffle = true;
  options.seed = 42;
  const Dataset dataset = open(numbered_rows({2, 3, 4, 5, 6, 2, 3, 4}));
  EXPECT_EQ(row_order(dataset, 0), (Ids{3, 5, 0, 4, 7, 2, 6, 1}));
  EXPECT_EQ(row_order(dataset, 1), (Ids{6, 2, 5, 7, 4, 1, 3, 0}));
  EXPECT_EQ(dataset.fingerprint(), "7e29ba548c9febc1");
  options.pack = true;
  EXPECT_EQ(row_order(Dataset::open(options, notify), 0), (Ids{4, 3, 0, 6, 1, 5, 2, 7}));
}

TEST(Permutation, IsOneToOneAndFair) {
  for (const uint64_t size : {1, 2, 3, 255, 256, 257, 1025}) {
    std::set<uint64_t> seen;
    for (uint64_t i = 0; i < size; ++i) seen.insert(data::Permutation(size, size)(i));
    EXPECT_EQ(seen.size(), size);
    EXPECT_EQ(*seen.rbegin(), size - 1);
  }
  int first[5] = {};
  for (uint64_t key = 0; key < 5000; ++key) ++first[data::Permutation(5, data::random_bits(0, key))(0)];
  for (const int count : first) EXPECT_NEAR(count, 1000, 115);  // Four standard deviations.
}

TEST_F(Datasets, FingerprintTheirIdsLabelsAndRowEnds) {
  const std::set<std::string> fingerprints = {
      open(R"({"input_ids": [1, 2, 3, 4]})").fingerprint(), open(R"({"input_ids": [1, 2, 3, 5]})").fingerprint(),
      open(R"({"input_ids": [1, 2, 3, 4], "labels": [1, -100, 3, 4]})").fingerprint(),
      open(R"({"input_ids": [1, 2]} {"input_ids": [3, 4]})").fingerprint()};
  EXPECT_EQ(fingerprints.size(), 4u);
}

TEST_F(Datasets, HoldOutASeededShare) {
  options.pack = options.shuffle = true;
  const auto held_rows = [&](uint64_t seed) {
    return row_order(Dataset::open(options, notify).hold_out(0.1, seed), 0);
  };
  Dataset training = open(numbered_rows(random_lengths(100, 8)));
  const std::string whole = training.fingerprint();
  const Dataset held = training.hold_out(0.1, 7);
  EXPECT_EQ(held.stats().rows, 10);
  EXPECT_THAT(training.describe(), HasSubstr("10 rows held out"));
  EXPECT_NE(training.fingerprint(), whole);
  EXPECT_EQ(held_rows(7), row_order(held, 1));
  EXPECT_NE(held_rows(8), row_order(held, 1));

  Ids all = row_order(training, 0);
  for (const int32_t row : row_order(held, 0)) all.push_back(row);
  Ids expected(100);
  std::iota(expected.begin(), expected.end(), 0);
  std::ranges::sort(all);
  EXPECT_EQ(all, expected);
}

TEST_F(Datasets, HoldOutAtLeastOneRowAndNeverAll) {
  EXPECT_EQ(open(numbered_rows({2, 2, 2})).hold_out(0.001, 0).stats().rows, 1);
  EXPECT_EQ(open(numbered_rows({2, 2, 2})).hold_out(0.999, 0).stats().rows, 2);
  EXPECT_THROW(open(numbered_rows({2, 2, 2})).hold_out(1, 0), Refusal);
  EXPECT_THROW(open(numbered_rows({2})).hold_out(0.5, 0), Refusal);
}

TEST(RandomDataset, HasFullRowsWithinTheVocabulary) {
  const Dataset dataset = Dataset::random(4, 100, 7, 1);
  EXPECT_EQ(dataset.sequences(), 4);
  EXPECT_EQ(dataset.stats().targets, 4 * 99);
  for (const Ids& row : ids_of(dataset))
    EXPECT_THAT(std::set(row.begin(), row.end()), ElementsAre(0, 1, 2, 3, 4, 5, 6));
  EXPECT_EQ(ids_of(dataset), ids_of(Dataset::random(4, 100, 7, 1)));
  EXPECT_NE(ids_of(dataset), ids_of(Dataset::random(4, 100, 7, 2)));
}

}  // namespace
}  // namespace spillway::test
