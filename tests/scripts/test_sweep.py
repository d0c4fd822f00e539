"""sweep.py, and tables of folds."""

import csv
import shutil

import numpy as np
import pytest

import compare
import preprocess
import sweep
from tests.support import TINY, evaluate, finish, read_json, start, write_pedestrians
from utils.errors import UserError

FOLDS = ("eth", "hotel")
TRAINED, BASELINE = "routecast_eth_ucy", "constant_velocity_eth_ucy"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A finished sweep's folder, and its flags."""
    folder = tmp_path_factory.mktemp("sweep")
    flags = ["--data_dir", write_pedestrians(folder / "raw"), "--save_dir", folder / "features", "--workers", 1]
    preprocess.main([*map(str, flags), "--no_pbar"])
    for fold in ("univ", "zara1", "zara2"):
        shutil.rmtree(folder / "features" / fold)
    flags = ["--adv_cfg_path", f"config.{BASELINE}_cfg", f"config.{TRAINED}_cfg", "--features_dir", folder / "features"]
    flags += ["--mode", "test", "--seeds", 0, 1, "--train_epochs", 1, "--device", "cpu", "--workers", 0, "--no_pbar"]
    flags = [*map(str, flags), "--output_dir", str(folder / "out")]
    assert sweep.main(flags) == 0
    return folder / "out", flags


def rows_of(path):
    return {row["group"]: row for row in csv.DictReader(path.read_text().splitlines())}


def result(folder, name, seed, fold):
    return folder / name / "test" / f"seed-{seed}" / fold


def test_a_key_is_the_plain_mean_of_the_folds(swept):
    folder, _ = swept
    scores = [[read_json(result(folder, TRAINED, seed, fold) / "metrics.json") for fold in FOLDS] for seed in (0, 1)]
    errors = np.array([[one["minade_k"] for one in of_seed] for of_seed in scores])
    rows = rows_of(folder / "table.csv")
    assert [(name, row["runs"]) for name, row in rows.items()] == [(BASELINE, "1"), (TRAINED, "2")]
    figures = [float(rows[TRAINED][key]) for key in ("minade_k", "minade_k_std", "hotel/minade_k")]
    assert figures == pytest.approx([errors.mean(), errors.mean(1).std(ddof=1), errors[:, 1].mean()])
    assert figures[1] > 0

    def margin(key):
        return float(rows[TRAINED][f"{key}_diff_high"]) - float(rows[TRAINED][f"{key}_diff"])

    assert margin("minade_k") == pytest.approx(np.hypot(margin("eth/minade_k"), margin("hotel/minade_k")) / 2)
    header = (folder / "table.md").read_text().splitlines()[0]
    assert "| eth/minade_k | eth/minfde_k | hotel/minade_k | hotel/minfde_k | minade_k |" in header
    assert r"hotel/minade\_k" in (folder / "table.tex").read_text()


def test_compare_takes_a_folder_for_each_run_or_for_each_fold(swept, tmp_path):
    folder, _ = swept
    for folds in ([""], FOLDS):
        words = ["--group", BASELINE, *(result(folder, BASELINE, 0, fold) for fold in folds)]
        words += ["--group", TRAINED, *(result(folder, TRAINED, seed, fold) for fold in folds for seed in (0, 1))]
        compare.main([*map(str, words), "--output", str(tmp_path / "table.csv")])
        assert rows_of(tmp_path / "table.csv") == rows_of(folder / "table.csv")


def test_compare_refuses_a_mean_that_is_no_benchmarks(swept, tmp_path):
    folder, _ = swept
    eth, hotel = (result(folder, TRAINED, 0, fold) for fold in FOLDS)
    features = folder.parent / "features" / "hotel"
    evaluate(tmp_path / "val", "--adv_cfg_path", f"config.{BASELINE}_cfg", "--features_dir", features)
    for seed in (0, 1):
        shutil.copytree(result(folder, TRAINED, seed, "eth"), tmp_path / "seeds" / str(seed))
    for folders, message in (
        ([eth, hotel, result(folder, TRAINED, 1, "eth")], "2 of eth, 1 of hotel"),
        ([eth, tmp_path / "val"], "one is of eth_ucy test convention A, and the other of eth_ucy val"),
        ([tmp_path / "seeds"], "on the same scenes"),
    ):
        with pytest.raises(UserError, match=message):
            compare.main(["--group", "ours", *map(str, folders), "--output", str(tmp_path / "table.md")])


def test_it_goes_on_where_it_stopped_and_does_nothing_twice(swept):
    folder, flags = swept
    table = (folder / "table.csv").read_text()
    shutil.rmtree(folder / TRAINED / "runs" / "seed-1" / "hotel")
    shutil.rmtree(result(folder, TRAINED, 1, "eth"))
    kept = [*folder.glob(f"{TRAINED}/runs/*/*/last.tar"), *folder.glob(f"{TRAINED}/test/seed-0/*/report.json")]
    written = [path.stat().st_mtime_ns for path in kept]
    assert sweep.main(flags) == 0
    assert (folder / "table.csv").read_text() == table
    assert len(kept) == 5 and [path.stat().st_mtime_ns for path in kept] == written


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (["--train_epochs", "2"], "train_epoches was 1 and is 2"),
        (["--set", "opt.init_lr=0.1"], "another experiment"),
        (["--seeds", "1", "1"], "only once"),
    ],
)
def test_runs_of_another_recipe_are_not_reused(swept, other, message):
    with pytest.raises(UserError, match=message):
        sweep.main([*swept[1], *other])


@pytest.mark.slow
def test_it_runs_under_the_launcher_on_a_data_set_without_folds(features, tmp_path):
    flags = ["--adv_cfg_path", "config.routecast_av1_cfg", "--features_dir", features / "av1", "--seeds", 0, 1]
    flags += ["--train_epochs", 1, "--output_dir", tmp_path, "--no_pbar", "--set", *TINY["routecast"]]
    assert "=== 2 of 2" in finish(start("sweep.py", *flags, processes=2))
    runs = [read_json(path)["settings"] for path in sorted(tmp_path.glob("*/runs/*/config.json"))]
    assert [(run["seed"], run["processes"]) for run in runs] == [(0, 2), (1, 2)]
    assert float(rows_of(tmp_path / "table.csv")["routecast_av1"]["minfde_k_std"]) > 0
