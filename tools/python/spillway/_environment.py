"""What the native code takes from the Python environment that it is installed in."""

import sys
from pathlib import Path

from . import _native


def gpu_library_folders() -> list[str]:
    """Those of NVIDIA's wheels, in the order in which Python would import them."""
    return [
        str(folder) for entry in sys.path if entry for folder in sorted(Path(entry).absolute().glob("nvidia/*/lib"))
    ]


def share_with_native_code() -> None:
    _native.use_environment(sys.executable, gpu_library_folders())
