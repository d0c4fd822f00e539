"""A scene's whole map and its source's own details, as one compressed cell. Only a model that asks reads them.

A cell is MessagePack, compressed with Zstandard. An array in it is its type, its shape and its bytes. Two packings keep
points exactly, in about a third of the space. Whole centimetres, as Argoverse 2 has, are kept as the moves from one
point to the next. For other points, the bits of each number are kept as their departure from a straight line.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from data.drivable_raster import DrivableRaster
from data.road_map import RoadMap
from data.scene import DETAILS, Scene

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


def details_of(scene: Scene) -> Details:
    tracks = {name: getattr(scene.tracks, name) for name in DETAILS}
    city_elements = None if scene.map is None or scene.city_pieces is None else scene.map.city_elements
    return Details(
        scene_id=scene.id,
        tracks={name: values for name, values in tracks.items() if values is not None},
        timestamps_s=scene.timestamps_s,
        map=scene.map if city_elements is None else None,
        city_elements=city_elements,
    )


def with_details(scene: Scene, details: Details, city_map: Callable[[str], RoadMap]) -> Scene:
    road_map = details.map
    if details.city_elements is not None:
        road_map = city_map(scene.city).part_of_city(details.city_elements)
    track_details: dict[str, Any] = details.tracks
    tracks = replace(scene.tracks, **track_details)
    return replace(scene, tracks=tracks, map=road_map, timestamps_s=details.timestamps_s)


def pack(records: Sequence[Details | RoadMap | DrivableRaster]) -> pa.Table:
    """One row a record."""
    rows = []
    for record in records:
        unpacked = msgspec.msgpack.encode(record, enc_hook=_encode_array)
        content = pa.compress(unpacked, _CODEC, asbytes=True)
        checksum = zlib.crc32(content, len(unpacked))
        rows.append({"content": content, "unpacked_bytes": len(unpacked), "checksum": checksum})
    return pa.Table.from_pylist(rows, _SCHEMA)


def unpack(table: pa.Table | pa.RecordBatch, row: int, record_type: type) -> Any:
    """Raises a ValueError if the row is damaged."""
    content, unpacked_bytes, checksum = (table[name][row].as_py() for name in _SCHEMA.names)
    if not content or not 0 < unpacked_bytes < 2**32 or zlib.crc32(content, unpacked_bytes) != checksum:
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
    """[points, axes]. Along a smooth line the bends are small, so their high bytes, kept together, are mostly zero."""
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
    """Whether it is a table of points that whole centimetres give back exactly."""

    def holds(points: np.ndarray) -> bool:
        is_near = (np.abs(points) < _FURTHEST_M).all()
        return bool(is_near) and np.array_equal(np.round(points * _CM_A_METRE) / _CM_A_METRE, points)

    return _is_points(array) and holds(array[:1]) and holds(array)  # the first point settles most
