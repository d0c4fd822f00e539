"""Writing files safely: whole or not at all, by one process at a time, and with a record of what made them."""

import hashlib
import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import SoftFileLease, Timeout

from utils.classes import ROOT, files_named
from utils.errors import UserError

LOCK_WAIT_S = 15.0  # long enough for a stopped job to write its last checkpoint, or for its lease to expire
LEASE_S = 10.0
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
    """Yield a path that no other writer has. Whatever is still there after the block is removed."""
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


@contextmanager
def only_writer(folder: Path, script: str, flag: str) -> Iterator[Callable[[], None]]:
    """Hold a folder's lock against other runs of `script`. `flag` is the one that chooses another folder.

    The lock is a lease that its holder renews, so it needs no `flock`, and passes on if the holder is killed. This
    yields a check that it is still held, since a process that was suspended for long may have lost it.
    """
    refusal = UserError(f"another {script}.py is writing {folder}. Wait for it, or choose another {flag}.")
    lease = SoftFileLease(folder / f".{script}.lease", lease_duration=LEASE_S)

    def require_held() -> None:
        if lease.owner is None or lease.owner.token != lease.token:
            raise refusal

    try:
        held = lease.acquire(timeout=LOCK_WAIT_S)
    except Timeout:
        raise refusal from None
    with held:
        yield require_held


class Spool:
    """Bytes that wait in a temporary file, and not in memory."""

    @cached_property
    def _file(self) -> Any:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def append(self, content: bytes) -> int:
        """Add bytes, and return where they start."""
        start = self._file.seek(0, os.SEEK_END)
        try:
            while content:  # a disk that is filling up takes only a part
                content = content[self._file.write(content) :]
        except OSError as error:
            raise UserError(
                f"cannot write to the temporary folder {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space there, or name another folder in TMPDIR."
            ) from error
        return start

    def read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)


def remove_leftovers(folder: Path, names: Iterable[str]) -> None:
    """Remove what killed writers of these files left behind. Only the holder of the folder's lock may."""
    for name in names:
        for scratch in folder.glob(f"{_SCRATCH}*{name}"):
            scratch.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def new_folder(name: str) -> Path:
    """Make a folder under runs/ that nobody else has, not even a job that starts in the same second."""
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
    """Escape any id so that it is one harmless part of a path. Different ids keep different names."""
    return re.sub(r"^[.-]|[^\w.-]", lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode()), text)


# --- What made a result ---


_PACKAGES = ("torch", "numpy", "pyarrow")


def describe_program(command: Sequence[str]) -> dict[str, Any]:
    """Return the command, the packages' versions and checksums of the code, as plain values for a JSON file."""
    versions = {name: version(name) for name in _PACKAGES}
    versions["python"] = platform.python_version()
    ours = [
        *ROOT.glob("*.py"),
        *(file for package in ROOT.glob("*/__init__.py") for file in package.parent.rglob("*.py")),
    ]
    source = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(ours))).hexdigest()
    code = {"commit": _commit(), "source_sha256": source, "files": describe_users_files()}
    return {"command": list(command), "versions": versions} | code


def describe_users_files() -> dict[str, str]:
    """Return the checksum of each file that has run, by its path, but for Python's, its libraries' and Lanecast's."""
    files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    others = (f"{sysconfig.get_path('stdlib')}{os.sep}", f"{ROOT}{os.sep}")
    own = {file for file in files if isinstance(file, str) and not file.startswith(others) and "-packages" not in file}
    own |= files_named & files  # which may lie in a clone, or be installed
    return {found["path"]: found["sha256"] for found in map(describe_file, sorted(filter(os.path.isfile, own)))}


def describe_file(path: str | Path) -> dict[str, Any]:
    """Return a file's path and its checksum, which tells it from a later file of the same name."""
    checksum = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            checksum.update(block)
    return {"path": str(Path(path).resolve()), "sha256": checksum.hexdigest()}


def without_home(facts: Any) -> Any:
    """Write the home folder as `~` in plain values, so that a report that is passed on does not name its author."""
    home = re.escape(json.dumps(os.path.expanduser("~"))[1:-1])
    return json.loads(re.sub(rf'(?<=["=]){home}(?=["/\\])', "~", json.dumps(facts)))


def _commit() -> str | None:
    with suppress(OSError):
        if (ROOT / ".git").exists():
            command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=40"]
            return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
    return None
