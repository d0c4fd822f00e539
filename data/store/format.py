"""How a scene is stored: as one row of flat arrays with a checksum, and one compressed cell of details.

The row's columns are the same in every version of the store. A data set with signals has two more, since a model
reads those with the lane pieces. Whatever else is added to a scene goes in its details.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32  # which is four times as fast as zlib's

from data.road_map import DrivableRaster, RoadMap
from data.scene import DETAILS, Lanes, Scene, Tracks
from data.spec import Spec
from data.stack import Runs, Setting, Stack, joined_lanes, joined_times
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
    value = crc32("\0".join([row["id"], row["city"], *row["track_ids"]]).encode())
    for name in arrays_of("signal_pieces" in row):
        value = crc32(row[name], value)
    return value


def to_table(rows: Sequence[Mapping[str, Any]], has_signals: bool = False) -> pa.Table:
    scalars = {"checksum": pa.uint32(), "tokens": pa.int32(), "labelled": pa.bool_()}
    columns = {name: pa.array([row[name] for row in rows], kind) for name, kind in (TEXTS | scalars).items()}
    for name, dtype in arrays_of(has_signals).items():
        parts = [np.zeros(0, dtype), *(row[name] for row in rows)]
        columns[name] = pa.LargeListArray.from_arrays(np.cumsum([len(part) for part in parts]), np.concatenate(parts))
    return pa.table(columns)


def decode(rows: Sequence[Mapping[str, Any]], spec: Spec, city_lanes: Callable[[str], Lanes]) -> Stack:
    """Turn rows into scenes. What they have in common is done once for all."""

    def joined(name: str) -> np.ndarray:
        return np.concatenate([row[name] for row in rows])

    agents = Runs(len(row["track_ids"]) for row in rows)
    bits = [np.unpackbits(row["valid"], count=len(row["track_ids"]) * spec.steps) for row in rows]
    valid = np.concatenate(bits).view(bool).reshape(-1, spec.steps)

    def dense(name: str, dtype: type, is_given: np.ndarray) -> np.ndarray:
        """Spread the values of some steps over all: [agents, steps, floats]. A complex number moves x and y as one."""
        values: np.ndarray = np.zeros(valid.size, dtype)
        values[is_given.ravel()] = joined(name).view(dtype)
        return values.view(np.float32).reshape(*valid.shape, -1)

    ids = np.fromiter(itertools.chain(*(row["track_ids"] for row in rows)), object, len(valid))
    kind, role, ego, core = np.concatenate([row["agents"].reshape(4, -1) for row in rows], 1)
    tracks = Tracks(ids, kind, role, ego.view(bool), core.view(bool), valid, dense("xy", np.complex64, valid))
    if any(is_measured := [len(row["heading"]) > 0 for row in rows]):
        measured = valid & np.array(is_measured)[agents.scene, None]
        heading, velocity = dense("heading", np.float32, measured), dense("velocity", np.complex64, measured)
        tracks = replace(tracks, heading=heading[..., 0], velocity=velocity)
    settings, lanes = zip(*(_setting_and_lanes(row, spec, city_lanes) for row in rows), strict=True)
    polygons = Runs(len(row["polygon_xy"]) // 2 for row in rows), joined("polygon_xy").reshape(-1, 2)
    return Stack(spec, list(settings), joined("origin").reshape(-1, 2), agents, tracks, *joined_lanes(lanes), *polygons)


def _setting_and_lanes(row: Mapping[str, Any], spec: Spec, city_lanes: Callable[[str], Lanes]) -> tuple[Setting, Lanes]:
    core, areas, shared = row["counts"].tolist()
    if shared:
        lanes = city_lanes(row["city"]).around(row["origin"], row["city_pieces"], core)
    else:
        flags = np.unpackbits(row["lane_flags"]).view(bool).reshape(-1, 16)[:, : len(Flag)]  # in two bytes
        lanes = Lanes(row["lane_xy"].reshape(-1, PIECE_POINTS, 2), flags, row["lane_links"].reshape(-1, 2), core)
    if len(row.get("signal_pieces", ())):
        signal = np.zeros((len(lanes.xy), spec.steps), np.uint8)
        signal[row["signal_pieces"]] = row["signal_states"].reshape(-1, spec.steps)
        lanes = replace(lanes, signal=signal)
    city_pieces = row["city_pieces"] if shared else None
    return Setting(row["id"], row["city"], core, lanes.links, row["polygon_sizes"].tolist(), areas, city_pieces), lanes


def encode_city(lanes: Lanes) -> pa.Table:
    arrays = {"xy": lanes.xy, "flags": lanes.flags.view(np.uint8), "links": lanes.links}
    return pa.table({name: pa.ListArray.from_arrays([0, array.size], array.ravel()) for name, array in arrays.items()})


def decode_city(table: pa.Table) -> Lanes:
    xy, flags, links = (table[name].chunk(0).values.to_numpy() for name in ("xy", "flags", "links"))
    pieces = xy.reshape(-1, PIECE_POINTS, 2)
    return Lanes(pieces, flags.view(bool).reshape(-1, len(Flag)), links.reshape(-1, 2), len(pieces))


# --- The details: a scene's whole map and its source's own fields. Only a model that asks reads them ---
# A cell is MessagePack, compressed with Zstandard. An array in it is its type, its shape and its bytes. Two packings
# keep points exactly, in about a third of the space. Whole centimetres, as Argoverse 2 has, are kept as the moves from
# one point to the next. For other points, the bits of each number are kept as their departure from a straight line.


_CODEC = "zstd"
_CM_A_METRE = 100
_FURTHEST_M = 1e7  # so that the move between any two points fits in 32 bits
_SCHEMA = pa.schema({"content": pa.large_binary(), "unpacked_bytes": pa.int64(), "checksum": pa.uint32()})


@dataclass(frozen=True)
class Details:
    scene_id: str
    tracks: dict[str, np.ndarray]  # those of DETAILS that the source has
    timestamps_s: np.ndarray | None
    map: RoadMap | None  # None if it is a part of its city's, or if the reader gave none
    city_elements: np.ndarray | None
    piece_elements: np.ndarray | None = None  # `Lanes.element`


def details_of(scene: Scene) -> Details:
    tracks = {name: getattr(scene.tracks, name) for name in DETAILS}
    city_elements = None if scene.map is None or scene.city_pieces is None else scene.map.city_elements
    return Details(
        scene_id=scene.id,
        tracks={name: values for name, values in tracks.items() if values is not None},
        timestamps_s=scene.timestamps_s,
        map=scene.map if city_elements is None else None,
        city_elements=city_elements,
        piece_elements=None if scene.lanes.element is None else scene.lanes.element.astype(np.int32),
    )


def with_details(stack: Stack, details: Sequence[Details], city_map: Callable[[str], RoadMap]) -> Stack:
    settings = [
        own._replace(map=one.map if one.city_elements is None else city_map(own.city).part_of_city(one.city_elements))
        for own, one in zip(stack.settings, details, strict=True)
    ]
    tracks = {name: stack.agents.joined([one.tracks.get(name) for one in details]) for name in DETAILS}
    elements = [one.piece_elements for one in details]
    element = None if any(one is None for one in elements) else stack.pieces.joined(elements)
    lanes = replace(stack.lanes, element=element)
    timestamps_s = joined_times([one.timestamps_s for one in details], stack.spec)
    return replace(stack.with_tracks(**tracks), settings=settings, lanes=lanes, timestamps_s=timestamps_s)


def pack(records: Sequence[Details | RoadMap | DrivableRaster]) -> pa.Table:
    """Compress records into a table, one row each."""
    rows = []
    for record in records:
        unpacked = msgspec.msgpack.encode(record, enc_hook=_encode_array)
        content = pa.compress(unpacked, _CODEC, asbytes=True)
        checksum = crc32(content, len(unpacked))
        rows.append({"content": content, "unpacked_bytes": len(unpacked), "checksum": checksum})
    return pa.Table.from_pylist(rows, _SCHEMA)


def unpack(table: pa.Table | pa.RecordBatch, row: int, record_type: type) -> Any:
    """Read one row back. Raises a ValueError if it is damaged."""
    content, unpacked_bytes, checksum = (table[name][row].as_py() for name in _SCHEMA.names)
    if not content or not 0 < unpacked_bytes < 2**32 or crc32(content, unpacked_bytes) != checksum:
        raise ValueError("it fails its checksum")
    unpacked = pa.decompress(content, unpacked_bytes, _CODEC, asbytes=True)
    return msgspec.msgpack.decode(unpacked, type=record_type, dec_hook=_decode_array)


def _encode_array(array: np.ndarray) -> tuple[str, tuple[int, ...], Any]:
    if array.dtype.kind in "OU":
        return "str", array.shape, [str(text) for text in array.tolist()]
    if _is_whole_centimetres(array):
        centimetres = np.round(array * _CM_A_METRE).astype("<i4")
        return "cm", array.shape, np.diff(centimetres, axis=0, prepend=np.int32(0)).T.tobytes()
    if _is_points(array):
        return "bends", array.shape, _as_bends(array)
    return array.dtype.str, array.shape, array.tobytes()


def _decode_array(_: type, stored: Any) -> np.ndarray:
    dtype, shape, content = stored
    if dtype == "str":
        return np.array(content, object).reshape(shape)
    if dtype == "cm":
        moves = np.frombuffer(content, "<i4").reshape(shape[::-1]).T
        return np.ascontiguousarray(moves.cumsum(0) / _CM_A_METRE)
    if dtype == "bends":
        return _from_bends(content, shape)
    return np.frombuffer(content, dtype).reshape(shape)


def _as_bends(points: np.ndarray) -> bytes:
    """Encode points, [points, axes], as their bends. On a smooth line the high bytes, kept together, are mostly 0."""
    bits = np.ascontiguousarray(points.T, "<f8").view("<i8")  # [axes, points]; sums of these wrap around, exactly
    bends = np.diff(bits, n=2, axis=1, prepend=np.zeros((len(bits), 2), "<i8"))
    folded = (bends << 1) ^ (bends >> 63)  # 0, -1, 1, -2 become 0, 1, 2, 3
    return folded[..., None].view(np.uint8).transpose(0, 2, 1).tobytes()


def _from_bends(content: bytes, shape: tuple[int, int]) -> np.ndarray:
    count, axes = shape
    by_number = np.frombuffer(content, np.uint8).reshape(axes, 8, count).transpose(0, 2, 1)
    folded = np.ascontiguousarray(by_number).view("<u8")[..., 0]
    bends = (folded >> 1) ^ -(folded & 1)
    return np.ascontiguousarray(bends.cumsum(1).cumsum(1).view("<f8").T)


def _is_points(array: np.ndarray) -> bool:
    return array.dtype == np.float64 and array.ndim == 2


def _is_whole_centimetres(array: np.ndarray) -> bool:
    """Whether an array is a table of points that whole centimetres give back exactly."""

    def holds(points: np.ndarray) -> bool:
        is_near = (np.abs(points) < _FURTHEST_M).all()
        return bool(is_near) and np.array_equal(np.round(points * _CM_A_METRE) / _CM_A_METRE, points)

    return _is_points(array) and holds(array[:1]) and holds(array)  # the first point settles most
