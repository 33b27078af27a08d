#include <algorithm>

#include "optim/data/corpus.h"
#include "optim/data/preview.h"
#include "optim/run/run_data.h"
#include "tests/optim/data/support.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;

std::string row_of(int id) { return fmt::format("{{\"input_ids\": [{0}, {0}]}}\n", id); }

template <class Base>
class Sourced : public Base {
 protected:
  Dataset open_all(std::vector<std::string> sources) {
    this->options.sources = std::move(sources);
    return Dataset::open(this->options, this->notify);
  }

  // The first id of each row.
  Ids order_of(std::vector<std::string> sources) {
    Ids order;
    for (const Ids& row : ids_of(open_all(std::move(sources)))) order.push_back(row[0]);
    return order;
  }

  std::string path(std::string_view name) { return this->folder / name; }
};

using Sources = Sourced<DataTest>;

TEST_F(Sources, FollowInOrderAndComeAsOftenAsTheirWeights) {
  write_file(path("a.jsonl"), row_of(1) + row_of(2));
  write_file(path("b,weight=3"), row_of(3));
  EXPECT_THAT(order_of({path("b,weight=3"), path("a.jsonl")}), ElementsAre(3, 1, 2));
  EXPECT_THAT(order_of({path("a.jsonl,weight=2"), path("b,weight=3,weight=0.1")}), ElementsAre(1, 2, 1, 2, 3));
  write_file(path("many.jsonl"), numbered_rows(std::vector(100, 2)));
  const Ids order = order_of({path("many.jsonl,weight=1.25")});
  ASSERT_EQ(order.size(), 125u);
  EXPECT_TRUE(std::ranges::is_sorted(order.begin() + 100, order.end()));
  EXPECT_GT(order.back(), 50);
  write_token_file(data::Corpus(options, notify), options, path("mixed.tokens"));
  EXPECT_EQ(order_of({path("mixed.tokens")}), order);

  for (const auto& [choice, message] : {std::pair(",weight=0", "the weight of"),
                                        {",wieght=2", "Did you mean weight"},
                                        {",split=test", "has no split"},
                                        {",weight=1,weight=2", "one value"}}) {
    EXPECT_THAT(refusal_of([&] { open_all({path("a.jsonl") + choice}); }), HasSubstr(message));
  }
}

TEST_F(Sources, ThatAreMistypedAreNotSentToTheHub) {
  const ScopedVariable python("SPILLWAY_PYTHON", path("absent").c_str());
  for (const char* name : {"absent", "absent/rows.jsonl", "./absent/shards"}) {
    EXPECT_THAT(refusal_of([&] { open_all({name}); }), HasSubstr("No such file"));
  }
}

TEST_F(Sources, SetTheLengthAndKeepTheTokensOfAStep) {
  const auto chosen = [&](const std::vector<int>& lengths, int64_t limit, Settings settings = {}) {
    open(numbered_rows(lengths));
    fill_in_lengths(settings, {.max_positions = limit}, data::Corpus(options, notify).longest_row_within(limit));
    return std::pair(*settings.seq_len, int64_t{*settings.batch});
  };
  EXPECT_THAT(chosen({5}, 8192), testing::Pair(2048, 16));
  EXPECT_THAT(chosen({5}, 100), testing::Pair(100, 16));
  EXPECT_THAT(chosen({5, 3000, 9000}, 8192), testing::Pair(3072, 11));
  EXPECT_THAT(chosen({4000}, 4000), testing::Pair(4000, 8));
  EXPECT_THAT(chosen({4000}, 8192, {.batch = 3}), testing::Pair(4096, 3));
  EXPECT_THAT(chosen({4000}, 8192, {.seq_len = 64}), testing::Pair(64, 16));
}

TEST_F(Sources, HoldOutEveryCopyOfARow) {
  write_file(path("a.jsonl"), numbered_rows(std::vector(20, 2)));
  Dataset training = open_all({path("a.jsonl"), path("a.jsonl,weight=2")});
  const std::vector<Ids> held = ids_of(training.hold_out(0.1, 0));
  EXPECT_EQ(held.size(), 6u);
  EXPECT_EQ(training.stats().rows, 54);
  for (const Ids& row : held) EXPECT_THAT(ids_of(training), testing::Not(Contains(row)));
  EXPECT_THAT(refusal_of([&] { open(row_of(1) + row_of(1)).hold_out(0.5, 0); }), HasSubstr("and copies of it"));
}

TEST_F(Sources, OfPairsGiveOnePairASequence) {
  options = {.vocabulary = 100, .seq_len = 4, .pairs = true};
  std::string rows = R"({"prompt_ids": [1, 1, 1], "chosen_ids": [2], "rejected_ids": []}
                        {"prompt_ids": [0, 1], "chosen_ids": [2, 3, 4], "rejected_ids": [5]})";
  for (int i = 1; i < 10; ++i)
    rows += fmt::format(R"({{"prompt_ids": [{}], "chosen_ids": [2], "rejected_ids": [5]}})", i);
  Dataset pairs = open(rows);
  EXPECT_EQ(pairs.describe(), "10 pairs, 43 tokens, 21 targets, each side within 4; 1 pair truncated; 1 pair dropped");
  EXPECT_EQ(pairs.longest_sequence(), 7);
  EXPECT_EQ(pairs.longest_row(), 4);
  EXPECT_THAT(pairs.pair(0)[0].labels, ElementsAre(-100, -100, 2, 3));
  EXPECT_THAT(pairs.pair(0)[1].ids, ElementsAre(0, 1, 5));

  const Dataset held = pairs.hold_out(0.3, 0);
  EXPECT_EQ(held.sequences(), 3);
  Ids prompts;
  for (const Dataset* share : {static_cast<const Dataset*>(&pairs), &held}) {
    for (const Sequence& pair : share->batch(1, 0, 10)) {
      ASSERT_EQ(pair.size(), 2u);
      EXPECT_EQ(pair[0].ids[0], pair[1].ids[0]);
      EXPECT_EQ(pair[1].ids.back(), 5);
      prompts.push_back(pair[0].ids[0]);
    }
  }
  EXPECT_THAT(prompts, testing::UnorderedElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8, 9));

  write_token_file(data::Corpus(options, notify), options, path("pairs.tokens"));
  EXPECT_EQ(open_all({path("pairs.tokens")}).sequences(), 10);
  options.pairs = false;
  EXPECT_THAT(refusal_of([&] { open_all({path("pairs.tokens")}); }), HasSubstr("with --loss dpo"));
}

using Files = Sourced<TokenizerTest>;

TEST_F(Files, GiveTheSameRowsInEveryFormat) {
  const std::string clean = open_all({fixture("data/rows.jsonl")}).fingerprint();
  for (const fs::path& file : fs::directory_iterator(fixture("data/formats"))) {
    EXPECT_EQ(open_all({file}).fingerprint(), clean) << file;
    if (fs::is_directory(file)) continue;
    const std::string bytes = read_file(file);
    EXPECT_THAT(refusal(bytes.substr(0, bytes.size() - 6), file.filename().string()), HasSubstr("cut short")) << file;
  }
  EXPECT_EQ(open("input_ids,labels\n\"[1,2,3]\",\n\"[4,5,6,7]\",\"[-100,-100,6,7]\"", "rows.csv").fingerprint(), clean);
}

TEST_F(Files, AreReadAsSpreadsheetsSaveThem) {
  const std::string clean =
      open(R"({"prompt": "a, \"b\";\nc", "completion": "007"} {"prompt": "NA", "completion": " 1.50"})").fingerprint();
  const std::string first = "\"a, \"\"b\"\";\nc\"";
  const std::string tables[] = {
      "prompt,completion\n" + first + ",007\nNA, 1.50\n",
      "\xef\xbb\xbfPROMPT;Completion ;\r\n\"a, \"\"b\"\";\r\nc\";007;\r\n\r\n;;\r\nNA; 1.50;",
      "sep=|\nMy rows\n\nid|completion|prompt\n1|007|" + first + "\nid|completion|prompt\n2| 1.50|NA\n",
      "prompt\tcompletion\n" + first + "\t007\nNA\t 1.50\n", "prompt, completion\n" + first + ", 007\nNA, \" 1.50\"\n"};
  for (const std::string& table : tables) EXPECT_EQ(open(table, "rows.CSV").fingerprint(), clean) << table;
  open("Text\none, two; three\n", "rows.csv");
  EXPECT_THAT(shown_rows(), ElementsAre("<s>⟦one, two; three</s>⟧"));

  for (const auto& [row, message] : {std::pair("a,b,c", "more cells"),
                                     {"\"a\"b,c", "cannot be read"},
                                     {"a,", "has no completion"},
                                     {"caf\xe9,a", "0xe9 is not UTF-8"}}) {
    EXPECT_THAT(refusal(tables[0] + row, "rows.csv"), AllOf(HasSubstr("rows.csv:5: "), HasSubstr(message)));
  }
}

TEST_F(Files, InAFolderAreItsShardsInOrder) {
  write_file(path("shards/part-10.jsonl"), row_of(10));
  write_file(path("shards/part-2.csv"), "text\nthe lake\n");
  write_file(path("shards/part-3.jsonl"), "");
  write_file(path("shards/README.md"), "About these rows.");
  write_file(path("shards/.hidden.jsonl"), row_of(7));
  EXPECT_THAT(order_of({path("shards")}), ElementsAre(0, 10));
  EXPECT_THAT(notes, testing::Not(Contains(HasSubstr("warning"))));
  write_file(path("shards/part-3.jsonl"), row_of(1) + row_of(300));
  EXPECT_THAT(refusal_of([&] { open_all({path("shards")}); }), HasSubstr("part-3.jsonl:2: the token id 300"));
}

TEST_F(Files, OfAnotherSplitAreLeftOut) {
  write_file(path("set/train.jsonl"), row_of(1));
  write_file(path("set/test.jsonl"), row_of(2));
  EXPECT_THAT(order_of({path("set")}), ElementsAre(1));
  options.for_evaluation = true;
  EXPECT_THAT(order_of({path("set")}), ElementsAre(2));
}

TEST_F(Files, OfAHubDataSetComeFromItsCacheWhenOffline) {
  const ScopedVariable offline("HF_HUB_OFFLINE", "1");
  const ScopedVariable home("HF_HOME", path("home").c_str());
  const ScopedVariable hub_cache("HF_HUB_CACHE", path("hub").c_str());
  const std::string commit(40, 'a');
  const fs::path snapshot = folder / "hub/datasets--owner--rows/snapshots" / commit;
  write_file(path("hub/datasets--owner--rows/refs/main"), commit);
  write_file(snapshot / "README.md",
             "---\nconfigs:\n- config_name: en\n  data_files:\n  - split: sft\n    path: en/sft-*\n"
             "  - split: gen\n    path: en/gen-*\n---\n");
  write_file(snapshot / "en/sft-00000-of-00002.jsonl", row_of(1));
  write_file(snapshot / "en/sft-00001-of-00002.jsonl", row_of(2));
  write_file(snapshot / "en/gen-00000-of-00002.jsonl", row_of(3));
  EXPECT_THAT(order_of({"owner/rows,config=en,split=sft,weight=2"}), ElementsAre(1, 2, 1, 2));
  EXPECT_THAT(refusal_of([&] { open_all({"owner/rows,split=gen"}); }), HasSubstr("only some shards"));
}

}  // namespace
}  // namespace spillway::test
