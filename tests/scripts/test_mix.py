"""Training on several stores, and scoring a checkpoint on another data set."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import train
from data.spec import AV1, AV2
from data.store import Store
from data.store.writer import write_store
from data.synthetic import Synthetic, synthetic_splits
from evaluation.predictions import PredictionFile
from loader import Loader, Predictor
from loader.mix import Mix
from tests.scripts.test_resume import MISHAP, assert_same_run, flags_for
from tests.support import ONLY_DATA_SET, TINY, config_of, evaluate, finish, history, loader_for, read_json, start
from utils.errors import UserError

SLOW = replace(AV1, name="slow", step_s=0.5, obs_len=5, pred_len=12)


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """Features at 2 Hz, with no headings: 8 train and 2 val scenes."""
    folder = tmp_path_factory.mktemp("mix") / "slow"
    for split, source in synthetic_splits(8, SLOW).items():
        write_store(source, folder / split)
    return folder


def arguments(model, *flags):
    config = ["--adv_cfg_path", config_of(model, ONLY_DATA_SET.get(model, "av2")), "--set", *TINY[model]]
    return [*config, "--device", "cpu", "--no_pbar", "--train_epochs", "1", "--data_aug", *map(str, flags)]


@pytest.mark.parametrize("weights", [[], [4, 1], [1, 2]])
def test_an_epoch_has_the_weights_shares_and_scenes_take_turns(features, slow, weights):
    flags = ["--features_dir", features / "av2", slow, *(["--mix_weights", *weights] if weights else [])]
    args = train.build_parser().parse_args(arguments("routecast", *flags))
    mix, drawn = Mix(Loader(args, "cpu", verbose=False), args), 28 * weights[1] // weights[0] if weights else 8
    names = [f"{one.spec.name} {name}" for one in mix.datasets for name in one.store.column("id")]
    epochs = [mix.scenes_of(epoch) for epoch in range(8)]
    assert all(len(set(scenes)) == len(scenes) == 28 + drawn for scenes in epochs)  # so no augmentation is repeated
    counts = Counter(names[index] for scenes in epochs for index in scenes)
    assert Counter((name.split()[0], count) for name, count in counts.items()) == {("av2", 8): 28, ("slow", drawn): 8}


@pytest.mark.parametrize(
    "model",
    [
        "routecast",
        *(pytest.param(m, marks=pytest.mark.slow) for m in TINY if m not in ("routecast", "constant_velocity")),
    ],
)
def test_a_model_trains_on_a_mix_and_the_log_shows_each_store(features, slow, no_figures, tmp_path, model):
    own = features / ONLY_DATA_SET.get(model, "av2")
    train.main(arguments(model, "--features_dir", own, slow, "--mix_weights", 7, 1, "--output_dir", tmp_path))
    assert "slow: 4 scenes an epoch (12%), drawn from 8" in (tmp_path / "train.log").read_text()
    model_flags = ["--model_path", tmp_path / "last.tar", "--features_dir", slow]
    scored = evaluate(tmp_path / "val", *model_flags)
    assert history(tmp_path)[-1]["slow/minfde_k"] == pytest.approx(scored["minfde_k"], rel=1e-3) or "joint" in model
    with pytest.raises(UserError, match="has trained on 8 of the 8 scenes"):
        evaluate(tmp_path / "train", *model_flags, "--mode", "train")


@pytest.mark.slow
def test_a_mixed_run_resumes_bit_for_bit_and_not_with_other_weights(features, slow, tmp_path):
    mixed = ["--features_dir", features / "av1", slow, features / "av2", "--resume", "--mix_weights", 4, 2]
    finish(start("train.py", *flags_for(features, tmp_path / "whole", *mixed, 1)))
    flags = flags_for(features, tmp_path / "killed", *mixed)
    finish(start(MISHAP, *flags, 1, env={"MISHAP": "SIGKILL", "MISHAP_STEP": "31"}), None)
    with pytest.raises(UserError, match="another experiment: the data: train 3 was 7 of 28"):
        train.main([*flags, "2"])
    assert "bit-exact" not in finish(start("train.py", *flags, 1))
    assert_same_run(tmp_path / "whole", tmp_path / "killed")


def test_one_store_of_another_data_set_is_trained_on_only_with_a_weight(slow, no_figures, tmp_path):
    flags = arguments("routecast", "--features_dir", slow, "--output_dir", tmp_path)
    for more, message in (([], "add --mix_weights 1"), (["--mix_weights", "1", "1"], "has 2 weights")):
        with pytest.raises(UserError, match=message):
            train.main([*flags, *more])
    train.main([*flags, "--mix_weights", "1"])
    assert Predictor.from_checkpoint(tmp_path / "last.tar", "cpu").spec == AV2


@pytest.mark.parametrize(("model", "data", "steps"), [("av1", "av2", 30), ("av2", "av1", 30), ("av1", "slow", 6)])
def test_a_checkpoint_scores_on_another_data_set_as_it_predicts(features, trained, slow, tmp_path, model, data, steps):
    folder = slow if data == "slow" else features / data
    evaluate(tmp_path, "--model_path", trained[model], "--features_dir", folder, "--agents", "complete")
    assert f"the model is for {model}" in str(read_json(tmp_path / "report.json")["notes"])
    scene, own = Store(folder / "val")[0], Store(features / model / "val")[0]
    predictor = Predictor.from_checkpoint(trained[model], "cpu")
    _, forecast = predictor.predict([own, scene], "complete")
    written = PredictionFile(tmp_path / "predictions.parquet").forecast(scene.id, forecast.track_ids[0])
    assert forecast.xy.shape[2] == forecast.error_m.shape[2] == steps and len(forecast.track_ids) > 1
    np.testing.assert_allclose(written.take(forecast.track_ids).top(6).xy, forecast.top(6).xy, atol=0.02)


def test_headings_are_estimated_for_scenes_that_fit_but_for_them(trained, tmp_path):
    write_store(Synthetic(1, "val", replace(AV2, name="bare", has_motion=False)), tmp_path / "val")
    assert evaluate(tmp_path, "--model_path", trained["av2"], "--features_dir", tmp_path)["minfde_k"] < 50
    assert "with estimated headings" in str(read_json(tmp_path / "report.json")["notes"])
    assert Predictor.from_checkpoint(trained["av2"], "cpu").predict(Store(tmp_path / "val")[0]).is_finite


@pytest.mark.parametrize("step_s", [0.5, 0.04, 0.13])
def test_a_forecast_comes_back_at_the_scenes_own_times(features, step_s):
    loader = loader_for("constant_velocity", "av1", f"net.g_step_s={step_s}", f"net.g_pred_len={round(4 / step_s)}")
    scene = Store(features / "av1" / "val")[0]
    xy = np.broadcast_to((np.arange(50) - 19)[:, None] * [0.8, 0.3] + [5, 0], scene.tracks.xy.shape).astype(np.float32)
    scene = replace(scene, tracks=replace(scene.tracks, xy=xy, valid=np.ones(xy.shape[:2], bool)))
    forecast = Predictor(loader.get_model(), loader.spec.horizon, loader=loader).predict(scene).top(1)
    torch.testing.assert_close(forecast.xy[0, 0], xy[0, 20:] + scene.origin, rtol=0, atol=1e-3)
