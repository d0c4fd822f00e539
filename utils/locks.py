"""One writer a folder. A lock ends with the process that holds it, even if that process is killed."""

import errno
import sys
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from utils.errors import UserError

BEAT_S = 1.0  # how often the holder of a lease shows that it is alive
SILENT_BEATS = 10  # a holder that misses so many is taken for dead
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class FolderLock:
    """`refusal` is the message for a writer that still finds the lock taken after `wait_s` seconds."""

    def __init__(self, path: Path, refusal: str, wait_s: float = 0.0) -> None:
        self._refusal, self._wait_s = refusal, wait_s
        self._lock = FileLock(path) if _has_flock(path.parent) else _Lease(path.with_name(f"{path.name}.lease"))

    def acquire(self) -> None:
        try:
            self._lock.acquire(timeout=self._wait_s)
        except Timeout:
            raise UserError(self._refusal) from None

    def require_held(self) -> None:
        """A process that was suspended for long may wake to find that its lease has passed to another."""
        if not self._lock.is_locked:
            raise UserError(self._refusal)

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> "FolderLock":
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def _has_flock(folder: Path) -> bool:
    """Clusters often mount Lustre or NFS without the system's own locks."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _NO_FLOCK
    return True


class _Lease:
    """A file that its holder keeps changing. No clocks are compared, so the nodes need not agree on the time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._token = uuid.uuid4().hex
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)

    @property
    def is_locked(self) -> bool:
        return (self._read() or "").startswith(self._token)

    def acquire(self, timeout: float) -> None:
        try:
            self._path.touch(exist_ok=False)
            self._beat()
        except FileExistsError:
            self._wait_for_silence(timeout)
            self._beat()
            time.sleep(2 * BEAT_S)  # of several that take over at once, the last to write keeps the lease
        if not self.is_locked:
            raise Timeout(str(self._path))
        self._heart.start()

    def release(self) -> None:
        self._released.set()
        if self._heart.is_alive():
            self._heart.join()
        if self.is_locked:
            self._path.unlink()

    def _wait_for_silence(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        last_beat = self._read()
        silent_beats = 0
        while last_beat is not None and silent_beats < SILENT_BEATS:
            time.sleep(BEAT_S)
            beat = self._read()
            is_alive = beat not in (last_beat, None)
            if is_alive and time.monotonic() > deadline:
                raise Timeout(str(self._path))
            silent_beats = 0 if is_alive else silent_beats + 1
            last_beat = beat

    def _keep_beating(self) -> None:
        while not self._released.wait(BEAT_S):
            with suppress(OSError):  # a file server that stalls gets the next beat
                if self.is_locked:
                    self._beat()

    def _beat(self) -> None:
        """Written over the last one, so that a reader never finds the file empty."""
        self._path.touch()
        with self._path.open("r+", encoding="ascii") as file:
            file.write(f"{self._token} {time.monotonic_ns()}")

    def _read(self) -> str | None:
        try:
            return self._path.read_text(encoding="ascii", errors="replace")
        except FileNotFoundError:
            return None
