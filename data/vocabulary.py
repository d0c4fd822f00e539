"""What readers, models and reports agree on: kinds of agent, their roles, lane flags and time."""

import re
from enum import IntEnum
from typing import NamedTuple

import numpy as np

STEP_S = 0.1  # Argoverse's step: the default of the functions that take a `step_s`
PIECE_POINTS = 11
SYNTHETIC_CITY = "synthetic"  # the city of a generated scene
RECORDINGS, FOLD = "recordings", "fold "  # how the `variant` of a store of overlapping windows begins
AGENT_CHOICES = ("focal", "scored", "complete", "all")


class Horizon(NamedTuple):
    obs_len: int
    pred_len: int


class Sketch(NamedTuple):
    """One agent's routes, and the components of its mixture on each, in the city frame. Route 0 follows no lane."""

    routes: np.ndarray  # [routes, points, 2]
    paths: np.ndarray  # [routes, components, steps, 2]: the means
    ends: np.ndarray  # [routes, components, points, 2]: the outlines within which half of the ends lie
    weight: np.ndarray  # [routes, components]


class Kind(IntEnum):
    """The kind of an agent. Its length sets the width of layers, so finer types go in `Tracks.source_type`."""

    VEHICLE = 0
    PEDESTRIAN = 1
    MOTORCYCLIST = 2
    CYCLIST = 3
    BUS = 4
    UNKNOWN = 5
    OTHER = 6  # static objects, riderless bicycles, and types that we have not met

    @classmethod
    def parse(cls, name: object) -> "Kind":
        kind = known_kind(name)
        return cls.OTHER if kind is None else kind


# What Argoverse, Waymo, nuScenes, KITTI and the drone data sets call their agents.
_USUAL_NAMES = {
    Kind.VEHICLE: "vehicle veh car van suv taxi pickup truck lorry trailer tram regular_vehicle large_vehicle "
    "box_truck truck_cab truck_bus vehicular_trailer railed_vehicle emergency_vehicle ego_vehicle ego av",
    Kind.PEDESTRIAN: "pedestrian ped person people human walker person_sitting official_signaler",
    Kind.MOTORCYCLIST: "motorcyclist motorcycle motorbike moped scooter",
    Kind.CYCLIST: "cyclist bicyclist bicycle bike biker tricycle wheeled_rider",
    Kind.BUS: "bus school_bus articulated_bus coach",
    Kind.UNKNOWN: "unknown unset agent others",
    Kind.OTHER: "other static background construction riderless_bicycle static_object movable_object barrier "
    "bollard cone traffic_cone construction_cone construction_barrel sign stop_sign",
}
_KIND_OF = {name.replace("_", ""): kind for kind, names in _USUAL_NAMES.items() for name in names.split()}


def known_kind(name: object) -> Kind | None:
    """Return the kind that a usual name stands for, in any case or spacing, or None for one we have not met."""
    text = str(name or "unknown").strip().lower().removeprefix("type_")
    # nuScenes goes from the general to the particular, as in "vehicle.bus.rigid"; its second part says most.
    parts = [re.sub(r"[\s_-]", "", part) for part in text.split(".")[:2]]
    if parts == ["vehicle", "construction"]:
        return Kind.VEHICLE
    return next((_KIND_OF[part] for part in reversed(parts) if part in _KIND_OF), None)


class Role(IntEnum):
    """Why a track is in its scene."""

    FOCAL = 0
    SCORED = 1
    UNSCORED = 2
    FRAGMENT = 3


class Flag(IntEnum):
    """Columns of a lane piece's flags."""

    TURN_LEFT = 0
    TURN_RIGHT = 1
    TRAFFIC_CONTROL = 2
    INTERSECTION = 3
    VEHICLE_LANE = 4
    BIKE_LANE = 5
    BUS_LANE = 6
    LEFT_CROSSABLE = 7
    LEFT_SOLID = 8
    LEFT_OTHER = 9
    RIGHT_CROSSABLE = 10
    RIGHT_SOLID = 11
    RIGHT_OTHER = 12
    LEFT_NEIGHBOUR = 13
    RIGHT_NEIGHBOUR = 14


def other_side(members: type[IntEnum]) -> list[int]:
    """Return, for each member, the one that takes its place when left and right change sides."""

    def swapped(name: str) -> str:
        return name.replace("LEFT", "RIGHT") if "LEFT" in name else name.replace("RIGHT", "LEFT")

    return [int(members[swapped(member.name)]) for member in members]


OTHER_SIDE = other_side(Flag)
