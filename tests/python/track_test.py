"""The real clients, which write to folders here."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest
from support import LLAMA, ROWS, RUN, lines_of, program

import spillway

TRAIN = ["train", "--device=cpu", f"--model={LLAMA}", f"--data={ROWS}", "--seq-len=208", "--steps=4", "--out=run"]


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    variables = {
        "HOME": str(tmp_path),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def mlflow_runs():
    import mlflow

    client = mlflow.MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    return [
        (run, sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, "loss")))
        for run in client.search_runs(["0"])
    ]


def losses():
    return [(line["step"], line["loss"]) for line in lines_of("run/metrics.jsonl")]


def test_the_program_reports_to_both_and_resumes_the_same_runs():
    tracks = ["--track=wandb", "--track=mlflow"]
    for flags in (["--stop-after=2"], []):
        done = program(*TRAIN, *tracks, *flags)
        assert done.returncode == 0, done.stderr
        assert "warning: --track" not in done.stderr
    ((run, history),) = mlflow_runs()
    assert history == losses()
    assert (run.info.status, run.data.params["seq-len"]) == ("FINISHED", "208")
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert [file.name for file in files] == [
        f"run-{json.loads(Path('run/tracking.json').read_text())['wandb']}.wandb"
    ] * 2
    for step, loss in losses():
        assert repr(loss).encode() in files[step > 2].read_bytes()


def test_train_reports_once_for_two_ranks_and_a_new_run_is_tracked_anew():
    for overwrite in (False, True):
        spillway.train(LLAMA, **RUN, out="run", steps=2, track="mlflow", nproc=2, overwrite=overwrite)
    assert [history for _, history in mlflow_runs()] == [losses()] * 2


def test_a_callback_can_log_into_runs_of_the_users_own():
    import mlflow
    import wandb

    def log(line):
        run.log(line)
        mlflow.log_metrics({key: value for key, value in line.items() if value is not None}, step=line["step"])

    with wandb.init(project="chat") as run, mlflow.start_run():
        spillway.train(LLAMA, **RUN, out="run", steps=2, callback=log)
        assert run.summary["loss"] == losses()[-1][1]
    wandb.teardown()
    assert [history for _, history in mlflow_runs()] == [losses()]


def test_wandb_without_a_key_is_refused_before_training(monkeypatch):
    with socket.socket() as closed:  # It takes the place of the service, should the client try to reach that.
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.delenv("NETRC", raising=False)
        done = program(*TRAIN, "--track=wandb")
    assert (done.returncode, "wandb login" in done.stderr) == (2, True), done.stderr
    assert not Path("run").exists()


def test_a_tracker_that_fails_later_costs_only_a_warning(monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    done = program(*TRAIN, "--track=mlflow")
    assert (done.returncode, len(losses())) == (0, 4)
    assert done.stderr.count("warning: --track mlflow has stopped") == 1


def test_a_missing_client_and_an_unknown_name_are_refused_before_training(tmp_path, monkeypatch):
    done = program(*TRAIN, "--track=tensorbored")
    assert (done.returncode, "wandb, mlflow" in done.stderr) == (2, True)
    bare = tmp_path / "python"
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"\n')
    bare.chmod(0o755)
    monkeypatch.setenv("SPILLWAY_PYTHON", str(bare))
    done = program(*TRAIN, "--track=wandb")
    assert (done.returncode, "pip install wandb" in done.stderr) == (2, True)
    assert not Path("run").exists()
