"""The loop of `spillway train`, with a function that sees each step."""

import json
import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _native
from ._caller import Caller, to_stderr
from ._hosts import Workers
from ._messages import Verdict
from ._settings import words_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._keywords import TrainKeywords


def train(
    model: str | os.PathLike[str],
    *,
    callback: Callable[[dict[str, Any]], object] | None = None,
    notify: Callable[[str], object] | None = to_stderr,
    **settings: "Unpack[TrainKeywords]",
) -> list[dict[str, Any]]:
    """Runs `spillway train`, whose flags are the keywords, and returns the lines of metrics that this call has made.

    `callback` gets each line as it is made, and training waits for it. If it returns True or raises, or at Ctrl-C, the
    run saves and stops, and the same call resumes it. `notify` gets what the program would print.
    """
    words = words_of({"model": model, **settings})
    ranks = _native.Settings(words, for_loop=True).ranks_to_start()
    lines: list[dict[str, Any]] = []

    def observe(line: str) -> None:
        lines.append(json.loads(line))
        answer = None if callback is None else callback(json.loads(line))
        caller.host.post(Verdict(stop=answer is True or answer is np.True_))

    def stop_as_the_program_would() -> None:
        caller.host.send_signal(signal.SIGTERM)
        caller.host.post(Verdict(stop=True))

    # Even one rank gets a process, since the loop handles signals.
    caller = Caller(lambda listener: Workers(ranks, listener), notify)
    try:
        try:
            caller.begin("train", words)
            caller.wait(observe)
        except BaseException:
            caller.wind_down(stop_as_the_program_would)
            raise
        caller.result()
    finally:
        caller.close()
    return lines
