import os
import signal
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from support import LLAMA, RUN, children, lines_of

import spillway

LOSSES = load_file(LLAMA / "expected.safetensors")["losses"]


def train(**settings):
    return spillway.train(LLAMA, **(RUN | {"out": "run", "steps": 3} | settings))


@pytest.mark.parametrize("nproc", [1, 2])
def test_the_callback_gets_every_line_of_the_metrics(nproc):
    seen, notes = [], []
    lines = train(nproc=nproc, eval_data=RUN["data"], callback=seen.append, notify=notes.append)
    assert lines == seen == lines_of("run/metrics.jsonl")
    assert [line["loss"] for line in lines if "loss" in line] == pytest.approx(LOSSES, rel=1e-5)
    assert any("eval_loss" in line for line in lines)
    assert sum(note.startswith("step 1/3") for note in notes) == 1
    assert Path("run/final/model.safetensors").exists()
    assert not children()


@pytest.mark.parametrize("nproc", [1, 2])
@pytest.mark.parametrize("how", ["returns True", "raises", "Ctrl-C"])
def test_a_stopped_run_has_saved_and_resumes(nproc, how):
    def callback(line):
        if line["step"] == 2 and how == "raises":
            raise LookupError
        if line["step"] == 2 and how == "Ctrl-C":
            os.kill(os.getpid(), signal.SIGINT)
        return line["step"] == 2

    if how == "returns True":
        train(nproc=nproc, callback=callback)
    else:
        with pytest.raises(LookupError if how == "raises" else KeyboardInterrupt):
            train(nproc=nproc, callback=callback)
    assert not Path("run/final").exists()
    (last,) = train()
    assert (last["step"], last["loss"]) == (3, pytest.approx(LOSSES[2], rel=1e-5))


def test_a_refusal_has_the_programs_words():
    with pytest.raises(spillway.Refusal, match=r"absent\.jsonl"):
        train(data="absent.jsonl")
    with pytest.raises(spillway.Refusal, match="is lr;"):
        train(learning_rate=1)
    assert not Path("run").exists()
