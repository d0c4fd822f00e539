"""From a recording to scenes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from data.readers.av2 import VALUES
from data.recordings import Recording
from data.scene import Scene
from data.spec import AV1, AV2, ETH_UCY
from data.stack import crop
from data.vocabulary import Kind, Role
from tests.made_up_recordings import START_NS, drive, lanes, place, write_sensor_log
from tests.support import assert_same_scene
from utils.errors import UserError


@pytest.fixture(params=["synthetic", "real"])
def scenario_files(request):
    root = (
        request.getfixturevalue("raw") if request.param == "synthetic" else request.getfixturevalue("shared") / "data"
    )
    return sorted(root.glob("av2/val/*/scenario_*.parquet"))


def at_25_hz(rows):
    """Straight lines between a track's steps, as a faster sensor would have seen them."""
    tracks = []
    for track, own in rows.groupby("track_id"):
        steps = np.arange(0, AV2.steps, 0.4).round(6)
        steps = steps[np.isin(np.floor(steps), own["timestep"]) & np.isin(np.ceil(steps), own["timestep"])]
        xy = {name: np.interp(steps, own["timestep"], own[name]) for name in VALUES[:2]}
        tracks.append(pd.DataFrame({"track_id": track, "timestep": steps, **xy}))
    return pd.concat(tracks)


@pytest.mark.filterwarnings("ignore:.*so they are not used")
@pytest.mark.parametrize(("hz", "tolerance_m"), [(10, 0.001), (25, 0.1)])
def test_a_scenario_written_as_a_recording_gives_its_own_tracks(scenario_files, tmp_path, hz, tolerance_m):
    assert scenario_files
    for path in scenario_files:
        rows = pd.read_parquet(path, columns=["track_id", "timestep", "object_type", *VALUES])
        rows = rows if hz == 10 else at_25_hz(rows)
        has_begun = set(rows["track_id"][rows["timestep"] <= 49])  # at 25 Hz, no row falls on the present itself
        rows["timestamp"] = START_NS + (rows.pop("timestep") * 1e8).round().astype("int64")
        rows.to_csv(tmp_path / "drive.csv", index=False)
        ours = Recording.from_path(tmp_path / "drive.csv").windows(AV2).scene(49)
        original = Scene.from_path(path.parent)

        assert set(ours.tracks.ids) == has_begun and (hz == 25 or has_begun == set(original.tracks.ids))
        tracks = ours.tracks
        expected = original.tracks.take(np.array([original.tracks.ids.tolist().index(name) for name in tracks.ids]))
        np.testing.assert_array_equal(tracks.valid, expected.valid)
        gap = (tracks.xy + ours.origin) - (expected.xy + original.origin)
        assert np.hypot(*gap[tracks.valid].T).max() < tolerance_m
        if hz == 10:
            user = expected.kind < Kind.UNKNOWN  # some of the others move with a velocity of 0, and are mended
            np.testing.assert_allclose(tracks.velocity[user], expected.velocity[user], atol=1e-5)
            np.testing.assert_allclose(tracks.heading[user], expected.heading[user], atol=1e-5)
            np.testing.assert_array_equal(tracks.kind[user], expected.kind[user])


@pytest.mark.parametrize("hz", [2.5, 7, 10, 12.5, 29.97, 100])
@pytest.mark.parametrize("spec", [AV1, ETH_UCY], ids=str)
def test_any_rate_is_resampled_to_the_models(hz, spec):
    windows = Recording.from_dataframe(drive(hz, seconds=10)).windows(spec)
    scene = windows.scene(spec.obs_len + 2)
    time_s = (3 + np.arange(spec.steps)) * spec.step_s
    assert scene.tracks.valid.all() and scene.tracks.ids[0] == ("ego" if spec is AV1 else "7")
    assert len(scene.tracks.ids) == 3
    for track, xy in zip(scene.tracks.ids, scene.tracks.xy, strict=True):
        np.testing.assert_allclose(xy + scene.origin, place(track, time_s), rtol=0, atol=0.001 + 0.3 / hz**2)
    np.testing.assert_allclose(scene.timestamps_s, time_s, atol=1e-6)


def past_of(scene):
    """Who is scored depends on who stays, as a label does."""
    scene = crop(scene, scene.obs_len, 1)
    series = {name: getattr(scene.tracks, name).copy() for name in ("valid", "xy", "heading", "velocity")}
    for values in series.values():
        values[:, -1] = 0
    role = np.where(scene.tracks.role == Role.FOCAL, Role.FOCAL, Role.UNSCORED)
    return replace(scene, tracks=replace(scene.tracks, role=role, **series))


@pytest.mark.parametrize(("hz", "jitter_s"), [(10, 0), (25, 0), (4, 0), (10, 0.02), (13, 0.01)])
def test_no_past_uses_a_later_row(hz, jitter_s):
    random = np.random.default_rng(0)
    rows = drive(hz, seconds=9).replace({"track_id": {"ego": "e"}})
    rows["time"] += random.uniform(0, jitter_s, len(rows))
    rows = rows[random.random(len(rows)) > 0.1]
    whole = Recording.from_dataframe(rows, lanes().values()).windows(AV2)
    for now in range(31, 80, 7):
        scene = whole.scene(now)
        is_later = rows["time"] > scene.timestamps_s[AV2.obs_len - 1] + 1e-6
        moved = rows.assign(
            x=rows["x"] + is_later * random.uniform(0, 0.5, len(rows)), type=rows["type"].mask(is_later, "bus")
        )
        changed = Recording.from_dataframe(moved[~is_later | (rows["track_id"] != "007")], lanes().values())
        other = changed.windows(AV2).scene(now)
        assert_same_scene(past_of(other), past_of(scene))
        assert not np.array_equal(other.tracks.xy, scene.tracks.xy)


def test_holes_stay_holes_and_only_whole_tracks_are_scored():
    rows = drive().drop(columns="type")
    scene = Recording.from_dataframe(rows[(rows["track_id"] != "7") | ~rows["time"].between(2.95, 3.55)])
    tracks = scene.windows(AV1).scene(19).tracks
    assert tracks.ids.tolist() == ["ego", "007", "7"] and np.flatnonzero(~tracks.valid[2]).tolist() == [*range(30, 36)]
    assert tracks.role.tolist() == [Role.FOCAL, Role.SCORED, Role.UNSCORED] and tracks.ego.tolist() == [1, 0, 0]


def test_a_heading_is_interpolated_the_short_way_round():
    time_s = np.arange(40) / 5
    rows = pd.DataFrame({"id": 1, "time": time_s, "x": -5 * time_s, "y": 0.0, "heading": [3.1, -3.1] * 20})
    assert np.cos(Recording.from_dataframe(rows).windows(AV2).scene(49).tracks.heading[0, :70]).max() < -0.99


def test_a_sensor_logs_boxes_are_moved_to_the_city(raw, tmp_path):
    log = write_sensor_log(tmp_path / "log", next(raw.glob("av2/val/*/log_map_archive_*.json")))
    scene = Recording.from_path(log).windows(AV2).scene(50)
    tracks = scene.tracks
    assert tracks.ids.tolist() == ["AV", "car"] and tracks.kind.tolist() == [Kind.VEHICLE] * 2 and tracks.valid.all()
    np.testing.assert_allclose(scene.origin, [10, 25], atol=1e-6)
    np.testing.assert_allclose(tracks.xy[1] + scene.origin, [[12, 20]] * AV2.steps, atol=1e-4)
    np.testing.assert_allclose(np.exp(1j * tracks.heading[:, 49]), [1j, -1], atol=1e-6)
    np.testing.assert_allclose(tracks.velocity[:, 49], [[0, 5], [0, 0]], atol=1e-4)

    poses = log / "city_SE3_egovehicle.feather"
    pd.read_feather(poses)[:-1].to_feather(poses)
    with pytest.raises(UserError, match=r"annotations.feather: .* has no pose for its boxes"):
        Recording.from_path(log)


def test_real_logs_put_their_moving_vehicles_on_the_lanes(shared):
    logs = sorted((shared / "data" / "av2_sensor").iterdir())
    assert len(logs) == 4
    for log in logs:
        scene = Recording.from_path(log).windows(AV2).scene(80)
        tracks = scene.tracks
        moves = (tracks.kind == Kind.VEHICLE) & tracks.valid[:, 49] & (np.hypot(*tracks.velocity[:, 49].T) > 3)
        to_lanes_m = np.linalg.norm(tracks.xy[moves, 49, None] - scene.lanes.xy.reshape(-1, 2), axis=2).min(1)
        along = tracks.velocity[moves, 49] @ [1, 1j] * np.exp(-1j * tracks.heading[moves, 49])
        assert np.median(to_lanes_m) < 1.5 and np.median(np.abs(np.angle(along))) < 0.1
        assert tracks.ego[0] and tracks.ego.sum() == 1
