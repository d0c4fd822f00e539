"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from utils.errors import UserError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the name `path` only if the block succeeds."""
    scratch = path.with_name(f".partial-{path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}. Any earlier version is intact.") from error
    finally:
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
