"""What a data set draws at random for training: noise, and the targets of a crowded scene."""

import numpy as np
import pytest

from data.dataset import SceneDataset


def dataset_of(features, **keys):
    keys = {"mirror_prob": 0.0, "time_shift": (0, 0), "resting_prob": 1.0} | keys
    return SceneDataset(str(features / "av1" / "train"), "train", 20, 30, verbose=False, aug=True, **keys)


def draw(dataset, random):
    return dataset.sample(dataset.store[0], random)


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
