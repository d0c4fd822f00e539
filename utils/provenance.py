"""What made a result: the command, the code and the files, as plain values for a JSON file."""

import hashlib
import platform
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from utils.user_imports import ROOT

_PACKAGES = ("torch", "numpy", "pyarrow")
_BLOCK_BYTES = 2**20


def describe_program(command: Sequence[str]) -> dict[str, Any]:
    versions = {name: version(name) for name in _PACKAGES}
    versions["python"] = platform.python_version()
    return {"command": list(command), "versions": versions, "commit": _commit()}


def describe_file(path: str | Path) -> dict[str, Any]:
    """The checksum tells the file from a later one of the same name."""
    checksum = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum.update(block)
    return {"path": str(Path(path).resolve()), "sha256": checksum.hexdigest()}


def _commit() -> str | None:
    with suppress(OSError):
        if (ROOT / ".git").exists():
            command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=40"]
            return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
    return None
