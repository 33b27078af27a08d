"""Where the native code runs: never on the caller's thread, which therefore stays free to answer Ctrl-C."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Protocol

from ._messages import Close, Event, Reply, Request
from ._native import Error
from ._service import Service

Listener = Callable[[int, Event], None]  # Gets a rank's events, on any thread.

CLOSING_SECONDS = 60  # Giving back much pinned memory takes a while.
LONGEST_TEMPORARY_FOLDER = 60  # A socket's path is short.
WORKER = "import sys; sys.path[:] = sys.argv[4:]; from spillway._worker import main; main(*map(int, sys.argv[1:4]))"


class Host(Protocol):
    ranks: int

    def post(self, request: Request) -> None:
        """Sends it to every rank, without waiting."""

    def close(self) -> None:
        """Returns once the memory is free."""

    def abandon(self) -> None:
        """Closes without waiting for the present call."""


class OwnThread:
    """One rank in this process. CUDA's current device belongs to a thread, so PyTorch's choice does not reach it."""

    ranks = 1

    def __init__(self, listener: Listener) -> None:
        self._service = Service(lambda event: listener(0, event))
        self._thread = threading.Thread(target=self._service.run, name="spillway", daemon=True)
        self._thread.start()

    def post(self, request: Request) -> None:
        self._service.deliver(request)

    def close(self) -> None:
        self.post(Close())
        if self._thread is not threading.current_thread():  # The garbage collector may run on any.
            self._thread.join()

    def abandon(self) -> None:
        self.post(Close())


class Workers:
    """A process for each rank. Threads do all the reading and writing, so that Ctrl-C tears no message."""

    def __init__(self, ranks: int, listener: Listener) -> None:
        self.ranks = ranks
        self._listener = listener
        base = tempfile.gettempdir()
        self._folder = tempfile.TemporaryDirectory(
            prefix="spillway-", dir=base if len(os.fsencode(base)) <= LONGEST_TEMPORARY_FOLDER else "/tmp"
        )
        self._processes: list[subprocess.Popen[bytes]] = []
        self._outboxes: list[queue.SimpleQueue[Request]] = []
        try:
            for rank in range(ranks):
                self._start(rank)
        except BaseException:
            self.abandon()
            raise

    def post(self, request: Request) -> None:
        for outbox in self._outboxes:
            outbox.put(request)

    def send_signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)

    def close(self) -> None:
        self.post(Close())
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                for process in self._processes:
                    process.wait(CLOSING_SECONDS)
        finally:
            self.abandon()

    def abandon(self) -> None:
        self.post(Close())
        self.send_signal(signal.SIGKILL)
        for process in self._processes:
            process.wait()
        self._folder.cleanup()

    def _start(self, rank: int) -> None:
        ours, theirs = socket.socketpair()
        job = {"SPILLWAY_JOB": self._folder.name, "SPILLWAY_RANK": str(rank), "SPILLWAY_RANKS": str(self.ranks)}
        with ours, theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # Whatever socket.setdefaulttimeout() has said.
            process = subprocess.Popen(
                [sys.executable, "-c", WORKER, str(theirs.fileno()), str(rank), str(os.getpid()), *map(str, sys.path)],
                env=os.environ | job,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the caller's to handle.
            )
            self._processes.append(process)
            self._outboxes.append(queue.SimpleQueue())
            threading.Thread(target=self._write, args=(Connection(os.dup(ours.fileno())), rank), daemon=True).start()
            threading.Thread(target=self._read, args=(Connection(ours.detach()), rank), daemon=True).start()

    def _write(self, connection: "Connection[Request, Event]", rank: int) -> None:
        with connection, contextlib.suppress(OSError):
            while not isinstance(request := self._outboxes[rank].get(), Close):
                connection.send(request)
            connection.send(request)

    def _read(self, connection: "Connection[Request, Event]", rank: int) -> None:
        with connection, contextlib.suppress(EOFError, OSError):
            while True:
                self._listener(rank, connection.recv())
        self._listener(rank, Reply(error=Error(_describe_end(rank, self._processes[rank].wait())), is_fatal=True))


def _describe_end(rank: int, status: int) -> str:
    if status >= 0:
        return f"rank {rank} ended with status {status}"
    hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
    return f"rank {rank} was killed by signal {-status} ({signal.strsignal(-status)}){hint}"
