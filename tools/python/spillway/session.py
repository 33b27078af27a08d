"""A model that a loop of your own trains."""

import json
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _native
from ._caller import Caller, to_stderr
from ._hosts import Host, Listener, OwnThread, Workers
from ._settings import words_of
from .datum import Datum, Rows, join
from .results import PassResult, Plan, StepResult, Trace

if TYPE_CHECKING:
    import torch
    from typing_extensions import Self, Unpack

    from ._chats import Encoder
    from ._keywords import SessionKeywords

AnyPath = str | os.PathLike[str]
Row = Mapping[str, Any]
CustomLoss = Callable[[Sequence[Datum], "list[torch.Tensor]"], "tuple[torch.Tensor, Mapping[str, Any]]"]


class Session:
    """Plans where the model's state will live, takes that memory, and loads the model.

    The keywords are the flags of `spillway train` with underscores, but for those of its loop. `chats` are those that
    will be trained on, or a sample with every role: they show which tokens of the template the model has to learn, and
    where its export must stop. `notify` gets what the program would print.

    A `Refusal` from any call leaves the session as it was.
    """

    def __init__(
        self,
        model: AnyPath,
        *,
        chats: Iterable[Row] | None = None,
        notify: Callable[[str], object] | None = to_stderr,
        **settings: "Unpack[SessionKeywords]",
    ) -> None:
        words = words_of({"model": model, **settings})
        ranks = _native.Settings(words, for_loop=False).ranks_to_start()

        def start(listener: Listener) -> Host:
            return OwnThread(listener) if ranks == 1 else Workers(ranks, listener)

        self._notify = notify
        self._caller = Caller(start, notify)
        self._finalize = weakref.finalize(self, self._caller.close)
        try:
            chat_tokens: tuple[list[int], list[int]] = [], []
            if chats is not None:
                encoder = self._open_encoder(self._caller.call_or_abandon("find_tokenizer", words))
                chat_tokens = encoder.chat_tokens(chats)
            self._caller.call_or_abandon("open", words, *chat_tokens)
        except BaseException:
            if self._caller.is_open:
                self.close()
            raise

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives back the memory, and ends the ranks. It saves nothing."""
        self._finalize()

    def forward(self, data: Sequence[Datum]) -> PassResult:
        """Scores any number of rows, without dropout. It changes no gradient."""
        return self._run_pass(join(data), backward=False, dropout=False)

    def forward_backward(self, data: Sequence[Datum]) -> PassResult:
        """Adds the gradient of -sum(weight * logprob) to those since the last step. Ctrl-C drops them all."""
        return self._run_pass(join(data), backward=True, dropout=True)

    def forward_backward_custom(self, data: Sequence[Datum], loss: CustomLoss) -> PassResult:
        """Adds the gradient of `loss(data, logprobs)`, which returns a PyTorch scalar and a dict of metrics.

        `logprobs` has a tensor on the CPU for each row. The rows' weights count only as `loss` uses them. It costs one
        forward pass more than `forward_backward`.
        """
        from ._custom_loss import differentiate  # It imports PyTorch.

        rows = join(data)
        with self._caller.lock:
            scored = self._run_pass(rows, backward=False, dropout=True)
            value, metrics, gradient = differentiate(loss, data, scored.logprobs)
            result = self._run_pass(rows._replace(weights=-gradient), backward=True, dropout=True)
        return replace(result, loss=value, metrics=result.metrics | metrics)

    def optim_step(self, lr: float | None = None) -> StepResult:
        """Clips the gradients, updates the weights and clears the gradients. Without `lr`, at the session's."""
        return StepResult(*self._ask("update", None if lr is None else float(lr)))

    def zero_grad(self) -> None:
        """Drops the gradients since the last step."""
        self._ask("drop_gradients")

    @property
    def step(self) -> int:
        """The steps so far, with those of a checkpoint that was resumed."""
        return int(self._ask("steps"))

    @cached_property
    def seq_len(self) -> int:
        """The most tokens that a row may have."""
        return int(self._ask("sequence_length"))

    def save(self, folder: AnyPath, *, overwrite: bool = False) -> Path:
        """Adds the checkpoint `checkpoints/step-N` to the folder, and returns its path."""
        return Path(self._ask("save", _absolute(folder), overwrite))

    def resume(self, folder: AnyPath) -> int:
        """Loads a checkpoint or a folder's newest, also one of `spillway train`, and returns its step."""
        self._ask("resume", _absolute(folder))
        return self.step

    def export(self, folder: AnyPath, *, overwrite: bool = False) -> None:
        """Writes a Hugging Face model, with LoRA's adapters merged into it."""
        self._ask("export", _absolute(folder), "", overwrite)

    def export_adapter(self, folder: AnyPath, *, overwrite: bool = False) -> None:
        """Writes LoRA's adapters alone, for PEFT."""
        self._ask("export", "", _absolute(folder), overwrite)

    def plan(self) -> Plan:
        text, figures = self._ask("plan")
        return Plan(text, json.loads(figures))

    def trace(self) -> Trace:
        """The planned step, of the first rank."""
        return Trace(*self._ask("trace"))

    def datums(self, rows: Iterable[Row]) -> list[Datum]:
        """Turns chats, or other rows that `spillway data` takes, into a Datum each, whose targets weigh 1."""
        return self._encoder.datums(rows, self.seq_len)

    @cached_property
    def _encoder(self) -> "Encoder":
        return self._open_encoder(self._ask("find_tokenizer"))

    def _open_encoder(self, files: tuple[str, str]) -> "Encoder":
        from ._chats import Encoder  # The command and every rank import this module, and need no tokenizer.

        return Encoder(*files, self._notify)

    def _ask(self, method: str, *arguments: Any) -> Any:
        return self._caller.call("ask", method, *arguments)

    def _run_pass(self, rows: Rows, *, backward: bool, dropout: bool) -> PassResult:
        with self._caller.lock:
            try:
                loss, logprobs, balance_loss = self._caller.call("run_pass", rows, backward, dropout)
            except KeyboardInterrupt:
                if backward and self._caller.is_open:  # The pass may have finished, and the user could not tell.
                    self.zero_grad()
                raise
        return PassResult(loss, rows.split(logprobs), {} if balance_loss is None else {"balance_loss": balance_loss})


def _absolute(path: AnyPath) -> str:
    """Ranks keep the working folder that they were started in."""
    if not os.fspath(path):
        raise _native.Refusal("the folder's name is empty")
    return str(Path(path).absolute())
