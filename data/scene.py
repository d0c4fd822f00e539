"""The one record that every source is read into, and the ways to choose its agents."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from data.road_map import RoadMap, Signal
from data.spec import SPECS, Spec, find_spec
from data.vocabulary import AGENT_CHOICES, PIECE_POINTS, Flag, Kind, Role
from utils.arrays import by_shapes, described, last_seen
from utils.errors import UserError, nearest

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from evaluation.forecast import Forecast

SERIES = ("valid", "xy", "heading", "velocity", "xy_remainder", "z", "size")  # the fields of `Tracks` that have steps
DETAILS = ("source_type", "xy_remainder", "z", "size", "of_interest", "difficulty")  # these come with the whole map


@dataclass(frozen=True)
class Tracks:
    """Agents' paths, in metres from the scene's origin: the focal agent first, then the other core agents."""

    ids: np.ndarray  # [agents] of str
    kind: np.ndarray  # [agents] of Kind
    role: np.ndarray  # [agents] of Role. It may come from the future, and past.py says what a model gets
    ego: np.ndarray  # [agents]; whether it is the vehicle that recorded the scene
    core: np.ndarray  # [agents]; whether a model that pays for every token should keep it
    valid: np.ndarray  # [agents, steps]; the values below are zero where False
    xy: np.ndarray  # [agents, steps, 2]
    heading: np.ndarray | None = None  # [agents, steps] in radians, where the source measures it
    velocity: np.ndarray | None = None  # [agents, steps, 2] in m/s, if the data set has it

    # The source's own details, where it has them. A store reads them only with the whole map.
    source_type: np.ndarray | None = None  # [agents] of str, such as "riderless_bicycle"
    xy_remainder: np.ndarray | None = None  # [agents, steps, 2]: what float32 lost; origin + xy + this is the file's
    z: np.ndarray | None = None  # [agents, steps] in metres, in the city frame
    size: np.ndarray | None = None  # [agents, steps, 3]: length, width and height in metres; may be set where not valid
    of_interest: np.ndarray | None = None  # [agents]; whether it is one of the pair that the source says interact
    difficulty: np.ndarray | None = None  # [agents]: the source's own level for a scored agent, or 0

    def __post_init__(self) -> None:
        if self.xy.shape != (len(self.ids), self.valid.shape[1], 2):
            raise ValueError(f"xy is {self.xy.shape} for {len(self.ids)} tracks with a mask of {self.valid.shape}")
        for name in DETAILS:
            values = getattr(self, name)
            if values is not None and values.shape[:2] != self.valid.shape[: values.ndim]:
                raise ValueError(
                    f"{name} is {values.shape} for tracks of {self.valid.shape}. Change it too, or give None"
                )

    __repr__ = by_shapes

    def take(self, index: np.ndarray | slice) -> Tracks:
        return replace(self, **{name: values[index] for name, values in vars(self).items() if values is not None})

    def last_seen(self, obs_len: int) -> np.ndarray:
        """Return each agent's last observed position: [agents, 2]."""
        step = last_seen(self.valid[:, :obs_len])
        return self.xy[np.arange(len(step)), step]


@dataclass(frozen=True)
class Lanes:
    """Centrelines, cut into pieces of similar length: the core pieces first."""

    xy: np.ndarray  # [pieces, 11, 2], in the direction of travel
    flags: np.ndarray  # [pieces, Flag]
    links: np.ndarray  # [links, 2]: a piece, and one that follows it
    core: int  # how many pieces a model that pays for every token should keep
    signal: np.ndarray | None = None  # [pieces, steps] of Signal: that of the stop line where a piece begins
    element: np.ndarray | None = None  # [pieces]: each one's row in the whole map's elements, with which it comes

    def __post_init__(self) -> None:
        if self.xy.shape[1:] != (PIECE_POINTS, 2) or self.flags.shape != (len(self.xy), len(Flag)):
            raise ValueError(f"lanes have xy of {self.xy.shape} and flags of {self.flags.shape}")
        if self.signal is not None and len(self.signal) != len(self.xy):
            raise ValueError(f"lanes have xy of {self.xy.shape} and signals of {self.signal.shape}")

    __repr__ = by_shapes

    def signals_by(self, step: int) -> np.ndarray:
        """Return each piece's last known `Signal` up to a step: [pieces]."""
        if self.signal is None:
            return np.full(len(self.xy), Signal.UNKNOWN, np.int64)
        states = self.signal[:, : step + 1]
        return states[np.arange(len(states)), last_seen(states != Signal.UNKNOWN)].astype(np.int64)

    @cached_property
    def _links_from(self) -> np.ndarray:
        """The rows of the links that leave each piece, [pieces, most links]. Padding is `len(links)`."""
        order = np.argsort(self.links[:, 0], kind="stable")
        source = self.links[order, 0]
        column = np.arange(len(source)) - source.searchsorted(source)
        table = np.full((len(self.xy), column.max(initial=0) + 1), len(source), np.int32)
        table[source, column] = order
        return table

    def around(self, origin: np.ndarray, pieces: np.ndarray, core: int, road_map: RoadMap | None = None) -> Lanes:
        """Take some pieces of a city's lanes, measured from a scene's origin. `road_map` is that scene's part."""
        pieces, number = pieces.astype(np.intp), np.zeros(len(self.xy), np.int32)  # from 1, or 0 if it is not taken
        number[pieces] = np.arange(1, len(pieces) + 1)
        leaving = self._links_from.take(pieces, 0).ravel()
        leaving.sort()
        links = number.take(self.links.take(leaving[: leaving.searchsorted(np.int32(len(self.links)))], 0))
        xy = self.xy.take(pieces, 0).view(np.complex128) - complex(*origin.tolist())  # one long loop, not many of 2
        xy, links = xy.view(np.float64).astype(np.float32), links.compress(links[:, 1], 0) - 1
        element = None
        if self.element is not None and road_map is not None and road_map.city_elements is not None:
            element = road_map.city_elements.searchsorted(self.element[pieces])
        return Lanes(xy, self.flags.take(pieces, 0), links, core, element=element)


@dataclass(frozen=True)
class Scene:
    """A few seconds of traffic and the map around it. Positions are float32 offsets from `origin`."""

    id: str
    data_ver: str  # the name of its data set. For a data set of your own, give `spec` too
    city: str
    origin: np.ndarray  # [2] float64, in the city frame: where the focal agent was last observed
    tracks: Tracks
    lanes: Lanes
    drivable: list[np.ndarray] = field(default_factory=list)  # polygons, each [points, 2]
    crossings: list[np.ndarray] = field(default_factory=list)
    city_pieces: np.ndarray | None = None  # where the lanes come from a city's map: their indices there
    spec: Spec = None  # type: ignore[assignment]  # by default, that of the shipped data set named by `data_ver`
    map: RoadMap | None = None  # the whole map; None if it was not read. `lanes` and the polygons summarise it
    timestamps_s: np.ndarray | None = None  # [steps] float64, the source's own clock; NaN where it is unknown

    def __post_init__(self) -> None:
        renamed = self.spec is not None and self.spec.name != self.data_ver
        if renamed and self.data_ver not in SPECS:
            raise ValueError(f"data_ver is {self.data_ver!r}, but the spec is that of {self.spec.name!r}")
        if self.spec is None or renamed:
            object.__setattr__(self, "spec", find_spec(self.data_ver))
            object.__setattr__(self, "data_ver", self.spec.name)
        if self.timestamps_s is not None and len(self.timestamps_s) != self.spec.steps:
            raise ValueError(f"there are {len(self.timestamps_s)} timestamps_s for {self.spec.steps} steps")

    def __repr__(self) -> str:
        kinds = Counter(Kind(kind).name.lower() for kind in self.tracks.kind.tolist())
        census = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        future = "known" if self.labelled else "not known"
        whole_map = "not read" if self.map is None else f"{len(self.map.elements.ids)} elements"
        lines = [
            f"tracks: {census}; the focal one is {self.tracks.ids[0]}, and its future is {future}",
            f"lanes: {len(self.lanes.xy)} pieces; drivable: {len(self.drivable)}; crossings: {len(self.crossings)}",
            f"map: {whole_map}; origin: ({self.origin[0]:.1f}, {self.origin[1]:.1f}) in {self.city or 'its own frame'}",
        ]
        return described(self, f"{self.id} of {self.spec}", lines)

    def plot(self, forecast: Forecast | Mapping[str, Forecast] | None = None, **options: Any) -> Figure:
        """Draw a figure with one forecast, or with a panel for each of several, by title.

        `evaluation.plot.draw` lists the options.
        """
        from evaluation.plot import plot

        return plot(self, forecast, **options)

    @property
    def obs_len(self) -> int:
        return self.spec.obs_len

    @property
    def labelled(self) -> bool:
        """Whether its future is known. Where more than the focal agent is scored, any track's will do."""
        future = self.tracks.valid[:, self.obs_len :]
        return bool((future[0] if self.spec.agents == "focal" else future).any())

    def without_map(self) -> Scene:
        """Drop the whole map and the details that come with it. The lane pieces and the polygons stay."""
        if self.map is None:
            return self
        no_details: dict[str, Any] = dict.fromkeys(DETAILS)
        tracks, lanes = replace(self.tracks, **no_details), replace(self.lanes, element=None)
        return replace(self, tracks=tracks, lanes=lanes, map=None, timestamps_s=None)

    @staticmethod
    def from_path(path: str | Path, map_dir: str | Path | None = None) -> Scene:
        """Read an Argoverse 1 CSV file, or an Argoverse 2 scenario's folder or Parquet file."""
        from data.readers.argoverse import read_path

        return read_path(Path(path), map_dir)

    @staticmethod
    def from_av2(scenario: Any, static_map: Any = None) -> Scene:
        """Convert the official API's `ArgoverseScenario` and `ArgoverseStaticMap`."""
        from data.readers.av2 import from_av2

        return from_av2(scenario, static_map)

    @staticmethod
    def from_argoverse(sequence: Any, argoverse_map: Any, scene_id: str | None = None) -> Scene:
        """Convert `argoverse-api`'s `ArgoverseForecastingLoader`, or its `seq_df`, and its `ArgoverseMap`."""
        from data.readers.av1 import from_argoverse

        return from_argoverse(sequence, argoverse_map, scene_id)

    @staticmethod
    def from_dataframe(tracks: pd.DataFrame, lanes: Any = (), **options: Any) -> Scene:
        """Convert your own tracks and centrelines; `data.recordings.frame.from_dataframe` lists the options."""
        from data.recordings.frame import from_dataframe

        return from_dataframe(tracks, lanes, **options)


def is_window(scene_id: str, city: str) -> bool:
    """Whether a scene was cut from a longer recording. Its id is then that recording's name, its `city`, and a step."""
    recording, _, step = scene_id.rpartition("-")
    return recording == city != "" and step.isdecimal()


def select_agents(scene: Scene, agents: str) -> np.ndarray:
    """Return the rows of the agents whose forecasts are wanted. The focal agent is always the first.

    `scored` adds those that the data set scores, `complete` those that are seen at every step, and `all` both the
    scored agents and every other that is seen now.
    """
    return choose_agents(scene.tracks.role, scene.tracks.valid, scene.obs_len, agents)


def choose_agents(role: np.ndarray, valid: np.ndarray, obs_len: int, agents: str) -> np.ndarray:
    """Do what `select_agents` does, from arrays. role: [agents]; valid: [agents, steps]."""
    rows = np.flatnonzero(is_chosen(role, valid, obs_len, agents))
    return rows if role[0] == Role.FOCAL.value else rows[np.argsort(role[rows] != Role.FOCAL.value, kind="stable")]


def is_chosen(role: np.ndarray, valid: np.ndarray, obs_len: int, agents: str) -> np.ndarray:
    """Whether each agent is among those that `select_agents` gives: [agents]."""
    if agents not in AGENT_CHOICES:
        raise UserError(f"agents is {agents!r}. {nearest(agents, AGENT_CHOICES)}")
    chosen = role <= (Role.SCORED if agents in ("scored", "all") else Role.FOCAL).value
    if agents == "complete":
        chosen |= seen_throughout(valid, obs_len)
    return chosen | valid[:, obs_len - 1] if agents == "all" else chosen


def seen_throughout(valid: np.ndarray, obs_len: int) -> np.ndarray:
    """Whether each agent is seen at every step, [agents, steps] -> [agents], or without a future, so far."""
    has_future = valid[:, obs_len:].any()
    return np.asarray(valid[:, : None if has_future else obs_len].all(1))
