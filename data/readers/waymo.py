"""Waymo Open Motion, read with the protobuf library alone."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from data import limits
from data.map_builder import MapBuilder, Polylines, cut_lanes, lane_links, no_lanes
from data.readers.files import errors_name_file
from data.readers.source import Download, Source, fingerprint_of, refuse_archives, require_folder, walk
from data.readers.tracks import with_core, with_pair_as_targets
from data.readers.waymo_format import MergedScenario, Points, Scenario, States, as_columns, read_record, record_starts
from data.road_map import ABSENT, Element, Link, Part, RoadMap, Signal, Signals
from data.scene import Lanes, Scene, Tracks
from data.spec import WAYMO, Spec
from data.vocabulary import Flag, Kind, Role
from utils.arrays import last_seen
from utils.errors import UserError, some

# --- Finding the scenarios in a download ---


_SHARD = re.compile(r".*\.tfrecords?(?:-(?P<number>\d+)(?:-of-(?P<count>\d+))?)?", re.IGNORECASE)
_SPLITS = {"training": "train", "validation": "val", "testing": "test"}  # Waymo's names, and ours
_WAYMOS_NAME = {ours: theirs for theirs, ours in _SPLITS.items()}
_INTERACTIVE = "_interactive"
# A browser puts the bucket's folders into the name: uncompressed_scenario_training_training.tfrecord-00000-of-01000.
_SPLIT_NAME = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})({_INTERACTIVE}|_20s)?(?![a-z])")
_MOST_SHARDS = 10**5  # their numbers have five digits
_UNNAMED = "unnamed"  # stands for the split of a file whose path names none
_OTHER_DOWNLOAD = re.compile("tf_?example|lidar", re.IGNORECASE)  # these lie beside `scenario` in the bucket


class WaymoDownload(Download):
    conventions = ("marginal", "interactive")

    @staticmethod
    def recognises(files: Sequence[PurePath]) -> bool:
        return any(_SHARD.fullmatch(path.name) for path in files)

    def sources(self) -> Mapping[str, Source]:
        shards = _shards_by_split(self.root)
        chosen = self._choose(shards)
        unread = [name for name in shards if name not in chosen.values()]
        if unread and not self.mode:
            print(f"note: the {some(unread)} files in {self.root} are not read. Give their folder, with --mode.")
        sources = {}
        for split, name in chosen.items():
            by_name = "interactive" if name.endswith(_INTERACTIVE) else "marginal"
            is_interactive = (self.convention or by_name) == "interactive" and split != "train"
            sources[split] = WaymoSplit(replace(self.spec, interactive=is_interactive), self.root, shards[name])
        return sources

    def _choose(self, shards: Mapping[str, list[str]]) -> dict[str, str]:
        """Return Waymo's name for the files of each split that is to be written."""
        if self.mode and list(shards) == [_UNNAMED]:
            return {self.mode: _UNNAMED}
        chosen = {}
        for name, split in _SPLITS.items():
            options = [name + _INTERACTIVE, name] if self.convention == "interactive" else [name, name + _INTERACTIVE]
            found = [option for option in options if option in shards]
            if found and self.mode in (None, split):
                chosen[split] = found[0]
        if not chosen and self.mode:
            raise UserError(f"{self.root} has no {self.mode} split, only {some(shards)} files.")
        if not chosen:
            way_out = "Name its split with --mode." if _UNNAMED in shards else "The 20 s scenarios are not read."
            raise UserError(f"{self.root} has no training, validation or testing files. {way_out}")
        return chosen


def _shards_by_split(root: Path) -> dict[str, list[str]]:
    """List the shards by split, as paths from `root`. A shard's own name tells, or else its nearest folder."""
    require_folder(root)
    files = [PurePath(name) for name in walk(root) if _SHARD.fullmatch(PurePath(name).name)]
    files = [file for file in files if "scenario" in file.parts] or files
    files = [file for file in files if not _OTHER_DOWNLOAD.search(str(file))] or files
    if not files:
        refuse_archives(root, "no TFRecord files")
        raise UserError(f"{root} holds no files such as validation.tfrecord-00000-of-00150.")
    shards = defaultdict(list)
    for file in files:
        found = _SPLIT_NAME.search(file.name.lower())
        own = found[0] if found else _folders_split(file.name.partition(".")[0])
        above = next(filter(None, map(_folders_split, reversed(file.parent.parts))), "")
        if own and above and own.partition("_")[0] != above.partition("_")[0]:
            raise UserError(f"{root / file} lies among the {above} files, but its name says {own}. Move or rename it.")
        above = above or _folders_split(root.resolve().name)
        shards[(above if above.startswith(own) else own) or _UNNAMED].append(str(file))
    return shards


def _folders_split(name: str) -> str:
    """Return Waymo's name for the split that a folder is named after, or ""."""
    name = _WAYMOS_NAME.get(name.lower(), name.lower())
    return name if _SPLIT_NAME.fullmatch(name) else ""


@dataclass(frozen=True)
class RecordReader:
    """Reads records. An item is a file, a record's number in it, and its first byte: `name.tfrecord:0:0`."""

    spec: Spec
    root: Path

    def read(self, item: str) -> Scene:
        file, number, start = item.rsplit(":", 2)
        with errors_name_file(f"{self.root / file}, record {number} at byte {start}"):
            return read_scenario(read_record(self.root / file, int(start)), self.spec)


@dataclass(frozen=True)
class WaymoSplit:
    data_ver: Spec
    root: Path
    files: list[str]

    scenes_at_once = 8  # a scene is large

    @property
    def variant(self) -> str:
        return "interactive" if self.data_ver.interactive else ""

    @property
    def gaps(self) -> list[str]:
        """A sentence that names the missing shards, if the names of the others say how many there are."""
        named = [found for file in self.files if (found := _SHARD.fullmatch(file)) and found["count"]]
        count = max((int(found["count"]) for found in named), default=0)
        missing = sorted(set(range(min(count, _MOST_SHARDS))) - {int(found["number"]) for found in named})
        numbers = some(f"{number:05d}" for number in missing)
        return [f"{len(missing)} of this split's {count} shards are missing: {numbers}"] if missing else []

    @cached_property
    def items(self) -> list[str]:
        items = []
        for file in self.files:
            with errors_name_file(self.root / file):
                items += [f"{file}:{number}:{start}" for number, start in enumerate(record_starts(self.root / file))]
        return items

    def fingerprint(self, items: list[str]) -> str:
        files = dict.fromkeys(item.rsplit(":", 2)[0] for item in items)
        which = hashlib.sha256(repr(items).encode()).hexdigest()
        return f"{which} {fingerprint_of(self.root / file for file in files)}"

    def reader(self) -> RecordReader:
        return RecordReader(self.data_ver, self.root)


# --- One record as a scene ---


_KINDS = {0: Kind.UNKNOWN, 1: Kind.VEHICLE, 2: Kind.PEDESTRIAN, 3: Kind.CYCLIST, 4: Kind.OTHER}
_XY, _Z, _SIZE, _HEADING, _VELOCITY, _VALID = slice(0, 2), 2, slice(3, 6), 6, slice(7, 9), 9  # columns of `States`
_NOT_A_SCENARIO = "Is it of the tf_example download? Lanecast reads the one named scenario"


def read_scenario(content: bytes, spec: Spec) -> Scene:
    try:
        scenario = Scenario.FromString(content)
        _check(scenario, spec)
        origin, tracks = _tracks(scenario, spec)
        road_map = build_road_map(scenario, MergedScenario.FromString(content), spec.steps)
    except DecodeError as error:
        raise UserError(f"it is not a Scenario ({error}). {_NOT_A_SCENARIO}") from error

    timestamps_s = np.full(spec.steps, np.nan)
    timestamps_s[: len(scenario.times_s)] = list(scenario.times_s)
    scene = Scene(
        id=scenario.id,
        data_ver=spec.name,
        city="",
        origin=origin,
        tracks=tracks,
        lanes=lane_pieces(road_map, origin, spec),
        crossings=crossings(road_map, origin),
        spec=spec,
        map=road_map,
        timestamps_s=timestamps_s,
    )
    return with_pair_as_targets(scene) if spec.interactive else scene


def _check(scenario: Any, spec: Spec) -> None:
    if not scenario.id or not isinstance(scenario.id, str) or not scenario.tracks:
        raise UserError(f"it has no scenario id, or no tracks. {_NOT_A_SCENARIO}")
    limits.at_most(limits.TRACKS, len(scenario.tracks), "tracks")
    steps, now = len(scenario.times_s), spec.obs_len - 1
    if scenario.now != now or not spec.obs_len <= steps <= spec.steps:
        raise UserError(
            f"scenario {scenario.id} has {steps} steps with the present at step {scenario.now}, not up to "
            f"{spec.steps} with the present at step {now}. The 20 s scenarios are not read"
        )
    if uneven := [track.id for track in scenario.tracks if len(track.states) != steps]:
        raise UserError(f"track {some(uneven)} of scenario {scenario.id} does not have a state for each of its steps")
    if len({track.id for track in scenario.tracks}) < len(scenario.tracks):
        raise UserError(f"two tracks of scenario {scenario.id} have the same id")
    if not scenario.targets:
        raise UserError(f"scenario {scenario.id} names no track to predict")
    if strays := [target.index for target in scenario.targets if not 0 <= target.index < len(scenario.tracks)]:
        raise UserError(f"scenario {scenario.id} has {len(scenario.tracks)} tracks, but its target is {some(strays)}")


def _tracks(scenario: Any, spec: Spec) -> tuple[np.ndarray, Tracks]:
    """Return the origin and the tracks, the first target as the focal one, without those seen only in the future."""
    states = _states(scenario, spec.steps)  # [tracks, steps, columns]
    valid = states[..., _VALID] > 0
    is_observed = np.asarray(valid[:, : spec.obs_len].any(1))
    difficulty = {target.index: target.difficulty for target in scenario.targets}
    if unseen := [scenario.tracks[index].id for index in difficulty if not is_observed[index]]:
        raise UserError(f"the target {some(unseen)} of scenario {scenario.id} is never observed")
    order = [*difficulty, *(index for index in np.flatnonzero(is_observed).tolist() if index not in difficulty)]
    states, valid = states[order], valid[order]
    chosen = [scenario.tracks[index] for index in order]

    # A state that is not valid may hold leftovers. Only its size is kept, since Waymo's overlap metric reads that.
    size = np.nan_to_num(states[..., _SIZE]).astype(np.float32)
    states[~valid] = 0
    if not (np.abs(states) < limits.COORDINATE_M).all():
        raise UserError(f"a valid state of scenario {scenario.id} is not finite, or out of range")
    origin = states[0, last_seen(valid[0, : spec.obs_len]), _XY].copy()
    offsets = (states[..., _XY] - origin) * valid[..., None]
    xy = offsets.astype(np.float32)

    role = np.full(len(order), Role.UNSCORED, np.uint8)
    role[: len(difficulty)] = Role.SCORED
    role[0] = Role.FOCAL
    kinds = [_KINDS.get(track.type, Kind.OTHER) for track in chosen]
    tracks = Tracks(
        ids=np.array([str(track.id) for track in chosen], object),
        kind=np.array(kinds, np.uint8),
        role=role,
        ego=np.equal(order, scenario.ego_index) & scenario.HasField("ego_index"),
        core=np.ones(len(order), bool),
        valid=valid,
        xy=xy,
        heading=states[..., _HEADING].astype(np.float32),
        velocity=states[..., _VELOCITY].astype(np.float32),
        source_type=np.array([kind.name.lower() for kind in kinds], object),
        xy_remainder=(offsets - xy).astype(np.float32),
        z=states[..., _Z].astype(np.float32),
        size=size,
        of_interest=np.isin([track.id for track in chosen], list(scenario.ids_of_interest)),
        difficulty=np.array([difficulty.get(index, 0) for index in order]).astype(np.uint8),
    )
    return origin, with_core(tracks, tracks.core, spec.obs_len)


def _states(scenario: Any, steps: int) -> np.ndarray:
    """Return [tracks, steps, columns]. An absent field is 0, and so are the steps after a scenario's early end."""
    encoded: list[bytes] = []
    for track in scenario.tracks:
        encoded += track.states[:]  # a slice is quicker to go through than the field
    given = as_columns(encoded, States, absent=0.0).reshape(len(scenario.tracks), len(scenario.times_s), -1)
    missing = steps - given.shape[1]
    return np.pad(given, ((0, 0), (0, missing), (0, 0))) if missing else given


# --- The whole map, with its signals ---


_ELEMENTS = {  # by the field of a feature that holds it
    "lane": (Element.LANE, Part.CENTRE),
    "road_line": (Element.ROAD_LINE, Part.SHAPE),
    "road_edge": (Element.ROAD_EDGE, Part.SHAPE),
    "stop_sign": (Element.STOP_SIGN, Part.SHAPE),
    "crosswalk": (Element.CROSSING, Part.OUTLINE),
    "speed_bump": (Element.SPEED_BUMP, Part.OUTLINE),
    "driveway": (Element.DRIVEWAY, Part.OUTLINE),
}
# By Waymo's numbers. Its 0, and any number that is not here, is a type that is not known.
_LANE_TYPES = {1: "FREEWAY", 2: "SURFACE_STREET", 3: "BIKE_LANE"}
_EDGE_TYPES = {1: "ROAD_EDGE_BOUNDARY", 2: "ROAD_EDGE_MEDIAN"}
_MARKS = dict(enumerate(WAYMO.mark_types, 1))
_SIGNAL_STATES = len(Signal)
_M_S_A_MPH = 0.44704


def build_road_map(scenario: Any, merged: Any, steps: int) -> RoadMap:
    """Build the map from one record, read as a `Scenario` and as a `MergedScenario`, in the file's order."""
    features = [(feature.id, *_content(feature)) for feature in scenario.features]
    limits.at_most(limits.SCENE_LANES, len(features), "map features")
    stop_signs = [content for _, field, content in features if field == "stop_sign"]
    with_stop_sign = {lane_id for sign in stop_signs for lane_id in sign.lane_ids}
    points_of = {
        field: _each_ones_points([content for _, its_field, content in features if its_field == field], merged, field)
        for field in _ELEMENTS
    }

    builder = MapBuilder()
    for feature_id, field, content in features:
        kind, part = _ELEMENTS[field]
        if kind == Element.LANE:
            _add_lane(builder, feature_id, content, feature_id in with_stop_sign)
        else:
            edge_type = _EDGE_TYPES.get(content.type, "") if kind == Element.ROAD_EDGE else ""
            builder.add_element(feature_id, kind, edge_type)
        for lane_id in content.lane_ids if kind == Element.STOP_SIGN else ():
            builder.add_link(Link.CONTROLLED_LANE, lane_id)
        if len(xyz := next(points_of[field])):
            builder.add_line(part, xyz, _MARKS.get(content.type, "") if kind == Element.ROAD_LINE else "")

    lane_rows = {feature_id: row for row, (feature_id, field, _) in enumerate(features) if field == "lane"}
    return replace(builder.build(), signals=_signals(scenario.signal_steps, lane_rows, steps))


def _content(feature: Any) -> tuple[str, Any]:
    """Return which of its fields a feature has, and what that holds."""
    for field in _ELEMENTS:
        if feature.HasField(field):
            return field, getattr(feature, field)
    raise UserError(f"map feature {feature.id} is of a kind that this release does not know")


def _each_ones_points(contents: Sequence[Any], merged: Any, field: str) -> Iterator[np.ndarray]:
    """Yield the points, [points, 3], of each of the features of one kind."""
    offsets = [0, *itertools.accumulate(len(content.points) for content in contents)]
    together = getattr(merged.features, field).points
    if len(together.x) == len(together.y) == len(together.z) == offsets[-1]:
        xyz = np.column_stack([together.x, together.y, together.z])
    else:
        xyz = _points([point for content in contents for point in content.points])
    return (xyz[start:stop] for start, stop in itertools.pairwise(offsets))


def _points(encoded: Sequence[bytes]) -> np.ndarray:
    """Decode points, [points, 3]. A writer may leave out a coordinate that is 0."""
    return as_columns(encoded, Points, absent=0.0)


def _add_lane(builder: MapBuilder, lane_id: int, lane: Any, has_stop_sign: bool) -> None:
    # A slice of a repeated field is a plain list, which is quicker to go through than the field.
    left_neighbours, right_neighbours = lane.left_neighbours[:], lane.right_neighbours[:]
    left_boundaries, right_boundaries = lane.left_boundaries[:], lane.right_boundaries[:]

    lane_type = _LANE_TYPES.get(lane.type, "")
    flags = [False] * len(Flag)
    flags[Flag.BIKE_LANE if lane_type == "BIKE_LANE" else Flag.VEHICLE_LANE] = True
    flags[Flag.TRAFFIC_CONTROL] = has_stop_sign  # a signal has a field of its own, with its state
    flags[Flag.LEFT_CROSSABLE + _mark_class(left_boundaries)] = True
    flags[Flag.RIGHT_CROSSABLE + _mark_class(right_boundaries)] = True
    flags[Flag.LEFT_NEIGHBOUR] = len(left_neighbours) > 0
    flags[Flag.RIGHT_NEIGHBOUR] = len(right_neighbours) > 0
    limit_m_s = lane.speed_limit_mph * _M_S_A_MPH or math.nan
    builder.add_element(lane_id, Element.LANE, lane_type, flags, limit_m_s, lane.interpolating)

    for kind, others in ((Link.PREDECESSOR, lane.entries[:]), (Link.SUCCESSOR, lane.exits[:])):
        for other in others:
            builder.add_link(kind, other)
    for kind, others in ((Link.LEFT_NEIGHBOUR, left_neighbours), (Link.RIGHT_NEIGHBOUR, right_neighbours)):
        for other in others:
            builder.add_link(kind, other.lane_id, (other.first, other.last, other.its_first, other.its_last))
    for kind, others in ((Link.LEFT_BOUNDARY, left_boundaries), (Link.RIGHT_BOUNDARY, right_boundaries)):
        for other in others:
            builder.add_link(kind, other.feature_id, (other.first, other.last, ABSENT, ABSENT))


def _mark_class(boundaries: Sequence[Any]) -> int:
    """Classify the longest stretch on one side of a lane: 0 crossable, 1 solid or 2 other, as the flags do."""
    longest = max(boundaries, key=lambda boundary: boundary.last - boundary.first, default=None)
    mark = "" if longest is None else _MARKS.get(longest.type, "")
    return 0 if mark.startswith("BROKEN") else 1 if mark.startswith("SOLID") else 2


def _signals(signal_steps: Sequence[Any], lane_rows: dict[int, int], steps: int) -> Signals:
    """Return a row for each lane that has a signal at any step. At the other steps its state is unknown."""
    if len(signal_steps) > steps:
        raise UserError(f"it has signals for {len(signal_steps)} steps, and tracks for {steps} at most")
    states: dict[int, bytearray] = {}
    stop_points: list[bytes] = []
    for step, at_step in enumerate(signal_steps):
        for signal in at_step.signals[:]:
            lane_id, state = signal.lane_id, signal.state
            if lane_id not in states:
                states[lane_id] = bytearray(steps)
                stop_points.append(signal.stop_point)
            states[lane_id][step] = state if 0 <= state < _SIGNAL_STATES else Signal.UNKNOWN  # the numbers are the same
    stop_xyz = _points(stop_points)
    if not (np.abs(stop_xyz) < limits.COORDINATE_M).all():
        raise UserError("a signal's stop point is not finite, or out of range")
    return Signals(
        element=np.array([lane_rows.get(lane_id, ABSENT) for lane_id in states], np.int32),
        state=np.frombuffer(b"".join(states.values()), np.uint8).reshape(len(states), steps),
        stop_xyz=stop_xyz,
    )


# --- What every model reads of the map: its lane pieces, with their signals, and its crossings ---


def lane_pieces(road_map: RoadMap, origin: np.ndarray, spec: Spec) -> Lanes:
    lines = road_map.lines
    is_centre = lines.part == Part.CENTRE
    if not is_centre.any():
        return no_lanes()
    counts = np.diff(lines.offsets)
    centres = Polylines(lines.xyz[is_centre.repeat(counts), :2] - origin, counts[is_centre])
    elements = lines.element[is_centre]  # [lanes]: those that have points
    pieces = cut_lanes(centres, road_map.elements.flags[elements], lane_links(road_map, elements), spec)
    signal = _piece_signals(road_map.signals, elements[pieces.element], pieces.xy[:, 0] + origin)
    return replace(pieces, xy=pieces.xy.astype(np.float32), signal=signal, element=elements[pieces.element])


def _piece_signals(signals: Signals, element: np.ndarray, start_xy: np.ndarray) -> np.ndarray:
    """Give each signal to the piece of its lane that begins nearest to its stop point: [pieces, steps].

    element: [pieces], the lane of each; start_xy: [pieces, 2], in the city frame.
    """
    state = np.zeros((len(element), signals.state.shape[1]), np.uint8)
    for signal in np.flatnonzero(signals.element != ABSENT):
        pieces = np.flatnonzero(element == signals.element[signal])
        if len(pieces):
            distance_m = np.hypot(*(start_xy[pieces] - signals.stop_xyz[signal, :2]).T)
            state[pieces[distance_m.argmin()]] = signals.state[signal]
    return state


def crossings(road_map: RoadMap, origin: np.ndarray) -> list[np.ndarray]:
    lines = road_map.lines
    of_crossings = np.flatnonzero(road_map.elements.kind[lines.element] == Element.CROSSING).tolist()
    outlines = [lines.points(line)[:, :2] - origin for line in of_crossings]
    return [outline.astype(np.float32) for outline in outlines if len(outline) > 2]
