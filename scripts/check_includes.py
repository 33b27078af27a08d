"""Checks that includes point one way, and that CUDA's headers stay in folders named cuda/.

Usage, from the project's root: check_includes.py FILE...
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

MAY_INCLUDE = {
    "runtime": {"runtime"},
    "chunks": {"runtime", "chunks"},
    "placement": {"runtime", "chunks", "placement"},
    "optim": {"runtime", "chunks", "placement", "models", "optim"},
    "models": {"runtime", "models"},
    "tools": {"runtime", "chunks", "placement", "optim", "models", "tools"},
}
INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)[>"]')
CUDA_HEADER = re.compile(
    r"(cuda|cublas|cudnn|curand|cupti|cutlass|nccl|nvml|nvrtc|nvtx|nvToolsExt|cooperative_groups|cub/|thrust/|mma\.h)"
)


def includes(file: Path) -> Iterator[tuple[int, str, bool]]:
    """Yields the line number, the name, and whether the header is the project's own."""
    for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), start=1):
        if match := INCLUDE.match(line):
            yield number, match[2], Path(match[2]).is_file() or (match[1] == '"' and not CUDA_HEADER.match(match[2]))


def cuda_header_behind(name: str, seen: set[str]) -> str | None:
    """The CUDA header that including `name` brings in, directly or through the project's headers."""
    if not Path(name).is_file():
        return name if CUDA_HEADER.match(name) else None
    seen.add(name)
    for _, inner, _ in includes(Path(name)):
        if inner not in seen and (header := cuda_header_behind(inner, seen)):
            return header
    return None


def faults(file: Path) -> Iterator[str]:
    folder = file.parts[0]
    if folder == "tests":
        return
    if folder not in MAY_INCLUDE:
        yield f"{file}: {folder} has no place in the order of folders; add it to {sys.argv[0]}"
        return
    for number, name, own in includes(file):
        if own and (".." in Path(name).parts or not Path(name).is_file()):
            yield f"{file}:{number}: {name} is not a path from the project's root"
        elif own and Path(name).parts[0] not in MAY_INCLUDE[folder]:
            yield f"{file}:{number}: {folder}/ may include only {', '.join(sorted(MAY_INCLUDE[folder]))}, not {name}"
        elif "cuda" not in file.parent.parts and (header := cuda_header_behind(name, set())):
            yield f"{file}:{number}: this brings in {header}, which belongs in a folder named cuda/"


def main() -> int:
    found = [fault for name in sys.argv[1:] for fault in faults(Path(name))]
    for fault in found:
        print(fault)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
