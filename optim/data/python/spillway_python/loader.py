"""Runs first: reads the other modules from the program, makes them importable, and starts serving."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import BinaryIO

PACKAGE = "spillway_python"


class EmbeddedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, stream: BinaryIO) -> None:
        self.sources: dict[str, bytes] = {}
        while header := stream.readline().decode().split():
            name, size = header
            self.sources[PACKAGE if name == "__init__" else f"{PACKAGE}.{name}"] = stream.read(int(size))

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname not in self.sources:
            return None
        return importlib.machinery.ModuleSpec(fullname, self, is_package=fullname == PACKAGE)

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self.sources[module.__name__], f"<{module.__name__}>", "exec"), vars(module))


if __name__ == "__main__":
    stream: BinaryIO = globals()["requests"]  # Opened by the bootstrap in optim/data/python.cpp.
    sys.meta_path.insert(0, EmbeddedModules(stream))
    importlib.import_module(f"{PACKAGE}.serve").serve(stream, *sys.argv[1:])
