import csv
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import visualize
from data.store import Store
from data.store.writer import write_store
from data.synthetic import Synthetic
from evaluation.forecast import Forecast
from evaluation.predictions import write_predictions
from evaluation.truth import truth_of
from tests.support import evaluate, finish, official_av2, read_json, start, without_nll, write_submission
from utils.errors import UserError

SUFFIX = {"av1": "h5", "av2": "parquet"}


def truths(folder, agents="scored"):
    store = Store(folder)
    return [truth_of(store[i], agents) for i in range(len(store))]


@pytest.fixture(scope="module")
def scored(trained, features, tmp_path_factory):
    """The results of the av2 model on val, for the scored agents, with its multi-agent submission."""
    folder = tmp_path_factory.mktemp("scored")
    flags = ["--features_dir", features / "av2", "--agents", "scored", "--submission", folder / "multi.parquet"]
    evaluate(folder, "--model_path", trained["av2"], *flags)
    return folder


@pytest.mark.parametrize(("processes", "batch"), [(1, 1), (1, 3), (2, 2), pytest.param(4, 3, marks=pytest.mark.slow)])
def test_seven_scenes_score_the_same_however_they_are_split(trained, features, scored, tmp_path, processes, batch):
    flags = [
        "--model_path",
        trained["av2"],
        "--features_dir",
        features / "av2",
        "--agents",
        "scored",
        "--val_batch_size",
        batch,
    ]
    if processes == 1:
        evaluate(tmp_path, *flags)
    else:
        finish(start("eval.py", *flags, "--output_dir", tmp_path, processes=processes))
    metrics = read_json(tmp_path / "metrics.json")
    assert metrics["scenes"] == 7 and metrics == pytest.approx(read_json(scored / "metrics.json"), abs=1e-4)
    assert len(pd.read_parquet(tmp_path / "predictions.parquet")) == 7 * 3 * 6


def test_scores_that_wait_on_disk_give_the_same_files(trained, features, scored, tmp_path, monkeypatch):
    monkeypatch.setattr("evaluation.scores._AGENTS_IN_MEMORY", 4)
    monkeypatch.setattr("evaluation.report._ROWS_AT_ONCE", 5)
    evaluate(tmp_path, "--model_path", trained["av2"], "--features_dir", features / "av2", "--agents", "scored")
    assert len(pd.read_csv(tmp_path / "scenes.csv")) == 7 * 3
    for name in ("scenes.csv", "metrics.json"):
        assert (tmp_path / name).read_bytes() == (scored / name).read_bytes()


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_files_score_as_the_run_that_wrote_them_alone_or_ensembled_with_themselves(
    trained, features, tmp_path, data_ver
):
    submission, ours = tmp_path / f"entry.{SUFFIX[data_ver]}", tmp_path / "predictions.parquet"
    data = ["--features_dir", features / data_ver]
    metrics = without_nll(evaluate(tmp_path, "--model_path", trained[data_ver], *data, "--submission", submission))
    for files in ([ours], [submission], [ours, ours], [ours, submission]):
        assert evaluate(tmp_path / "again", "--predictions", *files, *data) == pytest.approx(metrics, abs=1e-6)
    twice = evaluate(tmp_path / "twice", "--model_path", trained[data_ver], trained[data_ver], *data)
    assert twice == pytest.approx(metrics, abs=1e-6)


def test_the_av1_submission_has_the_official_layout(trained, features, tmp_path):
    flags = ["--mode", "test", "--features_dir", features / "av1", "--submission", tmp_path / "entry.h5"]
    assert evaluate(tmp_path, "--model_path", trained["av1"], *flags) is None
    with h5py.File(tmp_path / "entry.h5") as file:
        table = file["argoverse_forecasting"]
        assert (table.shape, table.dtype, table.compression) == ((7 * 6 * 30, 4), np.float64, "gzip")
        rows = table[:].reshape(7, 6, 30, 4)
    assert rows[:, 0, 0, 0].tolist() == list(range(3, 22, 3))
    np.testing.assert_allclose(rows[..., 3].sum(1), 1)


@pytest.mark.parametrize("agents", ["focal", "scored"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_official_package_reads_and_scores_our_submissions_as_we_do(features, tmp_path, agents, tied):
    official = official_av2("datasets.motion_forecasting.eval.metrics")
    submission_type = official_av2("datasets.motion_forecasting.eval.submission").ChallengeSubmission
    random, known = np.random.default_rng(0), truths(features / "av2" / "val", agents)
    with write_predictions(tmp_path / "modes.parquet") as add:
        for truth in known:
            count = len(truth.xy)
            xy = truth.xy[:, None] + random.normal(0, 3, (count, 6, 1, 2))
            xy[-1, :, 9] = xy[0, :, 9] if count > 1 else xy[-1, :, 9]  # modes of the same number collide
            prob = np.full((count, 6), 1 / 6) if tied else random.dirichlet(np.ones(6), count)
            add(Forecast(truth.scene_id, truth.track_ids, xy, prob, joint=tied))
    flags = ["--features_dir", features / "av2", "--agents", agents, "--submission", tmp_path / "entry.parquet"]
    ours = evaluate(tmp_path, "--predictions", tmp_path / "modes.parquet", *flags)

    entry, theirs = submission_type.from_parquet(tmp_path / "entry.parquet"), []
    for truth in known:
        prob, paths = entry.predictions[truth.scene_id]
        worlds = np.array([paths[track] for track in truth.track_ids])
        fde = official.compute_world_fde(worlds, truth.xy)
        errors = (
            official.compute_world_ade(worlds, truth.xy),
            fde,
            official.compute_world_brier_fde(worlds, truth.xy, prob),
        )
        shares = official.compute_world_misses(worlds, truth.xy), official.compute_world_collisions(worlds)
        theirs.append([values[fde.argmin()] for values in (*errors, *(share.mean(0) for share in shares))])
    names = ["minade_k", "minfde_k", "brier_fde_k", "mr_k"]
    if agents == "scored":
        names = ["world_minade", "world_minfde", "world_brier_fde", "actor_mr", "actor_cr"]
        assert ours["actor_cr"] == pytest.approx(2 / 3 if tied else 0)
    assert [ours[name] for name in names] == pytest.approx(np.mean(theirs, 0)[: len(names)].tolist(), abs=1e-6)


def test_a_multi_agent_submission_scores_the_worlds_of_its_run(features, scored, tmp_path):
    flags, metrics = ["--features_dir", features / "av2", "--agents", "scored"], read_json(scored / "metrics.json")
    assert evaluate(tmp_path, "--predictions", scored / "predictions.parquet", *flags) == pytest.approx(
        without_nll(metrics)
    )
    again = evaluate(tmp_path, "--predictions", scored / "multi.parquet", *flags)
    joint = [name for name in metrics if name.startswith(("world", "actor"))]
    assert len(joint) == 5 and [again[n] for n in joint] == pytest.approx([metrics[n] for n in joint], abs=1e-6)


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_the_truth_scores_zero(real, tmp_path, data_ver):
    known, path = truths(real / data_ver / "val", "focal"), tmp_path / f"truth.{SUFFIX[data_ver]}"
    with write_submission(path, data_ver, [truth.scene_id for truth in known]) as add:
        for truth in known:
            add(Forecast(truth.scene_id, truth.track_ids, truth.xy[:, None], np.ones((1, 1))))
    metrics = evaluate(tmp_path, "--predictions", path, "--features_dir", real / data_ver)
    assert [metrics.pop(name) for name in ("scenes", "agents", "k")] == [len(known), len(known), 6]
    assert metrics.pop("off_road", 0) < 0.5 and not any(metrics.values())


def test_published_labels_score_a_split_that_has_none(trained, features, scored, tmp_path):
    class Hidden(Synthetic):
        items = Synthetic(7, "val").items

    write_store(Hidden(7, "test", "av2"), tmp_path / "test")
    rows = [
        (t.scene_id, track, *xy.T)
        for t in truths(features / "av2" / "val")
        for track, xy in zip(t.track_ids, t.xy, strict=True)
    ]
    labels = pd.DataFrame(rows, columns=["scenario_id", "track_id", "gt_trajectory_x", "gt_trajectory_y"])
    labels.to_parquet(tmp_path / "labels.parquet")
    flags, expected = ["--mode", "test", "--labels", tmp_path / "labels.parquet"], read_json(scored / "metrics.json")
    metrics = evaluate(
        tmp_path / "a", *flags, "--agents", "scored", "--model_path", trained["av2"], "--features_dir", tmp_path
    )
    assert metrics == pytest.approx(without_nll(expected), abs=1e-4)
    metrics = evaluate(tmp_path / "b", *flags, "--agents", "scored", "--predictions", scored / "multi.parquet")
    assert metrics["world_minfde"] == pytest.approx(expected["world_minfde"])

    labels.rename(columns={"gt_trajectory_x": "xs"}).to_parquet(tmp_path / "labels.parquet")
    with pytest.raises(UserError, match="no column gt_trajectory_x; its columns are scenario_id, track_id, xs"):
        evaluate(tmp_path / "c", *flags, "--predictions", scored / "multi.parquet")


def test_missing_and_surplus_scenes_are_named_in_a_shuffled_file(features, scored, tmp_path):
    frame = pd.read_parquet(scored / "predictions.parquet").sample(frac=1, random_state=0)
    frame.replace({"scenario_id": {"5": "stranger"}}).to_parquet(tmp_path / "odd.parquet")
    flags = ["--predictions", tmp_path / "odd.parquet", "--features_dir", features / "av2"]
    with pytest.raises(UserError, match=r"missing from .*: 5; 1 scenes are surplus in .*: stranger"):
        evaluate(tmp_path, *flags)
    rows = pd.read_csv(scored / "scenes.csv").query("role == 'focal' and scenario_id != 5")
    assert evaluate(tmp_path, *flags, "--allow_partial")["minfde_k"] == pytest.approx(rows["minfde_k"].mean())
    assert list(read_json(tmp_path / "report.json")["left_out"].values()) == [["5"], ["stranger"]]


def test_the_report_and_its_baseline(features, scored, tmp_path):
    flags = ["--adv_cfg_path", "config.constant_velocity_av2_cfg", "--features_dir", features / "av2"]
    metrics = evaluate(tmp_path, *flags, "--baseline", scored / "predictions.parquet")
    report, rows = read_json(tmp_path / "report.json"), pd.read_csv(tmp_path / "scenes.csv")
    assert all(e["low"] <= e["mean"] + 1e-12 and e["mean"] <= e["high"] + 1e-12 for e in report["metrics"].values())
    assert sum(group["minfde_k"]["count"] for group in report["by_manoeuvre"].values()) == 7
    assert list(report["worst"]) == rows.sort_values("minfde_k", ascending=False)["scenario_id"].astype(str).tolist()
    difference = report["compared"]["baseline"]["difference"]["minfde_k"]["mean"]
    assert difference == pytest.approx(metrics["minfde_k"] - read_json(scored / "metrics.json")["minfde_k"], abs=1e-4)
    assert 0 < metrics["off_road"] < 1 and report["latency_ms"] > 0 and report["parameters"] == 0


@pytest.mark.slow
def test_two_ranks_write_the_report_and_the_baseline_of_one(features, scored, tmp_path):
    flags = ["--adv_cfg_path", "config.constant_velocity_av2_cfg", "--features_dir", features / "av2"]
    flags += ["--agents", "scored", "--val_batch_size", 1, "--baseline", scored / "predictions.parquet"]
    evaluate(tmp_path / "one", *flags)
    finish(start("eval.py", *flags, "--output_dir", tmp_path / "two", processes=2))
    one, two = (read_json(tmp_path / name / "report.json") for name in ("one", "two"))
    for part in ("metrics", "compared", "by_manoeuvre", "worst"):
        assert one[part] and two[part] == one[part]


@pytest.mark.slow
def test_a_refusal_on_any_rank_is_told_and_leaves_no_results(features, scored, tmp_path):
    second = truths(features / "av2" / "val")[1]  # which is rank 1's
    frame = pd.read_parquet(scored / "predictions.parquet")
    is_lost = (frame["scenario_id"] == second.scene_id) & (frame["track_id"] == second.track_ids[0])
    frame[~is_lost].to_parquet(tmp_path / "baseline.parquet")
    flags = ["--adv_cfg_path", "config.constant_velocity_av2_cfg", "--features_dir", features / "av2"]
    flags += ["--val_batch_size", 1, "--baseline", tmp_path / "baseline.parquet", "--output_dir", tmp_path / "out"]
    output = finish(start("eval.py", *flags, processes=2), None)
    assert f"has no forecast for track {second.track_ids[0]} of scene {second.scene_id}" in output
    assert not list(tmp_path.glob("out/*.parquet")) and not list(tmp_path.glob("out/*.json"))


def test_an_input_is_never_overwritten(trained, features, scored, tmp_path):
    shutil.copy(scored / "predictions.parquet", tmp_path)
    flags, file = ["--features_dir", features / "av2"], tmp_path / "predictions.parquet"
    with pytest.raises(UserError, match="would be overwritten"):
        evaluate(tmp_path, *flags, "--model_path", trained["av2"], "--baseline", file)
    evaluate(tmp_path, *flags, "--predictions", file)
    assert file.read_bytes() == (scored / "predictions.parquet").read_bytes()


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_the_attack_hurts_more_than_noise_and_a_bound_of_zero_changes_nothing(trained, features, tmp_path, data_ver):
    flags = ["--model_path", trained[data_ver], "--features_dir", features / data_ver, "--attack"]
    metrics = evaluate(tmp_path, *flags, 0.5)
    assert metrics["attack_minfde_k"] > max(metrics["noise_minfde_k"], metrics["minfde_k"]) + 0.1
    metrics = evaluate(tmp_path, *flags, 0)
    assert metrics["attack_brier_fde_k"] == metrics["noise_brier_fde_k"] == metrics["brier_fde_k"]


def test_odd_ids_stay_text(tmp_path):
    names = ["=1+1", "+a", "@b", r"$\x$", "../up/c"]

    class Renamed(Synthetic):
        def read(self, item):
            return replace(super().read(item), id=names[self.items.index(item)])

    write_store(Renamed(5, "val"), tmp_path / "val")
    evaluate(tmp_path, "--adv_cfg_path", "config.constant_velocity_av1_cfg", "--features_dir", tmp_path)
    with (tmp_path / "scenes.csv").open() as file:
        assert [row["scenario_id"] for row in csv.DictReader(file)] == ["'=1+1", "'+a", "'@b", *names[3:]]
    flags = ["--features_dir", tmp_path, "--predictions", tmp_path / "predictions.parquet", "--worst", 5]
    visualize.main([*map(str, flags), "--output", str(tmp_path / "figures" / "worst.svg")])
    figures = [path.read_text() for path in (tmp_path / "figures").iterdir()]
    assert all(sum(f">Scene {name}<" in figure for figure in figures) == 1 for name in names)


def test_two_files_stand_side_by_side_and_a_gif_moves(features, scored, tmp_path, monkeypatch):
    monkeypatch.setattr("evaluation.plot.GIF_FRAMES", 3)
    flags, file = ["--features_dir", str(features / "av2"), "--scene", "2"], str(scored / "predictions.parquet")
    visualize.main([*flags, "--predictions", file, file, "--output", str(tmp_path / "two.png")])
    visualize.main([*flags, "--output", str(tmp_path / "one.gif")])
    with Image.open(tmp_path / "two.png") as two, Image.open(tmp_path / "one.gif") as gif:
        assert two.width > 1.7 * two.height and gif.n_frames >= 3
