"""Reports a run to Weights & Biases and MLflow, through their own clients and under their own variables.

The fields of the program's `track` requests, each of which has an empty answer:

    check   JSON, the trackers' names. Refuses one that cannot be used
    start   JSON: the run's folder, its settings, and the step that it goes on from
    log     a line of metrics.jsonl
    finish  finished, stopped or failed
"""

import importlib.util
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from .errors import Notify, Refusal

RUN_IDS = "tracking.json"  # In the run's folder, so that a resume goes on with the same tracked runs.


class Tracker(Protocol):
    def start(self, folder: Path, settings: dict[str, str], run_id: str | None, notify: Notify) -> str:
        """Returns the id of the tracked run."""

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def finish(self, outcome: str) -> None: ...


class WeightsAndBiases:
    def __init__(self) -> None:
        import wandb

        if wandb.setup().settings.mode not in ("offline", "dryrun", "disabled") and not wandb.login():
            raise Refusal("it has no API key; run `wandb login`, or set WANDB_MODE=offline")

    def start(self, folder: Path, settings: dict[str, str], run_id: str | None, notify: Notify) -> str:
        import wandb

        given = wandb.setup().settings
        self.run = wandb.init(
            project=given.project or "spillway",
            name=given.run_name or folder.name,
            dir=given.root_dir if "WANDB_DIR" in os.environ else folder,
            id=run_id,
            resume="allow",
            config=dict(settings),
            allow_val_change=True,
            settings=wandb.Settings(console="off"),
        )
        # Its own count cannot go back, as a resume from an earlier checkpoint does.
        self.run.define_metric("*", step_metric="step")
        notify(f"Weights & Biases has this run in {Path(self.run.dir).parent if self.run.offline else self.run.url}")
        return str(self.run.id)

    def log(self, step: int, values: dict[str, float]) -> None:
        self.run.log({"step": step, **values})

    def finish(self, outcome: str) -> None:
        self.run.finish(exit_code=int(outcome == "failed"))


class Mlflow:
    def __init__(self) -> None:
        import mlflow

        mlflow.search_experiments(max_results=1)  # It fails if the store cannot be reached.

    def start(self, folder: Path, settings: dict[str, str], run_id: str | None, notify: Notify) -> str:
        import mlflow

        run = mlflow.start_run(run_id=run_id, run_name=None if run_id else folder.name)
        # A parameter cannot change, but a resume may be allowed another value.
        mlflow.log_params({key: value for key, value in settings.items() if key not in run.data.params})
        notify(f"MLflow has this run as {run.info.run_id}")
        return str(run.info.run_id)

    def log(self, step: int, values: dict[str, float]) -> None:
        import mlflow

        mlflow.log_metrics(values, step=step, synchronous=False)

    def finish(self, outcome: str) -> None:
        import mlflow

        mlflow.flush_async_logging()
        mlflow.end_run({"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[outcome])


TRACKERS: dict[str, Callable[[], Tracker]] = {"wandb": WeightsAndBiases, "mlflow": Mlflow}


class Tracking:
    def __init__(self, notify: Notify) -> None:
        self.notify = notify
        self.ready: dict[str, Tracker] = {}
        self.started: dict[str, Tracker] = {}

    def answer(self, request: str, payload: bytes) -> None:
        if request == "check":
            self.check(json.loads(payload))
        elif request == "start":
            run = json.loads(payload)
            self.start(Path(run["folder"]).absolute(), run["settings"], run["step"])
        elif request == "log":
            line = json.loads(payload)
            values = {key: float(value) for key, value in line.items() if key != "step" and value is not None}
            self.tell_each(lambda name, tracker: tracker.log(line["step"], values))
        else:
            self.tell_each(lambda name, tracker: tracker.finish(payload.decode()))

    def check(self, names: list[str]) -> None:
        for name in dict.fromkeys(names):
            if name not in TRACKERS:
                raise Refusal(f"--track: '{name}' is not one of {', '.join(TRACKERS)}")
            if importlib.util.find_spec(name) is None:
                raise Refusal(f"--track {name} needs its client; run `{sys.executable} -m pip install {name}`")
            try:
                self.ready[name] = TRACKERS[name]()
            except Exception as error:
                raise Refusal(f"--track {name} cannot be used: {error}") from error
        # The program saves at these, and then has last lines to report.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)

    def start(self, folder: Path, settings: dict[str, str], step: int) -> None:
        file = folder / RUN_IDS
        ids: dict[str, str] = json.loads(file.read_bytes()) if step > 0 and file.exists() else {}
        self.started = dict(self.ready)
        self.tell_each(lambda name, it: ids.update({name: it.start(folder, settings, ids.get(name), self.notify)}))
        partial = file.with_name(f".{RUN_IDS}.partial")
        partial.write_text(json.dumps(ids))
        partial.replace(file)

    def tell_each(self, tell: Callable[[str, Tracker], None]) -> None:
        for name, tracker in list(self.started.items()):
            try:
                tell(name, tracker)
            except Exception as error:
                del self.started[name]
                self.notify(f"warning: --track {name} has stopped, and metrics.jsonl goes on: {error}")
