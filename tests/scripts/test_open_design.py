"""A user's own model, batch field, metrics and horizon, from outside the repository."""

from argparse import Namespace
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train
import visualize
from data.collate import batch_of
from data.scene import Scene
from data.spec import AV1
from data.store import Store
from data.store.writer import write_store
from data.synthetic import Synthetic
from evaluation.forecast import Forecast
from evaluation.predictions import PredictionFile
from loader import Loader, Predictor
from loader.score import ScoringPipeline
from tests.support import TINY, USER, evaluate, finish, history, read_json, start
from utils.errors import UserError

MAP_CFG = ["--adv_cfg_path", USER / "map_cfg.py"]
PLAIN_PARTS = ["dataset.dataset=data.dataset:SceneDataset", "eval.evaluator=utils.evaluator:TrajPredictionEvaluator"]


def run(folder, *flags):
    train.main([*map(str, flags), "--output_dir", str(folder), "--device", "cpu", "--no_pbar"])
    return history(folder)


@pytest.fixture(scope="module")
def own_run(features, tmp_path_factory):
    """On two processes, so that the metrics' rows travel between ranks."""
    folder = tmp_path_factory.mktemp("own")
    flags = [*MAP_CFG, "--features_dir", features / "av2", "--rank_metric", "closeness", "--output_dir", folder]
    assert "warning: " not in finish(start("train.py", *flags, "--no_pbar", processes=2))
    return folder


def test_validation_and_eval_give_the_same_metrics_with_the_users_and_the_multi_agent_ones(own_run, features, tmp_path):
    flags = ["--features_dir", features / "av2", "--agents", "scored", "--submission", tmp_path / "entry.parquet"]
    metrics, logged = evaluate(tmp_path, "--model_path", own_run / "last.tar", *flags), history(own_run)[-1]
    assert [metrics.pop(name) for name in ("scenes", "agents", "k")] == [7, 7, 6]
    assert {"closeness", "median_lines", "crowd", "world_minfde", "actor_cr", "off_road"} < metrics.keys()
    assert metrics == pytest.approx({name: logged[name] for name in metrics}, abs=1e-4)
    assert metrics["closeness"] == pytest.approx(-metrics["minfde_k"])

    store = Store(features / "av2" / "val", whole_map=True)
    lines = [len(store[i].map.lines.part) for i in range(7)]
    estimate = read_json(tmp_path / "report.json")["metrics"]["median_lines"]
    assert (estimate["low"], estimate["mean"], estimate["high"]) == (min(lines), np.median(lines), max(lines))
    assert "closeness" in pd.read_csv(tmp_path / "scenes.csv") and (tmp_path / "entry.parquet").exists()
    assert len(EventAccumulator(str(own_run)).Reload().Tags()["images"]) == 3


def test_the_highest_of_a_rising_metric_is_best(own_run):
    values = [row["closeness"] for row in history(own_run)]
    assert np.argmax(values) != np.argmin(values)
    assert torch.load(own_run / "best.tar")["epoch"] == 1 + np.argmax(values)


def test_each_scene_is_decoded_and_predicted_once_though_the_evaluator_is_the_users(
    trained, features, tmp_path, monkeypatch
):
    (tmp_path / "counting.py").write_text("""
from utils.evaluator import TrajPredictionEvaluator

class Counting(TrajPredictionEvaluator):
    def evaluate(self, post_out, data):
        return {"batch_size": len(data)}
""")
    monkeypatch.chdir(tmp_path)
    decoded, predicted = [], []
    decode, forward = Store.read, ScoringPipeline.forward
    monkeypatch.setattr(Store, "read", lambda self, indices: decoded.extend(indices) or decode(self, indices))
    monkeypatch.setattr(ScoringPipeline, "forward", lambda *args: predicted.append(args[3]) or forward(*args))
    flags = ["--model_path", trained["av2"], "--features_dir", features / "av2", "--workers", 0, "--val_batch_size", 4]
    assert evaluate(tmp_path, *flags, "--set", "eval.evaluator=counting:Counting")["batch_size"] == 25 / 7
    assert decoded == [0, 0, *range(7), 0] and predicted == [4, 3]  # the first is also looked at, and counts FLOPs


def test_a_key_that_a_subclassed_evaluator_adds_can_choose_the_best(features, tmp_path):
    (row,) = run(tmp_path, *MAP_CFG, "--features_dir", features / "av2", "--train_epochs", 1, "--rank_metric", "crowd")
    assert torch.load(tmp_path / "best.tar")["history"][0]["crowd"] == row["crowd"] > 0


def test_a_batch_field_of_its_own_costs_neither_the_predictor_nor_the_attack(own_run, features, raw, tmp_path):
    flags = ["--model_path", own_run / "last.tar", "--features_dir", features / "av2"]
    metrics = evaluate(tmp_path, *flags, "--attack", 0.5)
    assert metrics["attack_minfde_k"] > metrics["minfde_k"]
    predictor, store = Predictor.from_checkpoint(own_run / "last.tar", "cpu"), Store(features / "av2" / "val")
    with pytest.raises(UserError, match=r"which scene 2 lacks.*whole_map=True"):
        predictor.predict(store[0])
    store.read_whole_map()
    written = PredictionFile(tmp_path / "predictions.parquet").forecast("2")
    np.testing.assert_allclose(predictor.predict(store[0], "focal").xy, written.xy, rtol=0, atol=1e-4)
    assert np.isfinite(predictor.predict(Scene.from_path(raw / "av2" / "val" / "2")).xy).all()


def test_extras_follow_a_batch_when_it_is_split():
    batch = batch_of([Synthetic(3).read(item) for item in "147"])
    batch.extras.update(speed=torch.arange(3), names=["a", "b", "c"], nested={"table": torch.ones(5), "scale": 2.0})
    extras = batch.split(2)[1].extras
    assert (extras["speed"].tolist(), extras["names"]) == ([1, 2], ["b", "c"])
    assert len(extras["nested"]["table"]) == 5 and extras["nested"]["scale"] == 2


def test_a_network_of_focal_agents_validates_without_worlds_and_predicts_without_its_folder(features, tmp_path):
    own = ["net.network=map_parts:FocalNet", "dataset.dataset=map_parts:FolderDataset", PLAIN_PARTS[1]]
    (row,) = run(tmp_path, *MAP_CFG, "--features_dir", features / "av2", "--train_epochs", 1, "--set", *own)
    assert row["minfde_k"] > 0 and "world_minfde" not in row
    scene, checkpoint = Store(features / "av2" / "val")[0], torch.load(tmp_path / "last.tar")
    assert Predictor.from_checkpoint(tmp_path / "last.tar", "cpu").predict(scene).xy.shape == (1, 6, 60, 2)

    checkpoint["config"]["dataset"]["dataset"] = "map_parts:FolderCrowdDataset"
    torch.save(checkpoint, tmp_path / "other.tar")
    with pytest.raises(UserError, match="FolderCrowdDataset made this model's batches, and cannot take scenes"):
        Predictor.from_checkpoint(tmp_path / "other.tar", "cpu").predict(scene)


def test_equal_probabilities_make_a_forecast_joint_only_if_its_model_says_so(features, tmp_path):
    data, errors = ["--features_dir", features / "av2", "--agents", "scored"], []
    for name, joint in (("Spread", False), ("JointSpread", True)):
        metrics = evaluate(tmp_path / name, *MAP_CFG, *data, "--set", f"net.network=map_parts:{name}", *PLAIN_PARTS)
        file = tmp_path / name / "predictions.parquet"
        assert PredictionFile(file).forecast("2").joint is joint
        assert evaluate(tmp_path, "--predictions", file, *data)["world_minfde"] == pytest.approx(
            metrics["world_minfde"]
        )
        errors.append(metrics["world_minfde"])
    assert abs(errors[0] - errors[1]) > 0.1
    with pytest.raises(UserError, match="is joint, but its agents' probabilities differ"):
        Forecast("s", ["a", "b"], np.zeros((2, 2, 1, 2)), np.array([[0.5, 0.5], [0.9, 0.1]]), joint=True)


def test_complete_agents_form_the_worlds_and_the_focal_ones_the_headline(features, tmp_path):
    flags = ["--adv_cfg_path", "config.constant_velocity_av1_cfg", "--features_dir", features / "av1"]
    focal, complete = evaluate(tmp_path, *flags), evaluate(tmp_path, *flags, "--agents", "complete")
    store, rows = Store(features / "av1" / "val"), pd.read_csv(tmp_path / "scenes.csv")
    assert len(rows) == sum(store[i].tracks.valid.all(1).sum() for i in range(7)) > 7
    assert complete["minfde_k"] == pytest.approx(focal["minfde_k"])
    assert complete["world_minfde"] == pytest.approx(rows.groupby("scenario_id")["minfde_k"].mean().mean())


def test_a_shorter_history_and_horizon_from_the_same_store(features, raw, tmp_path):
    data, short = ["--features_dir", features / "av2"], ["dataset.g_obs_len=10", "dataset.g_pred_len=30"]
    flags = ["--adv_cfg_path", "config.lanecast_av2_cfg", "--train_epochs", 2, "--rank_metric", "world_minfde"]
    (row,) = run(tmp_path / "run", *flags, *data, "--set", *short, *TINY["lanecast"])
    model, file = ["--model_path", tmp_path / "run" / "best.tar"], ["--predictions", tmp_path / "predictions.parquet"]
    metrics = evaluate(tmp_path, *model, *data)
    assert metrics["minfde_k"] == pytest.approx(row["minfde_k"], abs=1e-4)
    assert evaluate(tmp_path / "file", *file, *data) == pytest.approx(metrics)
    assert "10 steps observed and 30 predicted" in read_json(tmp_path / "file" / "report.json")["notes"][0]
    visualize.main([*map(str, [*file, *data, "--worst", 1, "--output", tmp_path / "worst.png"])])
    with pytest.raises(UserError, match="needs all 60 steps"):
        evaluate(tmp_path, *model, *data, "--submission", tmp_path / "entry.parquet")

    predictor, scene = Predictor.from_checkpoint(model[1], "cpu"), Scene.from_path(raw / "av2" / "val" / "2")
    earlier = (np.arange(110) < 40)[:, None]
    changed = replace(scene, tracks=replace(scene.tracks, xy=scene.tracks.xy + np.float32(9) * earlier))
    assert predictor(scene).xy.shape[2] == 30 and np.array_equal(predictor(scene).xy, predictor(changed).xy)


def test_a_store_of_another_data_set_or_rate_is_refused_though_it_is_long_enough(features, tmp_path):
    write_store(Synthetic(1, "val", replace(AV1, name="slow", step_s=0.5)), tmp_path / "val")
    for folder, message in ((features / "av2", "holds av2 features.*is for av1"), (tmp_path, "at 2 Hz.*at 10 Hz")):
        with pytest.raises(UserError, match=message):
            evaluate(tmp_path, "--adv_cfg_path", "config.constant_velocity_av1_cfg", "--features_dir", folder)


@pytest.mark.parametrize("model", ["lanecast", "simpl"])
@pytest.mark.parametrize(("step_s", "obs_len", "pred_len"), [(0.5, 4, 12), (0.04, 33, 7), (1.0, 1, 1), (0.1, 2, 5)])
def test_a_model_takes_any_rate_and_horizon(model, step_s, obs_len, pred_len):
    keys = {"g_step_s": step_s, "g_obs_len": obs_len, "g_pred_len": pred_len, "g_num_modes": 3}
    settings = [*TINY[model], *(f"net.{key}={value}" for key, value in keys.items())]
    loader = Loader(Namespace(adv_cfg_path=f"config.{model}_av1_cfg", set=settings), "cpu", verbose=False)
    net, batch = loader.get_model(), batch_of([Synthetic(1, data_ver=loader.spec).read("1")])
    out = net(net.pre_process(batch))
    gradients = torch.autograd.grad(loader.get_loss_fn()(out, batch)["loss"], list(net.parameters()))
    assert out["xy"].shape[1:] == (3, pred_len, 2) and all(gradient.isfinite().all() for gradient in gradients)


def test_a_forecast_that_is_not_finite_spoils_a_validation_and_is_never_left_out(features):
    loader = Loader(Namespace(adv_cfg_path="config.constant_velocity_av1_cfg"), "cpu", verbose=False)
    net, batch = loader.get_model(), batch_of([Synthetic(2).read(item) for item in "14"])
    post_out = net.post_process(net(net.pre_process(batch)))
    evaluator = loader.get_evaluator()
    assert list(evaluator.evaluate(post_out, batch)) == evaluator.metric_names
    post_out["traj_pred"][1, 0, 0] = torch.nan
    assert np.isnan(list(evaluator.evaluate(post_out, batch).values())).all()
