"""What eval.py makes of files that are doubled or incomplete, and of a folder or a disk that it cannot use."""

import resource
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

from evaluation.forecast import Forecast
from evaluation.predictions import PredictionFile
from models.constant_velocity import ConstantVelocity
from tests.support import TINY, USER, evaluate, finish, loader_for, read_json, start, write_submission
from utils.errors import UserError
from utils.files import only_writer

CHANCES = [0.3, 0.25, 0.2, 0.12, 0.08, 0.05]


@pytest.fixture
def by_hand(tmp_path):
    """Flags that score six modes against three labelled tracks, of which track 2 is focal.

    Mode k is the truth moved sideways by 1 + k metres, but mode 1 ends on the truth.
    """
    x = np.arange(1.0, 61)
    labels = {"scenario_id": "s", "track_id": ["0", "1", "2"], "is_focal_track": [False, False, True]}
    labels |= {"gt_trajectory_x": [x] * 3, "gt_trajectory_y": [np.full(60, 9.0 * track) for track in range(3)]}
    pd.DataFrame(labels).to_parquet(tmp_path / "labels.parquet")
    y = [np.full(60, 19.0 + mode) for mode in range(6)]
    y[1][-1] = 18
    modes = {"scenario_id": "s", "track_id": "2", "probability": CHANCES}
    modes |= {"predicted_trajectory_x": [x] * 6, "predicted_trajectory_y": y}
    pd.DataFrame(modes).to_parquet(tmp_path / "modes.parquet")
    return ["--labels", tmp_path / "labels.parquet", "--predictions", tmp_path / "modes.parquet"]


def test_labels_that_flag_their_focal_track_give_the_figures_worked_by_hand(by_hand, tmp_path, capsys):
    metrics = evaluate(tmp_path, *by_hand)
    expected = {"minfde_k": 0, "minade_k": 2 * 59 / 60, "lowest_ade_k": 1, "brier_ade_k": 1 + 0.7**2}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert read_json(tmp_path / "report.json")["official_names"]["lowest_ade_k"] == "minADE"
    rows = {line.split()[0]: line.split()[-1] for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert rows["lowest_ade_k"] == "minADE" != rows["minade_k"]


@pytest.mark.parametrize("again", [slice(None), slice(0, 1)], ids=["every row", "one row"])
def test_rows_that_were_written_twice_are_refused(by_hand, tmp_path, again):
    modes = pd.read_parquet(tmp_path / "modes.parquet")
    pd.concat([modes, modes[again]]).to_parquet(tmp_path / "modes.parquet")
    with pytest.raises(UserError, match="modes.parquet repeats rows of track 2 in scene s"):
        evaluate(tmp_path, *by_hand)


def test_a_label_may_be_repeated_but_not_contradicted(by_hand, tmp_path):
    expected, labels = evaluate(tmp_path, *by_hand), pd.read_parquet(tmp_path / "labels.parquet")
    pd.concat([labels, labels]).to_parquet(tmp_path / "labels.parquet")
    assert evaluate(tmp_path, *by_hand) == expected
    pd.concat([labels, labels.assign(gt_trajectory_x=labels.gt_trajectory_y)]).to_parquet(tmp_path / "labels.parquet")
    with pytest.raises(UserError, match="different labels for track 0 of scene s"):
        evaluate(tmp_path, *by_hand)


def test_agents_that_one_file_of_an_ensemble_lacks_are_named(trained, features, tmp_path):
    data = ["--features_dir", features / "av1"]
    for agents in ("all", "focal"):
        evaluate(tmp_path / agents, "--model_path", trained["av1"], *data, "--agents", agents)
    flags = [*data, "--agents", "all", "--predictions", *tmp_path.glob("*/predictions.parquet")]
    with pytest.raises(UserError, match="agents of scene 2 are missing from .*focal/predictions.parquet"):
        evaluate(tmp_path, *flags)
    assert evaluate(tmp_path, *flags, "--allow_partial")["agents"] == 7
    assert len(read_json(tmp_path / "report.json")["left_out"]["agents without a forecast"]) > 7


def test_the_report_states_k_and_top_k_sets_it(features, tmp_path, capsys):
    net = loader_for("lanecast", "av1", "net.g_num_modes=20").get_model()
    torch.save({"state_dict": net.state_dict()}, tmp_path / "m.tar")
    flags = ["--adv_cfg_path", "config.lanecast_av1_cfg", "--features_dir", features / "av1"]
    flags += ["--model_path", tmp_path / "m.tar", "--set", *TINY["lanecast"], "net.g_num_modes=20"]
    six = evaluate(tmp_path, *flags)
    assert "--top_k 20 scores them all" in capsys.readouterr().out
    twenty = evaluate(tmp_path, *flags, "--top_k", 20)
    assert (six["k"], twenty["k"]) == (6, 20) and twenty["minfde_k"] < six["minfde_k"]


def test_a_second_writer_to_one_folder_is_refused(by_hand, tmp_path):
    with only_writer(tmp_path, "eval", "--output_dir"), pytest.raises(UserError, match="another eval.py is writing"):
        evaluate(tmp_path, *by_hand)
    assert not (tmp_path / "predictions.parquet").exists()
    assert evaluate(tmp_path, *by_hand)["scenes"] == 1


def test_a_full_temporary_folder_is_not_blamed_on_the_file(by_hand, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: open("/dev/full", "wb", buffering=0))  # noqa: SIM115
    with pytest.raises(UserError, match="temporary folder .*No space left on device.*TMPDIR"):
        evaluate(tmp_path, *by_hand)


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_submission_that_does_not_fit_on_the_disk_leaves_the_earlier_one(tmp_path):
    forecast = Forecast("1", ["a"], np.random.default_rng(0).normal(size=(1, 6, 30, 2)), np.full((1, 6), 1 / 6))
    path = tmp_path / "entry.h5"
    path.write_text("earlier")
    with (
        pytest.raises(UserError, match="cannot write .*entry.h5: File too large"),
        files_of_at_most(2000),
        write_submission(path, "av1", ["1"]) as add,
    ):
        add(forecast)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("entry.h5", "earlier")]


def test_compiling_for_several_gpus_in_one_process_is_refused(trained, tmp_path):
    with pytest.raises(UserError, match="--compile does not work with several --device_ids"):
        evaluate(tmp_path, "--model_path", trained["av1"], "--compile", "--device_ids", 0, 1)


SAMPLER = ["--adv_cfg_path", USER / "spy_cfg.py", "--set", "net.network=spy:Sampler", "--agents", "complete"]


def test_a_sampler_scores_the_same_at_any_batch_size_and_its_draws_are_no_worlds(features, tmp_path):
    flags = [*SAMPLER, "--features_dir", features / "av1"]
    one, many = (evaluate(tmp_path / str(size), *flags, "--val_batch_size", size) for size in (1, 4))
    assert one == many != evaluate(tmp_path / "seed", *flags, "--seed", 1)

    # The same rows in somebody else's file, which does not say what they are, are read as worlds.
    ours, theirs = tmp_path / "1" / "predictions.parquet", tmp_path / "theirs.parquet"
    pq.write_table(pq.read_table(ours).replace_schema_metadata(None), theirs)
    assert PredictionFile(ours).joint is False
    assert (
        evaluate(tmp_path, "--predictions", ours, *flags[-4:]) == one
        and not read_json(tmp_path / "report.json")["notes"]
    )
    assert evaluate(tmp_path, "--predictions", theirs, *flags[-4:])["world_minfde"] != one["world_minfde"]
    assert "read with 7 scenes as joint worlds" in " ".join(read_json(tmp_path / "report.json")["notes"])


@pytest.mark.slow
def test_a_sampler_scores_the_same_on_any_number_of_ranks(features, tmp_path):
    flags = [*SAMPLER, "--features_dir", features / "av1", "--val_batch_size", 2]
    finish(start("eval.py", *flags, "--output_dir", tmp_path / "ranks", "--workers", 1, processes=3))
    assert read_json(tmp_path / "ranks" / "metrics.json") == evaluate(tmp_path, *flags)


def test_the_latency_of_a_single_batch_leaves_out_the_warm_up(features, tmp_path, monkeypatch):
    clock, forward = [0.0], ConstantVelocity.forward

    def slow_at_first(self, inputs):
        clock[0] += 0.007 if clock[0] else 10
        return forward(self, inputs)

    monkeypatch.setattr(ConstantVelocity, "forward", slow_at_first)
    monkeypatch.setattr("loader.score.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    evaluate(tmp_path, "--adv_cfg_path", "config.constant_velocity_av1_cfg", "--features_dir", features / "av1")
    assert read_json(tmp_path / "report.json")["latency_ms"] == pytest.approx(1)


def test_a_report_does_not_name_the_users_home(trained, features, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path.parent))
    monkeypatch.chdir(tmp_path)
    evaluate(tmp_path, "--model_path", trained["av1"], f"--features_dir={features / 'av1'}")
    assert str(tmp_path.parent) not in (tmp_path / "report.json").read_text()
    assert read_json(tmp_path / "report.json")["made_by"]["working_directory"] == f"~/{tmp_path.name}"
