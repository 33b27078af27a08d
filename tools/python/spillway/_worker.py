"""A process that is one rank, for as long as the process that started it wants."""

import contextlib
import os
import signal
import threading
from multiprocessing.connection import Connection

from ._messages import Close, Event, Request
from ._service import Service


def main(descriptor: int, rank: int, parent: int) -> None:
    os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    connection: Connection[Event, Request] = Connection(descriptor)
    sending = threading.Lock()

    def send(event: Event) -> None:
        with sending, contextlib.suppress(OSError):
            connection.send(event)

    def listen() -> None:
        # The end of the connection is not sign enough: a child that the parent forked may hold it open.
        with contextlib.suppress(EOFError, OSError):
            while os.getppid() == parent:
                if connection.poll(0.5):
                    service.deliver(connection.recv())
        os.kill(os.getpid(), signal.SIGTERM)  # At which `train` saves first, and anything else just ends.
        service.deliver(Close())

    service = Service(send, rank)
    threading.Thread(target=listen, daemon=True).start()
    service.run()
