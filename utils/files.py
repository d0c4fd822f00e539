"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from utils.errors import UserError

_SCRATCH = ".partial-"
_SCRATCH_LETTERS = 50  # of the file's own name. A letter may take 4 bytes, and a name at most 255


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full disk, or any other refusal of the system, as a failure to write this file."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise UserError(f"cannot write {path}: {cause}. Any earlier version is intact.") from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the name `path` only if the block succeeds."""
    with scratch_beside(path) as scratch, writing(path):
        yield scratch
        put_in_place(scratch, path)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A path that no other writer has. Whatever is still there after the block is removed."""
    scratch = path.with_name(f"{_SCRATCH}{uuid.uuid4().hex[:8]}-{path.name[-_SCRATCH_LETTERS:]}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


def put_in_place(scratch: Path, path: Path) -> None:
    with scratch.open("rb+") as file:
        os.fsync(file.fileno())
    scratch.replace(path)


def remove_leftovers(folder: Path, names: Iterable[str]) -> None:
    """Remove what killed writers of these files left behind. Only the holder of the folder's lock may."""
    for name in names:
        for scratch in folder.glob(f"{_SCRATCH}*{name}"):
            scratch.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def new_folder(name: str) -> Path:
    """A folder under runs/ that nobody else has, even a job that starts in the same second."""
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
    number, folder = 1, Path("runs", stem)
    while True:
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            number += 1
            folder = Path("runs", f"{stem}-{number}")


def file_name(text: str) -> str:
    """Any id as one harmless part of a path. Different ids keep different names."""
    return re.sub(r"^[.-]|[^\w.-]", lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode()), text)
