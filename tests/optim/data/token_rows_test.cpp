#include <sys/stat.h>

#include "optim/data/json_rows.h"
#include "tests/optim/data/support.h"

namespace spillway::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using TokenRows = DataTest;

const std::string kFirst = R"({"input_ids": [1, 2, 3]})";
const std::string kSecond = R"({"input_ids": [4, 5, 6], "labels": [-100, -100, 9]})";
const std::string kClean = kFirst + "\n" + kSecond + "\n";

std::string widened(std::string_view ascii, std::string_view before, std::string_view after) {
  std::string wide;
  for (const char c : ascii) wide.append(before).append(1, c).append(after);
  return wide;
}

TEST_F(TokenRows, NeedNoPythonAndLeaveNoCache) {
  const ScopedVariable python("SPILLWAY_PYTHON", (folder / "absent").c_str());
  const Dataset dataset = open(kClean);
  EXPECT_THAT(ids_of(dataset), ElementsAre(Ids{1, 2, 3}, Ids{4, 5, 6}));
  EXPECT_THAT(labels_of(dataset), ElementsAre(Ids{1, 2, 3}, Ids{-100, -100, 9}));
  EXPECT_EQ(dataset.describe(), "2 rows, 6 tokens, 3 targets, in 2 sequences of 8 (37% full)");
  EXPECT_TRUE(notes.empty());
  EXPECT_FALSE(std::filesystem::exists(folder / "cache"));
}

TEST_F(TokenRows, ThatAreCalledBadOrDescribeAPictureAreNotTrainedOn) {
  for (const std::string mark : {R"("label": false)", R"("train": false)", R"("weight": 0)"}) {
    EXPECT_THAT(ids_of(open(R"({"input_ids": [7, 8], )" + mark + "}\n" + kFirst)), ElementsAre(Ids{1, 2, 3}));
  }
  EXPECT_EQ(open(R"({"input_ids": [7, 8], "label": true, "images": []})").stats().targets, 1);
  EXPECT_THAT([&] { open(R"({"input_ids": [7, 8], "images": ["door.jpg"]})"); },
              testing::ThrowsMessage<Refusal>(HasSubstr("`images`")));
}

TEST_F(TokenRows, AreTheSameHoweverTheFileWasSaved) {
  const std::string zero(1, '\0');
  const std::string variants[] = {
      "\xef\xbb\xbf" + kClean,
      "\xef\xbb\xbf" + kFirst + "\n\xef\xbb\xbf" + kSecond,
      kFirst + "\r\n" + kSecond + "\r\n",
      kFirst + "\r" + kSecond + "\r",
      "\n\n" + kFirst + "\n \t\n" + kSecond + "\n\n",
      kFirst + "\n" + kSecond,
      "[" + kFirst + "," + kSecond + "]",
      "[\n  " + kFirst + ",\n  " + kSecond + "\n]\n",
      "{\n  \"input_ids\": [\n    1,\n    2,\n    3\n  ]\n}\n" + kSecond,
      R"({"id": "}\"{\\", "more": [{"a": NaN}, {"b": -Infinity}], "labels": null, "input_ids": [1.0, 2, 3]})" + kSecond,
      R"({"input_ids": [0, 1, 2, 3, 0], "attention_mask": [0, 1, 1, 1, 0]})" + kSecond,
      "\xff\xfe" + widened(kClean, "", zero),
      "\xfe\xff" + widened(kClean, zero, ""),
      widened(kClean, "", zero),
      "\xff\xfe" + zero + zero + widened(kClean, "", zero + zero + zero)};
  const Dataset clean = open(kClean);
  for (const std::string& variant : variants) {
    for (const char* name : {"rows.jsonl", "rows.jsonl.txt"}) {
      const Dataset dataset = open(variant, name);
      EXPECT_EQ(labels_of(dataset), labels_of(clean)) << variant;
      EXPECT_EQ(dataset.fingerprint(), clean.fingerprint()) << variant;
    }
  }
}

TEST_F(TokenRows, SurviveCharactersAndLineEndsThatStraddleABlock) {
  for (int shift = 0; shift < 8; ++shift) {
    const std::string row = R"({"input_ids":[1,2],"note":")" + std::string(65536 - 34 + shift, 'x') + "😀\"}\r\n";
    EXPECT_THAT(refusal(row + "oops"), HasSubstr("rows.jsonl:2: a row must be a JSON object")) << shift;
  }
}

TEST_F(TokenRows, TakeACompletionMask) {
  EXPECT_THAT(labels_of(open(R"({"input_ids": [1, 2, 3], "completion_mask": [0, 0, 1]})")),
              ElementsAre(Ids{-100, -100, 3}));
}

TEST_F(TokenRows, NameTheFileAndLineOfABadRow) {
  const std::pair<std::string, std::string> cases[] = {
      {R"({"input_ids": [1, 2)", "not valid JSON"},
      {R"({"input_ids": [1, 2,)", "not valid JSON"},
      {R"({"input_ids": [1, 2], "note": "open)", "not valid JSON"},
      {R"({'input_ids': [1, 2]})", "not valid JSON"},
      {R"({"input_ids": [1e999]})", "not valid JSON"},
      {"plain \x1b words", R"(plain \u001b words)"},
      {"[1, 2]", "must be a JSON object"},
      {R"({"input_ids": [1, 300]})", "token id 300 is outside the model's vocabulary of 300"},
      {R"({"input_ids": [1, 1, 1, 1, 1, 1, 1, 1, 300]})", "token id 300"},
      {R"({"input_ids": [1, 2], "labels": [1, 301]})", "label 301"},
      {R"({"input_ids": [1, -1]})", "input_ids[1] is -1"},
      {R"({"input_ids": [1, 2.5]})", "input_ids[1] is 2.5"},
      {R"({"input_ids": [1, 4294967297]})", "input_ids[1] is 4294967297"},
      {R"({"input_ids": "1 2"})", "must be a list"},
      {R"({"input_ids": [1, 2], "labels": [1]})", "labels has 1 entries and input_ids has 2"},
      {R"({"input_ids": [1, 2], "labels": [1, -1]})", "labels[1] is -1"},
      {R"({"tokens": [1, 2]})", "has the keys tokens"},
      {R"({"text": "words"})", "no input_ids, unlike the first"},
      {"{\"input_ids\": [1, 2], \"note\": \"caf\xe9\"}", "is not UTF-8"}};
  for (const auto& [row, message] : cases) {
    EXPECT_THAT(refusal(kClean + "\n\r\n" + kClean + row + "\n" + kClean),
                AllOf(HasSubstr("rows.jsonl:7: "), HasSubstr(message)));
  }
}

TEST_F(TokenRows, RefuseWhatIsNotAFileOfRows) {
  EXPECT_THAT(refusal(" \n"), HasSubstr("has no rows"));
  EXPECT_THAT(refusal("[]"), HasSubstr("has no rows"));
  EXPECT_THAT(refusal("\n", "empty.txt"), HasSubstr("has no text"));
  EXPECT_THAT(refusal("[" + kFirst + ",\n"), HasSubstr("never closed"));
  EXPECT_THAT(refusal("\x1f\x8b\x08"), HasSubstr("damaged or cut short"));
  EXPECT_THAT(refusal("PK\x03\x04", "rows.xlsx"), HasSubstr("office document"));
  EXPECT_THAT(refusal("a,b\n1,2\n", "rows.CSV"), HasSubstr("must name the columns"));
  EXPECT_THAT(refusal("words", "book.txt"), HasSubstr("has no tokenizer"));

  const auto refusal_for = [&](const std::filesystem::path& path) {
    options.sources = {path};
    return refusal_of([&] { Dataset::open(options, notify); });
  };
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(refusal_for(folder / "pipe"), HasSubstr("not a regular file"));
  EXPECT_THAT(refusal_for(folder / "absent"), HasSubstr("No such file"));
}

TEST_F(TokenRows, HaveLimitsOnNestingAndLength) {
  const auto nested = [](int depth) {
    return R"({"input_ids": [1, 2], "x": )" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  EXPECT_EQ(open(nested(data::kMaxNesting)).sequences(), 1);
  EXPECT_THAT(refusal(nested(data::kMaxNesting + 1)), HasSubstr(":1: the row is nested deeper than the limit of 128"));
  EXPECT_THAT(refusal(R"({"text": ")" + std::string(data::kMaxRowBytes, 'a')), HasSubstr("longer than the limit"));
}

TEST_F(TokenRows, CountWhatTruncationTakes) {
  options.seq_len = 3;
  const Dataset dataset = open(R"({"input_ids": [1, 2, 3]}
{"input_ids": [1, 2, 3, 4, 5]}
{"input_ids": [1, 2, 3, 4], "labels": [-100, -100, -100, 4]}
{"input_ids": [1, 2], "labels": [1, -100]}
{"input_ids": []})");
  EXPECT_THAT(ids_of(dataset), ElementsAre(Ids{1, 2, 3}, Ids{1, 2, 3}));
  EXPECT_THAT(notes, ElementsAre(AllOf(HasSubstr("2 of 5 rows truncated to 3 tokens, losing 3 tokens"),
                                       HasSubstr("rows.jsonl:2)")),
                                 AllOf(HasSubstr("3 of 5 rows dropped for having no target, 1 of them by truncation"),
                                       HasSubstr("rows.jsonl:3)"))));
}

TEST_F(TokenRows, RefuseAFileWithNoTargetLeft) {
  options.seq_len = 2;
  EXPECT_THAT(refusal(R"({"input_ids": [1, 2, 3], "labels": [-100, -100, 3]})"), HasSubstr("raise --seq-len"));
  EXPECT_THAT(refusal(R"({"input_ids": [1, 2], "labels": [3, -100]})"), HasSubstr("has a target"));
  options.causal = false;
  EXPECT_EQ(Dataset::open(options, notify).stats().targets, 1);
}

}  // namespace
}  // namespace spillway::test
