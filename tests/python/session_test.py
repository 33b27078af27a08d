import html
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import LLAMA, RUN, fixture_data, opened, take_step, weights_in

import spillway
from spillway import Datum, Refusal


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"offload_optim_frac": 1, "offload_param_frac": 1, "shard_param_frac": 1, "micro_batch": 1},
        {"nproc": 2, "zero": 3},
        {"nproc": 2, "tp": 2, "sequence_parallel": True},
        {"nproc": 2, "pp": 2},
    ],
    ids=str,
)
def test_calls_add_up_to_pytorchs_steps(settings):
    expected, data = load_file(LLAMA / "expected.safetensors"), fixture_data()
    with opened(**settings) as session:
        for step in range(3):
            first = session.forward_backward(data[:3])
            scored = session.forward(data)
            second = session.forward_backward(data[3:])
            result = session.optim_step()
            assert first.loss + second.loss == pytest.approx(expected["losses"][step], rel=1e-5)
            assert result.grad_norm == pytest.approx(expected["grad_norms"][step], rel=1e-4)
            assert (result.step, result.lr, result.skipped) == (step + 1, 3e-3, False)
            for got, want in zip(first.logprobs + second.logprobs, scored.logprobs, strict=True):
                np.testing.assert_allclose(got, want, atol=1e-5)
            summed = -sum(row.weights @ values for row, values in zip(data, scored.logprobs, strict=True))
            assert summed == pytest.approx(expected["losses"][step], rel=1e-5)
        session.export("out")
    for name, values in weights_in("out").items():
        np.testing.assert_allclose(values, expected[f"adamw/{name}"], atol=2e-5, err_msg=name)


def test_log_probabilities_are_given_where_the_weight_is_0():
    with opened() as session:
        rows = session.forward([Datum([5, 7], [7, target], [0, 0]) for target in range(96)]).logprobs
    assert sum(np.exp(row[1]) for row in rows) == pytest.approx(1, abs=1e-5)


def test_weights_of_opposite_signs_cancel():
    data = fixture_data()
    with opened() as session:
        session.forward_backward(data)
        session.forward_backward([replace(row, weights=-row.weights) for row in data])
        assert session.optim_step().grad_norm < 1e-5


BAD_DATA = [
    (Datum([1, 2], [2], [1, 1]), "2 tokens, 1 targets"),
    (Datum([], [], []), "empty"),
    (Datum([1, 96], [2, 3], [1, 1]), "96"),
    (Datum([1, 2], [2, 96], [1, 1]), "96"),
    (Datum([1, 2**32 + 1], [2, 3], [1, 1]), "vocabulary"),
    (Datum([1, 2], [2, -100], [1, 1]), "weight 0"),
    (Datum([1.5, 2], [2, 3], [1, 1]), "integers"),
    (Datum([[1, 2], [3]], [2, 3], [1, 1]), "flat list"),
    (Datum("ab", [2, 3], [1, 1]), "flat list"),
    (Datum([1, 2], [2, 3], [1, float("nan")]), "not finite"),
    (Datum([1, 2], [2, 3], [1, 1e39]), "not finite"),
    (Datum([1] * 209, [1] * 209, [1] * 209), "seq_len"),
    ({"messages": []}, "not a Datum"),
]


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_refusal_changes_nothing(nproc):
    data = fixture_data()
    with opened(nproc=nproc) as session:
        with pytest.raises(Refusal, match="no gradients"):
            session.optim_step()
        session.forward_backward(data)
        for bad, words in BAD_DATA:
            with pytest.raises(Refusal, match=words):
                session.forward_backward([*data, bad])
        with pytest.raises(Refusal, match="at least one"):
            session.forward_backward([])
        with pytest.raises(Refusal, match="learning rate"):
            session.optim_step(lr=float("nan"))
        with pytest.raises(Refusal):
            session.resume("nowhere")
        norm = session.optim_step().grad_norm
    assert norm == pytest.approx(load_file(LLAMA / "expected.safetensors")["grad_norms"][0], rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"lora_r": 8}, "is lora_rank;"),
        ({"gpu_memroy": "1GiB"}, "Did you mean gpu_memory"),
        ({"epochs": 2}, "spillway.train"),
        ({"seq_len": 1.5}, "seq_len: '1.5'"),
        ({"seq_len": [64, 128]}, "one value"),
        ({"from_scratch": "no"}, "neither True nor False"),
        ({"host_memory": "1KiB"}, "--host-memory"),
        ({"nproc": 2, "tp": 4}, "does not divide"),
    ],
    ids=str,
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(Refusal, match=words):
        opened(**settings)


def test_a_checkpoint_resumes_with_the_same_bits_and_on_other_ranks():
    with opened() as session:
        take_step(session)
        assert session.save("run") == Path("run/checkpoints/step-1").absolute()
        with pytest.raises(Refusal, match="exists"):
            session.save("run")
        later = [take_step(session) for _ in range(2)]
        assert session.resume("run") == 1
        assert [take_step(session) for _ in range(2)] == later
    with opened(nproc=2) as session:
        session.resume("run")
        np.testing.assert_allclose([take_step(session) for _ in range(2)], later, rtol=1e-4)


def test_a_session_goes_on_from_a_run_of_the_program():
    spillway.train(LLAMA, **RUN, out="run", steps=3, stop_after=2)
    with opened() as session:
        assert session.resume("run") == 2
        assert take_step(session)[0] == pytest.approx(load_file(LLAMA / "expected.safetensors")["losses"][2], rel=1e-5)


def test_lora_exports_the_model_that_it_has_trained():
    with opened(lora_rank=4, lora_target=["q_proj", "v_proj"]) as session:
        before = take_step(session)[0]
        after = session.forward(fixture_data()).loss
        session.export("merged")
        session.export_adapter("adapter")
        with pytest.raises(Refusal, match="not empty"):
            session.export("adapter")
    assert after < before
    assert json.loads(Path("adapter/adapter_config.json").read_text())["r"] == 4
    with opened("merged") as session:
        assert session.forward(fixture_data()).loss == pytest.approx(after, rel=1e-5)


def test_a_session_starts_from_a_peft_adapter_and_saves_only_that():
    with opened(init_from=LLAMA.parents[1] / "lora/adapters/patterns") as session:
        first = take_step(session)[0]
        saved = session.save("run")
        second = take_step(session)[0]
        session.resume("run")
        session.export_adapter("adapter")
        assert take_step(session)[0] == second != first
    assert "model.embed_tokens.weight" not in load_file(saved / "weight-00000.safetensors")
    with opened(init_from="adapter") as session:
        assert take_step(session)[0] == pytest.approx(second, rel=1e-5)


def test_plan_and_trace_keep_to_the_budget_and_show_in_a_notebook():
    lines = []
    with opened(gpu_memory="64MiB", notify=lines.append) as session:
        plan, trace = session.plan(), session.trace()
    assert lines
    assert 0 < plan.figures["device_bytes"] <= 64 * 2**20
    assert "22,112 parameters" in repr(plan)
    trace.save("trace.html")
    assert "<script" in Path("trace.html").read_text()
    assert html.unescape(trace._repr_html_().split('srcdoc="')[1].split('"')[0]) == trace.page
