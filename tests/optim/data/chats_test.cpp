#include "optim/data/corpus.h"
#include "optim/data/preview.h"
#include "tests/optim/data/support.h"

namespace spillway::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

constexpr int32_t kStart = 0, kEnd = 1, kTurn = 2, kEndOfTurn = 3;

// Writes "role:content" and the end token for each turn.
const std::string kPlain =
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}</s>"
    "{% endfor %}{{ 'assistant:' if add_generation_prompt }}";

std::string turn(std::string_view role, std::string_view content, std::string_view more = "") {
  return fmt::format(R"({{"role": "{}", "content": "{}"{}}})", role, content, more);
}

std::string chat(const std::string& turns, std::string_view more = "") {
  return fmt::format("{{\"messages\": [{}]{}}}\n", turns, more);
}

const std::string kQuestion = turn("user", "q") + ",";
const std::string kExchange = kQuestion + turn("assistant", "a");
const std::string kCall = R"(, "tool_calls": [{"function": {"name": "f", "arguments": "{\"x\":1}"}}])";

class Chats : public TokenizerTest {
 protected:
  void use(const std::string& source) { write_file(options.chat_template = folder / "chat.jinja", source); }

  std::vector<std::string> shown(const std::string& source, const std::string& rows) {
    use(source);
    open(rows);
    return shown_rows();
  }

  ChatTokens chat_tokens() { return data::Corpus(options, notify).chat_tokens(options.model_folder); }
};

TEST_F(Chats, TargetOnlyTheAnswersWhereAHeaderIsAStopToken) {
  write_file(options.model_folder / "generation_config.json", R"({"eos_token_id": [1, 2, 3]})");
  EXPECT_THAT(shown("{% for m in messages %}{{ '<|turn|>' if m.role == 'assistant' else 'Q:' }}{{ m.content }}<|end|>"
                    "{% endfor %}{{ '<|turn|>' if add_generation_prompt else eos_token }}",
                    chat(kExchange + "," + kExchange)),
              ElementsAre("Q:q<|end|><|turn|>⟦a<|end|>⟧Q:q<|end|><|turn|>⟦a<|end|>⟧</s>"));
}

TEST_F(Chats, KeepTheLastReasoningThatATemplateCuts) {
  const std::string earlier = kQuestion + turn("assistant", "<think>old</think>a") + "," + kQuestion;
  EXPECT_THAT(
      shown("{% for m in messages %}{{ m.role }}:{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"
            "{{ 'assistant:<think>\\n' if add_generation_prompt }}",
            chat(earlier + turn("assistant", "<think>\\nnew</think> b")) +
                chat(kQuestion + turn("assistant", "b", R"(, "reasoning": "new")") + "," + turn("user", "bye"))),
      ElementsAre(R"(user:q</s>assistant:⟦a</s>⟧user:q</s>assistant:<think>\n⟦new</think> b</s>⟧)",
                  R"(user:q</s>assistant:<think>\n⟦new\n</think>\n\nb</s>⟧)"));
}

TEST_F(Chats, MoveReasoningToWhereTheTemplateExpectsIt) {
  EXPECT_THAT(shown("{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}<think>{{ m.thinking }}</think>"
                    "{% endif %}{{ m.content }}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}",
                    chat(kQuestion + turn("assistant", "<think>r</think>a"))),
              ElementsAre("user:q</s>assistant:⟦<think>r</think>a</s>⟧"));
}

TEST_F(Chats, AreGivenInTheFormThatTheTemplateKeepsOrRefusedByLine) {
  const std::string source =
      "{% for m in messages if m.role != 'developer' and (m.role != 'system' or loop_is_first(m)) %}{{ m.role }}:"
      "{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments }}{% else %}"
      "{{ m.content }}{% endif %}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}";
  const std::string first = "{% macro loop_is_first(m) %}{{ 'yes' if m == messages[0] }}{% endmacro %}";
  EXPECT_THAT(shown(first + source, chat(turn("developer", "d") + "," + kQuestion + turn("assistant", "", kCall))),
              ElementsAre(R"(system:d</s>user:q</s>assistant:⟦f{"x":1}</s>⟧)"));
  EXPECT_THAT(refusal(chat(kExchange) + chat(kQuestion + turn("assistant", "wait", kCall))),
              AllOf(HasSubstr("rows.jsonl:2: "), HasSubstr("leaves out the text beside a tool call, 'wait'")));
  // The text also stands elsewhere in the chat, so a search would find it.
  EXPECT_THAT(refusal(chat(kQuestion + turn("system", "q") + "," + turn("assistant", "a"))),
              HasSubstr("leaves out the system message 'q'"));
}

TEST_F(Chats, NeverTargetWhatIsMarkedAsContextOrBad) {
  std::string rows;
  for (const char* mark : {R"(, "loss": false)", R"(, "train": "false")", R"(, "weight": 0.0)"}) {
    rows += chat(turn("assistant", "no", mark) + "," + turn("assistant", "a", R"(, "loss": true)"));
  }
  rows += chat(kExchange, R"(, "label": false)") + chat(kExchange, R"(, "kto_tag": "FALSE")") +
          chat(kExchange, R"(, "chosen": "b", "rejected": "a")") +
          R"({"prompt": "q", "completion": "a", "label": false} {"text": "a", "label": 0})";
  const std::string context = "assistant:no</s>assistant:⟦a</s>⟧";
  EXPECT_THAT(shown(kPlain, rows), ElementsAre(context, context, context, "<s>⟦a</s>⟧"));
  EXPECT_THAT(refusal(chat(kExchange, R"(, "label": 0)")), HasSubstr("may mean that its answer is bad"));
}

TEST_F(Chats, WithAPictureAreRefused) {
  EXPECT_THAT(shown(kPlain, chat(kExchange, R"(, "images": [], "audio": null)")), testing::SizeIs(1));
  EXPECT_THAT(refusal(chat(kExchange, R"(, "images": ["a.jpg"])")), HasSubstr(":1: the row has `images` attached"));
  EXPECT_THAT(refusal(chat(R"({"role": "user", "content": [{"type": "image", "value": "a.jpg"}]})")),
              HasSubstr("a part of type 'image'"));
}

TEST_F(Chats, TakeToolsInEveryForm) {
  const std::string call = turn("tool_call", R"({\"name\": \"f\", \"arguments\": {\"x\": null}})") + ",";
  EXPECT_THAT(shown(kPlain, chat(R"({"role": "user", "content": [{"type": "text", "value": "q"}]},)" + call + call +
                                     turn("tool_response", "r") + "," + turn("assistant", "a"),
                                 R"(, "tools": "[{\"name\": \"f\", \"parameters\": {\"properties\": {\"x\": {}}}}]")")),
              ElementsAre(R"({"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {}}}}})"
                          R"(user:q</s>assistant:⟦f{"x": null}f{"x": null}</s>⟧tool:r</s>assistant:⟦a</s>⟧)"));
  options.sources = {fixture("data/tools.parquet")};
  EXPECT_THAT(shown_rows(), ElementsAre(AllOf(HasSubstr(R"(⟦f{"x": 1}</s>⟧)"), Not(HasSubstr("null"))),
                                        AllOf(HasSubstr(R"(⟦g{"y": 1}</s>⟧)"), Not(HasSubstr("null")))));
}

TEST_F(Chats, SeeTheDateThatTheyAreGiven) {
  for (const char* date : {"2024-02-29", "2031-07-01"}) {
    options.template_date = date;
    EXPECT_THAT(shown("{{ strftime_now('%F') }}" + kPlain, chat(kExchange)), ElementsAre(testing::StartsWith(date)));
  }
}

TEST_F(Chats, StopATemplateThatRunsAway) {
  for (const char* start : {"{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
                            "{{ 'a' * 10 ** 10 }}", "{{ 9 ** (9 ** 9) }}"}) {
    use(start + kPlain);
    EXPECT_THAT(refusal(chat(kExchange)), HasSubstr("and was stopped"));
  }
}

TEST_F(Chats, ShowTheirTokensAlsoFromTheCacheAndFromATokenFile) {
  use_template("reasoning");
  open(chat(kExchange) + R"({"text": "the lake"})");
  write_token_file(data::Corpus(options, notify), options, folder / "rows.tokens");
  const ScopedVariable python("SPILLWAY_PYTHON", (folder / "absent").c_str());
  for (const char* name : {"rows.jsonl", "rows.tokens"}) {
    options.sources = {folder / name};
    EXPECT_THAT(chat_tokens().ends_of_turn, ElementsAre(kEndOfTurn));
    EXPECT_THAT(chat_tokens().markup, ElementsAre(kStart, kTurn, kEndOfTurn));
  }
}

// As in gpt-oss, where stopping at the end of earlier turns would also stop at the end of the reasoning.
TEST_F(Chats, EndWhereTheirLastAnswerEnds) {
  use("{% for m in messages %}<|turn|>{{ m.content }}{{ '</s>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
      "{% endfor %}{{ '<|turn|>' if add_generation_prompt }}");
  open(chat(kExchange + "," + kExchange) + chat(kExchange + "," + turn("user", "bye")));
  EXPECT_THAT(chat_tokens().ends_of_turn, ElementsAre(kEnd));
}

// As in Gemma 4 and gpt-oss, where a model that did not stop after its call would make up the result.
TEST_F(Chats, AlsoEndWhereTheirToolCallsEnd) {
  use("{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}"
      "{{ '<|end|>' if m.tool_calls else '</s>' }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}");
  open(chat(kQuestion + turn("assistant", "", kCall) + "," + turn("tool", "r") + "," + turn("assistant", "a")));
  EXPECT_THAT(chat_tokens().ends_of_turn, ElementsAre(kEnd, kEndOfTurn));
}

class Pairs : public Chats {
 protected:
  Pairs() { options.pairs = true; }
};

TEST_F(Pairs, ComeInEveryShapeWithTargetsOnlyInTheLastAnswer) {
  const std::string history = kExchange + "," + turn("user", "r");
  const std::string good = turn("assistant", "good");
  const std::string bad = turn("assistant", "bad");
  const std::string shapes[] = {
      fmt::format(R"({{"prompt": [{}], "chosen": [{}], "rejected": [{}]}})", history, good, bad),
      fmt::format(R"({{"prompt": [{}], "chosen": "good", "rejected": "bad"}})", history),
      fmt::format(R"({{"chosen": [{0}, {1}], "rejected": [{0}, {2}]}})", history, good, bad),
      fmt::format(R"({{"prompt": "r", "chosen": [{0}, {1}], "rejected": [{0}, {2}]}})", history, good, bad),
      fmt::format(R"({{"prompt": [{0}], "chosen": [{0}, {1}], "rejected": [{0}, {2}]}})", history, good, bad),
      R"({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}, {"from": "human", "value": "r"}],
          "chosen": {"from": "gpt", "value": "good"}, "rejected": {"from": "gpt", "value": "bad"}})",
      R"({"history": [["q", "a"]], "instruction": "r", "input": "", "chosen": "good", "rejected": "bad"})"};
  std::string rows;
  std::vector<std::string> wanted;
  for (const std::string& shape : shapes) {
    rows += shape + "\n";
    for (const char* answer : {"good", "bad"}) {
      wanted.push_back(fmt::format("user:q</s>assistant:a</s>user:r</s>assistant:⟦{}</s>⟧", answer));
    }
  }
  rows += R"({"prompt": "the lake is", "chosen": " full", "rejected": " far"}
             {"chosen": "the lake is full", "rejected": "the lake is far"})";
  for (int i = 0; i < 2; ++i) wanted.insert(wanted.end(), {"<s>the lake is⟦ full</s>⟧", "<s>the lake is⟦ far</s>⟧"});
  EXPECT_EQ(shown(kPlain, rows), wanted);
}

TEST_F(Pairs, AndSingleAnswersAreNotTakenForEachOther) {
  use(kPlain);
  EXPECT_THAT(refusal(chat(kExchange)), HasSubstr("leave --loss dpo out"));
  options.pairs = false;
  for (const std::string& row : {chat(turn("user", "q"), R"(, "chosen": "a", "rejected": "b")"),
                                 std::string(R"({"prompt": "q", "chosen": "a", "rejected": "b"})"),
                                 std::string(R"({"chosen_ids": [1], "rejected_ids": [2]})")}) {
    EXPECT_THAT(
        refusal(row),
        HasSubstr("rows.jsonl:1: the row has a chosen and a rejected answer; train on such pairs with --loss dpo"));
  }
}

using TokenFileOfChats = Chats;

TEST_F(TokenFileOfChats, OutlivesItsTokenizersSpellingButNotAnotherTemplateOrTokenizer) {
  use(kPlain);
  const std::vector<Ids> rows = ids_of(open(chat(kExchange)));
  write_token_file(data::Corpus(options, notify), options, folder / "rows.tokens");
  options.sources = {folder / "rows.tokens"};
  std::string tokenizer = read_file(options.model_folder / "tokenizer.json");
  write_file(options.model_folder / "tokenizer.json", "\n" + tokenizer);
  notes.clear();
  EXPECT_EQ(ids_of(Dataset::open(options, notify)), rows);
  EXPECT_TRUE(notes.empty());
  use("x" + kPlain);
  EXPECT_THAT(refusal_of([&] { Dataset::open(options, notify); }), HasSubstr("another chat template"));
  std::swap(tokenizer[tokenizer.find("\"A\":") + 1], tokenizer[tokenizer.find("\"B\":") + 1]);
  write_file(options.model_folder / "tokenizer.json", tokenizer);
  EXPECT_THAT(refusal_of([&] { Dataset::open(options, notify); }), HasSubstr("made with another tokenizer"));
}

}  // namespace
}  // namespace spillway::test
