import shutil
import signal
import tarfile

import pytest

import preprocess
from data.store import Store
from tests.support import evaluate, finish, start, wait_until
from utils.errors import UserError


def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


def run(*flags):
    return preprocess.main([*map(str, flags), "--no_pbar"])


@pytest.mark.slow
def test_a_killed_run_goes_on_to_the_same_store(tmp_path):
    flags = ["--synthetic", 1400, "--mode", "val", "--save_dir"]
    job = start("preprocess.py", *flags, tmp_path / "cut", "--workers", 2, "--no_pbar")
    journal = tmp_path / "cut" / "val" / ".journal.json"
    wait_until(lambda: journal.exists() and "shard-00000" in journal.read_text(), job)
    job.kill()
    finish(job, -signal.SIGKILL)
    with pytest.raises(UserError, match="unfinished"):
        Store(journal.parent)
    first = journal.with_name("shard-00000.arrow").stat().st_mtime_ns
    whole = start("preprocess.py", *flags, tmp_path / "whole", "--workers", 3, "--no_pbar")
    run(*flags, tmp_path / "cut", "--workers", 1)
    finish(whole)
    assert content(journal.parent) == content(tmp_path / "whole" / "val")
    assert journal.with_name("shard-00000.arrow").stat().st_mtime_ns == first


def test_broken_scenes_are_listed_and_the_rest_kept(raw, tmp_path, capsys):
    shutil.copytree(raw / "av1", tmp_path / "raw")
    (tmp_path / "raw" / "val" / "data" / "5.csv").write_text("")
    flags = ["--data_dir", tmp_path / "raw", "--save_dir", tmp_path, "--workers", 1]
    assert run(*flags) == 2 and "5.csv: the file is empty" in capsys.readouterr().err
    assert len(Store(tmp_path / "test")) == 3
    assert run(*flags, "--skip_bad") == 0
    assert (
        evaluate(tmp_path / "out", "--adv_cfg_path", "config.constant_velocity_av1_cfg", "--features_dir", tmp_path)[
            "scenes"
        ]
        == 2
    )
    assert "1 broken scenes were skipped" in (tmp_path / "out" / "report.json").read_text()
    shutil.copy(raw / "av1" / "val" / "data" / "5.csv", tmp_path / "raw" / "val" / "data")
    assert run(*flags) == 0 and len(Store(tmp_path / "val")) == 3


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_an_untidy_download_gives_the_same_store(raw, tmp_path, data_ver):
    untidy = tmp_path / "données d'été"
    if data_ver == "av1":
        shutil.copytree(raw / "av1" / "test_obs" / "data", untidy / "test")
        (untidy / "map_files").symlink_to(raw / "av1" / "map_files")
    else:
        shutil.copytree(raw / "av2" / "test", untidy / "test" / "part 1" / "deeper")
    for stray in (".DS_Store", "._3.csv", "._scenario_3.parquet", "notes.txt"):
        (untidy / "test" / stray).write_bytes(b"\0\5\26\7")
    (untidy / "test" / "loop").symlink_to(untidy / "test")
    run("--data_dir", untidy, "--save_dir", tmp_path / "a")
    run("--data_dir", raw / data_ver, "--save_dir", tmp_path / "b", "--mode", "test")
    assert content(tmp_path / "a" / "test") == content(tmp_path / "b" / "test")


def test_it_replaces_nothing_that_it_did_not_write(raw, tmp_path):
    (tmp_path / "val").mkdir()
    (tmp_path / "val" / "manifest.json").write_text("mine")
    with pytest.raises(UserError, match="not written by preprocess.py"):
        run("--data_dir", raw / "av1", "--save_dir", tmp_path, "--mode", "val")
    assert content(tmp_path / "val") == {"manifest.json": b"mine"}


@pytest.mark.slow
def test_constant_velocity_on_the_real_val_subset(shared, tmp_path):
    with tarfile.open(shared / "data" / "av1_subset.tar.xz") as archive:
        archive.extractall(tmp_path / "raw", (member for member in archive if "val/" in member.name), filter="data")
    run("--data_dir", tmp_path / "raw", "--map_dir", shared / "data" / "av1" / "map_files", "--save_dir", tmp_path)
    metrics = evaluate(tmp_path, "--adv_cfg_path", "config.constant_velocity_av1_cfg", "--features_dir", tmp_path)
    assert metrics["scenes"] == 803 and metrics["minfde_1"] == pytest.approx(5.52, abs=0.005)
