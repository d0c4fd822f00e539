"""A file of centrelines: GeoJSON with a line a lane, or a table with a row a point."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from data import limits
from data.readers.reading import blame, decode
from data.recordings.cells import numbers, texts
from data.recordings.lanes import Lane, roads_of
from data.recordings.roads import Roads
from data.recordings.table import Meaning, read_table
from data.recordings.tracks_table import position
from utils.errors import UserError, some

_MEANINGS = {
    "lane_id": Meaning("lane_id lane > id"),
    "x": position("x", "easting east utm_x"),
    "y": position("y", "northing north utm_y"),
    "z": position("z"),
    "order": Meaning("order point point_index point_idx sequence seq vertex > point_id index idx"),
    "successors": Meaning("successors successor successor_ids next"),
    "predecessors": Meaning("predecessors predecessor predecessor_ids"),
    "is_intersection": Meaning("is_intersection"),
}
_PROPERTIES = ("lane_id", "id", "successors", "predecessors", "is_intersection")


def read_lanes(path: Path) -> tuple[Roads, list[str]]:
    """And notes on how the file was read."""
    with blame(path):
        lanes, notes = _from_geojson(path) if path.suffix.lower() in (".geojson", ".json") else _from_table(path)
        if not lanes:
            raise UserError(f"it has no lanes{''.join(f'; {note}' for note in notes)}")
        roads, more_notes = roads_of(lanes)
    return roads, [f"in {path.name}, {note}" for note in notes + more_notes]


def _from_table(path: Path) -> tuple[list[Lane], list[str]]:
    """A lane's points are in the order of its rows, unless a column numbers them."""
    table = read_table(path, _MEANINGS)
    columns = table.columns(_MEANINGS, required=("lane_id", "x", "y"))
    found = numbers(table, {name: columns[name] for name in ("x", "y", "z", "order") if name in columns})
    points = np.column_stack([found[axis] for axis in "xyz" if axis in found])
    ids = texts(columns["lane_id"])
    if (is_empty := (ids == "") | np.isnan(found["x"] + found["y"] + found.get("order", 0))).any():
        raise UserError(f"{table.place(table.frame.index[is_empty.argmax()])} lacks its lane's id, or its point")
    cells = {name: columns[name].cells.to_numpy() for name in _PROPERTIES[2:] if name in columns}

    lanes = []
    for lane_id, rows in pd.Series(ids).groupby(ids, sort=False).indices.items():
        if "order" in found:
            rows = rows[np.argsort(found["order"][rows], kind="stable")]
        properties = {name: values[rows].tolist() for name, values in cells.items()}
        lanes.append(_lane(lane_id, points[rows], properties))
    return lanes, table.unread(columns)


def _from_geojson(path: Path) -> tuple[list[Lane], list[str]]:
    lanes: list[Lane] = []
    other_shapes: Counter[str] = Counter()
    other_properties: dict[str, None] = {}
    try:
        content = json.loads(decode(limits.read_bytes(path, limits.CITY_BYTES)))
        for number, feature in enumerate(content.get("features", [content])):
            geometry = feature.get("geometry", feature) or {"type": "empty"}
            properties = {key.lower(): value for key, value in (feature.get("properties") or {}).items()}
            if geometry["type"] not in ("LineString", "MultiLineString"):
                other_shapes[geometry["type"]] += 1
                continue
            other_properties |= dict.fromkeys(name for name in properties if name not in _PROPERTIES)
            names = (properties.get("lane_id"), properties.get("id"), feature.get("id"), number)
            lane_id = _as_id(next(name for name in names if name is not None))
            lines = [geometry["coordinates"]] if geometry["type"] == "LineString" else geometry["coordinates"]
            lanes += _lanes_of_feature(lane_id, lines, properties)
    except UserError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"truncated, or not GeoJSON with a LineString for each lane ({error})") from error
    notes = [f"{count} {shape} features are not read" for shape, count in other_shapes.items()]
    return lanes, notes + ([f"the properties {some(other_properties)} are not read"] if other_properties else [])


def _lanes_of_feature(lane_id: str, lines: list[Any], properties: dict[str, Any]) -> list[Lane]:
    """Of several lines, each is a lane, and they are linked by position."""
    if len(lines) == 1:
        return [_lane(lane_id, np.array(lines[0], np.float64), properties)]
    if properties.get("successors") or properties.get("predecessors"):
        raise UserError(f"lane {lane_id} has links, and {len(lines)} lines. Give each line a feature of its own")
    unlinked = {"is_intersection": properties.get("is_intersection")}
    return [_lane(f"{lane_id}/{part}", np.array(line, np.float64), unlinked) for part, line in enumerate(lines)]


def _lane(lane_id: str, points: np.ndarray, properties: dict[str, Any]) -> Lane:
    successors = properties.get("successors")
    is_intersection = any(word.lower() in ("true", "yes", "1") for word in _words(properties.get("is_intersection")))
    return Lane(
        id=lane_id,
        points=points,
        successors=None if successors is None else _words(successors),
        predecessors=_words(properties.get("predecessors")),
        is_intersection=is_intersection,
    )


def _words(value: Any) -> list[str]:
    """The distinct ids in a list, or in text such as "4;7" or "[4, 7]"."""
    if isinstance(value, list | np.ndarray):
        return list(dict.fromkeys(word for item in value for word in _words(item)))
    return [] if pd.isna(value) else re.findall(r"[^\s,;|\[\]'\"]+", _as_id(value))


def _as_id(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
