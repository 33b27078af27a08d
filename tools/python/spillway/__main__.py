"""The `spillway` command, which is a program of its own inside this package."""

import os
import signal
import sys
from pathlib import Path

from ._environment import gpu_library_folders


def main() -> None:
    variables = dict(os.environ)
    variables["SPILLWAY_PYTHON"] = variables.get("SPILLWAY_PYTHON") or sys.executable
    if folders := gpu_library_folders():
        variables["LD_LIBRARY_PATH"] = ":".join(filter(None, [variables.get("LD_LIBRARY_PATH"), *folders]))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    program = str(Path(__file__).parent / "bin" / "spillway")
    os.execve(program, [program, *sys.argv[1:]], variables)


if __name__ == "__main__":
    main()
