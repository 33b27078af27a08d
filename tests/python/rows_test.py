"""What rows become under templates with the traits of real ones. Targets are shown in ⟦ ⟧."""

import json
import shutil
from itertools import groupby
from pathlib import Path

import pytest

from spillway_python.errors import BadRow
from spillway_python.files import DataFile
from spillway_python.rows import Kind, RowEncoder

MODEL = Path(__file__).resolve().parents[1] / "fixtures/data/model"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}(){% endfor %}"
PLAIN = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}" + CALLS + "</s>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
WITH_TOOLS = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}" + PLAIN
# A thought is a turn of its own, and goes once an answer follows. Calls and the last answer have their own ends.
CHANNELS = (
    "{% for m in messages %}{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') %}"
    "{% set thought = (m.thinking or m.content) if m.tool_calls else (loop.last and m.thinking) %}"
    "{% if thought and not later | rejectattr('tool_calls') | list %}<|turn|>assistant~{{ thought }}<|end|>{% endif %}"
    "<|turn|>{{ m.role }}:{% if m.tool_calls %}" + CALLS + "<|call|>{% else %}{{ m.content }}"
    "{{ '</s>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endif %}{% endfor %}"
    "{{ '<|turn|>assistant' if add_generation_prompt }}"
)
TOOL = {"name": "depth", "description": 'Sounds a "lake".'}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name="depth", content="", **more):
    return turn("assistant", content, tool_calls=[{"name": name}], **more)


Q, A, RESULT = turn("user", "q"), turn("assistant", "a"), turn("tool", "r")


class Model:
    def __init__(self, template, tokens=(), stops=()):
        folder = Path(shutil.copytree(MODEL, "model", dirs_exist_ok=True))
        config = json.loads((folder / "tokenizer_config.json").read_text()) | {"additional_special_tokens": tokens}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        (folder / "chat_template.jinja").write_text(template)
        ids = [RowEncoder(folder).tokenizer.backend.token_to_id(token) for token in stops]
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
        self.encoder = RowEncoder(folder)

    def shown(self, encoded):
        text = ""
        for is_target, stretch in groupby(zip(*encoded[:2], strict=True), lambda pair: pair[1] >= 0):
            piece = self.encoder.tokenizer.backend.decode([pair[0] for pair in stretch], skip_special_tokens=False)
            text += f"⟦{piece}⟧" if is_target else piece
        return text

    def row(self, **row):
        return self.shown(self.encoder.encode(row))

    def chat(self, *turns, **more):
        encoded = self.encoder.encode({"messages": list(turns), **more})
        assert Kind.ENDS_TURN in encoded.kind
        return self.shown(encoded)

    def pair(self, **row):
        return [self.shown(side) for side in self.encoder.encode_pair(row)]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("start", ["", "{# tools #}", "{{ messages[0].tools }}"])
def test_tools_that_the_template_leaves_out_are_refused(start):
    with pytest.raises(BadRow, match="leaves out the definition of the tool 'depth'"):
        Model(start + PLAIN).chat(turn("user", "What depth?"), call(), tools=[TOOL])


def test_tools_may_stand_in_the_prompt_or_among_the_variables():
    system = json.dumps([TOOL])
    assert Model(PLAIN).chat(Q, A, system=system, tools=[TOOL]) == f"system:{system}</s>user:q</s>assistant:⟦a</s>⟧"
    assert Model(WITH_TOOLS).chat(Q, A, chat_template_kwargs={"tools": [TOOL]}).startswith("[depth]user:")


def test_an_open_answer_ends_in_the_end_token():
    model = Model(PLAIN.replace("</s>", "{{ '\\n' }}"))
    assert model.chat(Q, A, Q, A) == "user:q\nassistant:⟦a\n⟧user:q\nassistant:⟦a\n</s>⟧"
    assert model.chat(Q, A, Q) == "user:q\nassistant:⟦a\n</s>⟧"


def test_questions_are_no_targets_where_only_the_whole_chat_has_an_end():
    model = Model(
        PLAIN.replace("</s>", "{{ '\\n' }}").replace("if add_generation_prompt", "if add_generation_prompt else '</s>'")
    )
    assert model.chat(Q, A, Q, A) == "user:q\nassistant:⟦a\n⟧user:q\nassistant:⟦a\n</s>⟧"


def test_an_open_answer_ends_as_the_others_do():
    model = Model(PLAIN.replace("</s>", "{{ '<|end|>' if not loop.last or add_generation_prompt }}"))
    assert model.chat(Q, A, Q, A) == "user:q<|end|>assistant:⟦a<|end|>⟧user:q<|end|>assistant:⟦a<|end|>⟧"


def test_an_open_answer_ends_in_the_header_that_comes_next():
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}" + CALLS + "{% endfor %}"
    headers = ["<user>", "<tool>"]
    model = Model(template + "{{ '<assistant>' if add_generation_prompt }}", [*headers, "<assistant>"], headers)
    assert model.chat(Q, A) == "<user>q<assistant>⟦a<user>⟧"
    assert model.chat(Q, call()) == "<user>q<assistant>⟦depth()<tool>⟧"


def test_a_call_may_end_in_a_token_that_no_config_lists():
    assert Model(CHANNELS, ["<|call|>"]).chat(Q, call()) == "<|turn|>user:q<|end|><|turn|>assistant⟦:depth()<|call|>⟧"


def test_thoughts_before_a_call_stay_until_the_next_question():
    round_ = [Q, call(thinking="t"), RESULT, turn("assistant", "a", thinking="u")]
    assert Model(CHANNELS, ["<|call|>"]).chat(*round_) == (
        "<|turn|>user:q<|end|><|turn|>assistant⟦~t<|end|><|turn|>assistant:depth()<|call|>⟧<|turn|>tool:r<|end|>"
        "<|turn|>assistant⟦~u<|end|><|turn|>assistant:a</s>⟧"
    )
    assert Model(CHANNELS, ["<|call|>"]).chat(*round_, Q, A) == (
        "<|turn|>user:q<|end|><|turn|>assistant⟦:depth()<|call|>⟧<|turn|>tool:r<|end|><|turn|>assistant⟦:a<|end|>⟧"
        "<|turn|>user:q<|end|><|turn|>assistant⟦:a</s>⟧"
    )


def test_think_tags_become_the_reasoning_of_a_model_that_has_none():
    assert Model(CHANNELS).chat(Q, turn("assistant", "<think>\nt\n</think>\n\na")) == (
        "<|turn|>user:q<|end|><|turn|>assistant⟦~t<|end|><|turn|>assistant:a</s>⟧"
    )


def test_a_result_is_no_target_after_a_call_that_nothing_ends():
    model = Model(
        "{% for m in messages %}{% if m.role == 'assistant' %}A:{{ m.content }}" + CALLS + "{{ '</s>' if m.content }}"
        "{% else %}[{{ m.content }}]{% endif %}{% endfor %}{{ 'A:<think>' if add_generation_prompt }}"
    )
    assert model.chat(Q, call(), RESULT, A) == "[q]A:⟦depth()⟧[r]A:⟦a</s>⟧"


def test_text_that_the_template_moves_behind_a_result_is_still_a_target():
    late = "{{ messages[loop.index0 - 1].content if m.role == 'tool' }}"
    template = PLAIN.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}" + late)
    written = Model(template).chat(Q, call(content="wait"), RESULT, A)
    assert written == "user:q</s>assistant:⟦depth()</s>⟧tool:r⟦wait⟧</s>assistant:⟦a</s>⟧"


def test_text_that_the_template_moves_into_a_question_is_refused():
    late = "{{ messages[loop.index0 - 1].content if m.role == 'user' and not loop.first }}"
    template = PLAIN.replace("{{ m.content }}", "{{ m.content if m.role == 'user' or loop.last }}" + late)
    with pytest.raises(BadRow, match="cannot find the turn"):
        Model(template).chat(Q, turn("assistant", "wait"), Q, A)


def test_a_result_may_have_a_type_of_its_own():
    assert 'tool:[{"type": "lake"}]' in Model(PLAIN).chat(Q, call(), turn("tool", [{"type": "lake"}]), A)


@pytest.mark.parametrize(
    "row",
    [
        {"system": "s", "prompt": "q", "completion": "a"},
        {"system_prompt": "s", "prompt": "q", "response": "a"},
        {"system_message": "s", "instruction": "q", "input": float("nan"), "output": "a"},
        {"system": "s", "messages": [Q], "response": "a"},
    ],
)
def test_no_part_of_a_row_is_left_out(row):
    assert Model(PLAIN).row(**row) == "system:s</s>user:q</s>assistant:⟦a</s>⟧"


def test_a_prompt_that_holds_its_system_prompt_is_taken_as_it_is():
    assert Model(PLAIN).row(system="Be brief.", prompt="Be brief. q", completion=" a") == "<s>Be brief. q⟦ a</s>⟧"


@pytest.mark.parametrize("mark", [{"train": False}, {"train": "0"}, {"loss": False}, {"weight": 0}])
def test_a_row_that_is_switched_off_has_no_target(mark):
    model = Model(PLAIN)
    assert "⟦" not in model.row(text="a", **mark) + model.row(messages=[Q, A], **mark)


@pytest.mark.parametrize("key", ["img", "image_1", "Image", "image_base64", "photo_url", "audio_file"])
def test_media_is_refused_by_any_usual_name(key):
    with pytest.raises(BadRow, match=f"`{key}` attached"):
        Model(PLAIN).row(messages=[Q, A], **{key: "a.bin"})


def test_the_sides_of_a_pair_are_targets_from_where_they_part():
    sides = {"chosen": [call("f"), RESULT, A], "rejected": [call("g"), RESULT, A]}
    assert Model(PLAIN).pair(prompt=[Q, A, Q], **sides) == [
        f"user:q</s>assistant:a</s>user:q</s>assistant:⟦{name}()</s>⟧tool:r</s>assistant:⟦a</s>⟧" for name in "fg"
    ]


def test_a_pair_of_strings_keeps_its_system_prompt_and_tools():
    assert Model(WITH_TOOLS).pair(system_prompt="s", tools=[TOOL], prompt="q", chosen="a", rejected="b") == [
        f"[depth]system:s</s>user:q</s>assistant:⟦{answer}</s>⟧" for answer in "ab"
    ]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        (str([Q, A]), [Q, A]),
        (f"[{Q}\n {A}]", [Q, A]),
        (json.dumps(A), A),
        ('{"role": "cook"}', '{"role": "cook"}'),
        ("[{'a': 1}]", "[{'a': 1}]"),
        ("[{'role': 'user', ...", ["[{'role': 'user', ..."]),
    ],
)
def test_a_cell_may_hold_messages_as_python_prints_them(cell, value):
    Path("rows.csv").write_text('chosen\n"' + cell.replace('"', '""') + '"\n')
    assert json.loads(DataFile(Path("rows.csv"), print).more()) == {"chosen": value}
