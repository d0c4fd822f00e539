"""A feature store is not lost by accident, and says when it holds less than its split."""

import os
import shutil
import signal
import sys
from dataclasses import replace

import pytest

import preprocess
import visualize
from data.store import Store
from data.store.writer import write_store
from data.synthetic import Synthetic
from tests.made_up_recordings import drive
from tests.support import assert_same_scene, evaluate, read_json
from utils.errors import UserError

BASELINE = ["--adv_cfg_path", "config.constant_velocity_av1_cfg"]


def run(*flags):
    return preprocess.main([*map(str, flags), "--mode", "val", "--workers", "1", "--no_pbar"])


@pytest.fixture(autouse=True)
def small_is_two(monkeypatch):
    monkeypatch.setattr(preprocess, "SMALL_SCENES", 2)


@pytest.mark.parametrize("has_dot_files", [True, False])
@pytest.mark.parametrize("newcomer", ["small", "synthetic"])
def test_real_scenes_are_replaced_only_on_request(raw, tmp_path, newcomer, has_dot_files):
    run("--data_dir", raw / "av1", "--save_dir", tmp_path)
    for path in () if has_dot_files else (tmp_path / "val").glob(".*"):
        path.unlink()
    flags = ["--data_dir", raw / "av1", "--small"] if newcomer == "small" else ["--synthetic", 2]
    with pytest.raises(UserError, match="holds 3 real scenes.*--overwrite"):
        run(*flags, "--save_dir", tmp_path)
    assert len(Store(tmp_path / "val")) == 3
    assert run(*flags, "--save_dir", tmp_path, "--overwrite") == 0
    assert len(Store(tmp_path / "val")) == 2


def test_another_recording_does_not_replace_the_first(tmp_path):
    for day, shift in (("monday", 0), ("tuesday", 1), ("wednesday", 2)):
        (tmp_path / day).mkdir()
        for name in (f"{day}.csv", f"{day}/tracks.csv"):
            drive().assign(y=lambda rows, shift=shift: rows.y + shift).to_csv(tmp_path / name, index=False)

    def cut(folder, *names, more=()):
        run("--tracks", *(tmp_path / name for name in names), "--data_ver", "av1", "--save_dir", folder, *more)
        return sorted(set(Store(folder / "val").column("city")))

    cut(tmp_path / "a", "monday.csv")
    cut(tmp_path / "b", "monday/tracks.csv")
    for folder, name in (("a", "tuesday.csv"), ("b", "tuesday/tracks.csv")):
        with pytest.raises(UserError, match="from .*monday.*To keep both, give --tracks all the files.*--overwrite"):
            cut(tmp_path / folder, name)
    assert cut(tmp_path / "a", "tuesday.csv", "monday.csv") == ["monday", "tuesday"]
    with pytest.raises(UserError, match="would be replaced"):
        cut(tmp_path / "a", "tuesday.csv", "wednesday.csv")
    assert cut(tmp_path / "a", "wednesday.csv", more=["--overwrite"]) == ["wednesday"]


def test_another_download_does_not_replace_the_first_but_a_moved_one_may(raw, tmp_path):
    run("--data_dir", raw / "av1", "--save_dir", tmp_path)
    with pytest.raises(UserError, match="holds 3 real scenes.*the 12 in .*To keep both, choose another --save_dir"):
        run("--data_dir", raw / "av1" / "train", "--save_dir", tmp_path)
    assert run("--data_dir", shutil.copytree(raw / "av1", tmp_path / "moved"), "--save_dir", tmp_path) == 0


@pytest.mark.parametrize("lanes_at", ["path.with_suffix('.json')", "Path(__file__).with_name('a.json')"])
def test_a_users_reader_gets_to_read_a_corrected_file_that_it_opens_by_itself(tmp_path, lanes_at, monkeypatch):
    monkeypatch.delitem(sys.modules, "with_lanes", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "with_lanes.py").write_text(f"""
import json
from pathlib import Path
import pandas as pd
from data.readers.source import SceneFiles
from data.scene import Scene
from data.spec import Spec

SPEC = Spec("mine", 0.1, 2, 1, reader="with_lanes:Files")

class Files(SceneFiles):
    pattern = "*.csv"

    def read(self, path):
        lanes = json.loads({lanes_at}.read_text())
        return Scene.from_dataframe(pd.read_csv(path), lanes, now=1, data_ver=SPEC, scene_id=path.stem)
""")
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "a.csv").write_text("track_id,timestep,x,y\n1,0,0,0\n1,1,0,0\n1,2,0,0\n")
    for y in ("nothing", 1, 2):
        for folder in (tmp_path, tmp_path / "raw"):
            (folder / "a.json").write_text(f"[[[0, {y}], [9, {y}]]]")
        status = run("--data_ver", "with_lanes.py:SPEC", "--data_dir", "raw", "--save_dir", tmp_path)
        assert status == 2 if y == "nothing" else Store(tmp_path / "val")[0].lanes.xy[0, 0, 1] == y


def test_a_store_copied_without_its_dot_files_is_still_ours(raw, tmp_path):
    run("--data_dir", raw / "av1", "--save_dir", tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns(".*"))
    assert run("--data_dir", raw / "av1", "--save_dir", tmp_path / "b") == 0
    assert Store(tmp_path / "b" / "val").fingerprint == Store(tmp_path / "a" / "val").fingerprint


@pytest.mark.parametrize(
    ("flag", "note"),
    [("--small", "first 2 of the split's 3 scenes"), ("--skip_bad", "1 broken scenes"), ("--overwrite", None)],
)
def test_only_a_submission_of_the_whole_split_is_called_validated(raw, tmp_path, capsys, flag, note):
    shutil.copytree(raw / "av1", tmp_path / "raw")
    if flag == "--skip_bad":
        (tmp_path / "raw" / "val" / "data" / "5.csv").write_text("")
    run("--data_dir", tmp_path / "raw", "--save_dir", tmp_path, flag)
    evaluate(tmp_path, *BASELINE, "--features_dir", tmp_path, "--submission", tmp_path / "entry.h5")
    output = capsys.readouterr().out
    assert ("submission, validated" in output) == (note is None)
    assert note is None or note in " ".join(read_json(tmp_path / "report.json")["notes"])


def test_an_open_store_keeps_its_scenes_when_the_features_are_written_again(tmp_path):
    write_store(Synthetic(6, "val"), tmp_path, shard_scenes=2)
    store, last = Store(tmp_path), Store(tmp_path)[5]
    write_store(Synthetic(3, "val", seed=1), tmp_path, shard_scenes=2)
    assert Store(tmp_path).fingerprint != store.fingerprint
    assert_same_scene(store[5], last)
    assert_same_scene(store.view(whole_map=True)[5], last)


class KillsItsWorker(Synthetic):
    def read(self, item):
        if item == self.items[-1]:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().read(item)


def test_a_killed_worker_is_reported(tmp_path):
    with pytest.raises(UserError, match="worker.*killed"):
        write_store(KillsItsWorker(40), tmp_path, workers=2)


def test_a_long_id_in_another_script_can_name_a_figure(tmp_path):
    class Renamed(Synthetic):
        def read(self, item):
            return replace(super().read(item), id="ж" * 150 + item)

    write_store(Renamed(2, "val"), tmp_path / "val")
    evaluate(tmp_path, *BASELINE, "--features_dir", tmp_path)
    flags = ["--features_dir", tmp_path, "--predictions", tmp_path / "predictions.parquet", "--worst", 2]
    visualize.main([*map(str, flags), "--output", str(tmp_path / "figures" / "worst.svg")])
    assert len(list((tmp_path / "figures").iterdir())) == 2
