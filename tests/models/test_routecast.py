from argparse import Namespace
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import train
from benchmarks import calibration, pairing
from benchmarks.timing import crowded
from data.collate import batch_of
from data.scene import Scene, select_agents
from data.spec import AV1, ETH_UCY
from data.store import Store
from evaluation.forecast import collide
from loader import Loader, Predictor
from loader.loader import count_parameters
from tests.support import TINY, evaluate, loader_for, mirrored, predictor_for
from utils.errors import UserError

both_forms = pytest.mark.parametrize("model", ["routecast", "routecast_joint"])


@pytest.fixture(scope="module")
def checkpoints(features, tmp_path_factory):
    """Of both forms, briefly trained."""
    folder = tmp_path_factory.mktemp("routecast")
    for model, config in (("routecast", "av1"), ("routecast_joint", "av1_joint")):
        flags = f"--adv_cfg_path config.routecast_{config}_cfg --train_epochs 12 --train_batch_size 7 --device cpu"
        places = ["--features_dir", str(features / "av1"), "--output_dir", str(folder / model)]
        train.main([*flags.split(), *places, "--no_pbar", "--set", *TINY[model]])
    return {model: folder / model / "last.tar" for model in ("routecast", "routecast_joint")}


def head_on(gap_m, speed_m_s, spec=AV1):
    """Two agents that approach each other along the x axis."""
    steps = np.arange(spec.obs_len)
    x = gap_m / 2 + speed_m_s * spec.step_s * steps[::-1]
    frames = [pd.DataFrame({"track_id": side, "timestep": steps, "x": side * x, "y": 0.02 * side}) for side in (-1, 1)]
    return Scene.from_dataframe(pd.concat(frames), data_ver=spec)


@both_forms
def test_arithmetic_grows_in_proportion_to_the_scene(model):
    net, flops = loader_for(model).get_model(), []
    for tokens in (200, 1600):
        with FlopCounterMode(display=False) as counter:
            net.post_process(net(net.pre_process(batch_of([crowded(tokens)]))))
        flops.append(counter.get_total_flops())
    assert 6 < flops[1] / flops[0] < 9


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_the_large_configs_have_3_to_8_million_parameters(data_ver):
    loader = Loader(Namespace(adv_cfg_path=f"config.routecast_{data_ver}_large_cfg"), "cpu", verbose=False)
    assert 3e6 < count_parameters(loader.get_model()) < 8e6


@both_forms
def test_one_checkpoint_gives_any_number_of_modes_and_more_are_better(checkpoints, features, tmp_path, model):
    errors_m = []
    for k in (1, 6, 25):
        flags = ["--model_path", checkpoints[model], "--features_dir", features / "av1", "--top_k", k]
        errors_m.append(evaluate(tmp_path / str(k), *flags, "--set", f"net.g_num_modes={k}")["minfde_k"])
    assert errors_m[0] > errors_m[1] > errors_m[2]

    predictor = Predictor.from_checkpoint(checkpoints[model], "cpu", num_modes=11)
    assert predictor(Store(features / "av1" / "val")[0], "focal").xy.shape == (1, 11, 30, 2)


@both_forms
def test_paths_start_at_the_agent_and_are_smooth(checkpoints, features, model):
    scene = Store(features / "av1" / "val")[0]
    forecast = Predictor.from_checkpoint(checkpoints[model], "cpu").predict(scene, "focal")
    assert forecast.xy.shape == (1, 6, 30, 2) and np.abs(forecast.xy[0, :, 0] - scene.origin).max() < 2
    assert np.abs(np.diff(forecast.xy, 2, axis=2)).max() / 0.1**2 < 15
    assert forecast.joint == (model == "routecast_joint")


def test_a_temperature_evens_out_the_probabilities_and_moves_no_path(features):
    scene = Store(features / "av1" / "val")[0]
    loaders = (loader_for("routecast", "av1", f"net.temperature={temperature}") for temperature in (1, 2))
    plain, even = (Predictor(loader.get_model(), loader.spec.horizon)(scene) for loader in loaders)
    roots = np.sqrt(plain.prob)
    np.testing.assert_allclose(even.prob, roots / roots.sum(1, keepdims=True), atol=1e-6)
    assert np.array_equal(even.xy, plain.xy)


def test_the_expected_error_grows_along_a_path(checkpoints, features):
    error_m = Predictor.from_checkpoint(checkpoints["routecast"], "cpu")(Store(features / "av1" / "val")[0]).error_m
    assert (error_m[..., 0] > 0).all() and (error_m[..., 0] < error_m[..., -1]).all()


def test_the_true_path_is_likelier_than_a_swerve_or_its_reverse(checkpoints, features):
    predictor, scene = Predictor.from_checkpoint(checkpoints["routecast"], "cpu"), Store(features / "av1" / "val")[0]
    truth = scene.tracks.xy[select_agents(scene, "focal"), None, 20:]
    cut_short = np.where(np.arange(30)[:, None] < 15, truth, np.nan)
    paths = np.concatenate([truth, truth + 8 * np.sin(np.arange(30) / 3)[:, None], -truth, cut_short], 1) + scene.origin
    ((true, swerve, reverse, short),) = predictor.log_likelihood(scene, paths, "focal")
    assert true > max(swerve, reverse) + 5 and np.isfinite(short) and short != true

    with pytest.raises(UserError, match=r"shape \[1, 4, 29, 2\].*\[1, paths, 30, 2\]"):
        predictor.log_likelihood(scene, paths[:, :, 1:], "focal")
    with pytest.raises(UserError, match="Lanecast gives no likelihood"):
        predictor_for("lanecast", "av1").log_likelihood(scene, paths, "focal")


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_with_the_mirror_view_a_mirrored_path_is_as_likely_in_the_mirrored_scene(features, data_ver):
    scene = Store(features / data_ver / "val")[1]
    difference = {}
    for mirror_view in (True, False):
        loader = loader_for("routecast", data_ver, f"net.mirror_view={mirror_view}")
        predictor = Predictor(loader.get_model(), loader.spec.horizon)
        predictor.net.embedding.own[0].weight.data[:, -1] = 0  # it is no longer told which view is the mirrored one
        plain, image = (
            predictor.log_likelihood(one, one.tracks.xy[:1, None, one.obs_len :] + one.origin, "focal").item()
            for one in (scene, mirrored(scene))
        )
        difference[mirror_view] = abs(plain - image)
    assert difference[True] < 1e-3 < difference[False]


@both_forms
def test_the_attack_does_more_harm_than_noise(checkpoints, features, tmp_path, model):
    flags = ["--model_path", checkpoints[model], "--features_dir", features / "av1", "--attack", 0.5]
    metrics = evaluate(tmp_path, *flags)
    assert metrics["attack_minfde_k"] > max(metrics["noise_minfde_k"], metrics["minfde_k"])


@both_forms
@pytest.mark.parametrize(("step_s", "obs_len", "pred_len"), [(0.4, 8, 12), (2.0, 1, 1), (0.04, 3, 50), (1.0, 2, 4)])
def test_any_rate_and_horizon_without_lanes(model, step_s, obs_len, pred_len):
    spec = replace(ETH_UCY, name="ours", step_s=step_s, obs_len=obs_len, pred_len=pred_len)
    shared = {"g_step_s": step_s, "g_obs_len": obs_len, "g_pred_len": pred_len}
    for data_ver, modes in (("eth_ucy", 20), ("av1", 6)):
        loader = loader_for(model, data_ver)
        net = type(loader.get_model())(loader.config["net"] | shared, "cpu")
        forecast = Predictor(net, spec.horizon)(head_on(6, 1.2, spec))
        assert forecast.xy.shape == (2, modes, pred_len, 2) and forecast.is_finite


@pytest.mark.parametrize(("spec", "gap_m", "speed_m_s"), [(AV1, 20, 8), (ETH_UCY, 3, 1.2)], ids=["av1", "eth_ucy"])
def test_the_agents_of_a_world_keep_clear_of_each_other(spec, gap_m, speed_m_s):
    scene = head_on(gap_m, speed_m_s, spec)
    collisions = []
    for settings in ([], ["net.clearance_m=0"]):
        loader = loader_for("routecast_joint", spec.name, "net.g_num_modes=40", *settings)
        worlds = Predictor(loader.get_model(), loader.spec.horizon)(scene).xy
        collisions.append(collide(worlds[0], worlds[1], loader.spec.collision_m).sum())
    assert collisions[0] == 0 < collisions[1]


def test_in_a_world_an_agent_answers_the_path_of_another():
    net = loader_for("routecast_joint", "av1", "net.clearance_m=0").get_model().eval()
    paths = []
    net.world_head.register_forward_hook(lambda module, inputs, output: paths.append(output))
    net(net.pre_process(batch_of([head_on(20, 5)])))
    (gradient,) = torch.autograd.grad(paths[-1][0, 2].sum(), paths[0])  # [targets, worlds, waypoints, 2]
    assert gradient[1].abs().sum((1, 2)).nonzero().tolist() == [[2]]


def test_the_worlds_of_an_agent_that_is_alone_are_its_modes(checkpoints, features):
    joint, scene = Predictor.from_checkpoint(checkpoints["routecast_joint"], "cpu"), Store(features / "av1" / "val")[0]
    marginal = predictor_for("routecast", "av1")
    marginal.net.load_state_dict(joint.net.state_dict(), strict=False)
    worlds, modes = joint(scene, "focal"), marginal(scene, "focal")
    np.testing.assert_allclose(worlds.xy, modes.xy, rtol=0, atol=1e-4)
    np.testing.assert_allclose(worlds.prob, modes.prob, atol=1e-6)
    assert np.abs(joint(scene).xy[0] - modes.xy[0]).max() > 0.1


def test_two_who_walk_side_by_side_lean_the_same_way_and_two_far_apart_do_not():
    predictor, steps = predictor_for("routecast_joint", "eth_ucy"), np.arange(ETH_UCY.obs_len)
    agreement = {}
    for gap_m in (0.6, 12.0):
        pair = [pd.DataFrame({"track_id": i, "timestep": steps, "x": 0.5 * steps, "y": i * gap_m}) for i in (0, 1)]
        sideways = predictor(Scene.from_dataframe(pd.concat(pair), data_ver=ETH_UCY)).xy[:, :, -1, 1]
        agreement[gap_m] = np.corrcoef(sideways)[0, 1]
    assert agreement[0.6] > 0.9 and agreement[12.0] < 0.6


def test_the_measures_of_calibration_and_of_pairing_agree_with_eval(checkpoints, features, tmp_path, capsys):
    checkpoint, split = checkpoints["routecast"], features / "av1" / "val"
    given, is_best = calibration.given_and_best(Predictor.from_checkpoint(checkpoint, "cpu"), Store(split))
    metrics = evaluate(tmp_path, "--model_path", checkpoint, "--features_dir", split.parent, "--agents", "complete")
    focal = evaluate(tmp_path / "focal", "--model_path", checkpoint, "--features_dir", split.parent)
    assert ((1 - given[is_best]) ** 2).mean() == pytest.approx(focal["brier_fde_k"] - focal["minfde_k"], abs=1e-4)

    capsys.readouterr()
    pairing.main([str(split), str(checkpoint)])
    assert metrics["minfde_k"] / 2 < float(capsys.readouterr().out.split()[1]) < 1.5 * metrics["world_minfde"]
