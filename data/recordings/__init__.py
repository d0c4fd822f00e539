"""Long recordings of traffic, from tables and sensor logs: read, checked against physics, and ready to be cut."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from data.readers.files import errors_name_file
from data.readers.tables import Table, table_of
from data.recordings.lanes import LanesGiven, Roads, roads_from, roads_of
from data.recordings.layouts import Layout, facts_file, files_with, read_facts, tables_in
from data.recordings.maps import highd_lanes
from data.recordings.observations import HEADING, MEANINGS, SIZE, XY, Observations, read_observations
from data.recordings.physics import checked
from data.recordings.sensor_logs import POSES, is_log, read_log_observations, read_log_roads
from data.recordings.windows import Windows
from data.spec import DataSet, Spec, find_spec
from data.vocabulary import Kind
from utils.arrays import described
from utils.errors import UserError, some


@dataclass(frozen=True)
class Recording:
    """A long stretch of traffic with its map, at its own rate. `windows` resamples it to a data set's."""

    id: str
    source: str  # its files, for messages
    observations: Observations
    roads: Roads = field(default_factory=Roads)
    reading: Sequence[str] = ()  # lines on how its tables were read
    notes: Sequence[str] = ()  # on what the check of physics mended
    speeds: Sequence[str] = ()  # a line for each type

    def __repr__(self) -> str:
        seen = self.observations
        span = f"{seen.time_s.max():g} {'steps' if seen.tick_s is None else 's'}"
        heading = f"{self.id}: {len(seen.ids)} tracks over {span}; {len(self.roads.centres)} lanes"
        return described(self, heading, [*self.reading, *self.speeds, *self.notes])

    def windows(self, data_ver: DataSet) -> Windows:
        """Prepare the map for a data set, once. `.scene(now)` then gives the scene whose present is that step."""
        spec = find_spec(data_ver)
        fitted = self
        if self.observations.tick_s is None or (spec.usual_kind != Kind.VEHICLE and self.observations.has_untyped):
            fitted = _warned(self.checked(spec), self.notes)
        with errors_name_file(self.source):
            return Windows(self.id, fitted.observations, self.roads.prepared(spec), spec)

    def checked(self, spec: Spec | None) -> Recording:
        """Check its physics. The data set says what a step lasts, and what a track without a type is."""
        if spec is None and self.observations.tick_s is None:
            return self
        seen = self.observations if spec is None else self.observations.at_steps(spec.step_s)
        with errors_name_file(self.source):
            seen, notes, speeds = checked(seen, Kind.VEHICLE if spec is None else spec.usual_kind, self.roads.samples)
        return replace(self, observations=seen, notes=[*dict.fromkeys([*self.notes, *notes])], speeds=speeds)

    def parts(self) -> Iterator[Recording]:
        """Yield each of the recordings that its table names, such as the cases of a challenge."""
        seen = self.observations
        names, first_tracks = np.unique(seen.recording, return_index=True)
        bounds = np.append(seen.track.searchsorted(first_tracks), len(seen.track))
        for name, start, stop in zip(names, bounds, bounds[1:], strict=False):
            own = seen.take(slice(start, stop)) if len(names) > 1 else seen
            own = replace(own, time_s=own.time_s - own.time_s.min())
            yield replace(self, id=f"{self.id}_{name.lstrip('_')}" if len(names) > 1 else self.id, observations=own)

    @staticmethod
    def from_path(path: str | Path | Sequence[str | Path], lanes: LanesGiven = (), **options: Any) -> Recording:
        """Read a sensor log's folder, a file of tracks, or a list of files that are one recording.

        The options are `columns`, `types` and `clock_hz`, which mean what preprocess.py's flags do.
        """
        paths = files_with(Path(path)) if isinstance(path, str | Path) else tuple(map(Path, path))
        return _warned(read_recording(paths, lanes, Layout.given(**options)).checked(None).alone())

    @staticmethod
    def from_dataframe(
        tracks: Any, lanes: LanesGiven = (), recording_id: str = "recording", **options: Any
    ) -> Recording:
        """Read a table in memory, as `from_path` reads a file."""
        seen, roads, reading = read_tracks({recording_id: [table_of(tracks)]}, Layout.given(**options), lanes)
        return _warned(Recording(recording_id, recording_id, seen, roads, reading, roads.notes).checked(None).alone())

    def alone(self) -> Recording:
        """Return the one recording that its table holds."""
        if len(names := dict.fromkeys(self.observations.recording)) > 1:
            raise UserError(
                f"{self.source} holds {len(names)} recordings: {some(names, 3)}. preprocess.py cuts them all. Here, "
                "give the rows of one to Recording.from_dataframe."
            )
        return next(self.parts())


def _warned(recording: Recording, known: Sequence[str] = ()) -> Recording:
    for note in [note for note in recording.notes if note not in known]:
        warnings.warn(f"{recording.id}: {note}", stacklevel=3)
    return recording


def read_recording(paths: Sequence[Path], lanes: LanesGiven, given: Layout) -> Recording:
    """Read a sensor log, or the tables of one recording. It is not yet checked, and may hold several `parts`."""
    first, source = paths[0], " and ".join(map(str, paths))
    if first.is_dir():
        if not is_log(first):
            raise UserError(f"{first} is a folder, but no Argoverse 2 sensor log: it has no {POSES}.")
        if isinstance(lanes, str | Path) or len(lanes) or given != Layout() or len(paths) > 1:
            raise UserError(f"{first} is a sensor log, which has its own lanes, clock and columns. Leave those out.")
        return Recording(first.absolute().name, source, read_log_observations(first), read_log_roads(first))
    facts = {}
    if facts_file(first) != first and facts_file(first).exists():
        with errors_name_file(facts_file(first)):
            facts = read_facts(facts_file(first))
    given = replace(given, clock_hz=given.clock_hz or facts.get("frameRate", [None])[0])
    names = [path.name for path in paths] if len({path.name for path in paths}) == len(paths) else map(str, paths)
    files = {name: tables_in(path, MEANINGS, given) for name, path in zip(names, paths, strict=True)}
    with errors_name_file(source):
        seen, roads, reading = read_tracks(files, given, lanes, facts)
    return Recording(first.stem, source, seen, roads, reading, roads.notes)


def read_tracks(
    files: Mapping[str, Iterable[Table]], given: Layout, lanes: LanesGiven, facts: Mapping[str, list[float]] = {}
) -> tuple[Observations, Roads, list[str]]:
    """Read one recording's tables, and its lanes in the same frame. Also returns lines on how they were read."""
    seen, layout, reading = read_observations(files, given)
    _move_to_centres(seen, layout.reference)
    projection = seen.projection
    if "xUtmOrigin" in facts and "yUtmOrigin" in facts:
        projection = projection._replace(origin=(facts["xUtmOrigin"][0], facts["yUtmOrigin"][0]))
    roads = roads_from(lanes, projection)
    if not len(roads.centres) and layout.name == "highD":
        x = seen.values[:, 0] / _HIGHD_MARGIN_M
        ends_m = _HIGHD_MARGIN_M * (math.floor(x.min()) - 1), _HIGHD_MARGIN_M * (math.ceil(x.max()) + 1)
        roads = roads_of(highd_lanes(facts.get("upperLaneMarkings", []), facts.get("lowerLaneMarkings", []), *ends_m))
    return seen, roads, reading


_HIGHD_MARGIN_M = 100.0  # by which its lanes outlast its tracks


def _move_to_centres(seen: Observations, reference: str) -> None:
    """Move positions, in place, from a box's upper left corner or a vehicle's front. Without sizes, they stay."""
    length, width, _ = np.nan_to_num(seen.values[:, SIZE]).T if reference != "centre" else np.zeros((3, 1))
    if reference == "corner":
        seen.values[:, XY] += np.column_stack([length, -width]) / 2
    if reference == "front" and length.any():
        xy, rows = seen.values[:, XY] @ [1, 1j], np.arange(len(length))
        last_second = xy - xy[np.maximum(rows - round(1 / (seen.gap_s or 1)), seen.track.searchsorted(seen.track))]
        way = pd.Series(np.angle(last_second)).where(np.abs(last_second) > 1).groupby(seen.track).ffill()
        way = way.groupby(seen.track).bfill().fillna(math.pi / 2)  # one that never moves faces along NGSIM's road
        heading = np.where(np.isnan(seen.values[:, HEADING]), way, seen.values[:, HEADING])
        seen.values[:, XY] -= np.column_stack([np.cos(heading), np.sin(heading)]) * length[:, None] / 2
