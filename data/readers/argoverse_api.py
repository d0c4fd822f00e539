"""Scenes from the objects of `argoverse-api`, Argoverse 1's official package. Nothing here imports it."""

from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import pyarrow as pa

from data.readers.av1 import scene_of
from data.readers.av1_csv import COLUMNS
from data.readers.av1_map import CityMap, Way, build_city
from data.readers.reading import blame, require_columns
from data.scene import Scene
from utils.errors import UserError, some

_CITIES: WeakKeyDictionary[Any, dict[str, CityMap]] = WeakKeyDictionary()  # for each ArgoverseMap, by their names


def from_argoverse(sequence: Any, argoverse_map: Any, scene_id: str | None = None) -> Scene:
    """From an `ArgoverseForecastingLoader`, at the sequence that it points to, or from its `seq_df`.

    The scene's id is by default the name of the sequence's file. A city of an `ArgoverseMap` is converted only once.
    """
    is_frame = isinstance(sequence, pd.DataFrame)
    if not (is_frame or hasattr(sequence, "seq_df")):
        raise UserError(
            f"the sequence is a {type(sequence).__name__}. Give an ArgoverseForecastingLoader or its seq_df, or read "
            "a file with Scene.from_path."
        )
    path = Path("sequence" if is_frame else sequence.current_seq)
    with blame(path):
        frame = sequence if is_frame else sequence.seq_df
        require_columns(frame.columns, COLUMNS)
        table = pa.Table.from_pandas(frame[list(COLUMNS)], preserve_index=False)
        return scene_of(table, scene_id or path.stem, lambda city: _city(argoverse_map, city))


def _city(argoverse_map: Any, city: str) -> CityMap:
    try:
        converted = _CITIES.setdefault(argoverse_map, {})
    except TypeError:  # a stand-in for the map that cannot be a key
        converted = {}
    if city not in converted:
        converted[city] = _convert_city(argoverse_map, city)
    return converted[city]


def _convert_city(argoverse_map: Any, city: str) -> CityMap:
    cities = argoverse_map.city_lane_centerlines_dict
    if city not in cities:
        raise UserError(f"CITY_NAME is {city!r}, and the map's cities are {some(cities)}")
    segments = list(cities[city].values())
    table, rows = argoverse_map.city_halluc_bbox_table[city], argoverse_map.city_halluc_tableidx_to_laneid_map[city]
    boxes = {str(lane): np.asarray(table[int(row)], np.float64) for row, lane in rows.items()}
    return build_city([_way(segment) for segment in segments], [_xyz(segment) for segment in segments], boxes)


def _way(segment: Any) -> Way:
    """The package's `LaneSegment` has the tags of the map's file as its attributes."""
    tags = ("turn_direction", "has_traffic_control", "is_intersection", "l_neighbor_id", "r_neighbor_id")
    links = {"successor": segment.successors, "predecessor": segment.predecessors}
    return Way(
        id=str(segment.id),
        tags={tag: str(getattr(segment, tag)).lower() for tag in tags},
        links={kind: [str(other) for other in others or ()] for kind, others in links.items()},
    )


def _xyz(segment: Any) -> np.ndarray:
    """[points, 3], with NaN for a height that the map lacks."""
    xyz = np.full((len(segment.centerline), 3), np.nan)
    xyz[:, : np.shape(segment.centerline)[1]] = segment.centerline
    return xyz
