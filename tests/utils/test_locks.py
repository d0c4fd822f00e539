"""One writer a folder."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import ROOT
from utils import files
from utils.errors import UserError
from utils.files import only_writer

HOLDER = """import sys
from pathlib import Path
from utils import files
files.LEASE_S = 0.5
with files.only_writer(Path(sys.argv[1]), "train", "--output_dir") as require_held:
    input("holding\\n")
    require_held()
"""


@pytest.fixture
def holder(tmp_path, monkeypatch):
    """Another process, which holds the folder until it is sent a line."""
    monkeypatch.setattr(files, "LEASE_S", 0.5)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], cwd=ROOT, text=True, **pipes) as process:
        assert process.stdout.readline() == "holding\n"
        yield process
        process.kill()


def hold(folder):
    with only_writer(folder, "train", "--output_dir") as require_held:
        require_held()


def test_a_second_writer_is_refused_until_the_first_is_done(holder, tmp_path):
    with pytest.raises(UserError, match="another train.py is writing .* choose another --output_dir"):
        hold(tmp_path)
    holder.communicate("\n")
    hold(tmp_path)
    assert holder.returncode == 0 and not list(tmp_path.iterdir())


def test_a_killed_writers_lock_passes_on(holder, tmp_path):
    holder.kill()
    holder.wait()
    assert list(tmp_path.iterdir())
    hold(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_suspended_writer_loses_its_lock_and_cannot_write_if_it_wakes(holder, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LOCK_WAIT_S", 10)
    os.kill(holder.pid, signal.SIGSTOP)
    with only_writer(tmp_path, "train", "--output_dir") as require_held:
        os.kill(holder.pid, signal.SIGCONT)
        assert "another train.py is writing" in holder.communicate("\n")[1]
        require_held()
