"""The targets under templates that have the traits of each family's. Each template says whose."""

import json
import shutil
from itertools import groupby
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from spillway_python.errors import Refusal
from spillway_python.rows import Kind, RowEncoder, ends_of_targets
from spillway_python.serve import Service

DATA = Path(__file__).resolve().parents[1] / "fixtures/data"
TOKENS = [
    "<turn>",
    "<end>",
    "<call>",
    "<result>",
    "</result>",
    "</results>",
    "<user>",
    "<model>",
    "<channel>",
    "<body>",
]
# As Phi: the header takes in the white space after it, and a finished chat gets the end token besides.
SPACED = (
    "{% for m in messages %}{{ '<spaced>' if m.role == 'assistant' else '<user>' }} {{ m.content }}<end>{% endfor %}"
    "{{ '<spaced> ' if add_generation_prompt else eos_token }}"
)
# As Granite: the end token ends every turn, and a result comes as the user's.
ROLES = (
    "{% for m in messages %}<turn>{{ 'user' if m.role == 'tool' else m.role }}<body>{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}{% endfor %}</s> {% endfor %}"
    "{{ '<turn>assistant<body>' if add_generation_prompt }}"
)


def user(content):
    return {"role": "user", "content": content}


def system(content):
    return {"role": "system", "content": content}


def answer(content, thought=None, **more):
    keys = ("reasoning_content", "thinking", "reasoning") if thought else ()
    return {"role": "assistant", "content": content, **dict.fromkeys(keys, thought), **more}


def call(name, thought=None, content="", **more):
    calls = [{"type": "function", "function": {"name": name, "arguments": {"x": 1}}}]
    return answer(content, thought, tool_calls=calls, **more)


def result(content):
    return {"role": "tool", "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


TWO_TURNS = [user("q"), answer("a"), user("r"), answer("b")]
TWO_THOUGHTS = [user("q"), answer("a", "t"), user("r"), answer("b", "u")]
ROUNDS = [user("q"), call("f"), result("1"), call("g"), result("2"), answer("a")]
ROUNDS_WITH_THOUGHTS = [user("q"), call("f", "t"), result("1"), call("g", "u"), result("2"), answer("a", "v")]


class Model:
    def __init__(self, folder, template):
        self.folder = shutil.copytree(DATA / "model", folder)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.add_special_tokens([*TOKENS, AddedToken("<spaced>", rstrip=True)])
        self.tokenizer.save(str(folder / "tokenizer.json"))
        source = template if "{" in template else (DATA / f"templates/{template}.jinja").read_text()
        (folder / "chat_template.jinja").write_text(source)

    def encoded(self, messages, **options):
        row = {"messages": messages, "chat_template_kwargs": options}
        return RowEncoder(self.folder, date="2031-07-01").encode(row)

    def marked(self, messages, **options):
        ids, labels, kind = self.encoded(messages, **options)
        assert Kind.ENDS_TURN in kind
        shown = ""
        for is_target, run in groupby(zip(ids, labels, strict=True), lambda pair: pair[1] >= 0):
            text = self.tokenizer.decode([token for token, _ in run], skip_special_tokens=False)
            shown += f"⟦{text}⟧" if is_target else text
        return shown

    def shown(self, messages, **options):
        """Also checks that the ids are those of transformers."""
        theirs = PreTrainedTokenizerFast.from_pretrained(self.folder)
        wanted = theirs.apply_chat_template(messages, return_dict=False, **options)
        assert list(self.encoded(messages, **options).ids) == wanted
        return self.marked(messages, **options)

    def ends(self, messages):
        """What the model learns to end each turn with, and whether the export is told of all of them."""
        _, labels, kind = self.encoded(messages)
        return [self.tokenizer.id_to_token(labels[i]) for i in ends_of_targets(labels)], Kind.OTHER_STOPS in kind


@pytest.fixture
def model(tmp_path):
    return lambda template: Model(tmp_path / f"model{len(list(tmp_path.iterdir()))}", template)


def test_a_thought_that_the_prompt_opens(model):
    qwen = model("prefilled_thought")
    earlier = "<turn>user:q<end><turn>assistant:⟦a<end>⟧<turn>user:r<end><turn>assistant:<think>\n"
    assert qwen.shown(TWO_THOUGHTS) == earlier + "⟦u\n</think>\n\nb<end>⟧"
    assert qwen.shown(TWO_TURNS, enable_thinking=False) == earlier + "\n</think>\n\n⟦b<end>⟧"
    assert "<think>\n⟦t\n</think>\n\na<end>⟧" in qwen.shown(TWO_THOUGHTS, keep_thoughts=True)
    assert qwen.shown([user(parts("q ", "r")), *ROUNDS_WITH_THOUGHTS[1:]]) == (
        "<turn>user:q r<end><turn>assistant:<think>\n⟦t\n</think>\n\n<call=f><x>1<end>⟧"
        "<turn>user:1<end><turn>assistant:<think>\n⟦u\n</think>\n\n<call=g><x>1<end>⟧"
        "<turn>user:2<end><turn>assistant:<think>\n⟦v\n</think>\n\na<end>⟧"
    )


def test_a_system_prompt_within_the_first_question_and_trimmed_parts(model):
    gemma = model("folded_system")
    assert gemma.shown(
        [system("s"), user(" q "), answer(" a\n"), user(parts("r ", "s")), answer(parts("b ", "c"))]
    ) == ("<s><turn>user:s|q<end> <turn>model:⟦a<end>⟧ <turn>user:rs<end> <turn>model:⟦bc<end>⟧ ")
    with pytest.raises(Refusal, match="roles must take turns"):
        gemma.encoded(ROUNDS)


def test_results_within_the_models_turn_are_no_targets(model):
    gemma = model("results_within")
    start = "<turn>user:q<end><turn>model:"
    assert gemma.shown(ROUNDS) == start + "⟦<call>f<result>⟧1</result>⟦<call>g<result>⟧2</result>⟦a<end>⟧"
    assert gemma.ends(ROUNDS) == (["<result>", "<result>", "<end>"], True)
    assert gemma.ends(TWO_TURNS) == (["<end>", "<end>"], False)
    whole = call("f", content="a", tool_responses=[{"name": "f", "response": {"k": 1, "l": 2}}])
    assert gemma.shown([user("q"), whole]) == start + "⟦<call>f<result>⟧k+l</result>⟦a<end>⟧"
    assert (
        model(ROLES)
        .marked([user("q"), whole])
        .endswith('⟦<call>f</s>⟧ <turn>user<body>{"k": 1, "l": 2}</s> <turn>assistant<body>⟦a</s>⟧ ')
    )


def test_text_that_is_written_after_the_results_of_its_call(model):
    gemma = model("results_within")
    chat = [user("q"), call("f", content="a"), result("1"), call("g", content="no", weight=0), result("2"), answer("a")]
    start = "<turn>user:q<end><turn>model:⟦<call>f<result>⟧1</result>"
    assert gemma.shown(chat) == start + "⟦a⟧<call>g<result>2</result>no⟦a<end>⟧"
    assert gemma.shown(chat, early=True) == start + "⟦a⟧<end><call>g<result>2</result>no<end>⟦a<end>⟧"
    assert gemma.shown(chat[:3]) == start + "⟦a<end>⟧"


def test_a_thought_channel(model):
    gemma = model("results_within")
    opening = "<|channel>thought\n"
    assert gemma.shown(ROUNDS_WITH_THOUGHTS * 2, enable_thinking=True) == (
        "<turn>user:q<end><turn>model:⟦<call>f<result>⟧1</result>⟦<call>g<result>⟧2</result>⟦a<end>⟧"
        f"<turn>user:q<end><turn>model:⟦{opening}t\n<channel|><call>f<result>⟧1</result>"
        f"{opening}⟦u\n<channel|><call>g<result>⟧2</result>{opening}⟦v\n<channel|>a<end>⟧"
    )
    wanted = f"<turn>user:q<end><turn>model:⟦{opening}t\n<channel|>a<end>⟧"
    for turn in (answer("a", "t"), answer("<think>t</think>a"), answer(f"{opening}t\n<channel|>a")):
        for early in (False, True):
            assert gemma.marked([user("q"), turn], enable_thinking=True, early=early) == wanted
    with pytest.raises(Refusal, match="enable_thinking"):
        gemma.encoded(TWO_THOUGHTS, early=True)


def test_channels(model):
    oss = model("channels")
    assert oss.shown(TWO_THOUGHTS) == (
        "<turn>user<body>q<end><turn>assistant⟦<channel>final<body>a<end>⟧<turn>user<body>r<end>"
        "<turn>assistant⟦<channel>analysis<body>u<end><turn>assistant<channel>final<body>b</s>⟧"
    )
    assert oss.marked(TWO_TURNS, dated=True).startswith("<turn>system<body>2031<end>")
    # The model sees the thoughts of its calls until it has answered, though the finished chat lacks them.
    assert oss.marked([user("q"), call("f", "t"), result("1"), answer("a", "u")]) == (
        "<turn>user<body>q<end><turn>assistant⟦<channel>analysis<body>t<end><turn>assistant to=f<channel>commentary"
        '<body><call>⟧<turn>tool<body>"1"<end><turn>assistant⟦<channel>analysis<body>u<end>'
        "<turn>assistant<channel>final<body>a</s>⟧"
    )
    assert oss.shown([user("q"), call("f", content="t"), result({"k": 1}), answer("a"), *TWO_TURNS[2:]]).startswith(
        '<turn>user<body>q<end><turn>assistant⟦ to=f<channel>commentary<body><call>⟧<turn>tool<body>{"k": 1}<end>'
    )


def test_every_answer_teaches_a_token_that_stops(model):
    oss = model("channels")
    assert oss.ends(TWO_THOUGHTS) == (["</s>", "</s>"], False)
    assert oss.ends(ROUNDS + TWO_TURNS[2:]) == (["<call>", "<call>", "</s>", "</s>"], True)


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_an_earlier_end_that_stops_generation_stays_the_target(model, name):
    olmo = model("own_last_token")
    stops = {"eos_token_id": [olmo.tokenizer.token_to_id("<end>")]}
    (olmo.folder / name).write_text(json.dumps({"text_config": stops} if name == "config.json" else stops))
    assert olmo.ends(TWO_TURNS) == (["<end>", "</s>"], True)


def test_reasoning_as_a_part(model):
    mistral = model("thinking_parts")

    def thinking(thought, text):
        return [{"type": "thinking", "thinking": thought}, *parts(text)]

    wanted = "<s>[system]Be kind.[/system][user]q[/user]⟦[THINK]t[/THINK]a</s>⟧[user]r[/user]⟦b</s>⟧"
    assert mistral.shown([user("q"), answer(thinking("t", "a")), *TWO_TURNS[2:]]) == wanted
    for turn in (answer("a", "t"), answer("<think>\nt\n</think>\n\na"), answer("[THINK]t[/THINK]a")):
        assert mistral.marked([user("q"), turn, *TWO_TURNS[2:]]) == wanted
    assert mistral.shown([system(parts("So: ") + thinking("this ", "that")), *ROUNDS]) == (
        "<s>[system]So: [THINK]this [/THINK]that[/system][user]q[/user]"
        "⟦<call>f</s>⟧[tool]1[/tool]⟦<call>g</s>⟧[tool]2[/tool]⟦a</s>⟧"
    )


def test_a_header_that_takes_in_white_space_is_no_target(model):
    assert model(SPACED).shown([user("q"), answer("\n a")] * 2) == "<user> q<end><spaced>⟦a<end>⟧" * 2 + "</s>"


def test_reasoning_that_only_the_prompt_names_and_calls_as_text(model):
    olmo = model("own_last_token")
    assert olmo.marked(TWO_THOUGHTS) == (
        "<turn>user:q<end><turn>assistant:<think>⟦\nt\n</think>\n\na<end>⟧"
        "<turn>user:r<end><turn>assistant:<think>⟦\nu\n</think>\n\nb</s>⟧"
    )
    chat = [user("q"), answer(None, function_calls="f(x=1)"), {"role": "environment", "content": "1"}, answer("a")]
    assert olmo.shown(chat) == (
        "<turn>user:q<end><turn>assistant:⟦<call>f(x=1)<end>⟧<turn>environment:1<end><turn>assistant:⟦a</s>⟧"
    )
    with pytest.raises(Refusal, match=r"leaves out the tool call 'f\(x=1\)'"):
        model(ROLES).encoded(chat)


def test_reasoning_that_the_system_prompt_switches(model):
    smol = model("switched_thought")
    assert smol.marked(TWO_THOUGHTS) == (
        "<turn>user:q<end> <turn>assistant:⟦<think>\nt\n</think>\n\na<end>⟧ "
        "<turn>user:r<end> <turn>assistant:⟦<think>\nu\n</think>\n\nb<end>⟧ "
    )
    assert smol.shown([system("s/no_think"), *TWO_TURNS]).endswith("<turn>assistant:<think></think>⟦b<end>⟧ ")
    with pytest.raises(Refusal, match="prompt rules that out"):
        smol.encoded([system("s/no_think"), *TWO_THOUGHTS])
    with pytest.raises(Refusal, match="leaves out the tool call 'f'"):
        smol.encoded(ROUNDS)


def test_an_end_token_after_every_turn(model):
    assert model(ROLES).shown([system("s"), *ROUNDS[:3], answer("a")]) == (
        "<turn>system<body>s</s> <turn>user<body>q</s> <turn>assistant<body>⟦<call>f</s>⟧ "
        "<turn>user<body>1</s> <turn>assistant<body>⟦a</s>⟧ "
    )


@pytest.mark.parametrize("open_call", [False, True])
def test_rounds_of_calls_under_a_template_made_for_one(model, open_call):
    assert model("one_round").shown(ROUNDS * 2, open_call=open_call) == (
        f"<user>q<model>⟦<call>f{'' if open_call else '</s>'}⟧<result>1</result>⟦<call>g</s>⟧<result>2</result>"
        "</results>⟦a</s>⟧<user>q⟦<call>f</s>⟧<result>1</result>⟦<call>g</s>⟧<result>2</result></results>⟦a</s>⟧"
    )


def test_a_processors_template_that_takes_only_parts(model):
    seeing = model(
        "{% for m in messages %}<turn>{{ m.role }}:{% for part in m.content if part.type == 'text' %}{{ part.text }}"
        "{% endfor %}<end>{% endfor %}{{ '<turn>assistant:' if add_generation_prompt }}"
    )
    source = seeing.folder / "chat_template.jinja"
    (seeing.folder / "chat_template.json").write_text(json.dumps({"chat_template": source.read_text()}))
    source.unlink()
    config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}, "vision_config": {}}
    (seeing.folder / "config.json").write_text(json.dumps(config))
    assert seeing.marked([user("q"), answer(parts("a"))]) == "<turn>user:q<end><turn>assistant:⟦a<end>⟧"


def test_a_folder_with_only_a_tekken_file_and_a_template(tmp_path):
    shutil.copy(DATA / "tekken.json", tmp_path)
    shutil.copy(DATA / "templates/thinking_parts.jinja", tmp_path / "chat_template.jinja")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral3", "text_config": {"eos_token_id": 2}}))
    encoder = RowEncoder(tmp_path)
    ids, labels, _ = encoder.encode({"messages": [system("s"), user("q"), answer("a", "t")]})
    decode = encoder.tokenizer.backend.decode
    assert decode(list(ids), skip_special_tokens=False) == "<s>[system]s[/system][user]q[/user][THINK]t[/THINK]a</s>"
    assert decode([label for label in labels if label >= 0], skip_special_tokens=False) == "[THINK]t[/THINK]a</s>"


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ({"type": "image"}, "a part of type 'image'"),
        ({"type": "image_url", "image_url": {"url": "a.png"}}, "a part of type 'image_url'"),
        ({"type": "input_audio", "input_audio": {"data": "AA"}}, "a part of type 'input_audio'"),
        ({"type": "video", "video": "a.mp4", "text": None}, "a part of type 'video'"),
        ({"audio": "a.wav"}, "`audio` attached"),
    ],
)
@pytest.mark.parametrize("make", [user, result, answer])
def test_a_part_that_is_no_text_is_refused_by_line(model, part, named, make):
    service = Service(str(model("prefilled_thought").folder), "", "", print)
    rows = [[1, {"messages": TWO_TURNS}], [7, {"messages": [user("q"), make([*parts("see"), part]), answer("a")]}]]
    with pytest.raises(Refusal, match=rf"^rows.jsonl:7: messages\[1\].content has {named}.*remove such rows"):
        service.rows(b"rows.jsonl", json.dumps(rows).encode())
