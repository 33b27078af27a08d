import json
from pathlib import Path

import numpy as np
import pytest
from support import CHATS, FIXTURES, lines_of, opened

import spillway
from spillway._chats import Encoder


def test_datums_have_the_tokens_and_the_loss_that_train_has(chat_model):
    (chat_model / "chat_template.jinja").write_text("not this one")
    settings = {"chat_template": FIXTURES / "data/templates/reasoning.jinja", "seq_len": 256, "device": "cpu"}
    (line,) = spillway.train(chat_model, **settings, data=CHATS, steps=1, batch=3, no_pack=True, out="run", notify=None)
    with opened(chat_model, **settings) as session:
        data = session.datums(lines_of(CHATS))
        loss = session.forward(data).loss
    expected = json.loads((FIXTURES / "data/expected.json").read_text())["reasoning"]
    assert [[*row.tokens, row.targets[-1]] for row in data] == expected
    assert sum(row.weights.sum() for row in data) == line["targets"]
    assert loss / line["targets"] == pytest.approx(line["loss"], rel=1e-5)


def test_long_rows_keep_their_place_and_bad_ones_are_named(chat_model):
    notes = []
    with opened(chat_model, seq_len=8, notify=notes.append) as session:
        short, long = session.datums([{"text": "the water"}, lines_of(CHATS)[0]])
        with pytest.raises(spillway.Refusal, match=r"row 1: .*keys"):
            session.datums([{"text": "the"}, {"query": "the"}])
        with pytest.raises(spillway.Refusal, match="list of dicts"):
            session.datums(lines_of(CHATS)[0])
    assert np.all(short.weights == 1)
    assert (len(long.tokens), np.any(long.weights)) == (7, False)
    assert sum("1 of 2 rows, first row 1" in note for note in notes) == 2


def test_chats_show_the_templates_own_tokens(chat_model):
    start, turn, end = 0, 2, 3
    rows = [*lines_of(CHATS), {"text": "it ends with a token that no chat has"}]
    assert Encoder(str(chat_model), "", None).chat_tokens(rows) == ([end], [start, turn, end])


def test_chats_also_end_where_their_tool_calls_end(chat_model):
    (chat_model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
        "{% endfor %}{{ '<|end|>' if m.tool_calls else '</s>' }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    turns = {"user": "q", "tool_call": '{"name": "f"}', "tool": "r", "assistant": "a"}
    row = {"messages": [{"role": role, "content": content} for role, content in turns.items()]}
    assert Encoder(str(chat_model), "", None).chat_tokens([row])[0] == [1, 3]


def test_an_export_stops_at_the_end_of_the_turns_that_it_learned(chat_model):
    settings = {"seq_len": 256, "device": "cpu"}
    spillway.train(chat_model, **settings, data=CHATS, steps=1, out="run", notify=None)
    with opened(chat_model, **settings, chats=lines_of(CHATS)) as session:
        session.export("out")
    ours, programs = (json.loads(Path(out, "generation_config.json").read_text()) for out in ("out", "run/final"))
    assert ours == programs
    assert 3 in np.ravel(ours["eos_token_id"])
