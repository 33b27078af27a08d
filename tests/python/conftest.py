import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import FIXTURES, LLAMA, weights_in


@pytest.fixture(autouse=True)
def own_surroundings(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPILLWAY_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("SPILLWAY_PYTHON", raising=False)


@pytest.fixture
def chat_model(tmp_path):
    """The tiny Llama, with rows enough for the tiny tokenizer."""
    folder = shutil.copytree(FIXTURES / "data/model", tmp_path / "chat-model")
    shutil.copy(FIXTURES / "data/templates/reasoning.jinja", folder / "chat_template.jinja")
    config = json.loads((LLAMA / "config.json").read_text()) | {"vocab_size": 300, "pad_token_id": None}
    (folder / "config.json").write_text(json.dumps(config))
    weights = weights_in(LLAMA)
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        weights[name] = np.random.default_rng(len(name)).normal(0, 0.1, (300, 32)).astype(np.float32)
    save_file(weights, folder / "model.safetensors")
    return folder
