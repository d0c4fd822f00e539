import errno
import signal
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch

from tests.support import ROOT
from utils.checkpoint import load_checkpoint, save_checkpoint
from utils.errors import UserError


@pytest.fixture
def path(tmp_path):
    save_checkpoint(tmp_path / "last.tar", {"epoch": 1, "state_dict": {"w": torch.ones(999)}})
    return tmp_path / "last.tar"


def test_a_full_disk_leaves_the_previous_checkpoint(path, monkeypatch):
    def fill(self, content):
        self.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    with pytest.raises(UserError, match="last.tar: No space left"):
        save_checkpoint(path, {"epoch": 2, "state_dict": {}})
    assert load_checkpoint(path)["epoch"] == 1 and list(path.parent.iterdir()) == [path]


def test_a_kill_during_a_save_leaves_the_previous_checkpoint(path):
    code = "import os, sys, pathlib; from utils.checkpoint import save_checkpoint\n"
    code += "os.fsync = lambda _: os.kill(os.getpid(), 9); save_checkpoint(pathlib.Path(sys.argv[1]), {'epoch': 2})"
    assert subprocess.run([sys.executable, "-c", code, path], cwd=ROOT).returncode == -signal.SIGKILL
    assert load_checkpoint(path)["epoch"] == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"\x80?", b"\x81?", 1)), "damaged"),
        (lambda path: path.write_text("hello"), "not a checkpoint"),
        (lambda path: torch.save({"model": {}}, path), "not a Lanecast or SIMPL checkpoint"),
        (lambda path: torch.save({"state_dict": {}, "args": Namespace()}, path), "could run their code"),
        (lambda path: save_checkpoint(path, {"state_dict": {}, "version": 99}), "format 99"),
    ],
)
def test_a_bad_checkpoint_is_refused(path, spoil, message):
    spoil(path)
    with pytest.raises(UserError, match=f"last.tar .*{message}"):
        load_checkpoint(path)
