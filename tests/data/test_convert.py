from dataclasses import replace

import numpy as np
import pytest

from data.augment import Draws
from data.convert import convert, retime
from data.dataset import SceneDataset, SceneList
from data.past import without_future
from data.spec import AV1, AV2, ETH_UCY, NUSCENES, WAYMO
from data.synthetic import Synthetic
from tests.support import changed
from utils.errors import UserError

SPECS = [AV1, AV2, NUSCENES, WAYMO, replace(AV1, name="odd", step_s=0.12)]
PAIRS = [(source, model) for source in SPECS for model in SPECS if source != model]
every_pair = pytest.mark.parametrize(("source", "model"), PAIRS, ids=lambda spec: spec.name)


def scene_of(spec):
    return Synthetic(1, data_ver=spec).read("1")


def times_s(spec):
    return (np.arange(spec.steps) - spec.obs_len + 1) * spec.step_s


def steady(spec, velocity):
    """A scene in which everyone has this velocity at every step."""
    scene = scene_of(spec).without_map()
    xy = np.broadcast_to(times_s(spec)[:, None] * velocity, scene.tracks.xy.shape).astype(np.float32)
    return replace(scene, tracks=replace(scene.tracks, xy=xy, valid=np.ones(xy.shape[:2], bool)))


@every_pair
def test_each_step_has_the_position_of_its_time_or_is_masked(source, model):
    tracks = changed(convert, steady(source, [3, -4]), source.converted_for(model)).tracks
    is_inside = (times_s(model) > times_s(source)[0] - 1e-6) & (times_s(model) < times_s(source)[-1] + 1e-6)
    assert (tracks.valid == is_inside).all() and (tracks.heading is not None) == model.has_motion
    np.testing.assert_allclose(tracks.xy[0], (times_s(model) * is_inside)[:, None] * [3, -4], atol=1e-4)


@every_pair
def test_the_past_does_not_depend_on_the_future(source, model):
    scene, spec = scene_of(source), source.converted_for(model)
    whole, past = changed(convert, scene, spec).tracks, changed(convert, changed(without_future, scene), spec).tracks
    assert list(whole.ids) == list(past.ids) and not past.valid[:, model.obs_len :].any()
    for name in ("valid", "xy", *["heading", "velocity"] * model.has_motion):
        np.testing.assert_array_equal(*(getattr(tracks, name)[:, : model.obs_len] for tracks in (whole, past)))


def test_a_step_beside_a_gap_is_masked_and_a_heading_turns_the_short_way():
    scene = steady(NUSCENES, [1, 0])
    scene.tracks.valid[0, 2] = False
    scene.tracks.heading[0, 3:5] = 3.0, -3.0
    tracks = changed(convert, scene, NUSCENES.converted_for(AV2)).tracks
    assert np.flatnonzero(tracks.valid[0, :50]).tolist() == [*range(29, 35), *range(44, 50)]
    assert (np.cos(tracks.heading[0, 44:50]) < -0.98).all()


def test_motion_is_estimated_from_the_track_or_at_rest_from_the_lane():
    spec = AV1.converted_for(NUSCENES)
    moving = changed(convert, steady(AV1, [3, -4]), spec).tracks
    np.testing.assert_allclose([*moving.velocity[0, 4], moving.heading[0, 4]], [3, -4, np.arctan2(-4, 3)], atol=1e-4)
    resting = steady(AV1, [0, 0])
    northwards = np.zeros_like(resting.lanes.xy) + np.linspace([1, -5], [1, 5], 11, dtype=np.float32)
    resting = replace(resting, lanes=replace(resting.lanes, xy=northwards))
    assert changed(convert, resting, spec).tracks.heading[0, 4] == pytest.approx(np.pi / 2)


@pytest.mark.parametrize(("model", "shift", "presents"), [(NUSCENES, 0, {-4, -3, -2, -1, 0}), (AV2, 3, {3})])
def test_a_finer_source_offers_the_presents_between_the_models_steps(model, shift, presents):
    dataset = SceneDataset(SceneList([steady(AV1, [10, 0])]), aug=True, mirror_prob=0, time_shift=(shift, shift))
    dataset.convert_for(model)
    stack = dataset.samples(dataset.store.read([0] * 99), Draws([0], range(99))).stack
    assert set(stack.tracks.xy[stack.agents.first, model.obs_len - 1, 0].round().tolist()) == presents


def test_forecasts_are_scored_as_far_as_both_reach():
    assert NUSCENES.converted_for(AV1).source.horizon == (5, 6) and AV2.converted_for(ETH_UCY).source.horizon == (
        29,
        48,
    )
    with pytest.raises(UserError, match="does not reach the first predicted step of nuscenes"):
        NUSCENES.converted_for(AV1.cropped(20, 4))


@pytest.mark.parametrize(("shift", "pace"), [(0.3, 1), (-0.4, 0.8), (0.1, 1.2)])
def test_a_retimed_track_stays_on_its_curve(shift, pace):
    def path(time_s):
        return np.stack([5 * time_s + time_s**2, -0.3 * time_s**2], 1).astype(np.float32)

    scene = steady(NUSCENES, [0, 0])
    scene.tracks.xy[0] = path(times_s(NUSCENES))
    tracks, new_s = changed(retime, scene, shift, pace).tracks, 0.5 * shift + pace * times_s(NUSCENES)
    assert (tracks.valid[0] == ((new_s >= -2) & (new_s <= 6))).all()
    is_inner = (new_s > -1.5) & (new_s < 5.5)  # the spline has no bend at its ends
    np.testing.assert_allclose(tracks.xy[0, is_inner], path(new_s)[is_inner], atol=1e-4)
    np.testing.assert_allclose(tracks.velocity[0, 4], (tracks.xy[0, 4] - tracks.xy[0, 3]) / 0.5, atol=1e-4)
