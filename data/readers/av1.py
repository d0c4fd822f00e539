"""Argoverse 1 sequences."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from data import limits
from data.readers.av1_csv import read_table
from data.readers.av1_map import CORE_RANGE_M, CityMap
from data.readers.reading import blame, labels, numbers
from data.scene import Scene
from data.spec import AV1
from data.tracks import Rows, build_tracks, with_core
from data.vocabulary import Kind, Role
from utils.errors import UserError, some

HORIZON = AV1.horizon


def read_sequence(path: Path, city_map: Callable[[str], CityMap]) -> Scene:
    with blame(path):
        return scene_of(read_table(limits.read_bytes(path, limits.SCENE_BYTES)), path.stem, city_map)


def scene_of(table: pa.Table, scene_id: str, city_map: Callable[[str], CityMap]) -> Scene:
    """From the columns of a sequence's file. `city_map` is given the name of its city."""
    rows = _rows(table)
    origin, tracks = build_tracks(rows, HORIZON)
    cities = sorted({name.upper() for name in labels(table, "CITY_NAME")[0]})
    if len(cities) != 1:
        raise UserError(
            f"CITY_NAME is {some(map(repr, cities))}, where a sequence has one city: is the file truncated?"
        )
    city = city_map(cities[0])
    now = tracks.last_seen(HORIZON.obs_len)
    pieces, core = city.select(origin + now)
    tracks = with_core(tracks, np.hypot(*now.T) <= CORE_RANGE_M, HORIZON.obs_len)
    timestamps_s = np.full(AV1.steps, np.nan)  # a sequence without labels ends at the present
    timestamps_s[rows.step] = numbers(table, "TIMESTAMP")
    return Scene(
        id=scene_id,
        data_ver=AV1.name,
        city=cities[0],
        origin=origin,
        tracks=tracks,
        lanes=city.lanes.around(origin, pieces, core),
        city_pieces=pieces,
        map=city.whole_lanes(pieces),
        timestamps_s=timestamps_s,
    )


def _rows(table: pa.Table) -> Rows:
    if not len(table):
        raise UserError("it has no rows")
    ids, track = labels(table, "TRACK_ID")
    names, type_index = labels(table, "OBJECT_TYPE")
    types = np.array([name.upper() for name in names])
    return Rows(
        ids=ids,
        track=track,
        step=_steps(numbers(table, "TIMESTAMP"), track),
        kind=np.full(len(track), Kind.VEHICLE),
        role=np.where(types == "AGENT", Role.FOCAL, Role.UNSCORED)[type_index],
        ego=(types == "AV")[type_index],
        values=np.stack([numbers(table, "X"), numbers(table, "Y")], 1),
        source_type=types.astype(object)[type_index],
    )


def _steps(timestamps: np.ndarray, track: np.ndarray) -> np.ndarray:
    """A step is the rank of its timestamp: the real gaps between them are too uneven to divide by."""
    times = np.unique(timestamps)
    if not np.isfinite(times).all():
        raise UserError("a timestamp is not finite")
    step = np.searchsorted(times, timestamps)
    merged = np.bincount(track).max() > len(times)
    # A rounded clock can leave exactly 20 values by chance, but they then span the whole five seconds.
    if len(times) == sum(HORIZON) or (len(times) == HORIZON.obs_len and not (merged and np.ptp(times) > 4)):
        return step
    if len(times) > sum(HORIZON):
        raise UserError(
            f"{len(times)} distinct timestamps, where a sequence has 50. Cut a longer recording into files of 50, "
            "or into scenes with preprocess.py --tracks, as docs/recordings.md shows"
        )
    cause = "were they rounded until steps merged? Use the original file" if merged else "is the file truncated?"
    raise UserError(f"{len(times)} distinct timestamps, where a sequence has 50 (20 without labels): {cause}")
