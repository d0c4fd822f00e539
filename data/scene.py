"""The one record that every source is read into."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from data.vocabulary import AGENT_CHOICES, HORIZONS, PIECE_POINTS, Flag, Role
from utils.errors import UserError, nearest

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Tracks:
    """Agents' paths, in metres from the scene's origin: the focal agent first, then the other core agents."""

    ids: np.ndarray  # [agents] of str
    kind: np.ndarray  # [agents] of Kind
    role: np.ndarray  # [agents] of Role
    ego: np.ndarray  # [agents]; whether it is the vehicle that recorded the scene
    core: np.ndarray  # [agents]; whether a model that pays for every token should keep it
    valid: np.ndarray  # [agents, steps]; the values below are zero where False
    xy: np.ndarray  # [agents, steps, 2]
    heading: np.ndarray | None = None  # [agents, steps] in radians, where the source measures it
    velocity: np.ndarray | None = None  # [agents, steps, 2] in m/s, likewise

    def __post_init__(self) -> None:
        if self.xy.shape != (len(self.ids), self.valid.shape[1], 2):
            raise ValueError(f"xy is {self.xy.shape} for {len(self.ids)} tracks with a mask of {self.valid.shape}")

    def take(self, index: np.ndarray) -> Tracks:
        values: dict[str, Any] = {f.name: getattr(self, f.name) for f in fields(self)}
        return replace(self, **{name: value[index] for name, value in values.items() if value is not None})

    def last_seen(self, obs_len: int) -> np.ndarray:
        """Each agent's last observed position: [agents, 2]."""
        step = obs_len - 1 - self.valid[:, obs_len - 1 :: -1].argmax(1)
        return self.xy[np.arange(len(step)), step]


@dataclass(frozen=True)
class Lanes:
    """Centrelines, cut into pieces of similar length: the core pieces first."""

    xy: np.ndarray  # [pieces, 11, 2], in the direction of travel
    flags: np.ndarray  # [pieces, Flag]
    links: np.ndarray  # [links, 2]: a piece, and one that follows it
    core: int  # how many pieces a model that pays for every token should keep

    def __post_init__(self) -> None:
        if self.xy.shape[1:] != (PIECE_POINTS, 2) or self.flags.shape != (len(self.xy), len(Flag)):
            raise ValueError(f"lanes have xy of {self.xy.shape} and flags of {self.flags.shape}")

    def around(self, origin: np.ndarray, pieces: np.ndarray, core: int) -> Lanes:
        """Some pieces of a city's lanes, measured from a scene's origin."""
        place = np.full(len(self.xy), -1, np.int32)
        place[pieces] = np.arange(len(pieces))
        links = place.take(self.links.take(np.flatnonzero(place.take(self.links[:, 0]) >= 0), 0))
        xy = self.xy.take(pieces, 0).view(np.complex128) - complex(*origin)  # one long loop, not many of length 2
        return Lanes(xy.view(np.float64).astype(np.float32), self.flags.take(pieces, 0), links[links[:, 1] >= 0], core)


@dataclass(frozen=True)
class Scene:
    """A few seconds of traffic and the map around it. Positions are float32 offsets from `origin`."""

    id: str
    data_ver: str  # "av1" or "av2": the numbers of steps, and the length of lane pieces
    city: str
    origin: np.ndarray  # [2] float64, in the city frame: where the focal agent was last observed
    tracks: Tracks
    lanes: Lanes
    drivable: list[np.ndarray] = field(default_factory=list)  # polygons, each [points, 2]
    crossings: list[np.ndarray] = field(default_factory=list)
    city_pieces: np.ndarray | None = None  # where the lanes come from a city's map: their indices there

    @property
    def obs_len(self) -> int:
        return HORIZONS[self.data_ver].obs_len

    @property
    def labelled(self) -> bool:
        return bool(self.tracks.valid[0, self.obs_len :].any())

    @staticmethod
    def from_path(path: str | Path, map_dir: str | Path | None = None) -> Scene:
        """Read an Argoverse 1 CSV file, or an Argoverse 2 scenario's folder or Parquet file."""
        from data.readers.sources import read_path

        return read_path(Path(path), map_dir)

    @staticmethod
    def from_av2(scenario: Any, static_map: Any = None) -> Scene:
        """Convert the official API's `ArgoverseScenario` and `ArgoverseStaticMap`."""
        from data.readers.convert import from_av2

        return from_av2(scenario, static_map)

    @staticmethod
    def from_dataframe(tracks: pd.DataFrame, lanes: Any = (), **options: Any) -> Scene:
        """Convert your own tracks and centrelines; `data.convert.from_dataframe` lists the options."""
        from data.readers.convert import from_dataframe

        return from_dataframe(tracks, lanes, **options)


def select_agents(scene: Scene, agents: str) -> np.ndarray:
    """`scored` includes the focal agent; `all` adds every other agent that is seen now."""
    if agents not in AGENT_CHOICES:
        raise UserError(f"agents is {agents!r}. {nearest(agents, AGENT_CHOICES)}")
    chosen = scene.tracks.role <= (Role.FOCAL if agents == "focal" else Role.SCORED)
    return np.flatnonzero(chosen | scene.tracks.valid[:, scene.obs_len - 1] if agents == "all" else chosen)
