"""A scene as one row of the feature store: flat arrays without padding, and a checksum.

These columns are the same in every version of the store. A data set with signals has two more, since a model reads
those with the lane pieces. Whatever else is added to a scene goes in `details.py`.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from data.scene import Lanes, Scene, Tracks
from data.spec import DataSet, find_spec
from data.vocabulary import PIECE_POINTS, Flag

TEXTS = {"id": pa.string(), "city": pa.string(), "track_ids": pa.list_(pa.string())}
ARRAYS: dict[str, Any] = {
    "origin": np.float64,
    "agents": np.uint8,  # kind, role, ego, core
    "valid": np.uint8,  # one bit an agent and step
    "xy": np.float32,  # of the valid steps only, like the next two
    "heading": np.float32,
    "velocity": np.float32,
    "lane_xy": np.float32,
    "lane_flags": np.uint8,
    "lane_links": np.int32,
    "city_pieces": np.int32,  # in place of the three above
    "polygon_xy": np.float32,
    "polygon_sizes": np.int32,
    "counts": np.int32,  # core lane pieces, drivable areas, whether the lanes are a city's
}
SIGNAL_ARRAYS: dict[str, Any] = {
    "signal_pieces": np.int32,  # the lane pieces whose signal is ever known
    "signal_states": np.uint8,  # of those, at each step
}
_NOTHING = np.zeros(0)


def arrays_of(has_signals: bool) -> dict[str, Any]:
    return ARRAYS | SIGNAL_ARRAYS if has_signals else ARRAYS


def encode(scene: Scene) -> dict[str, Any]:
    tracks, lanes, polygons = scene.tracks, scene.lanes, scene.drivable + scene.crossings
    seen = np.flatnonzero(tracks.valid)
    shared = scene.city_pieces is not None
    arrays = {
        "origin": scene.origin,
        "agents": np.stack([tracks.kind, tracks.role, tracks.ego, tracks.core]),
        "valid": np.packbits(tracks.valid),
        "xy": tracks.xy.reshape(-1, 2).take(seen, 0),
        "heading": None if tracks.heading is None else tracks.heading.take(seen),
        "velocity": None if tracks.velocity is None else tracks.velocity.reshape(-1, 2).take(seen, 0),
        "lane_xy": None if shared else lanes.xy,
        "lane_flags": None if shared else np.packbits(lanes.flags, axis=1),
        "lane_links": None if shared else lanes.links,
        "city_pieces": scene.city_pieces,
        "polygon_xy": np.concatenate(polygons) if polygons else None,
        "polygon_sizes": [len(polygon) for polygon in polygons],
        "counts": [lanes.core, len(scene.drivable), shared],
    }
    if lanes.signal is not None:
        signalled = np.flatnonzero(lanes.signal.any(1))
        arrays |= {"signal_pieces": signalled, "signal_states": lanes.signal[signalled]}
    row: dict[str, Any] = {"id": scene.id, "city": scene.city, "track_ids": tracks.ids.tolist()}
    for name, dtype in arrays_of(scene.spec.has_signals).items():
        row[name] = np.asarray(_NOTHING if arrays.get(name) is None else arrays[name], dtype).ravel()
    return row | {"checksum": checksum(row), "tokens": count_tokens(scene), "labelled": scene.labelled}


def count_tokens(scene: Scene) -> int:
    return int(scene.tracks.core.sum()) + scene.lanes.core


def checksum(row: Mapping[str, Any]) -> int:
    value = zlib.crc32("\0".join([row["id"], row["city"], *row["track_ids"]]).encode())
    for name in arrays_of("signal_pieces" in row):
        value = zlib.crc32(row[name], value)
    return value


def to_table(rows: Sequence[Mapping[str, Any]], has_signals: bool = False) -> pa.Table:
    scalars = {"checksum": pa.uint32(), "tokens": pa.int32(), "labelled": pa.bool_()}
    columns = {name: pa.array([row[name] for row in rows], kind) for name, kind in (TEXTS | scalars).items()}
    for name, dtype in arrays_of(has_signals).items():
        parts = [np.zeros(0, dtype), *(row[name] for row in rows)]
        columns[name] = pa.LargeListArray.from_arrays(np.cumsum([len(part) for part in parts]), np.concatenate(parts))
    return pa.table(columns)


def decode(row: Mapping[str, Any], data_ver: DataSet, city_lanes: Callable[[str], Lanes]) -> Scene:
    spec = find_spec(data_ver)
    shape = len(row["track_ids"]), spec.steps
    valid = np.unpackbits(row["valid"], count=shape[0] * shape[1]).view(bool).reshape(shape)
    seen = valid.ravel().nonzero()[0]

    def dense(flat: np.ndarray) -> np.ndarray:
        values = np.zeros(valid.size, flat.dtype)
        values[seen] = flat
        return values.reshape(shape)

    def dense_pairs(flat: np.ndarray) -> np.ndarray:
        return dense(flat.view(np.complex64)).view(np.float32).reshape(*shape, 2)  # moves x and y as one

    kind, role, ego, core = row["agents"].reshape(4, -1).copy()
    measured = len(row["heading"]) > 0
    tracks = Tracks(
        *(np.array(row["track_ids"], object), kind, role, ego.view(bool), core.view(bool), valid),
        xy=dense_pairs(row["xy"]),
        heading=dense(row["heading"]) if measured else None,
        velocity=dense_pairs(row["velocity"]) if measured else None,
    )
    core_pieces, areas, shared = row["counts"].tolist()
    if shared:
        lanes = city_lanes(row["city"]).around(row["origin"], row["city_pieces"], core_pieces)
    else:
        flags = np.unpackbits(row["lane_flags"].reshape(-1, 2), axis=1, count=len(Flag)).view(bool)
        lanes = Lanes(row["lane_xy"].reshape(-1, PIECE_POINTS, 2), flags, row["lane_links"].reshape(-1, 2), core_pieces)
    if len(row.get("signal_pieces", ())):
        signal = np.zeros((len(lanes.xy), spec.steps), np.uint8)
        signal[row["signal_pieces"]] = row["signal_states"].reshape(-1, spec.steps)
        lanes = replace(lanes, signal=signal)
    points, sizes = row["polygon_xy"].reshape(-1, 2), row["polygon_sizes"]
    polygons = [points[end - size : end] for size, end in zip(sizes.tolist(), sizes.cumsum().tolist(), strict=True)]
    pieces = row["city_pieces"] if shared else None
    drivable, crossings = polygons[:areas], polygons[areas:]
    return Scene(row["id"], spec.name, row["city"], row["origin"], tracks, lanes, drivable, crossings, pieces, spec)


def encode_city(lanes: Lanes) -> pa.Table:
    arrays = {"xy": lanes.xy, "flags": lanes.flags.view(np.uint8), "links": lanes.links}
    return pa.table({name: pa.ListArray.from_arrays([0, array.size], array.ravel()) for name, array in arrays.items()})


def decode_city(table: pa.Table) -> Lanes:
    xy, flags, links = (table[name].chunk(0).values.to_numpy() for name in ("xy", "flags", "links"))
    pieces = xy.reshape(-1, PIECE_POINTS, 2)
    return Lanes(pieces, flags.view(bool).reshape(-1, len(Flag)), links.reshape(-1, 2), len(pieces))
