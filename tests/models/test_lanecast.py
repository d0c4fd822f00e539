from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import crowded
from data.collate import batch_of
from data.spec import SPECS
from data.store import Store
from data.synthetic import Synthetic
from evaluation.attack import ACCELERATION_M_S2, Attack
from evaluation.forecast import ensemble
from loader import Loader, Predictor
from loader.loader import count_parameters
from loader.predictor import Pipeline
from models.inputs import cheapest
from tests.support import loader_for, mirrored, predictor_for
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
    with pytest.raises(UserError, match="at a rate that it does not know"):
        Predictor(predictor.net, predictor.horizon).predict(Store(features / "av2" / "val")[0])


def test_the_attack_is_bounded_smooth_and_moves_only_the_focal_past(trained, features):
    store = Store(features / "av1" / "val")
    batch = batch_of([store[i] for i in range(5)])
    attack = Attack(Pipeline(Predictor.from_checkpoint(trained["av1"], "cpu").net), 20, 1.5, batch_size=2)
    for changed in (attack.worst(batch, batch), attack.noise(batch, batch)):
        offsets = changed.observed.xy - batch.observed.xy
        assert 1 < offsets.norm(dim=-1).max() < 1.5 + 1e-4 and not offsets[:, 1:].any()
        assert offsets.diff(n=2, dim=2).norm(dim=-1).max() / 0.1**2 < ACCELERATION_M_S2 + 0.01
        assert torch.equal(changed.future.xy, batch.future.xy)


def test_the_nearest_of_very_many_pieces_is_chosen_wherever_it_is_listed():
    cost = torch.ones(1, 100_000)
    cost[0, -1] = 0.5
    assert cheapest(cost, cost > 0, 1).item.tolist() == [[99_999]]


def test_searching_the_lanes_in_blocks_changes_nothing(monkeypatch):
    predictor, scene = predictor_for("lanecast", "av1"), crowded(200)
    at_once = predictor(scene)
    monkeypatch.setattr("models.inputs._PAIRS_AT_ONCE", 1000)
    monkeypatch.setattr("models.inputs._PAIRS_PER_BLOCK", 1000)
    np.testing.assert_array_equal(predictor(scene).xy, at_once.xy)


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_test_time_augmentation_ensembles_the_focal_agent_with_its_forecast_in_the_mirrored_scene(data_ver):
    scene = Synthetic(1, data_ver=data_ver).read("1")
    plain, augmented = (
        Predictor(
            loader_for("lanecast", data_ver, f"net.lenses={lenses}", "net.temperature=1").get_model(),
            SPECS[data_ver].horizon,
        )
        for lenses in ([], [[1, -1]])
    )
    seen, reflected, ours = plain(scene), plain(mirrored(scene)), augmented(scene)
    expected = ensemble([seen, replace(reflected, xy=(reflected.xy - scene.origin) * [1, -1] + scene.origin)], 6)
    np.testing.assert_allclose(ours.xy, np.concatenate([expected.xy[:1], seen.xy[1:]]), rtol=0, atol=1e-3)
    np.testing.assert_allclose(ours.prob[0], expected.prob[0], atol=1e-4)
