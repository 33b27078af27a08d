"""What pip builds with: scikit-build-core, and then auditwheel, which copies the shared libraries into the wheel."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from auditwheel.wheeltools import InWheel
from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist, get_requires_for_build_wheel

__all__ = ["build_sdist", "build_wheel", "get_requires_for_build_sdist", "get_requires_for_build_wheel"]


def add_notices(unpacked: Path) -> None:
    """auditwheel lists the system's packages that it has copied from, and their terms must travel with the copies."""
    for listing in unpacked.glob("*.dist-info/sboms/auditwheel.cdx.json"):
        for package in json.loads(listing.read_bytes())["components"]:
            if (notice := Path("/usr/share/doc", package["name"], "copyright")).exists():
                shutil.copyfile(notice, listing.parents[1] / "licenses" / f"{package['name']}.copyright")


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, list[str] | str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    with tempfile.TemporaryDirectory() as bare, tempfile.TemporaryDirectory() as whole:
        name = build.build_wheel(bare, config_settings, metadata_directory)
        subprocess.run([sys.executable, "-m", "auditwheel", "repair", "-w", whole, Path(bare, name)], check=True)
        (wheel,) = Path(whole).iterdir()
        with InWheel(wheel, Path(wheel_directory, wheel.name)) as unpacked:
            add_notices(unpacked)
        return wheel.name
