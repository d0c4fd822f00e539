"""What a data set draws at random for training: the changes to its scenes, and the targets of a crowded scene."""

import numpy as np
import pytest
import torch

from data.augment import Draws
from data.collate import collate
from data.dataset import SceneDataset
from data.spec import NUSCENES
from tests.support import assert_same_scene


def dataset_of(features, **keys):
    keys = {"mirror_prob": 0.0, "time_shift": (0, 0), "resting_prob": 1.0} | keys
    return SceneDataset(str(features / "av1" / "train"), "train", 20, 30, verbose=False, aug=True, **keys)


def draw(dataset, random):
    return dataset.samples(dataset.store.read([0]), Draws([0], [random.integers(2**31)]))[0]


def test_noise_moves_the_tracks_of_a_share_of_the_scenes_and_never_the_lanes(features):
    dataset, random = dataset_of(features, position_noise_m=0.1, position_noise_prob=0.3), np.random.default_rng(0)
    plain, deviations_m = dataset.store[0], []
    for _ in range(300):
        noisy = draw(dataset, random).scene
        noise = noisy.tracks.xy - plain.tracks.xy
        assert not noise[~plain.tracks.valid].any() and np.array_equal(noisy.lanes.xy, plain.lanes.xy)
        deviations_m.append(noise[plain.tracks.valid].std())
    assert np.count_nonzero(deviations_m) / 300 == pytest.approx(0.3, abs=0.08)
    assert max(deviations_m) == pytest.approx(0.1, abs=0.015)


def test_a_crowded_scene_keeps_about_so_many_targets_and_always_the_focal_one(features):
    random = np.random.default_rng(0)
    everyone = draw(dataset_of(features), random).targets
    thinned = dataset_of(features, targets_a_scene=3)
    draws = [draw(thinned, random).targets for _ in range(300)]
    assert len(everyone) > 5 and 3 < np.mean([len(targets) for targets in draws]) < 4
    assert all(targets[0] == 0 for targets in draws) and set(np.concatenate(draws)) == set(everyone)
    assert np.array_equal(draw(dataset_of(features, targets_a_scene=100), random).targets, everyone)


def test_draws_are_uniform_or_normal_and_independent_of_each_other():
    draws, scenes = Draws([3, 1], range(20_000)), np.arange(20_000)
    columns = [draws.uniform(), draws.uniform(), *draws.uniform(scenes[:, None], [0, 1]).T]
    columns += [Draws([3, 2], scenes).uniform(), Draws([3, 1], scenes + 1).uniform()]
    np.testing.assert_allclose(np.sort(columns), np.tile(scenes / 20_000, (6, 1)), atol=0.015)
    np.testing.assert_allclose(np.corrcoef(columns), np.eye(6), atol=0.03)
    np.testing.assert_allclose(np.quantile(draws.normal(), [0.025, 0.5, 0.841]), [-1.96, 0, 1], atol=0.05)


EVERY_CHANGE = {"mirror_prob": 0.5, "time_shift": (-6, 6), "retime_prob": 0.5, "pace": 0.1, "zoom": 0.1, "bend": 0.003}
EVERY_CHANGE |= {"position_noise_m": 0.1, "position_noise_prob": 0.5, "resting_prob": 0.5, "targets_a_scene": 3}


@pytest.mark.parametrize(("data_ver", "model"), [("av1", None), ("av2", None), ("av1", NUSCENES)])
def test_a_scene_is_augmented_alike_whichever_others_are_read_with_it(features, data_ver, model):
    dataset = SceneDataset(str(features / data_ver / "train"), obs_len=12, aug=True, whole_map=True, **EVERY_CHANGE)
    if model:
        dataset.convert_for(model)
    indices = [3, 0, 2, 1, 3, 0]
    together = dataset.samples(dataset.store.read(indices), Draws([5], range(6)))
    alone = [dataset.samples(dataset.store.read([index]), Draws([5], [n]))[0] for n, index in enumerate(indices)]
    for one, other in zip(together, alone, strict=True):
        assert_same_scene(one.scene, other.scene)
        assert one.targets.tolist() == other.targets.tolist()
    assert not np.array_equal(together[0].scene.lanes.xy, together[4].scene.lanes.xy)
    stacked, joined = collate(together), collate(alone)
    for part in ("observed", "future", "map"):
        torch.testing.assert_close(vars(getattr(stacked, part)), vars(getattr(joined, part)))
