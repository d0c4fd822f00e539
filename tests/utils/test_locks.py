"""One writer a folder, with the system's locks and on a file system that has none."""

import errno
import fcntl

import pytest

from utils import locks
from utils.errors import UserError
from utils.locks import FolderLock


@pytest.fixture
def no_flock(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(locks, "BEAT_S", 0.05)


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_second_writer_is_refused_until_the_first_is_done(tmp_path, request, has_flock):
    if not has_flock:
        request.getfixturevalue("no_flock")
    second = FolderLock(tmp_path / ".lock", "taken")
    with FolderLock(tmp_path / ".lock", "taken"), pytest.raises(UserError, match="taken"):
        second.acquire()
    with second:
        second.require_held()


def test_without_flock_a_dead_writers_lock_passes_on_and_it_cannot_write_if_it_wakes(tmp_path, no_flock):
    dead = FolderLock(tmp_path / ".lock", "taken")
    dead.acquire()
    dead._lock._released.set()  # its beats stop, and its file stays
    with FolderLock(tmp_path / ".lock", "taken") as requeued:
        requeued.require_held()
        with pytest.raises(UserError, match="taken"):
            dead.require_held()
