from argparse import Namespace
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import export
from benchmarks.scenes import crowded
from data.augment import mirror
from data.collate import batch_of
from data.spec import HORIZONS
from data.store import Store
from data.synthetic.source import Synthetic
from evaluation.attack import ACCELERATION_M_S2, Attack
from evaluation.ensemble import ensemble
from loader import Loader, Predictor
from loader.loader import count_parameters
from loader.pipeline import Pipeline
from models.lanecast.portable import onnx_inputs
from tests.support import loader_for
from utils.errors import UserError


def test_arithmetic_grows_in_proportion_to_the_scene():
    net, flops = loader_for("lanecast").get_model(), []
    for tokens in (200, 1600):
        with FlopCounterMode(display=False) as counter:
            net(net.pre_process(batch_of([crowded(tokens)])))
        flops.append(counter.get_total_flops())
    assert 6 < flops[1] / flops[0] < 9


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_the_large_configs_have_3_to_8_million_parameters(data_ver):
    loader = Loader(Namespace(adv_cfg_path=f"config.lanecast_{data_ver}_large_cfg"), "cpu", verbose=False)
    assert 3e6 < count_parameters(loader.get_model()) < 8e6


def test_the_predictor_gives_city_frame_forecasts_with_growing_uncertainty(trained, features):
    scene, predictor = Store(features / "av1" / "val")[0], Predictor.from_checkpoint(trained["av1"], "cpu")
    forecast = predictor.predict(scene)
    assert forecast.xy.shape == (scene.tracks.valid[:, 19].sum(), 6, 30, 2)
    assert np.abs(forecast.xy[0, :, 0] - scene.origin).max() < 2
    assert 0 < forecast.error_m[..., 0].mean() < forecast.error_m[..., -1].mean()
    with pytest.raises(UserError, match="checkpoint of that data set"):
        predictor.predict(Store(features / "av2" / "val")[0])


def test_the_attack_is_bounded_smooth_and_moves_only_the_focal_past(trained, features):
    store = Store(features / "av1" / "val")
    batch = batch_of([store[i] for i in range(5)])
    attack = Attack(Pipeline(Predictor.from_checkpoint(trained["av1"], "cpu").net), 20, 1.5, batch_size=2)
    for changed in (attack.worst(batch), attack.noise(batch)):
        offsets = changed.observed.xy - batch.observed.xy
        assert 1 < offsets.norm(dim=-1).max() < 1.5 + 1e-4 and not offsets[:, 1:].any()
        assert offsets.diff(n=2, dim=2).norm(dim=-1).max() / 0.1**2 < ACCELERATION_M_S2 + 0.01
        assert torch.equal(changed.future.xy, batch.future.xy)


@pytest.fixture(scope="module", params=["av1", "av2"])
def exported(request, trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    export.main(["--model_path", str(trained[request.param]), "--output", str(path)])
    return request.param, onnxruntime.InferenceSession(path)


def test_onnx_runtime_agrees_within_a_millimetre_at_any_size(trained, exported, any_features):
    data_ver, session = exported
    store = Store(any_features / data_ver / "val")
    scenes, predictor = [store[i] for i in range(len(store))], Predictor.from_checkpoint(trained[data_ver], "cpu")
    lanes = scenes[0].lanes
    for count in (0, 1):
        few = replace(lanes, xy=lanes.xy[:count], flags=lanes.flags[:count], links=lanes.links[:0], core=count)
        scenes.append(replace(scenes[0], tracks=scenes[0].tracks.take(np.arange(1)), lanes=few))
    for scene in scenes:
        xy, prob, error_m = session.run(None, onnx_inputs(scene))
        expected = predictor.predict(scene)
        rows = [scene.tracks.ids.tolist().index(track) for track in expected.track_ids]
        np.testing.assert_allclose(xy[rows] + scene.origin, expected.xy, rtol=0, atol=1e-3)
        np.testing.assert_allclose(prob[rows], expected.prob, atol=1e-4)
        np.testing.assert_allclose(error_m[rows], expected.error_m, rtol=1e-3)


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_test_time_augmentation_ensembles_the_focal_agent_with_its_forecast_in_the_mirrored_scene(data_ver):
    scene = Synthetic(1, data_ver=data_ver).read("1")
    plain, augmented = (
        Predictor(
            loader_for("lanecast", data_ver, f"net.lenses={lenses}", "net.temperature=1").get_model(),
            HORIZONS[data_ver],
        )
        for lenses in ([], [[1, -1]])
    )
    seen, reflected, ours = plain(scene), plain(mirror(scene)), augmented(scene)
    expected = ensemble([seen, replace(reflected, xy=(reflected.xy - scene.origin) * [1, -1] + scene.origin)])
    np.testing.assert_allclose(ours.xy, np.concatenate([expected.xy[:1], seen.xy[1:]]), rtol=0, atol=1e-3)
    np.testing.assert_allclose(ours.prob[0], expected.prob[0], atol=1e-4)
