#include "optim/data/masking.h"

#include <algorithm>
#include <numeric>

#include "tests/optim/data/support.h"

namespace spillway::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr int32_t kStart = 1, kEnd = 2, kMask = 3;

data::Masking masking() { return data::Masking({kMask, 100000, {kMask, kEnd, kStart}, {kStart}, {kEnd}}); }
Ids copy_of(std::span<const int32_t> values) { return {values.begin(), values.end()}; }
int64_t targets_of(const Row& row) { return std::ssize(row.labels) - std::ranges::count(row.labels, kIgnoredLabel); }

TEST(Masking, HidesFifteenPercentEvenlyAndInBertsShares) {
  Ids ids(102);
  std::iota(ids.begin(), ids.end(), 10);
  ids.front() = kStart;
  ids.back() = kEnd;
  constexpr int kDraws = 2000;
  std::vector<double> hidden(ids.size());
  double masks = 0, kept = 0;
  for (int key = 0; key < kDraws; ++key) {
    const Row row = masking().apply({ids, ids}, true, key);
    ASSERT_EQ(row.ids.size(), ids.size());
    ASSERT_EQ(targets_of(row), 15);
    for (size_t i = 0; i < ids.size(); ++i) {
      const bool is_target = row.labels[i] != kIgnoredLabel;
      ASSERT_EQ(is_target ? row.labels[i] : row.ids[i], ids[i]);
      if (!is_target) continue;
      ++hidden[i];
      masks += row.ids[i] == kMask ? 1 : 0;
      kept += row.ids[i] == ids[i] ? 1 : 0;
    }
  }
  EXPECT_EQ(hidden.front() + hidden.back(), 0);
  for (size_t i = 1; i + 1 < ids.size(); ++i) EXPECT_NEAR(hidden[i] / kDraws, 0.15, 0.035);
  EXPECT_NEAR(masks / (15 * kDraws), 0.8, 0.01);
  EXPECT_NEAR(kept / (15 * kDraws), 0.1, 0.01);
}

TEST(Masking, AShortRowKeepsOneTargetAndAPieceGetsItsFrame) {
  const Ids ids = {8, 9};
  const Ids labels = {kIgnoredLabel, 9};
  const Row row = masking().apply({ids, labels}, true, 1);
  EXPECT_THAT(copy_of(row.ids), ElementsAre(kStart, 8, testing::_, kEnd));
  EXPECT_THAT(copy_of(row.labels), ElementsAre(kIgnoredLabel, kIgnoredLabel, 9, kIgnoredLabel));
  EXPECT_EQ(masking().apply({ids, labels}, false, 1).ids.size(), 2);
  const Ids special = {kStart, kEnd};
  EXPECT_EQ(masking().targets({special, special}), 0);
}

using MaskedRows = DataTest;

TEST_F(MaskedRows, RowsThatComeMaskedAreLeftAloneAndOthersNeedATokenizer) {
  options.causal = false;
  const Dataset dataset = open(R"({"input_ids": [3, 6, 7], "labels": [5, -100, 7], "token_type_ids": [0, 0, 0]})");
  EXPECT_THAT(ids_of(dataset), ElementsAre(Ids{3, 6, 7}));
  EXPECT_EQ(dataset.stats().targets, 2);
  EXPECT_THAT(refusal(R"({"input_ids": [5, 6, 7]})"), AllOf(HasSubstr("have to be masked"), HasSubstr("no tokenizer")));
  EXPECT_THAT(refusal(R"({"input_ids": [5, 6], "token_type_ids": [0, 1]})"), HasSubstr(":1: token_type_ids[1] is 1"));
}

using MaskedText = TokenizerTest;

TEST_F(MaskedText, IsCutFramedAndMaskedAnewEachEpochByTheSeed) {
  std::string text;
  for (int i = 0; i < 20; ++i) text += "the quick brown fox ";
  const Ids whole = ids_of(open(text, "text.txt")).at(0);
  options.causal = false;
  options.seq_len = 32;
  EXPECT_THAT(refusal(text, "text.txt"), HasSubstr("no mask_token"));

  write_file(
      options.model_folder / "tokenizer_config.json",
      R"({"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>", "mask_token": "<m>"})");
  options.vocabulary = 1000;
  const Dataset dataset = open(text, "text.txt");
  Ids restored = {whole.front()};
  int64_t tokens = 0, targets = 0;
  for (const Sequence& sequence : dataset.batch(0, 0, 100)) {
    const Row& row = sequence.at(0);
    EXPECT_LE(row.ids.size(), 32);
    EXPECT_EQ(row.ids.front(), whole.front());
    EXPECT_EQ(row.ids.back(), whole.back());
    for (size_t i = 1; i + 1 < row.ids.size(); ++i) restored.push_back(row.labels[i] < 0 ? row.ids[i] : row.labels[i]);
    tokens += std::ssize(row.ids);
    targets += targets_of(row);
  }
  restored.push_back(whole.back());
  EXPECT_EQ(restored, whole);
  EXPECT_EQ(tokens, dataset.stats().tokens);
  EXPECT_EQ(targets, dataset.stats().targets);

  const auto labels = [](const Dataset& of, int64_t epoch) { return copy_of(of.batch(epoch, 0, 1)[0][0].labels); };
  EXPECT_EQ(labels(dataset, 1), labels(dataset, 1));
  EXPECT_NE(labels(dataset, 1), labels(dataset, 0));
  options.seed = 1;
  EXPECT_NE(labels(open(text, "text.txt"), 0), labels(dataset, 0));
}

}  // namespace
}  // namespace spillway::test
