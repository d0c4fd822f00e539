"""The one record that every source is read into, and the ways to choose its agents and its steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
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

    def take(self, index: np.ndarray) -> Tracks:
        values: dict[str, Any] = {f.name: getattr(self, f.name) for f in fields(self)}
        return replace(self, **{name: value[index] for name, value in values.items() if value is not None})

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

    def around(self, origin: np.ndarray, pieces: np.ndarray, core: int, road_map: RoadMap | None = None) -> Lanes:
        """Take some pieces of a city's lanes, measured from a scene's origin. `road_map` is that scene's part."""
        place = np.full(len(self.xy), -1, np.int32)
        place[pieces] = np.arange(len(pieces))
        links = place.take(self.links.take(np.flatnonzero(place.take(self.links[:, 0]) >= 0), 0))
        xy = self.xy.take(pieces, 0).view(np.complex128) - complex(*origin)  # one long loop, not many of length 2
        xy, links = xy.view(np.float64).astype(np.float32), links[links[:, 1] >= 0]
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

    @property
    def is_window(self) -> bool:
        """Whether it was cut from a longer recording. Its id is then that recording's name, its `city`, and a step."""
        recording, _, step = self.id.rpartition("-")
        return recording == self.city != "" and step.isdecimal()

    def present_signals(self, step: int | None = None) -> np.ndarray:
        """Return each lane piece's last known `Signal`, [pieces], up to the present or to another `step`."""
        if self.lanes.signal is None:
            return np.full(len(self.lanes.xy), Signal.UNKNOWN, np.int64)
        states = self.lanes.signal[:, : self.obs_len if step is None else step + 1]
        return states[np.arange(len(states)), last_seen(states != Signal.UNKNOWN)].astype(np.int64)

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


def select_agents(scene: Scene, agents: str) -> np.ndarray:
    """Return the rows of the agents whose forecasts are wanted. The focal agent is always the first.

    `scored` adds those that the data set scores, `complete` those that are seen at every step, and `all` both the
    scored agents and every other that is seen now.
    """
    return choose_agents(scene.tracks.role, scene.tracks.valid, scene.obs_len, agents)


def choose_agents(role: np.ndarray, valid: np.ndarray, obs_len: int, agents: str) -> np.ndarray:
    """Do what `select_agents` does, from arrays. role: [agents]; valid: [agents, steps]."""
    if agents not in AGENT_CHOICES:
        raise UserError(f"agents is {agents!r}. {nearest(agents, AGENT_CHOICES)}")
    chosen = role <= (Role.SCORED if agents in ("scored", "all") else Role.FOCAL).value
    if agents == "complete":
        chosen |= seen_throughout(valid, obs_len)
    if agents == "all":
        chosen |= valid[:, obs_len - 1]
    rows = np.flatnonzero(chosen)
    return rows if role[0] == Role.FOCAL.value else rows[np.argsort(role[rows] != Role.FOCAL.value, kind="stable")]


def seen_throughout(valid: np.ndarray, obs_len: int) -> np.ndarray:
    """Whether each agent is seen at every step, [agents, steps] -> [agents], or without a future, so far."""
    has_future = valid[:, obs_len:].any()
    return np.asarray(valid[:, : None if has_future else obs_len].all(1))


# --- Choosing which of a scene's steps a model sees ---


def window(scene: Scene, first: int, spec: Spec, known_steps: int | None = None) -> Scene:
    """Cut `spec.steps` steps from step `first` on. Any outside the scene, or its first `known_steps`, is not valid."""
    start = min(max(-first, 0), spec.steps)
    stop = max(min((known_steps or scene.spec.steps) - first, spec.steps), start)
    return with_steps(scene, spec, slice(start, stop), slice(start + first, stop + first))


def with_steps(scene: Scene, spec: Spec, new: slice | np.ndarray, old: slice | np.ndarray) -> Scene:
    """Return a scene of `spec` whose `new` steps are the `old` ones of this. Its other steps are not valid."""

    def moved(values: np.ndarray) -> np.ndarray:
        """Move the steps: [rows, old steps, ...] -> [rows, new steps, ...]."""
        result = np.zeros((len(values), spec.steps, *values.shape[2:]), values.dtype)
        result[:, new] = values[:, old]
        return result

    series = {name: getattr(scene.tracks, name) for name in SERIES}
    tracks = replace(scene.tracks, **{name: moved(values) for name, values in series.items() if values is not None})
    timestamps_s, road_map = None, scene.map
    if scene.timestamps_s is not None:
        timestamps_s = np.full(spec.steps, np.nan)
        timestamps_s[new] = scene.timestamps_s[old]
    if road_map is not None and len(road_map.signals.state):
        road_map = replace(road_map, signals=replace(road_map.signals, state=moved(road_map.signals.state)))
    lanes = scene.lanes if scene.lanes.signal is None else replace(scene.lanes, signal=moved(scene.lanes.signal))
    return replace(scene, spec=spec, tracks=tracks, lanes=lanes, timestamps_s=timestamps_s, map=road_map)


def crop(scene: Scene, obs_len: int, pred_len: int) -> Scene:
    """Shorten the history or the horizon around the same present. Agents unseen in that history go, unless scored."""
    if obs_len == scene.spec.obs_len and pred_len == scene.spec.pred_len:
        return scene
    return without_unseen(window(scene, scene.obs_len - obs_len, scene.spec.cropped(obs_len, pred_len)))


def without_unseen(scene: Scene) -> Scene:
    """Drop the agents that are seen at no observed step, unless they are scored."""
    tracks = scene.tracks
    kept = tracks.valid[:, : scene.obs_len].any(1) | (tracks.role <= Role.SCORED)
    return replace(scene, tracks=tracks.take(np.flatnonzero(kept)))
