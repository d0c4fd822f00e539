"""A model is not scored on what it has trained on, unless that is asked for. The result is then marked."""

import shutil

import pandas as pd
import pytest
import torch

import compare
import preprocess
import train
from data.store import Store
from data.store.writer import write_store
from data.synthetic import Synthetic
from tests.made_up_recordings import drive
from tests.support import TINY, USER, evaluate, history, read_json, write_pedestrians
from utils.errors import UserError

MARK = "(seen in training)"
pytestmark = pytest.mark.usefixtures("no_figures")


def write(*flags):
    assert preprocess.main([*map(str, flags), "--workers", "1", "--no_pbar"]) == 0


def fit(features, folder, *flags, data_ver="av1"):
    config = ["--adv_cfg_path", f"config.routecast_{data_ver}_cfg", "--set", *TINY["routecast"], "--train_epochs", 1]
    train.main(list(map(str, [*config, "--features_dir", features, "--output_dir", folder, "--no_pbar", *flags])))
    return folder / "last.tar"


def as_an_older_release_wrote_it(path):
    checkpoint = torch.load(path)
    del checkpoint["trained_on"]
    torch.save(checkpoint, path.with_name("older.tar"))
    return path.with_name("older.tar")


def test_a_fold_is_not_scored_on_another_folds_test_split(tmp_path):
    write("--data_dir", write_pedestrians(tmp_path / "raw"), "--save_dir", tmp_path / "f")
    zara1 = fit(tmp_path / "f" / "zara1", tmp_path / "zara1", data_ver="eth_ucy")
    tuned = fit(tmp_path / "f" / "eth", tmp_path / "tuned", "--model_path", zara1, data_ver="eth_ucy")
    assert "seen" not in history(tmp_path / "zara1")[0]
    for checkpoint in (zara1, as_an_older_release_wrote_it(zara1), tuned):
        with pytest.raises(UserError, match=r"has trained on 3 of the 4 scenes in .*eth/test.*--allow_seen"):
            evaluate(tmp_path, "--model_path", checkpoint, "--features_dir", tmp_path / "f" / "eth", "--mode", "test")
    for mode in ("val", "test"):
        own = ["--features_dir", tmp_path / "f" / "zara1", "--mode", mode]
        assert "seen" not in evaluate(tmp_path, "--model_path", zara1, *own)


def test_a_recording_is_known_under_another_name_and_at_another_stride(tmp_path):
    rows = drive(hz=25, seconds=12)
    tables = {"train": rows, "val": rows[rows.time >= 2], "test": rows.assign(x=rows.x + 0.5 * rows.time)}
    for stride, (split, table) in enumerate(tables.items(), 7):
        path = tmp_path / split / ("copy.csv" if split == "val" else "drive.csv")
        path.parent.mkdir()
        table.to_csv(path, index=False)
        write("--tracks", path, "--data_ver", "av1", "--mode", split, "--stride", stride, "--save_dir", tmp_path / "f")
    flags = ["--model_path", fit(tmp_path / "f", tmp_path / "run"), "--features_dir", tmp_path / "f"]
    assert history(tmp_path / "run")[0]["seen"] is True and MARK in (tmp_path / "run" / "train.log").read_text()
    with pytest.raises(UserError, match="has trained on 7 of the 7 scenes"):
        evaluate(tmp_path, *flags)
    assert "seen" not in evaluate(tmp_path, *flags, "--mode", "test")


def test_a_run_that_trained_on_val_is_marked_in_every_table(features, trained, tmp_path, capsys):
    data = ["--features_dir", features / "av1"]
    checkpoint = fit(features / "av1", tmp_path / "run", "--train_on_val")
    assert history(tmp_path / "run")[0]["seen"] is True
    for models in ([checkpoint], [as_an_older_release_wrote_it(checkpoint)], [trained["av1"], checkpoint]):
        with pytest.raises(UserError, match="has trained on 7 of the 7 scenes"):
            evaluate(tmp_path / "refused", "--model_path", *models, *data)
    assert not (tmp_path / "refused").exists()

    capsys.readouterr()
    assert evaluate(tmp_path / "seen", "--model_path", checkpoint, *data, "--allow_seen")["seen"] == 7
    assert MARK in capsys.readouterr().out and read_json(tmp_path / "seen" / "report.json")["seen"] == 7
    assert evaluate(tmp_path / "again", "--predictions", tmp_path / "seen" / "predictions.parquet", *data)["seen"] == 7
    assert "seen" not in evaluate(tmp_path / "fair", "--model_path", trained["av1"], *data, "--allow_seen")
    for name in ("table.md", "table.tex", "table.csv"):
        groups = ["--group", "fair", tmp_path / "fair", "--group", "other", tmp_path / "again"]
        compare.main(list(map(str, [*groups, "--output", tmp_path / name])))
        for text in ((tmp_path / name).read_text(), *([capsys.readouterr().out] if name != "table.csv" else [])):
            assert f"other {MARK}" in text and f"fair {MARK}" not in text


def test_scenes_are_known_by_their_content_and_not_by_their_ids(features, trained, tmp_path):
    write_store(Synthetic(3, "train"), tmp_path / "same" / "val")
    write_store(Synthetic(3, "train", seed=5), tmp_path / "other" / "val")
    assert Store(tmp_path / "same" / "val").positions == Store(tmp_path / "other" / "val").positions
    with pytest.raises(UserError, match="has trained on 3 of the 3 scenes"):
        evaluate(tmp_path, "--model_path", trained["av1"], "--features_dir", tmp_path / "same")
    assert "seen" not in evaluate(tmp_path, "--model_path", trained["av1"], "--features_dir", tmp_path / "other")


def test_a_data_set_without_a_store_is_known_by_its_split(tmp_path):
    flags = ["--features_dir", "nowhere", "--no_pbar"]
    config = ["--adv_cfg_path", str(USER / "own_cfg.py"), "--train_epochs", "1", "--train_on_val"]
    train.main([*flags, *config, "--output_dir", str(tmp_path)])
    with pytest.raises(UserError, match="has trained on 7 of the 7 scenes"):
        evaluate(tmp_path, *flags, "--model_path", tmp_path / "last.tar")
    assert evaluate(tmp_path, *flags, "--model_path", tmp_path / "last.tar", "--allow_seen")["seen"] == 7


@pytest.mark.parametrize(("hz", "names"), [(10, "a"), (1, "a"), (25, "abc")])
def test_what_is_set_aside_from_recordings_shares_no_row_with_the_rest(tmp_path, hz, names):
    drive(hz, seconds=60).rename(columns={"time": "time_s"}).to_csv(tmp_path / "table.csv", index=False)
    paths = [shutil.copy(tmp_path / "table.csv", tmp_path / f"{name}.csv") for name in names]
    write("--tracks", *paths, "--data_ver", "av1", "--mode", "train", "--set_aside", 0.4, "--save_dir", tmp_path)
    rows = {}
    for split in ("train", "val"):
        spans = [(scene.city, *scene.timestamps_s[[0, -1]]) for scene in Store(tmp_path / split, whole_map=True)]
        times_s = pd.read_csv(tmp_path / "table.csv").time_s.unique()
        rows[split] = {(name, t) for name, start, end in spans for t in times_s if start - 1 / hz <= t <= end + 1 / hz}
    assert not rows["train"] & rows["val"]
    counts = [len(Store(tmp_path / split)) for split in ("train", "val")]
    assert counts[0] > counts[1] >= 0.4 * 56 * len(names)
