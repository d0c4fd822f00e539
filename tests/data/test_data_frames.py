"""A user's own data frame gives the scene that it describes, or a message that names the cause."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from data.scene import Scene
from data.vocabulary import Kind
from tests.support import assert_same_scene
from utils.errors import UserError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EPOCH_S = 1_700_000_000


@pytest.fixture
def frame():
    """Two cars drive along x at 5 m/s. Their headings and velocities are not quite those that an estimate finds."""
    steps = np.arange(50)
    given = {"object_type": "vehicle", "heading": 0.05, "velocity_x": 5.1, "velocity_y": 0.5}
    cars = [
        pd.DataFrame({"track_id": car, "timestep": steps, "x": steps / 2, "y": 4.0 * car} | given) for car in (9, 10)
    ]
    return pd.concat(cars, ignore_index=True)


def scene_of(frame, **options):
    return Scene.from_dataframe(frame, data_ver="av2", **options)


CLOCKS = {
    "seconds": lambda step: step / 10,
    "seconds since 1970": lambda step: EPOCH_S + step / 10,
    "milliseconds": lambda step: 100 * step,
    "milliseconds with jitter": lambda step: 100 * step + step % 3,
    "microseconds": lambda step: EPOCH_S * 10**6 + step * 10**5,
    "nanoseconds": lambda step: EPOCH_S * 10**9 + step * 10**8,
    "datetimes": lambda step: pd.to_datetime(EPOCH_S * 1000 + 100 * step, unit="ms"),
    "datetimes with a zone": lambda step: pd.to_datetime(100 * step, unit="ms", utc=True),
    "durations": lambda step: pd.to_timedelta(100 * step, unit="ms"),
}


@pytest.mark.parametrize("clock", CLOCKS)
def test_any_clock_at_the_models_rate_gives_the_same_scene(frame, clock):
    timed = frame.assign(timestep=CLOCKS[clock](frame.timestep))
    assert_same_scene(scene_of(timed), scene_of(frame))
    assert_same_scene(scene_of(timed, now=timed.timestep[30]), scene_of(frame, now=30))


@pytest.mark.parametrize("gap", [40, 0.04, 4e7, pd.Timedelta("40ms")])
def test_a_clock_at_another_rate_is_resampled(frame, gap):
    tracks = scene_of(frame.assign(timestep=frame.timestep * gap)[["track_id", "timestep", "x", "y"]]).tracks
    assert tracks.valid[0].sum() == 21 and tracks.xy[0, 39] == pytest.approx([-12.5, 0], abs=1e-4)


def test_now_is_one_of_the_clocks_values(frame):
    with pytest.raises(UserError, match="now must be one of the clock's values"):
        scene_of(frame.assign(timestep=100 * frame.timestep), now=19)


def test_a_present_in_steps_needs_no_row_and_one_row_makes_a_scene(frame):
    assert scene_of(frame, now=55, focal=10).tracks.valid.sum(1).tolist() == [44, 44]
    assert scene_of(frame[:1]).tracks.valid.sum() == 1
    with pytest.raises(UserError, match="nobody is seen"):
        scene_of(frame, now=500)


def test_ids_that_are_floats_are_whole_numbers(frame):
    assert scene_of(frame.astype({"track_id": float}), focal=10.0).tracks.ids.tolist() == ["10", "9"]


def test_timestep_is_the_clock_where_there_are_two(frame):
    assert_same_scene(scene_of(frame.assign(timestamp=EPOCH_S + frame.timestep / 10), now=30), scene_of(frame, now=30))


@pytest.mark.parametrize(
    ("dropped", "heading", "velocity"),
    [
        (["velocity_x", "velocity_y"], 0.05, [5, 0]),
        (["heading"], np.arctan2(0.5, 5.1), [5.1, 0.5]),
        (["velocity_x"], 0.05, [5, 0]),
    ],
)
def test_only_the_motion_that_is_not_given_is_estimated(frame, dropped, heading, velocity):
    tracks = scene_of(frame.drop(columns=dropped)).tracks
    assert [tracks.heading[0, 49], *tracks.velocity[0, 49]] == pytest.approx([heading, *velocity])


def test_a_scene_has_the_names_and_the_options_of_a_recording(frame):
    renamed = frame.assign(x=100 * frame.x, y=100 * frame.y, object_type=7).rename(columns={"heading": "yaw", "x": "a"})
    assert_same_scene(scene_of(renamed, columns={"x": "a:cm", "y": "y:cm"}, types={7: "vehicle"}), scene_of(frame))


def test_a_scene_may_stand_still_but_not_be_in_degrees(frame):
    still = frame[["track_id", "timestep", "y"]].assign(x=8.0)
    assert not scene_of(still).tracks.velocity.any()
    with pytest.raises(UserError, match="longitude=x"):
        scene_of(still.assign(x=8.5 + frame.x / 73_000, y=49 + frame.y / 111_000))


def test_in_a_scene_an_id_belongs_to_whoever_has_it_now(frame):
    passed_on = frame.assign(y=frame.y + 30.0 * ((frame.track_id == 9) & ~frame.timestep.between(10, 39)))
    with pytest.warns(UserWarning, match="20 rows lie where"):
        tracks = scene_of(passed_on, now=30).tracks
    assert tracks.ids.tolist() == ["9", "10"] and tracks.valid.sum(1).tolist() == [30, 50]


def test_a_scene_is_judged_by_its_past(frame):
    wild = frame.assign(heading=frame.heading.mask(frame.timestep > 10, 2.0), object_type="Zeppelin")
    with pytest.warns(UserWarning, match="'Zeppelin' counts as vehicle"):
        assert scene_of(wild, now=10).tracks.heading[0, 49] == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, Kind.VEHICLE) for name in ("REGULAR_VEHICLE", "Car", "Truck", "TYPE_VEHICLE", "Passenger car")),
        *((name, Kind.PEDESTRIAN) for name in ("Person", "human.pedestrian.adult")),
        ("Bicycle", Kind.CYCLIST),
        ("school bus", Kind.BUS),
    ],
)
def test_the_usual_type_names_are_understood(frame, name, kind):
    assert scene_of(frame.assign(object_type=name)).tracks.kind.tolist() == [kind, kind]


@pytest.mark.parametrize("twin", ["position_x", "X"])
def test_two_columns_for_one_thing_are_both_named(frame, twin):
    with pytest.raises(UserError, match=f"x.*{twin}"):
        scene_of(frame.assign(**{twin: frame.x}))


@pytest.mark.parametrize("id_type", [int, str, "category"])
def test_the_lowest_id_is_lowest_as_a_number(frame, id_type):
    assert scene_of(frame.astype({"track_id": id_type})).tracks.ids[0] == "9"


def test_categories_that_are_unused_or_missing_do_no_harm(frame):
    unused = frame.assign(
        track_id=pd.Categorical(frame.track_id.astype(str), ["", "10", "9"]),
        object_type=pd.Categorical(frame.object_type, ["", "vehicle"]),
    )
    assert_same_scene(scene_of(unused), scene_of(frame))
    untyped = unused.assign(object_type=unused.object_type.mask(frame.track_id == 10))
    assert scene_of(untyped).tracks.kind.tolist() == [Kind.VEHICLE, Kind.UNKNOWN]
    with pytest.raises(UserError, match="lacks its track_id"):
        scene_of(unused.assign(track_id=unused.track_id.mask(frame.index == 3)))


def test_an_arrow_table_is_read(frame):
    assert_same_scene(scene_of(pa.Table.from_pandas(frame)), scene_of(frame))


def test_a_polars_frame_is_read(frame):
    polars = pytest.importorskip("polars")
    assert_same_scene(scene_of(polars.from_pandas(frame)), scene_of(frame))
