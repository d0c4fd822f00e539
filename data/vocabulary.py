"""What readers, models and reports agree on: kinds of agent, their roles, lane flags and time."""

from enum import IntEnum
from typing import NamedTuple

from utils.moved import moved_names

__getattr__ = moved_names(__name__)

STEP_S = 0.1  # Argoverse's step: the default of the functions that take a `step_s`
PIECE_POINTS = 11
SYNTHETIC_CITY = "synthetic"  # the city of a generated scene
AGENT_CHOICES = ("focal", "scored", "complete", "all")


class Horizon(NamedTuple):
    obs_len: int
    pred_len: int


class Kind(IntEnum):
    """Its length sets the width of layers, as that of `Flag` does. Finer types go in `Tracks.source_type`."""

    VEHICLE = 0
    PEDESTRIAN = 1
    MOTORCYCLIST = 2
    CYCLIST = 3
    BUS = 4
    UNKNOWN = 5
    OTHER = 6  # static objects, riderless bicycles, and types that we have not met

    @classmethod
    def parse(cls, name: object) -> "Kind":
        return cls.__members__.get(str(name or "unknown").strip().upper(), cls.OTHER)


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
    """For each member, the one that takes its place when left and right change sides."""

    def swapped(name: str) -> str:
        return name.replace("LEFT", "RIGHT") if "LEFT" in name else name.replace("RIGHT", "LEFT")

    return [int(members[swapped(member.name)]) for member in members]


OTHER_SIDE = other_side(Flag)
