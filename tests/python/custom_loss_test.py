import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import FIXTURES, fixture_data, opened

from spillway import Refusal


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="only forward_backward_custom needs PyTorch, which is not installed")


def test_the_gradient_is_pytorchs(torch):
    data = fixture_data()

    def squares(_, logprobs):
        return sum((row + 4).square().sum() for row in logprobs), {"rows": len(logprobs)}

    with opened() as session:
        scores = session.forward(data).logprobs
        session.forward_backward([replace(row, weights=-2 * (got + 4)) for row, got in zip(data, scores, strict=True)])
        by_hand = session.optim_step(lr=0).grad_norm
        with torch.no_grad():
            result = session.forward_backward_custom(data, squares)
        assert session.optim_step().grad_norm == pytest.approx(by_hand, rel=1e-5)
    assert result.loss == pytest.approx(sum(np.square(row + 4).sum() for row in scores), rel=1e-5)
    assert result.metrics == {"rows": 8}


def test_a_bad_loss_adds_no_gradient(torch):
    with opened() as session:
        for loss, words in [
            (lambda _, rows: rows[0].sum(), "pair"),
            (lambda _, rows: (rows[1], {}), "one element"),
            (lambda _, rows: (rows[0].detach().sum(), {}), "does not depend"),
            (lambda _, rows: (rows[0].sum().sqrt(), {}), "not finite"),
        ]:
            with pytest.raises(Refusal, match=words):
                session.forward_backward_custom(fixture_data(), loss)
        with pytest.raises(Refusal, match="no gradients"):
            session.optim_step()


def test_both_passes_drop_the_same_units(monkeypatch):
    """A derivative by hand stands in for autograd, so this runs without PyTorch."""
    seen = []

    def differentiate(loss, data, logprobs):
        seen.extend(logprobs)
        return 7.0, {}, -np.concatenate([row.weights for row in data]).astype(np.float32)

    monkeypatch.setitem(sys.modules, "spillway._custom_loss", SimpleNamespace(differentiate=differentiate))
    config = shutil.copytree(FIXTURES / "models/gpt2", Path("model")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"resid_pdrop": 0.3}))
    with opened("model") as session:
        assert session.forward_backward_custom(fixture_data(), None).loss == 7
        custom = session.optim_step().grad_norm
    with opened("model") as session:
        without_dropout = np.concatenate(session.forward(fixture_data()).logprobs)
        plain = np.concatenate(session.forward_backward(fixture_data()).logprobs)
        assert session.optim_step().grad_norm == custom
    np.testing.assert_allclose(np.concatenate(seen), plain, atol=1e-5)
    assert np.abs(plain - without_dropout).max() > 0.01
