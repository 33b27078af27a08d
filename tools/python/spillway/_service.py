"""One rank's side of the calls. It holds the native session, in a thread of the caller's process or in a worker."""

import queue
import threading
from collections.abc import Callable
from typing import Any

from . import _native
from ._environment import share_with_native_code
from ._messages import Call, Close, Event, Interrupt, Metrics, Note, Reply, Request, Verdict
from ._settings import Words
from .datum import Rows


class Service:
    def __init__(self, send: Callable[[Event], None], rank: int | None = None) -> None:
        """A `rank` says that this process exists to be that rank of a job."""
        self._send = send
        self._rank = rank
        self._requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self._interrupted = threading.Event()
        self._is_stopping = False
        self._world: _native.World | None = None
        self._session: _native.Session | None = None

    def deliver(self, request: Request) -> None:
        """Any thread may call it."""
        if isinstance(request, Interrupt):
            return self._interrupted.set()
        if isinstance(request, Call):
            self._interrupted.clear()
        return self._requests.put(request)

    def run(self) -> None:
        """Serves until it is closed."""
        share_with_native_code()
        while not isinstance(call := self._requests.get(), Close):
            if not isinstance(call, Call):
                continue
            try:
                value = getattr(self, call.method)(*call.arguments)
                self._send(Reply(None if self._rank else value))
            except Exception as error:
                self._send(Reply(error=error.with_traceback(None)))
        if self._session is not None:
            self._session.close()
        if self._world is not None:
            self._world.leave()

    def find_tokenizer(self, words: Words) -> tuple[str, str]:
        return _native.find_tokenizer(_native.Settings(words, for_loop=False), self._notify)

    def open(self, words: Words, ends_of_turn: list[int], markup: list[int]) -> None:
        settings = _native.Settings(words, for_loop=False)
        world = None if self._rank is None else self._join(settings)
        self._session = _native.Session(settings, self._notify, world, ends_of_turn, markup)

    def train(self, words: Words) -> None:
        settings = _native.Settings(words, for_loop=True)
        _native.train(settings, self._notify, self._join(settings), self._observe)

    def run_pass(self, rows: Rows, backward: bool, dropout: bool) -> Any:
        return self.ask("run_pass", *rows, backward, dropout, self._interrupted.is_set)

    def ask(self, method: str, *arguments: Any) -> Any:
        return getattr(self._session, method)(*arguments)

    def _join(self, settings: _native.Settings) -> _native.World:
        self._world = _native.World(settings, self._notify, self._report_end)
        return self._world

    def _notify(self, line: str) -> None:
        if not self._rank:
            self._send(Note(line))

    def _report_end(self, reason: str) -> None:
        self._send(Reply(error=_native.Error(reason), is_fatal=True))

    def _observe(self, line: str) -> bool:
        """Whether to stop."""
        if self._rank:
            return False
        self._send(Metrics(line))
        if not self._is_stopping:
            answer = self._requests.get()
            self._is_stopping = not isinstance(answer, Verdict) or answer.stop
            if isinstance(answer, Close):
                self._requests.put(answer)
        return self._is_stopping
