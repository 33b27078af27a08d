#include <nlohmann/json.hpp>
#include <sstream>

#include "optim/data/python.h"
#include "optim/data/shuffle.h"
#include "optim/data/tokenizer_pool.h"
#include "tests/optim/data/support.h"

namespace spillway::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr int32_t kStart = 0;
constexpr int32_t kEnd = 1;

nlohmann::json expected(const char* key) {
  return nlohmann::json::parse(read_file(fixture("data/expected.json")))[key];
}

class Tokenizing : public TokenizerTest {
 protected:
  // Checks the ids of one of the fixture's chats against apply_chat_template's, and returns it with its targets marked.
  std::string chat_through(const char* name, size_t number) {
    use_template(name);
    std::istringstream chats(read_file(fixture("data/chats.jsonl")));
    std::string chat;
    for (size_t i = 0; i <= number; ++i) std::getline(chats, chat);
    EXPECT_THAT(ids_of(open(chat)), ElementsAre(expected(name)[number].get<Ids>()));
    return shown_rows().at(0);
  }
};

std::vector<std::string> targets_in(const std::string& row) {
  std::vector<std::string> targets;
  for (size_t at = 0; (at = row.find("⟦", at)) != row.npos;) {
    at += std::string_view("⟦").size();
    targets.push_back(row.substr(at, row.find("⟧", at) - at));
  }
  return targets;
}

TEST_F(Tokenizing, FindsTurnsUnderATemplateThatDropsOldReasoning) {
  use_template("reasoning");
  EXPECT_EQ(ids_of(open(read_file(fixture("data/chats.jsonl")))), expected("reasoning").get<std::vector<Ids>>());
  const std::vector<std::string> rows = shown_rows();
  ASSERT_EQ(rows.size(), 3u);
  EXPECT_EQ(rows[0], R"(<s><|turn|>system\nBe brief.<|end|>\n<|turn|>user\nSay yes<|end|>\n<|turn|>assistant\n)"
                     R"(⟦yes<|end|>⟧\n<|turn|>user\nyes<|end|>\n<|turn|>assistant\n⟦é 水<|end|>⟧\n)");
  EXPECT_THAT(targets_in(rows[1]), ElementsAre("2<|end|>", "<think>new</think>4<|end|>"));
  EXPECT_THAT(targets_in(rows[2]), ElementsAre(R"(depth{"of": "lake"}<|end|>)", "9 m<|end|>", "Sure<|end|>"));
}

TEST_F(Tokenizing, FindsTurnsUnderATemplateThatMovesTheSystemPrompt) {
  EXPECT_EQ(chat_through("moving_system", 2),
            R"(<s>[T]depth[Q]How deep?[A]⟦depth{"of": "lake"}</s>⟧[R]9[/R]⟦9 m</s>⟧[Q]Thanks[A]⟦Sure</s>⟧)");
  const std::string chats = read_file(fixture("data/chats.jsonl"));
  EXPECT_THAT(refusal(chats), HasSubstr("rows.jsonl:2: the model's chat template leaves out the reasoning 'new'"));
  open(chats.substr(0, chats.find('\n')));
  EXPECT_THAT(shown_rows(), ElementsAre("<s>[Q]Say yes[A]⟦yes</s>⟧[Q]Be brief. yes[A]⟦é 水</s>⟧"));
}

TEST_F(Tokenizing, FollowsGenerationMarksToTheEndOfTheTurn) {
  EXPECT_THAT(targets_in(chat_through("marked", 2)),
              ElementsAre(R"(depth{"of": "lake"}<|end|>)", "9 m<|end|>", "Sure<|end|>"));
}

TEST_F(Tokenizing, TakesEveryShapeOfRow) {
  use_template("moving_system");
  const Dataset dataset = open(R"(
{"text": "a\u001b[2J ⟦b", "messages": null}
{"text": "<s>once</s>"}
{"text": ""}
{"text": null}
{"prompt": "the lake is ", "completion": "full"}
{"prompt": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}, {"role": "user", "content": "r"}],
 "completion": [{"role": "assistant", "content": "b"}]}
{"instruction": "Add", "input": "1, 2", "output": 3, "text": "unused"}
{"conversations": [{"from": "human", "value": "q"},
  {"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"x\": 1}}"},
  {"from": "observation", "value": "r"}, {"from": "gpt", "value": "a"}]}
{"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}]},
  {"role": "assistant", "content": "bad", "weight": 0, "tool_calls": null}, {"role": "user", "content": "r"},
  {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": "{\"x\":1}"}}]}]}
{"messages": [{"role": "user", "content": "unanswered"}]})");
  EXPECT_EQ(dataset.stats().dropped_rows, 3);
  EXPECT_THAT(shown_rows(),
              ElementsAre(R"(<s>⟦a\u001b[2J \u27e6b</s>⟧)", "<s>⟦once</s>⟧", "<s>the lake is⟦ full</s>⟧",
                          "<s>[Q]q[A]a</s>[Q]r[A]⟦b</s>⟧", R"(<s>[Q]Add\n\n1, 2[A]⟦3</s>⟧)",
                          R"(<s>[Q]q[A]⟦f{"x": 1}</s>⟧[R]r[/R]⟦a</s>⟧)", R"(<s>[Q]q[A]bad</s>[Q]r[A]⟦f{"x": 1}</s>⟧)"));
}

TEST_F(Tokenizing, WithoutATemplateTakesAlpacaAndRefusesChats) {
  open(R"({"instruction": "Add", "input": "", "output": "3"})");
  EXPECT_THAT(shown_rows(), ElementsAre(R"(<s>### Instruction:\nAdd\n\n### Response:\n⟦3</s>⟧)"));
  EXPECT_THAT(refusal("{\"text\": \"a\"}\n\n" + read_file(fixture("data/chats.jsonl"))),
              HasSubstr("rows.jsonl:3: the row is a chat, but the model"));
}

TEST_F(Tokenizing, NamesTheLineOfABadRow) {
  write_file(options.model_folder / "chat_template.jinja",
             "{% for m in messages %}{{ raise_exception('no system') if m.role == 'system' }}{{ m.content[:5] }}</s>"
             "{% endfor %}");
  const std::pair<std::string, std::string> cases[] = {
      {R"({"text": ["a"]})", "text is ['a'], but must be a string"},
      {R"({"prompt": "a"})", "the row has no completion"},
      {R"({"instruction": "a"})", "the row has no output"},
      {R"({"messages": "a"})", "messages is 'a', but must be a list"},
      {R"({"messages": [{"role": "asistant", "content": "a"}]})", "messages[0] has the role 'asistant'"},
      {R"({"messages": [{"role": "user", "contents": "a"}]})", "messages[0] has no content"},
      {R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})", "messages[0].content has a part"},
      {R"({"messages": [{"role": "system", "content": "a"}]})", "the model's chat template rejects this chat: no sys"},
      {R"({"messages": [{"role": "assistant", "tool_calls": [{"name": "f"}]}]})",
       "the model's chat template leaves out the tool call"},
      {R"({"instruction": "a", "output": "too long for this template"})", "the model's chat template leaves out the"}};
  data::Python python(options, notify);  // One process for all, to save time.
  for (const auto& [row, message] : cases) {
    python.send("rows", {"rows.jsonl", "[[7," + row + "]]"});
    EXPECT_THAT(refusal_of([&] { python.receive(); }), HasSubstr("rows.jsonl:7: " + message));
  }
}

TEST_F(Tokenizing, GivesALongTextFileTheIdsOfTheWholeText) {
  // Two paragraphs give the ids of a first and a last one. Every one but the last is tokenized like the first.
  const Ids two = expected("text");
  const std::string words = expected("words");
  const auto second = std::find(two.begin() + 2, two.end(), two[1]);
  ASSERT_NE(second, two.end());
  std::string text = "\xef\xbb\xbf" + words;
  Ids whole = {kStart};
  while (std::ssize(text) < 9 * data::kRequestBytes) {  // Enough for two processes.
    text += words.substr(0, words.size() - 2) + "\r\n\r\n";
    whole.insert(whole.end(), two.begin() + 1, second);
  }
  whole.insert(whole.end(), second, two.end());
  whole.push_back(kEnd);

  Ids joined = {kStart};
  for (const Ids& row : ids_of(open(text, "book.txt"))) joined.insert(joined.end(), row.begin() + 1, row.end());
  EXPECT_TRUE(joined == whole);
}

TEST_F(Tokenizing, LosesNothingOfATextWithNowhereToCut) {
  const std::string text = "b" + std::string(data::kRequestBytes, 'a') + "水" + std::string(data::kRequestBytes, 'a');
  options.seq_len = 1 << 20;
  open(text, "book.txt");
  EXPECT_TRUE(shown_rows() == std::vector{"<s>⟦" + text + "</s>⟧"});
}

TEST_F(Tokenizing, GivesALongRowTheIdsOfTheWholeText) {
  // The row is tokenized in windows. The file is too, but in other ones and by other code.
  std::string text;
  for (uint64_t i = 0; text.size() < 300'000; ++i) {
    constexpr const char* kPieces[] = {" the", " spillway", "水", "  ", "<|end|>", "aaaaaaaaa", "😀", " river"};
    text += kPieces[data::random_bits(0, i) % std::size(kPieces)];
  }
  options.seq_len = 1 << 20;
  const Ids whole = ids_of(open(text + " a", "book.txt")).at(0);
  const Dataset row = open(nlohmann::json{{"prompt", text}, {"completion", " a"}}.dump());
  EXPECT_TRUE(ids_of(row).at(0) == whole);
  EXPECT_EQ(row.stats().targets, 3);
}

TEST_F(Tokenizing, FollowsTheTokenizersFileWhateverClassIsNamed) {
  const std::string row = R"({"text": "the lake\n\n12 is full"})";
  const std::vector<Ids> rows = ids_of(open(row));
  write_file(options.model_folder / "tokenizer_config.json",
             R"({"tokenizer_class": "LlamaTokenizerFast", "eos_token": "</s>"})");
  std::filesystem::copy(fixture("data/tekken.json"), options.model_folder);
  EXPECT_EQ(ids_of(open(row)), rows);
}

TEST_F(Tokenizing, ConvertsSentencePieceAndTekken) {
  std::filesystem::remove(options.model_folder / "tokenizer.json");
  write_file(options.model_folder / "tokenizer_config.json",
             R"({"tokenizer_class": "LlamaTokenizer", "add_bos_token": true})");
  std::filesystem::copy(fixture("data/tekken.json"), options.model_folder);
  EXPECT_THAT(ids_of(open("the", "book.txt")), ElementsAre(Ids{1, 261, 2}));
  std::filesystem::remove(options.model_folder / "tekken.json");
  std::filesystem::copy(fixture("data/tokenizer.model"), options.model_folder);
  Ids ids = expected("sentencepiece");
  ids.insert(ids.begin(), 1);
  ids.push_back(2);
  EXPECT_THAT(ids_of(open(expected("words").get<std::string>(), "book.txt")), ElementsAre(ids));
}

TEST_F(Tokenizing, NeverRunsCodeFromTheModelFolder) {
  const std::string code = "open(r'" + (folder / "ran").string() + "', 'w')\n";
  for (const char* name : {"custom.py", "json.py"}) write_file(options.model_folder / name, code);
  write_file(options.model_folder / "tokenizer_config.json",
             R"({"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", null]}})");
  const std::filesystem::path before = std::filesystem::current_path();
  std::filesystem::current_path(options.model_folder);
  std::filesystem::rename("tokenizer.json", "vocab.json");
  EXPECT_THAT(refusal("words", "book.txt"), HasSubstr("never run"));
  std::filesystem::current_path(before);
  EXPECT_FALSE(std::filesystem::exists(folder / "ran"));
}

}  // namespace
}  // namespace spillway::test
