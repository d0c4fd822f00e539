"""Argoverse 1: its sequences, its city maps, and the objects of its official package."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary
from xml.parsers import expat

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from data import limits
from data.map_builder import MapBuilder, Polylines, cut_lanes, known_links
from data.readers.files import decode, errors_name_file, labels, numbers, require_columns
from data.readers.tracks import TrackRows, build_tracks, with_core
from data.road_map import DrivableRaster, Element, Link, Part, RoadMap
from data.scene import Lanes, Scene
from data.spec import AV1
from data.vocabulary import Flag, Kind, Role
from utils.errors import UserError, some

HORIZON = AV1.horizon


def read_sequence(path: Path, city_map: Callable[[str], CityMap]) -> Scene:
    with errors_name_file(path):
        return scene_of(_read_csv(limits.read_bytes(path, limits.SCENE_BYTES)), path.stem, city_map)


def scene_of(table: pa.Table, scene_id: str, city_map: Callable[[str], CityMap]) -> Scene:
    """Build a scene from the columns of a sequence's file. `city_map` is given the name of its city."""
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
    road_map = city.whole_lanes(pieces)
    return Scene(
        id=scene_id,
        data_ver=AV1.name,
        city=cities[0],
        origin=origin,
        tracks=tracks,
        lanes=city.lanes.around(origin, pieces, core, road_map),
        city_pieces=pieces,
        map=road_map,
        timestamps_s=timestamps_s,
    )


def _rows(table: pa.Table) -> TrackRows:
    if not len(table):
        raise UserError("it has no rows")
    ids, track = labels(table, "TRACK_ID")
    names, type_index = labels(table, "OBJECT_TYPE")
    types = np.array([name.upper() for name in names])
    return TrackRows(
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
    """Return each row's step: the rank of its timestamp, since the real gaps are too uneven to divide by."""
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
            "or into scenes with preprocess.py --tracks, as docs/own_data.md shows"
        )
    cause = "were they rounded until steps merged? Use the original file" if merged else "is the file truncated?"
    raise UserError(f"{len(times)} distinct timestamps, where a sequence has 50 (20 without labels): {cause}")


# --- A sequence's CSV file. One with the download's exact header takes a fast path ---


_TEXT = pa.dictionary(pa.int32(), pa.string())
COLUMNS = {
    "TIMESTAMP": pa.float64(),
    "TRACK_ID": _TEXT,
    "OBJECT_TYPE": _TEXT,
    "X": pa.float64(),
    "Y": pa.float64(),
    "CITY_NAME": _TEXT,
}
_HEADER = ",".join(COLUMNS).encode() + b"\n"
_READ = arrow_csv.ReadOptions(use_threads=False)
_CONVERT = arrow_csv.ConvertOptions(column_types=COLUMNS, null_values=[])


def _read_csv(raw: bytes) -> pa.Table:
    if len(raw) > limits.ROWS:
        limits.at_most(limits.ROWS, raw.count(b"\n"), "rows")
    if raw.startswith(_HEADER) and b" " not in raw:
        try:
            return arrow_csv.read_csv(pa.BufferReader(raw), _READ, convert_options=_CONVERT)
        except pa.ArrowInvalid:
            pass  # the careful reader mends it, or names the line
    return _read_carefully(raw)


def _read_carefully(raw: bytes) -> pa.Table:
    from data.readers import tables  # it needs pandas, which is slow to load

    meanings = {name: tables.Meaning(name) for name in COLUMNS}
    table = tables.as_one(tables.parse_table(io.StringIO(decode(raw), newline=None), meanings))
    limits.at_most(limits.ROWS, len(table.frame), "rows")
    columns = table.find(meanings, {})
    require_columns([*columns, *table.frame.columns.difference([one.name for one in columns.values()])], COLUMNS)
    found = tables.cell_numbers(table, {name: columns[name] for name in ("TIMESTAMP", "X", "Y")})
    for name, values in found.items():
        table.refuse(~np.isfinite(values), columns[name], ". Is the file truncated?")
    cells = {name: (found[name] if name in found else tables.texts(columns[name])).tolist() for name in COLUMNS}
    return pa.table(cells, pa.schema(COLUMNS))


# --- City maps ---


CORE_RANGE_M = 80.0
AGENT_RANGE_M = 60.0
_HALF_LANE_M = 1.9
_PAIRS_AT_ONCE = 2**21  # of an agent and a piece, which bounds the memory


class CityMap:
    """A city's lane pieces, and the search for those that a scene needs."""

    def __init__(self, lanes: Lanes, boxes: np.ndarray, road_map: RoadMap | None = None) -> None:
        """`boxes`, [pieces, 4], bound each piece's lane."""
        self.lanes, self.road_map = lanes, road_map
        self._boxes = np.ascontiguousarray(boxes.T)

    def whole_lanes(self, pieces: np.ndarray) -> RoadMap | None:
        """Return the uncut lanes that these pieces come from."""
        if self.road_map is None or self.lanes.element is None:
            return None
        is_used = np.zeros(len(self.road_map.elements.ids), bool)
        is_used[self.lanes.element[pieces]] = True
        return self.road_map.part_of_city(is_used.nonzero()[0].astype(np.int32))

    def select(self, agents_xy: np.ndarray) -> tuple[np.ndarray, int]:
        """Return the pieces around the first agent (the core), then those near any other; and the core's size."""
        near = np.flatnonzero(_meets(self._boxes, agents_xy.min(0), agents_xy.max(0)))
        core = _meets(self._boxes[:, near], agents_xy[0], agents_xy[0])
        rest = near[~core]
        middle = self.lanes.xy[rest, 5] - agents_xy[0]
        offsets = agents_xy - agents_xy[0]
        is_near = np.zeros(len(rest), bool)
        for block in np.array_split(offsets, 1 + len(offsets) * len(rest) // _PAIRS_AT_ONCE):
            squared = np.square(middle[:, 0] - block[:, :1]) + np.square(middle[:, 1] - block[:, 1:])
            is_near |= (squared < AGENT_RANGE_M**2).any(0)
        pieces = np.concatenate([near[core], rest[is_near]])
        return pieces.astype(np.int32), int(core.sum())


def _meets(boxes: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    low, high = low - CORE_RANGE_M, high + CORE_RANGE_M
    return (boxes[2] >= low[0]) & (boxes[3] >= low[1]) & (boxes[0] <= high[0]) & (boxes[1] <= high[1])


@dataclass
class Way:
    """A lane as the map's file gives it. The tags' values are in lower case."""

    id: str
    nodes: list[str] = field(default_factory=list)
    tags: dict[str, str] = field(default_factory=dict)
    links: dict[str, list[str]] = field(default_factory=lambda: {"successor": [], "predecessor": []})

    def flags(self) -> list[bool]:
        found = {
            Flag.TURN_LEFT: self.tags.get("turn_direction") == "left",
            Flag.TURN_RIGHT: self.tags.get("turn_direction") == "right",
            Flag.TRAFFIC_CONTROL: self.tags.get("has_traffic_control") == "true",
            Flag.INTERSECTION: self.tags.get("is_intersection") == "true",
            Flag.LEFT_NEIGHBOUR: self.tags.get("l_neighbor_id", "none") != "none",
            Flag.RIGHT_NEIGHBOUR: self.tags.get("r_neighbor_id", "none") != "none",
        }
        return [found.get(flag, False) for flag in Flag]


def read_city(map_dir: Path, city: str) -> CityMap:
    path = find_map(map_dir, city)
    official_boxes = read_boxes(path, city)
    with errors_name_file(path):
        nodes, ways = _parse(limits.read_bytes(path, limits.CITY_BYTES))
        try:
            centrelines = [np.array([nodes[node] for node in way.nodes]).reshape(-1, 3) for way in ways]
        except KeyError as error:
            raise UserError(f"a lane uses node {error}, which is not in the file") from error
        return build_city(ways, centrelines, official_boxes)


def build_city(ways: list[Way], centrelines: list[np.ndarray], official_boxes: dict[str, np.ndarray]) -> CityMap:
    """Build a city from each way's centreline, [points, 3]. A lane without an official box gets one around it."""
    points = np.concatenate(centrelines)[:, :2]
    counts = np.array([len(centreline) for centreline in centrelines])
    ids = [way.id for way in ways]
    links = known_links(ids, (way.links["successor"] for way in ways), (way.links["predecessor"] for way in ways))
    flags = np.array([way.flags() for way in ways])
    lanes = cut_lanes(Polylines(points, counts), flags, links, AV1)

    first = np.cumsum(counts) - counts
    low, high = np.minimum.reduceat(points, first), np.maximum.reduceat(points, first)
    widened = np.hstack([low - _HALF_LANE_M, high + _HALF_LANE_M])
    boxes = np.array([official_boxes.get(name, box) for name, box in zip(ids, widened, strict=True)])
    return CityMap(lanes, boxes[lanes.element], _road_map(ways, centrelines, flags))


def _road_map(ways: list[Way], centrelines: list[np.ndarray], flags: np.ndarray) -> RoadMap:
    builder = MapBuilder()
    for way, centreline, way_flags in zip(ways, centrelines, flags, strict=True):
        builder.add_element(way.id, Element.LANE, flags=way_flags)
        builder.add_line(Part.CENTRE, centreline)
        for kind, key in ((Link.PREDECESSOR, "predecessor"), (Link.SUCCESSOR, "successor")):
            for other in way.links[key]:
                builder.add_link(kind, other)
        for kind, key in ((Link.LEFT_NEIGHBOUR, "l_neighbor_id"), (Link.RIGHT_NEIGHBOUR, "r_neighbor_id")):
            if way.tags.get(key, "none") != "none":
                builder.add_link(kind, way.tags[key])
    return builder.build()


def _parse(raw: bytes) -> tuple[dict[str, tuple[float, float, float]], list[Way]]:
    nodes: dict[str, tuple[float, float, float]] = {}
    ways: list[Way] = []
    depth = 0

    def start(name: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        depth += 1
        limits.at_most(limits.XML_DEPTH, depth, "levels of nesting")
        if name == "node":
            height = float(attributes.get("height") or "nan")
            nodes[attributes["id"]] = float(attributes["x"]), float(attributes["y"]), height
        elif name == "way":
            ways.append(Way(attributes["lane_id"]))
            limits.at_most(limits.CITY_LANES, len(ways), "lanes")
        elif name == "nd" and ways:
            ways[-1].nodes.append(attributes["ref"])
        elif name == "tag" and ways and attributes["k"] in ways[-1].links:
            ways[-1].links[attributes["k"]].append(attributes["v"])
        elif name == "tag" and ways:
            ways[-1].tags[attributes["k"]] = attributes["v"].lower()

    def end(_: str) -> None:
        nonlocal depth
        depth -= 1

    def refuse_entity(*_: object) -> None:
        raise UserError("it declares XML entities, which a map has no use for and we do not expand")

    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler, parser.EntityDeclHandler = start, end, refuse_entity
    try:
        parser.Parse(raw, True)
    except expat.ExpatError as error:
        raise UserError(f"truncated or not XML ({error})") from error
    except KeyError as error:
        raise UserError(f"the element on line {parser.CurrentLineNumber} lacks the attribute {error}") from error
    if not ways:
        raise UserError("it has no lanes")
    return nodes, ways


# --- A city's files in `map_files` ---


CITY_CODES = {"MIA": "MIA_10316", "PIT": "PIT_10314"}
ANY_MAP = "pruned_*_vector_map.xml"
_RASTER = "driveable_area_mat_2019_05_28.npy"
_RASTER_FRAME = "npyimage_to_city_se2_2019_05_28.npy"


def map_name(city: str) -> str:
    """Return the name of the map of one of Argoverse's own cities."""
    return f"pruned_argoverse_{CITY_CODES[city]}_vector_map.xml"


def find_map(map_dir: Path, city: str) -> Path:
    """Find a city's map. Any city may have one, named as in pruned_SOURCE_CITY_NUMBER_vector_map.xml."""
    if city in CITY_CODES and (map_dir / map_name(city)).is_file():
        return map_dir / map_name(city)
    maps = sorted(map_dir.glob(ANY_MAP))
    found = [path for path in maps if _code_in(path, city)]
    if len(found) > 1:
        raise UserError(f"the city {city} has several maps: {some(found)}. Move all but one away")
    if found:
        return found[0]
    if city in CITY_CODES:
        raise UserError(f"the map {map_dir / map_name(city)} is missing; --map_dir names the folder that holds it")
    raise UserError(
        f"CITY_NAME is {city!r}, but {map_dir} has no map such as pruned_own_{city}_1_vector_map.xml. "
        f"Its maps are: {some(path.name for path in maps)}"
    )


def _code_in(map_path: Path, city: str) -> str | None:
    """Return the code, such as PIT_10314, with which the names of the city's other files begin."""
    found = re.fullmatch(rf"pruned_(?:.*_)?({re.escape(city)}_\d+)_vector_map\.xml", map_path.name, re.IGNORECASE)
    return found[1] if found else None


def _beside(map_path: Path, city: str, name: str) -> Path:
    return map_path.with_name(f"{_code_in(map_path, city)}_{name}")


def map_files(map_dir: Path) -> list[Path]:
    """List every file that a scene's lanes may depend on."""
    official = sorted(path for code in CITY_CODES.values() for path in map_dir.glob(f"*{code}*"))
    patterns = (ANY_MAP, "*_halluc_bbox_table.npy", "*_tableidx_to_laneid_map.json")
    return official + sorted(path for pattern in patterns for path in map_dir.glob(pattern) if path not in official)


def read_boxes(map_path: Path, city: str) -> dict[str, np.ndarray]:
    """Read the official (xmin, ymin, xmax, ymax) of each lane, by its id, if those files are there."""
    table = _beside(map_path, city, "halluc_bbox_table.npy")
    index = _beside(map_path, city, "tableidx_to_laneid_map.json")
    if not (table.is_file() and index.is_file()):
        return {}
    with errors_name_file(table):
        boxes = np.array(_open_array(table), np.float64).reshape(-1, 4)
    with errors_name_file(index):
        rows = json.loads(limits.read_bytes(index, limits.CITY_BYTES))
        if not isinstance(rows, dict) or any(not 0 <= int(row) < len(boxes) for row in rows):
            raise UserError(f"it does not index the {len(boxes)} rows of {table.name}")
        return {str(lane): boxes[int(row)] for row, lane in rows.items()}


def read_raster(map_path: Path, city: str) -> DrivableRaster | None:
    """Read a city's drivable area, or return None if it has none."""
    picture, frame = _beside(map_path, city, _RASTER), _beside(map_path, city, _RASTER_FRAME)
    if not picture.is_file():
        return None
    with errors_name_file(picture):
        drivable = np.asarray(_open_array(picture) == 1)
        if drivable.ndim != 2:
            raise UserError(f"its shape is {drivable.shape}, not [rows, columns]")
    with errors_name_file(frame):
        city_to_cell = np.array(_open_array(frame), np.float64)  # the file's name has the direction backwards
        if city_to_cell.shape != (3, 3):
            raise UserError(f"its shape is {city_to_cell.shape}, not (3, 3)")
    return DrivableRaster(drivable, city_to_cell)


def _open_array(path: Path) -> np.ndarray:
    limits.at_most(limits.CITY_BYTES, path.stat().st_size, "bytes")
    return np.lib.format.open_memmap(path, "r")


# --- Scenes from the objects of `argoverse-api`. Nothing here imports it ---


_CITIES: WeakKeyDictionary[Any, dict[str, CityMap]] = WeakKeyDictionary()  # for each ArgoverseMap, by their names


def from_argoverse(sequence: Any, argoverse_map: Any, scene_id: str | None = None) -> Scene:
    """Convert the sequence that an `ArgoverseForecastingLoader` points to, or its `seq_df`.

    The scene's id is by default the name of the sequence's file. A city of an `ArgoverseMap` is converted only once.
    """
    is_frame = hasattr(sequence, "columns")
    if not (is_frame or hasattr(sequence, "seq_df")):
        raise UserError(
            f"the sequence is a {type(sequence).__name__}. Give an ArgoverseForecastingLoader or its seq_df, or read "
            "a file with Scene.from_path."
        )
    path = Path("sequence" if is_frame else sequence.current_seq)
    with errors_name_file(path):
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
    """Convert the package's `LaneSegment`, which has the tags of the map's file as its attributes."""
    tags = ("turn_direction", "has_traffic_control", "is_intersection", "l_neighbor_id", "r_neighbor_id")
    links = {"successor": segment.successors, "predecessor": segment.predecessors}
    return Way(
        id=str(segment.id),
        tags={tag: str(getattr(segment, tag)).lower() for tag in tags},
        links={kind: [str(other) for other in others or ()] for kind, others in links.items()},
    )


def _xyz(segment: Any) -> np.ndarray:
    """Return a segment's centreline, [points, 3], with NaN for a height that the map lacks."""
    xyz = np.full((len(segment.centerline), 3), np.nan)
    xyz[:, : np.shape(segment.centerline)[1]] = segment.centerline
    return xyz
