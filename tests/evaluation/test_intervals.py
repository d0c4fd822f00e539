"""The intervals hold the true mean about as often as they say, also where the scenes overlap."""

import numpy as np
import pandas as pd
import pytest

import compare
import preprocess
from data.vocabulary import RECORDINGS
from evaluation.intervals import bootstrap, groups_of
from tests.made_up_recordings import drive
from tests.support import evaluate, read_json

STEPS, TRIALS = 20, 200


def windows(random, lengths, stay, place_spread):
    """Every window of some recordings, with its people's sum of errors and their number. The true mean error is 1.

    A person's error is partly their own, partly that of the steps in the window, and partly that of the place.
    """
    ids, sums, counts = [], [], []
    for recording, length in enumerate(lengths):
        total, count, place = np.zeros(length), np.zeros(length), random.normal(0, place_spread)
        for start in random.integers(-stay, length, (length + stay) // 6):
            present = np.arange(max(start, 0), min(start + stay - STEPS, length))
            by_step = np.convolve(random.normal(0, 1, length + STEPS - 1), np.ones(STEPS) / STEPS, "valid")
            total[present] += random.exponential(1) + place + by_step[present]
            count[present] += 1
        ids += [f"take-{recording}-{step}" for step in np.flatnonzero(count)]
        sums.append(total[count > 0])
        counts.append(count[count > 0])
    return ids, {"error": (np.concatenate(sums), np.concatenate(counts))}


@pytest.mark.parametrize(
    ("lengths", "stay", "place_spread"),
    [([500], 40, 0), ([500], 100, 0), ([90], 40, 0), ([400, 60], 40, 0), ([60] * 5, 40, 0.5), ([30] * 12, 40, 0.5)],
    ids=["one recording", "long stays", "a short one", "uneven ones", "five places", "twelve places"],
)
def test_intervals_over_overlapping_windows_cover_the_true_mean(lengths, stay, place_spread, monkeypatch):
    monkeypatch.setattr("evaluation.intervals.RESAMPLES", 100)
    covered = np.zeros(2)
    for seed in range(TRIALS):
        ids, totals = windows(np.random.default_rng(seed), lengths, stay, place_spread)
        estimates = [bootstrap(totals, groups)["error"] for groups in (groups_of(ids, RECORDINGS, STEPS), None)]
        covered += [estimate["low"] < 1 < estimate["high"] for estimate in estimates]
    in_groups, one_by_one = covered / TRIALS
    assert in_groups >= 0.9 and one_by_one < 0.6


def test_an_errors_interval_stops_at_zero_and_a_differences_does_not():
    totals, groups = {"error": (np.array([1.0, 9.0]), np.ones(2))}, np.arange(2)
    assert bootstrap(totals, groups)["error"]["low"] == 0
    assert bootstrap(totals, groups, is_difference=True)["error"]["low"] < 0


def test_eval_and_compare_draw_the_same_groups(tmp_path):
    drive(seconds=130).to_csv(tmp_path / "drive.csv", index=False)
    flags = ["--tracks", tmp_path / "drive.csv", "--data_ver", "av1", "--mode", "val", "--save_dir", tmp_path]
    preprocess.main([*map(str, flags), "--workers", "1", "--no_pbar"])
    flags = ["--adv_cfg_path", "config.constant_velocity_av1_cfg", "--features_dir", tmp_path]
    evaluate(tmp_path / "a", *flags)
    evaluate(tmp_path / "b", *flags, "--set", "net.window=15", "--baseline", tmp_path / "a" / "predictions.parquet")
    groups = ["--group", "a", tmp_path / "a", "--group", "b", tmp_path / "b"]
    compare.main(list(map(str, [*groups, "--output", tmp_path / "table.csv"])))

    report, row = read_json(tmp_path / "b" / "report.json"), pd.read_csv(tmp_path / "table.csv").iloc[1]
    paired = report["compared"]["baseline"]["difference"]["minfde_k"]
    assert (report["scenes"], report["groups"]) == (126, 4) and paired["low"] < paired["high"]
    assert [row["minfde_k_diff_low"], row["minfde_k_diff_high"]] == pytest.approx([paired["low"], paired["high"]])
