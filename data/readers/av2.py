"""Argoverse 2 scenarios."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data import limits
from data.readers.av2_clock import first_step, from_step, times_from_step
from data.readers.av2_map import Archive, build_road_map, read_archive
from data.readers.av2_pieces import lane_pieces, polygons
from data.readers.parquet import read_batches, unpacked_bytes
from data.readers.reading import blame, labels, numbers, require_columns, require_distinct
from data.scene import Scene, Tracks
from data.spec import AV2
from data.tracks import Rows, build_tracks, kinds_of, with_core
from data.vocabulary import Role
from utils.errors import UserError

HORIZON = AV2.horizon
VALUES = ("position_x", "position_y", "heading", "velocity_x", "velocity_y")
_REQUIRED = ("track_id", "object_type", "object_category", "timestep", *VALUES)
_OPTIONAL = ("scenario_id", "focal_track_id", "city", "observed", "num_timestamps")
_CLOCK = ("start_timestamp", "end_timestamp")  # in nanoseconds
_CORE_LANE_RANGE_M = 20.0


def read_scenario(path: Path) -> Scene:
    name = path.stem.removeprefix("scenario_")
    with blame(path):
        table = _read_table(path)
        scene_id, city = _first(table, "scenario_id") or name, _first(table, "city")
        timestamps = _count_timestamps(table)
        first = first_step(table, timestamps)
        origin, tracks = build_tracks(rows_of(from_step(table, first, scene_id)), HORIZON)
        times_ns = _times_ns(table, timestamps)
    timestamps_s = None if times_ns is None else times_from_step(times_ns, first)
    map_path = path.with_name(f"log_map_archive_{name}.json")
    archive = read_archive(map_path)
    with blame(map_path):
        return replace(assemble(scene_id, city, origin, tracks, archive), timestamps_s=timestamps_s)


def assemble(scene_id: str, city: str, origin: np.ndarray, tracks: Tracks, archive: Archive) -> Scene:
    road_map = build_road_map(archive)
    lanes, centre_points = lane_pieces(road_map, origin)
    tracks = with_core(tracks, _near_a_lane(tracks, centre_points), HORIZON.obs_len)
    drivable, crossings = polygons(road_map, origin)
    return Scene(scene_id, AV2.name, city, origin, tracks, lanes, drivable, crossings, map=road_map)


def rows_of(table: pa.Table) -> Rows:
    ids, track = labels(table, "track_id")
    types, type_index = labels(table, "object_type")
    category = numbers(table, "object_category")
    role = np.select([category == 3, category == 2, category == 1], list(Role)[:3], Role.FRAGMENT)
    if focal := _first(table, "focal_track_id"):
        is_focal = np.array([name == focal for name in ids])[track]
        role = np.where(is_focal, Role.FOCAL, np.maximum(role, Role.SCORED))
    return Rows(
        ids=ids,
        track=track,
        step=numbers(table, "timestep"),
        kind=kinds_of(types)[type_index],
        role=role,
        ego=np.array([name == "AV" for name in ids])[track],
        values=np.stack([numbers(table, name) for name in VALUES], 1),
        source_type=np.array(types, object)[type_index],
    )


def _read_table(path: Path) -> pa.Table:
    source = pa.BufferReader(limits.read_bytes(path, limits.SCENE_BYTES))
    metadata = pq.read_metadata(source)
    if not metadata.num_rows:
        raise UserError("it has no rows")
    limits.at_most(limits.ROWS, metadata.num_rows, "rows")
    unpacked = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    limits.at_most(limits.UNPACKED_BYTES, unpacked, "bytes when unpacked")
    paths = [metadata.schema.column(number).path for number in range(metadata.num_columns)]
    require_columns([path.lower() for path in paths], _REQUIRED)
    wanted = [path for path in paths if path.lower() in (*_REQUIRED, *_OPTIONAL, *_CLOCK)]
    require_distinct(wanted, [path.lower() for path in wanted])
    batches, unpacked = [], 0
    for batch in read_batches(source, metadata, wanted, limits.ROWS):
        unpacked += unpacked_bytes(batch)
        limits.at_most(limits.UNPACKED_BYTES, unpacked, "bytes when unpacked")
        batches.append(batch)
    table = pa.Table.from_batches(batches)
    return table.rename_columns([name.lower() for name in table.column_names])


def _first(table: pa.Table, name: str) -> str:
    """The value of a column that is the same in every row, or '' without one."""
    value = table[name][0].as_py() if name in table.column_names else None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value.decode() if isinstance(value, bytes) else "" if value is None else str(value)


def _count_timestamps(table: pa.Table) -> int:
    stated = _first(table, "num_timestamps")
    count = int(stated) if stated.isdecimal() else AV2.steps
    limits.at_most(limits.ROWS, count, "timestamps")
    return count


def _times_ns(table: pa.Table, count: int) -> np.ndarray | None:
    """The file has only its first and last time. None if they are absent, or not numbers."""
    try:
        start_ns, end_ns = (float(_first(table, name)) for name in _CLOCK)
    except ValueError:
        return None
    return np.linspace(start_ns, end_ns, count)


def _near_a_lane(tracks: Tracks, points: np.ndarray) -> np.ndarray:
    """Whether an observed position lies near a centreline point, for the agents seen now."""

    def near(xy: np.ndarray) -> np.ndarray:
        squared = np.square(xy[:, :1] - points[:, 0]) + np.square(xy[:, 1:] - points[:, 1])
        return (squared < _CORE_LANE_RANGE_M**2).any(1)

    now = HORIZON.obs_len - 1
    seen = np.flatnonzero(tracks.valid[:, now])
    found = np.zeros(len(tracks.ids), bool)
    for start in range(0, len(seen), 64):  # in blocks, which bounds the memory
        block = seen[start : start + 64]
        found[block] = near(tracks.xy[block, now])
    for agent in seen[~found[seen]]:  # the present settles nearly all
        found[agent] = near(tracks.xy[agent, :now][tracks.valid[agent, :now]]).any()
    return found
