"""A long recording of traffic, with its map."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from data.readers.reading import blame
from data.recordings.lanes import Lane, roads_of
from data.recordings.lanes_file import read_lanes
from data.recordings.plausible import refuse_other_frame, unknown_types
from data.recordings.roads import Roads
from data.recordings.sensor_log import POSES, is_log, read_log_roads, read_log_sightings
from data.recordings.sightings import Sightings
from data.recordings.table import Table, read_table, table_of
from data.recordings.tracks_table import MEANINGS, read_sightings
from data.recordings.windows import Windows
from data.spec import DataSet, find_spec
from utils.errors import UserError
from utils.printing import described

LanesGiven = str | Path | Sequence[Any]  # a file, or centrelines of [points, 2] in the direction of travel


@dataclass(frozen=True)
class Recording:
    """It keeps its own clock and rate. `windows` resamples it to those of a data set."""

    id: str
    sightings: Sightings
    roads: Roads = field(default_factory=Roads)
    notes: Sequence[str] = ()  # on how it was read

    def __repr__(self) -> str:
        sightings = self.sightings
        rate = f", at about {1 / sightings.gap_s:.3g} Hz" if sightings.gap_s else ""
        counts = (
            f"{len(sightings.ids)} tracks over {sightings.frames_s[-1]:.1f} s{rate}; {len(self.roads.centres)} lanes"
        )
        return described(self, f"{self.id}: {counts}", list(self.notes))

    def windows(self, data_ver: DataSet) -> Windows:
        """Prepare the map for a data set, once. `.scene(now)` then gives the scene whose present is that step."""
        return Windows(self.id, self.sightings, self.roads, find_spec(data_ver))

    @staticmethod
    def from_path(path: str | Path, lanes: LanesGiven = (), *, clock_hz: float | None = None) -> "Recording":
        """An Argoverse 2 sensor log's folder, or a CSV or Parquet file of tracks.

        `clock_hz` is how much the table's clock counts in a second, where its name and its values do not tell.
        """
        return _warned(read_recording(Path(path), lanes, clock_hz))

    @staticmethod
    def from_dataframe(
        tracks: Any, lanes: LanesGiven = (), *, clock_hz: float | None = None, recording_id: str = "recording"
    ) -> "Recording":
        """As `from_path`, from a table in memory."""
        frame = tracks.to_pandas() if hasattr(tracks, "to_pandas") else pd.DataFrame(tracks)
        return _warned(_from_table(recording_id, table_of(frame), roads_from(lanes), clock_hz, None))


def read_recording(
    path: Path, lanes: LanesGiven = (), clock_hz: float | None = None, step_s: float | None = None
) -> Recording:
    """Like `Recording.from_path`, but its notes are left to the caller. A clock may count steps of `step_s`."""
    if not path.is_dir():
        roads = roads_from(lanes)
        with blame(path):
            return _from_table(path.stem, read_table(path, MEANINGS), roads, clock_hz, step_s)
    if not is_log(path):
        raise UserError(f"{path} is a folder, but no Argoverse 2 sensor log: it has no {POSES}.")
    if isinstance(lanes, str | Path) or len(lanes) or clock_hz is not None:
        raise UserError(f"{path} is a sensor log, which has its own lanes and its own clock. Leave those out.")
    sightings = read_log_sightings(path)
    return Recording(path.absolute().name, sightings, read_log_roads(path), unknown_types(sightings))


def roads_from(lanes: LanesGiven) -> tuple[Roads, list[str]]:
    if isinstance(lanes, str | Path):
        return read_lanes(Path(lanes))
    return roads_of([Lane(str(number), np.asarray(line, np.float64)) for number, line in enumerate(lanes)])


def _from_table(
    recording_id: str, table: Table, lanes: tuple[Roads, list[str]], clock_hz: float | None, step_s: float | None
) -> Recording:
    if clock_hz is not None and not 0 < clock_hz < math.inf:
        raise UserError(f"clock_hz is {clock_hz}. It must be above 0")
    roads, lane_notes = lanes
    sightings, notes = read_sightings(table, clock_hz, step_s)
    if len(roads.centres):
        refuse_other_frame(sightings, np.concatenate(list(roads.centres)))
    return Recording(recording_id, sightings, roads, notes + lane_notes)


def _warned(recording: Recording) -> Recording:
    for note in recording.notes:
        warnings.warn(f"{recording.id}: {note}", stacklevel=3)
    return recording
