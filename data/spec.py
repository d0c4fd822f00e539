"""A data set as a value. It travels with every scene, store and checkpoint, so no other code needs to know a name."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import msgspec

from data.vocabulary import AGENT_CHOICES, Horizon, Kind
from utils.classes import current_name
from utils.errors import UserError, nearest

_ERRORS = "evaluation.metrics.displacement"
_OFF_ROAD = f"{_ERRORS}:OffRoad"
_COMPLIANCE = f"{_ERRORS}:DrivableAreaCompliance"
_WAYMO = "evaluation.metrics.waymo"
_WORLDS = f"{_ERRORS}:WorldErrors"


@dataclass(frozen=True)
class Spec:
    """A data set's rate, horizons and rules of scoring. Its classes are named as "module:Class", as in a config."""

    name: str
    step_s: float  # seconds from one step to the next
    obs_len: int  # steps observed; the last of them is "now"
    pred_len: int  # steps predicted
    modes: int = 6  # K: how many of an agent's most probable futures are scored
    agents: str = "focal"  # who is scored: one of AGENT_CHOICES

    reader: str | None = None  # a `Download`, which preprocess.py finds the scenes with
    metrics: tuple[str, ...] = (f"{_ERRORS}:Displacement", _OFF_ROAD, _WORLDS)  # each a `Metric`
    submission: str | None = None  # a `Submission`, if the data set has an official file

    piece_length_m: float = 10.0  # lanes are cut into pieces of about this length
    collision_m: float = 1.0  # two agents collide if they come this close
    has_motion: bool = False  # whether tracks have headings and velocities
    only_kind: int | None = None  # the `Kind` of every agent, if the source does not tell them apart

    # The source's own names. A batch numbers them by their place here, and any other name by the tuple's length.
    agent_types: tuple[str, ...] = ()
    element_types: tuple[str, ...] = ()
    mark_types: tuple[str, ...] = ()

    has_signals: bool = False  # whether lane pieces have the states of their traffic signals
    interactive: bool = False  # whether the scored agents are a scene's pair of interest, and are judged together
    names_targets: bool = False  # whether the source says beforehand which agents are scored, beside the focal one
    ranks: tuple[int, ...] = ()  # if the first 1, 5 and 10 of one list of modes are scored, or the like: those numbers
    by_mean_error: bool = False  # whether its headline takes the best mode by the mean error, and not the final one

    def __post_init__(self) -> None:
        for name in ("step_s", "piece_length_m", "collision_m"):
            if not 0 < getattr(self, name) < math.inf:
                raise UserError(f"{name} of the data set {self.name} is {getattr(self, name)}; it must be above 0.")
        for name in ("obs_len", "pred_len", "modes"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise UserError(f"{name} of the data set {self.name} must be a whole number from 1 up.")
        if self.agents not in AGENT_CHOICES:
            raise UserError(f"agents of {self.name} is {self.agents!r}. {nearest(self.agents, AGENT_CHOICES)}")
        for name in ("metrics", "agent_types", "element_types", "mark_types"):
            names = getattr(self, name)
            if isinstance(names, str) or not all(isinstance(one, str) for one in names):
                raise UserError(f"{name} of the data set {self.name} must be a tuple of strings.")
            object.__setattr__(self, name, tuple(names))
        object.__setattr__(self, "ranks", tuple(self.ranks))
        object.__setattr__(self, "metrics", tuple(map(current_name, self.metrics)))
        for name in ("reader", "submission"):
            object.__setattr__(self, name, current_name(getattr(self, name)))

    def __str__(self) -> str:
        return f"{self.name} ({self.obs_len} steps observed and {self.pred_len} predicted, at {1 / self.step_s:g} Hz)"

    @property
    def horizon(self) -> Horizon:
        return Horizon(self.obs_len, self.pred_len)

    @property
    def steps(self) -> int:
        return self.obs_len + self.pred_len

    @property
    def usual_kind(self) -> Kind:
        """The kind of a track that has no type."""
        return Kind(self.only_kind or Kind.VEHICLE)

    @property
    def scores_who_stays(self) -> bool:
        """Whether an agent is scored for being seen to the end, which a model must not be told."""
        return self.agents != "focal" and not (self.names_targets or self.interactive)

    @property
    def class_names(self) -> list[str]:
        return [name for name in (self.reader, *self.metrics, self.submission) if name is not None]

    def cropped(self, obs_len: int, pred_len: int) -> "Spec":
        """Return the same data set with a shorter history or horizon."""
        if obs_len > self.obs_len or pred_len > self.pred_len:
            raise UserError(f"{self} is too short to observe {obs_len} steps and predict {pred_len}.")
        return replace(self, obs_len=obs_len, pred_len=pred_len)

    def serves(self, model: "Spec") -> bool:
        """Whether a model made for `model` can run on these scenes: as they are, or cropped if they are its own."""
        if not math.isclose(self.step_s, model.step_s):
            return False
        long_enough = model.obs_len <= self.obs_len and model.pred_len <= self.pred_len
        return self.horizon == model.horizon or (self.name == model.name and long_enough)

    def lacks_motion_for(self, model: "Spec") -> bool:
        return model.has_motion and not self.has_motion

    def converted_for(self, model: "Spec") -> "Converted":
        """Return this data set as a model that was made for another reads it."""
        ratio = model.step_s / self.step_s
        obs_len = min(self.obs_len, math.ceil(round((model.obs_len - 1) * ratio, 6)) + 1)
        pred_len = min(self.pred_len, math.floor(round(model.pred_len * ratio, 6)))
        if not pred_len:
            raise UserError(f"a model for {model} does not reach the first predicted step of {self}.")
        fields: dict[str, Any] = vars(self) | {name: getattr(model, name) for name in _OF_MODEL}
        return Converted(**fields, source=self.cropped(obs_len, pred_len))

    def stored(self) -> str | dict[str, Any]:
        """Return the spec as plain values, which `find_spec` reads. A shipped data set needs only its name."""
        return self.name if self == SPECS.get(self.name) else msgspec.json.decode(msgspec.json.encode(asdict(self)))


_OF_MODEL = ("step_s", "obs_len", "pred_len", "has_motion", "has_signals", "agent_types", "element_types", "mark_types")


@dataclass(frozen=True)
class Converted(Spec):
    """A data set at the steps of a model that was made for another. convert.py makes its scenes."""

    source: Spec = field(kw_only=True)  # its own steps, as far as the model reaches. Forecasts are given at these

    def changes(self) -> str:
        """Say how its scenes are read."""
        estimated = ", with estimated headings and velocities" * self.source.lacks_motion_for(self)
        return f"read as {self}{estimated}"


AV1 = Spec(
    name="av1",
    step_s=0.1,
    obs_len=20,
    pred_len=30,
    reader="data.readers.argoverse:Argoverse",
    metrics=(f"{_ERRORS}:Av1Displacement", _OFF_ROAD, _WORLDS, _COMPLIANCE),
    submission="evaluation.submission:Av1Submission",
    only_kind=Kind.VEHICLE.value,
    agent_types=("AGENT", "AV", "OTHERS"),
)

AV2 = Spec(
    name="av2",
    step_s=0.1,
    obs_len=50,
    pred_len=60,
    reader="data.readers.argoverse:Argoverse",
    submission="evaluation.submission:Av2Submission",
    piece_length_m=15.0,
    has_motion=True,
    agent_types=(
        "vehicle",
        "pedestrian",
        "motorcyclist",
        "cyclist",
        "bus",
        "static",
        "background",
        "construction",
        "riderless_bicycle",
        "unknown",
    ),
    element_types=("VEHICLE", "BIKE", "BUS"),
    mark_types=(
        "DASH_SOLID_YELLOW",
        "DASH_SOLID_WHITE",
        "DASHED_WHITE",
        "DASHED_YELLOW",
        "DOUBLE_SOLID_YELLOW",
        "DOUBLE_SOLID_WHITE",
        "DOUBLE_DASH_YELLOW",
        "DOUBLE_DASH_WHITE",
        "SOLID_YELLOW",
        "SOLID_WHITE",
        "SOLID_DASH_WHITE",
        "SOLID_DASH_YELLOW",
        "SOLID_BLUE",
        "NONE",
        "UNKNOWN",
    ),
)

ETH_UCY = Spec(
    name="eth_ucy",
    step_s=0.4,
    obs_len=8,
    pred_len=12,
    modes=20,
    agents="scored",
    reader="data.readers.eth_ucy:EthUcyDownload",
    metrics=(f"{_ERRORS}:SeparateDisplacement", _WORLDS, f"{_ERRORS}:WindowErrors"),
    collision_m=0.2,
    only_kind=Kind.PEDESTRIAN.value,
)

WAYMO = Spec(
    name="waymo",
    step_s=0.1,
    obs_len=11,
    pred_len=80,
    agents="scored",
    reader="data.readers.waymo:WaymoDownload",
    metrics=(f"{_WAYMO}:WaymoErrors", f"{_WAYMO}:WaymoPrecision", f"{_ERRORS}:Displacement"),
    submission="evaluation.waymo_submission:WaymoSubmission",
    piece_length_m=15.0,
    has_motion=True,
    has_signals=True,
    names_targets=True,
    agent_types=("vehicle", "pedestrian", "cyclist", "other"),
    element_types=("FREEWAY", "SURFACE_STREET", "BIKE_LANE", "ROAD_EDGE_BOUNDARY", "ROAD_EDGE_MEDIAN"),
    mark_types=(  # in the order of Waymo's numbers, from 1
        "BROKEN_SINGLE_WHITE",
        "SOLID_SINGLE_WHITE",
        "SOLID_DOUBLE_WHITE",
        "BROKEN_SINGLE_YELLOW",
        "BROKEN_DOUBLE_YELLOW",
        "SOLID_SINGLE_YELLOW",
        "SOLID_DOUBLE_YELLOW",
        "PASSING_DOUBLE_YELLOW",
    ),
)

SDD = replace(
    ETH_UCY,
    name="sdd",
    reader="data.readers.sdd:SddDownload",
    metrics=(f"{_ERRORS}:PixelErrors", f"{_ERRORS}:SeparateDisplacement", _WORLDS),
)

NUSCENES = Spec(
    name="nuscenes",
    step_s=0.5,
    obs_len=5,
    pred_len=12,
    modes=10,
    agents="scored",
    reader="data.readers.nuscenes:NuScenesDownload",
    metrics=("evaluation.metrics.nuscenes:ListErrors", "evaluation.metrics.nuscenes:OffRoadRate"),
    submission="evaluation.nuscenes_submission:NuScenesSubmission",
    piece_length_m=15.0,
    has_motion=True,
    names_targets=True,
    ranks=(1, 5, 10),
    by_mean_error=True,
    agent_types=(
        *(f"vehicle.{name}" for name in ("car", "truck", "trailer", "bus.rigid", "bus.bendy", "construction", "ego")),
        *(f"vehicle.{name}" for name in ("emergency.police", "emergency.ambulance", "motorcycle", "bicycle")),
        *(f"human.pedestrian.{name}" for name in ("adult", "child", "construction_worker", "police_officer")),
        *(f"human.pedestrian.{name}" for name in ("personal_mobility", "stroller", "wheelchair")),
        *(f"movable_object.{name}" for name in ("barrier", "debris", "pushable_pullable", "trafficcone")),
        *("static_object.bicycle_rack", "animal"),
    ),
    element_types=(
        *("CAR", "CONNECTOR", "ROAD_DIVIDER", "LANE_DIVIDER"),
        *("STOP_SIGN", "TRAFFIC_LIGHT", "PED_CROSSING", "TURN_STOP", "YIELD"),  # of stop lines
    ),
    mark_types=(
        *("DOUBLE_DASHED_WHITE", "DOUBLE_SOLID_WHITE", "SINGLE_SOLID_WHITE", "SINGLE_SOLID_YELLOW"),
        *("SINGLE_ZIGZAG_WHITE", "NIL"),
    ),
)

SPECS = {spec.name: spec for spec in (AV1, AV2, ETH_UCY, WAYMO, SDD, NUSCENES)}

DataSet = Spec | str  # wherever `data_ver` is asked for: a spec, or the name of a shipped one


def find_spec(data_ver: DataSet | Mapping[str, Any]) -> Spec:
    """Return the spec that a spec, the name of a shipped one, or the result of `Spec.stored` stands for."""
    if isinstance(data_ver, Spec):
        return data_ver
    if isinstance(data_ver, Mapping):
        try:
            return msgspec.convert({"names_targets": data_ver.get("name") == WAYMO.name, **data_ver}, Spec)
        except msgspec.ValidationError as error:
            raise UserError(f"the description of the data set is not one that this release reads: {error}") from error
    if data_ver not in SPECS:
        raise UserError(f"data_ver is {data_ver!r}. {nearest(str(data_ver), SPECS)}")
    return SPECS[data_ver]


def steps_in(seconds: float, step_s: float, at_least: int = 1) -> int:
    """Convert a time to a number of steps. Models state times in seconds, so they mean the same at any rate."""
    return max(at_least, round(seconds / step_s))
