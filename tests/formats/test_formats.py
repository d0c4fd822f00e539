"""Files as each format's first release wrote them, from synthetic scenes. They are never regenerated."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import compare
import preprocess
import train
from data.spec import AV1
from data.store import Store
from data.store.writer import write_store
from data.synthetic import Synthetic
from evaluation.predictions import PredictionFile
from models.lanecast.portable import onnx_inputs
from tests.support import evaluate, read_json
from utils.errors import UserError

V1, V2 = Path(__file__).with_name("v1"), Path(__file__).with_name("v2")
AGENTS = {"av1": "focal", "av2": "scored"}
FROZEN = {  # the data set of each network's checkpoint in v2/models
    **dict.fromkeys(["routecast", "lanecast", "hivt"], "av1"),
    **dict.fromkeys(["routecast_joint", "simpl", "qcnet", "emp"], "av2"),
}
TRAINED_WITH = {
    "av1": "config.simpl_av1_cfg --set net.d_actor=8 net.d_lane=8 net.d_rpe=8 net.d_embed=8 net.n_fpn_scale=1 "
    "net.n_scene_layer=2 net.n_scene_head=2",
    "av2": "config.lanecast_av2_cfg --set net.d_embed=8 net.d_token=8 net.d_hidden=8 net.n_lanes=6 net.n_agents=3 "
    "net.n_head=2 net.n_propose=1 net.n_refine=1",
}


class DrawsOfThen:
    """The random numbers with which the frozen runs were augmented: a NumPy generator for each scene."""

    def __init__(self, seed, numbers):
        self.generators = [np.random.default_rng([*seed, number]) for number in numbers]

    def uniform(self, scene=None, place=None):
        return np.array(
            [self.generators[i].random() for i in (range(len(self.generators)) if scene is None else scene)]
        )

    def integers(self, lowest, highest):
        return np.array([generator.integers(lowest, highest + 1) for generator in self.generators])

    def normal(self):
        return np.array([generator.normal() for generator in self.generators])


@pytest.fixture
def draws_of_then(monkeypatch):
    monkeypatch.setattr("loader.batches.Draws", DrawsOfThen)
    monkeypatch.setattr("models.routecast.encoder.Dropout", torch.nn.Dropout)


def assert_holds(now, then):
    """Every value that was written then is written now. A release may add keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value)
    else:
        assert now == pytest.approx(then, abs=1e-3)


@pytest.mark.parametrize("source", [("--model_path", V1 / "last.tar"), ("--predictions", V1 / "predictions.parquet")])
def test_version_1_scores_as_it_did(tmp_path, source):
    assert_holds(evaluate(tmp_path, *source, "--features_dir", V1), read_json(V1 / "metrics.json"))


@pytest.mark.parametrize("data_ver", AGENTS)
def test_version_1_gives_its_report_and_predictions_again(tmp_path, data_ver):
    folder = V1 / data_ver
    evaluate(tmp_path, "--model_path", folder / "last.tar", "--features_dir", folder, "--agents", AGENTS[data_ver])
    report = read_json(folder / "report.json")
    del report["latency_ms"]
    assert_holds(read_json(tmp_path / "report.json"), report)
    now, then = (PredictionFile(place / "predictions.parquet").forecast("2") for place in (tmp_path, folder))
    assert now.track_ids == then.track_ids
    np.testing.assert_allclose(now.xy, then.xy, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("data_ver", "file", "prefixes"),
    [
        ("av1", "predictions.parquet", ""),
        ("av1", "submission.h5", ""),
        ("av2", "predictions.parquet", ""),
        ("av2", "submission.parquet", ("world_", "actor_")),
    ],
)
def test_version_1_files_score_as_they_did(tmp_path, data_ver, file, prefixes):
    folder = V1 / data_ver
    now = evaluate(tmp_path, "--predictions", folder / file, "--features_dir", folder, "--agents", AGENTS[data_ver])
    then = read_json(folder / "metrics.json")
    assert_holds(now, {name: value for name, value in then.items() if name.startswith(prefixes)})


def test_version_1_resumes(tmp_path):
    flags = ["--resume", "--model_path", V1 / "last.tar", "--features_dir", V1, "--output_dir", tmp_path]
    train.main([*map(str, flags), "--train_epochs", "2", "--device", "cpu"])
    assert [row["epoch"] for row in torch.load(tmp_path / "last.tar")["history"]] == [1, 2]


@pytest.mark.parametrize("data_ver", AGENTS)
def test_version_1_resumes_under_its_configs_name_and_trains_as_it_did(tmp_path, data_ver, draws_of_then):
    folder = V1 / data_ver
    shutil.copy(folder / "last.tar", tmp_path)
    places = ["--features_dir", str(folder), "--output_dir", str(tmp_path)]
    train.main([*f"--resume --train_epochs 2 --device cpu --adv_cfg_path {TRAINED_WITH[data_ver]}".split(), *places])
    now, then = (path.read_text().splitlines() for path in (tmp_path / "metrics.jsonl", folder / "resumed.jsonl"))
    assert len(now) == 2
    if data_ver == "av1" and not torch.__version__.startswith("2.13."):
        pytest.skip("this run has dropout, whose draws were recorded with PyTorch 2.13")
    assert_holds(json.loads(now[1]), json.loads(then[1]))


def test_a_version_1_onnx_model_takes_todays_inputs():
    onnxruntime = pytest.importorskip("onnxruntime")
    scene = Store(V1 / "av2" / "val")[0]
    xy, _, _ = onnxruntime.InferenceSession(V1 / "av2" / "model.onnx").run(None, onnx_inputs(scene))
    then = PredictionFile(V1 / "av2" / "predictions.parquet").forecast(scene.id)
    np.testing.assert_allclose(xy[0] + scene.origin, then.xy[0], rtol=0, atol=1e-3)


def test_a_version_1_store_gains_the_whole_map_and_stays_the_same_data(tmp_path):
    folder = shutil.copytree(V1 / "av2" / "val", tmp_path / "val")
    with pytest.raises(UserError, match="without the whole map.*preprocess.py.*adds only what is missing"):
        Store(folder, whole_map=True)
    written = (folder / "shard-00000.arrow").stat().st_mtime_ns
    preprocess.main(
        [*["--synthetic", "1", "--data_ver", "av2", "--mode", "val", "--no_pbar", "--save_dir"], str(tmp_path)]
    )
    store = Store(folder, whole_map=True)
    assert len(store[0].map.lines.xyz) and store.fingerprint == Store(V1 / "av2" / "val").fingerprint
    assert (folder / "shard-00000.arrow").stat().st_mtime_ns == written


def test_a_version_1_store_stays_usable_if_adding_the_map_is_stopped(tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    folder = shutil.copytree(V1 / "av2" / "val", tmp_path / "val")
    monkeypatch.setattr(Synthetic, "read", stop)
    with pytest.raises(KeyboardInterrupt):
        preprocess.main(
            [*["--synthetic", "1", "--data_ver", "av2", "--mode", "val", "--no_pbar", "--save_dir"], str(tmp_path)]
        )
    assert Store(folder)[0].id == "2"


@pytest.mark.parametrize("name", ["own", "city"])
def test_version_2_stores_open_with_their_spec_and_their_details(name):
    scene, then = Store(V2 / name, whole_map=True)[0], read_json(V2 / f"{name}.json")
    assert_holds(
        {
            "step_s": scene.spec.step_s,
            "types": scene.tracks.source_type.tolist(),
            "last_time_s": scene.timestamps_s[-1],
            "ids": scene.map.elements.ids.tolist(),
            "linked": scene.map.links.other.tolist(),
            "mean_xy": scene.map.lines.xyz[:, :2].mean(0).tolist(),
        },
        then,
    )


@pytest.mark.parametrize("network", FROZEN)
def test_each_networks_checkpoint_forecasts_as_it_did(tmp_path, network):
    folder, features = V2 / "models" / network, V2 / "models" / FROZEN[network]
    now = evaluate(tmp_path, "--model_path", folder / "last.tar", "--features_dir", features, "--agents", "scored")
    assert_holds(now, read_json(folder / "metrics.json"))
    files = [PredictionFile(place / "predictions.parquet") for place in (tmp_path, folder)]
    for scene_id in files[1].scenes:
        now, then = (file.forecast(scene_id) for file in files)
        assert (now.track_ids, now.joint) == (then.track_ids, then.joint)
        np.testing.assert_allclose(now.xy, then.xy, rtol=0, atol=1e-3)
        np.testing.assert_allclose(now.prob, then.prob, rtol=0, atol=1e-4)


@pytest.mark.parametrize("network", FROZEN)
def test_each_networks_run_resumes_and_trains_as_it_did(tmp_path, network, no_figures, draws_of_then):
    folder = V2 / "models" / network
    shutil.copy(folder / "last.tar", tmp_path)
    places = ["--features_dir", str(V2 / "models" / FROZEN[network]), "--output_dir", str(tmp_path)]
    train.main(["--resume", "--train_epochs", "2", "--train_batch_size", "2", "--device", "cpu", *places])
    now, then = (path.read_text().splitlines() for path in (tmp_path / "metrics.jsonl", folder / "resumed.jsonl"))
    assert len(now) == 2
    if not torch.__version__.startswith("2.13."):
        pytest.skip("these runs have dropout, whose draws were recorded with PyTorch 2.13")
    assert_holds(json.loads(now[1]), json.loads(then[1]))


@pytest.mark.parametrize(("name", "data_ver"), [("waymo", "waymo"), ("recording", "av2")])
def test_a_waymo_and_a_recordings_store_give_their_reports_again(tmp_path, name, data_ver):
    config = f"config.constant_velocity_{data_ver}_cfg"
    evaluate(tmp_path, "--adv_cfg_path", config, "--features_dir", V2 / name, "--agents", "scored")
    report = read_json(V2 / name / "result" / "report.json")
    estimates = [*report["metrics"].values(), *(one for kind in report["by_kind"].values() for one in kind.values())]
    for estimate in estimates if name == "recording" else ():  # its windows overlap, and were drawn one by one
        del estimate["low"], estimate["high"]
    assert_holds(read_json(tmp_path / "report.json"), {key: report[key] for key in ("metrics", "by_kind", "worst")})
    groups = ["--group", "then", str(V2 / name / "result"), "--group", "now", str(tmp_path)]
    compare.main([*groups, "--output", str(tmp_path / "table.csv")])
    assert pd.read_csv(tmp_path / "table.csv")["minfde_k_diff"][1] == pytest.approx(0, abs=1e-4)


def test_a_waymo_submission_scores_as_it_did(tmp_path):
    now = evaluate(tmp_path, "--predictions", V2 / "waymo" / "submission.binproto", "--features_dir", V2 / "waymo")
    then = read_json(V2 / "waymo" / "result" / "metrics.json")
    assert_holds(now, {name: value for name, value in then.items() if "/" in name})


def test_a_store_that_names_a_class_by_its_former_module_is_not_written_again(tmp_path):
    spec = replace(AV1, name="mine")

    class Mine:
        data_ver, items = spec, ["1"]

        def reader(self):
            return self

        def read(self, item):
            return replace(Synthetic(1).read(item), spec=spec)

        def fingerprint(self, items):
            return "unchanged"

    write_store(Mine(), tmp_path)
    for path in (tmp_path / "manifest.json", tmp_path / ".journal.json"):
        former = path.read_text().replace("metrics.displacement:OffRoad", "metrics.road:OffRoad")
        assert former != path.read_text()
        path.write_text(former)
    written = (tmp_path / "shard-00000.arrow").stat().st_mtime_ns
    assert Store(tmp_path).spec == spec
    write_store(Mine(), tmp_path)
    assert (tmp_path / "shard-00000.arrow").stat().st_mtime_ns == written
