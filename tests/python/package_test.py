import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

from support import CHATS, LLAMA, ROOT, opened, program

import spillway


def run_script(path, *arguments):
    return subprocess.run(
        [sys.executable, ROOT / path, *arguments], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def test_the_keywords_types_follow_the_table_of_settings():
    writer = runpy.run_path(ROOT / "scripts/write_keywords.py")
    assert writer["TARGET"].read_text() == writer["source"](), "run scripts/write_keywords.py"


def test_the_stubs_have_the_modules_names():
    stubs = (ROOT / "tools/python/spillway/_native.pyi").read_text()
    native = spillway._native
    names = {name for holder in (native, native.Settings, native.World, native.Session) for name in vars(holder)}
    assert set(re.findall(r"(?:def|class) ([^_\W]\w*)", stubs)) == {name for name in names if name[0] != "_"}


def test_the_wheel_requires_what_a_build_installs():
    listed = re.search(r"^dependencies = (\[.*?\])", (ROOT / "pyproject.toml").read_text(), re.M | re.S)[1]
    required = re.findall(r"^\w\S+", (ROOT / "optim/data/python/requirements.txt").read_text(), re.M)
    assert set(required) <= set(re.findall(r'"(.*?)"', listed))


def test_the_command_is_the_program():
    assert program("--version").stdout == f"spillway {spillway.__version__}\n"


def test_the_supervised_example_learns(chat_model):
    losses = re.findall(r"loss (\S+)", run_script("tools/examples/supervised.py", chat_model, CHATS, "out"))
    assert len(losses) == 3
    assert float(losses[2]) < float(losses[1]) < float(losses[0])
    assert Path("out/model.safetensors").exists()


def test_the_policy_gradient_example_favours_the_rewarded_answer(chat_model):
    sample = {"prompt": "the water runs ", "completions": ["over the spillway", "to the sea"], "rewards": [0, 1]}
    Path("samples.jsonl").write_text(json.dumps(sample))
    run_script("tools/examples/policy_gradient.py", chat_model, "samples.jsonl", "out")
    scores = []
    for model in (chat_model, "out"):
        with opened(model) as session:
            data = session.datums({"prompt": sample["prompt"], "completion": text} for text in sample["completions"])
            scores.append([-session.forward([row]).loss for row in data])
    assert scores[1][0] < scores[0][0]
    assert scores[1][1] > scores[0][1]


def test_the_benchmark_compares_the_two():
    shape = [f"--model={LLAMA}", "--device=cpu", "--seq-len=32", "--batch=2", "--steps=3"]
    assert re.search(r"Python loop: .* [\d.]+% of the program", run_script("tools/bench/python_loop.py", *shape))
