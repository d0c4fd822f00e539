"""A table that contradicts physics is mended or refused, and a true one passes."""

import warnings
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest

from data.recordings import Recording
from data.recordings.observations import VALUE_NAMES
from data.scene import Scene, select_agents
from data.spec import AV1, AV2, ETH_UCY
from data.vocabulary import Kind, Role
from tests.support import assert_same_scene
from utils.errors import UserError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def bend(seconds=20, hz=10):
    """Four cars on a circle of 400 m, from 10 to 11.5 m/s."""
    time, cars = np.arange(hz * seconds) / hz, []
    for car in range(4):
        speed = 10 + car / 2
        angle = 2.5 + (speed * time - 15 * car) / 400
        x, y = 500 + 400 * (np.sin(angle) - np.sin(2.5)), 300 - 400 * (np.cos(angle) - np.cos(2.5))
        motion = {"heading": angle, "vx": speed * np.cos(angle), "vy": speed * np.sin(angle)}
        cars.append(pd.DataFrame({"track_id": car + 1, "time": time, "x": x, "y": y, **motion}))
    return pd.concat(cars, ignore_index=True)


CLEAN = bend()
PLAIN = CLEAN[["track_id", "time", "x", "y"]]
ROAD = PLAIN[PLAIN["track_id"] == 1][["x", "y"]].to_numpy()


def scene_of(rows, now=60, spec=AV2, lanes=(), **options):
    return Recording.from_dataframe(rows, lanes, **options).windows(spec).scene(now)


def walkers(speed, **columns):
    frame = np.arange(289)
    people = [pd.DataFrame({"id": n, "frame": frame, "x": 5 + speed * frame / 24, "y": 2.0 * n}) for n in range(4)]
    return pd.concat(people).assign(**columns)


def test_a_plural_is_no_unit():
    in_ms = PLAIN.assign(time=(1000 * PLAIN["time"]).round() + 1_717_164_127_000).rename(columns={"time": "ts"})
    frames = PLAIN.assign(time=(10 * PLAIN["time"]).round()).rename(columns={"time": "frames"})
    assert_same_scene(scene_of(in_ms), scene_of(PLAIN))
    assert_same_scene(scene_of(frames, clock_hz=10), scene_of(PLAIN))
    with pytest.raises(UserError, match="--clock_hz"):
        scene_of(frames)


CONTRADICTED = {
    "km/h": CLEAN.assign(vx=3.6 * CLEAN["vx"], vy=3.6 * CLEAN["vy"]),
    "the body's frame": CLEAN.assign(vx=np.hypot(CLEAN["vx"], CLEAN["vy"]), vy=0.0),
    "zeros": CLEAN.assign(vx=0.0, vy=0.0, heading=0.0),
    "a compass": CLEAN.assign(heading=(90 - np.degrees(CLEAN["heading"])) % 360),
    "degrees": CLEAN.assign(heading=np.degrees(CLEAN["heading"])),
}


@pytest.mark.parametrize("fault", CONTRADICTED)
def test_columns_that_contradict_the_positions_are_not_used(fault):
    with pytest.warns(UserWarning, match="not used|in degrees"):
        ours = scene_of(CONTRADICTED[fault]).tracks
    true = scene_of(CLEAN).tracks
    np.testing.assert_allclose(ours.velocity[:, 1:], true.velocity[:, 1:], atol=0.1)
    np.testing.assert_allclose(np.exp(1j * (ours.heading - true.heading))[:, 1:], 1, atol=0.01)


def test_a_heading_of_90_is_north():
    with pytest.warns(UserWarning, match="in degrees"):
        tracks = scene_of(PLAIN.assign(x=4.0 * PLAIN["track_id"], y=10 * PLAIN["time"], heading=90.0)).tracks
    np.testing.assert_allclose(tracks.heading, np.pi / 2, atol=1e-6)


def test_a_compass_is_read_when_it_is_named():
    assert_same_scene(
        scene_of(
            CONTRADICTED["a compass"].assign(heading=90 - np.degrees(CLEAN["heading"])),
            columns="heading=heading:compass",
        ),
        scene_of(CLEAN),
        atol=1e-5,
    )


@pytest.mark.parametrize(("place", "rows"), [((-1, -1), [49]), ((0, 0), range(10, 45)), ((310, 95), [20, 21])])
def test_impossible_rows_become_holes(place, rows):
    is_lost = (PLAIN.index % 50).isin(rows) & (PLAIN.index % 200 < 150)
    lost = PLAIN.assign(x=PLAIN["x"].mask(is_lost, place[0]), y=PLAIN["y"].mask(is_lost, place[1]))
    with pytest.warns(UserWarning, match=f"{is_lost.sum()} rows lie where their tracks cannot have been"):
        assert_same_scene(scene_of(lost, 56), scene_of(PLAIN[~is_lost], 56))


def test_an_id_that_passes_to_another_car_gives_two_tracks():
    reused = PLAIN[PLAIN["track_id"] == np.where(PLAIN["time"] < 8, 1, 4)].assign(track_id=1)
    with pytest.warns(UserWarning, match="such as 1#2"):
        tracks = scene_of(reused, 100).tracks
    assert tracks.ids.tolist() == ["1#2", "1"] and tracks.valid.sum(1).tolist() == [81, 29]


IN_DEGREES = PLAIN.assign(x=8.5 + PLAIN["x"] / 73_000, y=49 + PLAIN["y"] / 111_000)
NO_FIX = IN_DEGREES.assign(x=IN_DEGREES["x"].mask(PLAIN.index == 0, 0), y=IN_DEGREES["y"].mask(PLAIN.index == 0, 0))
_LONG = np.arange(1500)
_EACH = np.tile(np.arange(130), 12)
REFUSED = {
    "no positions": (PLAIN.assign(x=-1, y=-1), {}, r"nothing in it moves from about \(-1, -1\)"),
    "degrees": (NO_FIX, {}, "longitude=x latitude=y"),
    "30 km in degrees": (pd.DataFrame({"id": 1, "t_s": _LONG, "x": 8.5 + _LONG / 3650, "y": 49.0}), {}, "longitude=x"),
    "pixels": (walkers(39, label="ped"), {"clock_hz": 24}, "'ped' usually move at 39 m/s.*x=x:1/30"),
    "people without a type": (walkers(39), {"clock_hz": 24, "spec": ETH_UCY}, "pedestrians, usually move at 39"),
    "a wrong clock": (CLEAN.assign(time=(10 * CLEAN["time"]).round()), {"clock_hz": 25}, "velocities are 0.4 times"),
    "sizes in feet": (PLAIN.assign(length=15.0, width=6.0), {}, "15 long and 6 wide.*x=x:ft"),
    "two clocks": (PLAIN.assign(frame_id=600 * PLAIN["track_id"] + 10 * PLAIN["time"]), {}, "time=frame_id"),
    "a clock for each": (
        pd.DataFrame({"id": np.arange(12).repeat(130), "t": _EACH / 10, "x": _EACH, "y": 0}),
        {},
        "all start",
    ),
    "shared ids": (PLAIN.assign(track_id=1, time=PLAIN["time"] + PLAIN["track_id"] / 50), {}, "share"),
    "reversed lanes": (PLAIN, {"lanes": [ROAD[::-1]]}, "against the lanes"),
    "mirrored lanes": (PLAIN, {"lanes": [ROAD * [1, -1] + [0, 550]]}, "y=y:-m"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_what_cannot_be_mended_is_refused_with_its_cause(fault):
    rows, options, cause = REFUSED[fault]
    with pytest.raises(UserError, match=cause):
        scene_of(rows, **options)


def test_the_flags_that_the_refusals_name_mend_them():
    pixels = scene_of(walkers(39, label="ped"), clock_hz=24, columns="x=x:1/30 y=y:1/30").tracks
    np.testing.assert_allclose(pixels.velocity[:, 49], [[1.3, 0]] * 4, atol=1e-4)
    degrees = scene_of(NO_FIX, columns="longitude=x latitude=y").tracks
    np.testing.assert_allclose(degrees.velocity[:, 49], scene_of(PLAIN).tracks.velocity[:, 49], atol=0.15)
    two_clocks = REFUSED["two clocks"][0]
    assert len(scene_of(two_clocks, clock_hz=10, columns="time=frame_id").tracks.ids) == 1


@pytest.mark.parametrize("name", ["Passenger car", "veh", "DEFAULT_VEHTYPE", "tricycle", "pedestrian/bicycle", "other"])
def test_what_moves_is_never_a_static_object(name):
    with pytest.warns(UserWarning, match="counts as vehicle") if name == "DEFAULT_VEHTYPE" else nullcontext():
        tracks = scene_of(PLAIN.assign(type=name)).tracks
    assert (tracks.kind != Kind.OTHER).all() and (tracks.role <= Role.SCORED).all()


def test_one_static_object_of_many_counts_as_moving_once_it_has():
    rows = PLAIN.assign(type="static", x=PLAIN["x"].where(PLAIN["track_id"] == 1, 480.0 + PLAIN["track_id"]), y=300.0)
    assert scene_of(rows).tracks.kind.tolist() == [Kind.UNKNOWN, *[Kind.OTHER] * 3]
    with pytest.warns(UserWarning, match="'bus stop' counts as other"):
        assert (
            scene_of(rows.assign(type=np.where(rows["track_id"] == 1, "car", "bus stop"))).tracks.role[1] > Role.SCORED
        )


@pytest.mark.parametrize(("spec", "scored"), [(AV1, "01"), (ETH_UCY, "2"), (AV2, "012")], ids=str)
def test_only_agents_of_the_data_sets_kind_are_scored(spec, scored):
    rows = walkers(1.2).assign(type=np.repeat(["car", "bus", "pedestrian", "cone"], 289))
    rows["x"] *= rows["id"] < 3
    scene = scene_of(rows, spec.obs_len - 1, spec, clock_hz=24)
    assert set(scene.tracks.ids[select_agents(scene, "scored")]) == set(scored) and len(scene.tracks.ids) == 4
    assert Scene.from_dataframe(rows, clock_hz=24, data_ver=spec).tracks.ids[0] == min(scored)


def test_a_slow_clocks_presents_fall_on_its_frames():
    time = np.arange(14)
    braking = np.minimum(time, 10)
    windows = Recording.from_dataframe({"id": 1, "time": time, "x": 20 * braking - braking**2, "y": 0}, clock_hz=1)
    windows = windows.windows(AV1)
    assert windows.whole_steps(10)[:2] == [20, 30] and windows.whole_steps(1)[:2] == [20, 30]
    assert (windows.scene(20).origin[0], windows.scene(20).timestamps_s[19]) == (36.0, 2.0)


def test_a_scene_and_a_recording_read_steps_alike():
    rows = pd.DataFrame({"track_id": "car", "timestep": range(20), "x": [0.8 * i for i in range(20)], "y": 0.0})
    for spec in (AV1, ETH_UCY):
        ours, expected = scene_of(rows, 19, spec).tracks, Scene.from_dataframe(rows, data_ver=spec).tracks
        np.testing.assert_allclose(ours.xy, expected.xy, atol=1e-6)


# --- One true recording, written in random ways ---


UNITS = {"m": 1.0, "ft": 0.3048, "cm": 0.01, "mm": 0.001, "km": 1000.0, "1/30": 1 / 30}
CLOCKS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9, "frames": 10}


def written_at_random(random):
    """Return a table, what its writer says of it, and whether that is all that a reader needs."""
    unit, clock = random.choice(list(UNITS)), random.choice(list(CLOCKS))
    size, sign = UNITS[unit], random.choice(["", "-"])
    says_place, says_clock, has_motion = random.random(3) < [0.6, 0.6, 0.5]
    rows = CLEAN.assign(x=CLEAN["x"] / size, y=CLEAN["y"] / size * (-1 if sign else 1))
    rows["time"] = ((CLEAN["time"] + random.choice([0, 1_700_000_000])) * CLOCKS[clock]).round(1)
    options = {"columns": {"x": f"x:{unit}", "y": f"y:{sign}{unit}"} if says_place else {}}
    options["clock_hz"] = CLOCKS[clock] if says_clock else None
    rows = rows if has_motion else rows[list(PLAIN)]
    rows = rows[random.permutation(rows.columns)].sample(frac=1, random_state=random)
    return rows, options, says_place or (unit, sign) == ("m", ""), has_motion


def test_a_recording_comes_back_or_is_refused_and_only_the_margin_hides():
    random, outcomes = np.random.default_rng(0), []
    for _ in range(150):
        rows, options, is_told, has_motion = written_at_random(random)
        try:
            with warnings.catch_warnings(record=True):
                warnings.simplefilter("always")
                seen = Recording.from_dataframe(rows, **options).observations
        except UserError as error:
            assert not (is_told and options["clock_hz"]) and "--c" in str(error)
            outcomes.append("refused")
            continue
        np.testing.assert_allclose(seen.time_s, CLEAN["time"], atol=1e-5)
        xy, true = seen.values[:, :2], CLEAN[["x", "y"]].to_numpy()
        if is_told:
            assert np.abs(xy - true).max() < 0.01
        else:  # a mirror image; or without velocities, a scale at which cars still move as cars can
            scale = np.abs(xy / true).max()
            assert np.abs(np.abs(xy) - scale * np.abs(true)).max() < 0.01
            assert scale == pytest.approx(1) or (not has_motion and 0.05 < 10.5 * scale < 60)
            assert np.isnan(seen.values[:, 2:5]).all()
        outcomes.append("true" if is_told else "hidden")
    assert all(outcomes.count(outcome) > 5 for outcome in ("refused", "true", "hidden"))


# --- No false alarm ---


def with_jitter(rows):
    noise = np.random.default_rng(0).normal(0, 0.5, (2, len(rows)))
    return rows.assign(x=rows["x"] + noise[0], y=rows["y"] + noise[1])


@pytest.mark.parametrize("hz", [2, 10, 25])
def test_a_noisy_tracker_passes(hz):
    people = walkers(1.3, type="pedestrian", heading=0.0, vx=1.3, vy=0.0)
    people = people[people["frame"] % (24 // min(hz, 24)) == 0]
    for rows, options in ((bend(hz=hz), {"lanes": [ROAD]}), (people, {"clock_hz": 24})):
        seen = Recording.from_dataframe(with_jitter(rows), **options).observations
        assert len(seen.track) == len(rows) and not np.isnan(seen.values[:, :5]).any()


@pytest.mark.slow
def test_real_sensor_logs_pass_as_tables_also_with_jitter(shared):
    for log in sorted((shared / "data" / "av2_sensor").iterdir()):
        recording = Recording.from_path(log)
        seen = recording.observations
        rows = pd.DataFrame(seen.values, columns=VALUE_NAMES).assign(
            id=seen.ids[seen.track], t=seen.clock_s, type=seen.type
        )
        for table in (rows, with_jitter(rows)):
            assert len(Recording.from_dataframe(table, recording.roads.centres).observations.track) == len(rows)


@pytest.mark.slow
def test_real_pedestrians_and_argoverse_sequences_pass_as_tables(shared):
    for path in sorted((shared / "data" / "eth_ucy").glob("*.txt")):
        recording = Recording.from_path(path, columns="time=1 track_id=2 x=3 y=4", clock_hz=25)
        assert recording.windows(ETH_UCY).whole_steps(1) and len(recording.observations.track) == len(np.loadtxt(path))
    paths = sorted((shared / "data" / "av1").rglob("*.csv"))
    assert paths
    for path in paths:
        assert len(Recording.from_path(path).observations.track) == len(pd.read_csv(path))
