"""The caller's side of the calls."""

import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ._hosts import Host, Listener
from ._messages import Call, Event, Interrupt, Metrics, Note, Reply
from ._native import Error, Refusal

SomeHost = TypeVar("SomeHost", bound=Host)

POLL_SECONDS = 0.1  # A signal that another thread takes does not wake this one.
LAST_WORDS_SECONDS = 0.5  # After a rank has gone, for the one that knows why.
GRACE_SECONDS = 15  # After one rank has failed, for the others to fail alike. If they do not, they are waiting for it.


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Caller(Generic[SomeHost]):
    """Makes one call at a time on all ranks. The user's functions run on the thread that made the call."""

    def __init__(self, start: Callable[[Listener], SomeHost], notify: Callable[[str], object] | None) -> None:
        self._notify = notify
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._replies: dict[int, Reply] = {}
        self._deaths: list[Exception] = []
        self._why_closed: str | None = None
        self._process = os.getpid()
        self.lock = threading.RLock()
        self.host = start(self._hear)

    def call(self, method: str, *arguments: Any) -> Any:
        """At Ctrl-C the call is asked to end early, and waited for. A second Ctrl-C gives the ranks up."""
        if os.getpid() != self._process:
            raise Error("a session cannot be used in a process that was forked from its own")
        with self.lock:
            try:
                self.begin(method, *arguments)
                self.wait()
            except BaseException:
                self.wind_down(lambda: self.host.post(Interrupt()))
                raise
            return self.result()

    def call_or_abandon(self, method: str, *arguments: Any) -> Any:
        """For when there is nothing to lose yet, so that Ctrl-C need not wait."""
        try:
            self.begin(method, *arguments)
            self.wait()
        except BaseException:
            self.abandon("a call was broken off")
            raise
        return self.result()

    def begin(self, method: str, *arguments: Any) -> None:
        if self._why_closed is not None:
            raise Error(self._why_closed)
        self._replies.clear()
        self.host.post(Call(method, arguments))

    def wait(self, on_metrics: Callable[[str], None] | None = None) -> None:
        deadline = float("inf")
        while not self._events.empty() or (len(self._replies) < self.host.ranks and time.monotonic() < deadline):
            with contextlib.suppress(queue.Empty):
                event = self._events.get(timeout=POLL_SECONDS)
                if isinstance(event, Note) and self._notify is not None:
                    self._notify(event.line)
                elif isinstance(event, Metrics) and on_metrics is not None:
                    on_metrics(event.line)
            if self._deaths or self._errors():
                deadline = min(deadline, time.monotonic() + (LAST_WORDS_SECONDS if self._deaths else GRACE_SECONDS))

    def wind_down(self, ask_to_end: Callable[[], None]) -> None:
        """For when an exception has come between `begin` and the end of `wait`."""
        if self._why_closed is not None:
            return
        try:
            ask_to_end()
            self.wait()
        except BaseException:
            self.abandon("a call was broken off")
            raise
        if self._deaths or len(self._replies) < self.host.ranks:
            self.abandon("a rank has failed")

    def result(self) -> Any:
        errors = self._errors()
        if not self._deaths and len(errors) in (0, self.host.ranks):
            if errors:
                raise errors[0]
            return self._replies[0].value
        error = (errors or self._deaths)[0]
        self.abandon(str(error))
        # A refusal would promise that the session can go on.
        raise Error(str(error)) if isinstance(error, Refusal) else error

    @property
    def is_open(self) -> bool:
        return self._why_closed is None

    def abandon(self, reason: str) -> None:
        self._why_closed = f"the session is closed, because {reason}"
        self.host.abandon()

    def close(self) -> None:
        if os.getpid() == self._process:
            with self.lock:
                self._why_closed = self._why_closed or "the session is closed"
                self.host.close()

    def _errors(self) -> list[Exception]:
        return [reply.error for reply in list(self._replies.values()) if reply.error is not None]

    def _hear(self, rank: int, event: Event) -> None:
        # Replies are noted here, where Ctrl-C cannot come between taking one and noting it.
        if isinstance(event, Reply) and event.is_fatal and event.error is not None:
            self._deaths.append(event.error)
        elif isinstance(event, Reply):
            self._replies[rank] = event
        self._events.put(event)
