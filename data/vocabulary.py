"""What readers, models and reports agree on: kinds of agent, their roles, lane flags and time."""

from enum import IntEnum
from typing import NamedTuple

STEP_S = 0.1
PIECE_POINTS = 11
AGENT_CHOICES = ("focal", "scored", "all")


class Horizon(NamedTuple):
    obs_len: int
    pred_len: int


HORIZONS = {"av1": Horizon(20, 30), "av2": Horizon(50, 60)}


class Kind(IntEnum):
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


# For each flag, the one that takes its place when left and right change sides.
OTHER_SIDE = [
    int(Flag[f.name.replace("LEFT", "RIGHT") if "LEFT" in f.name else f.name.replace("RIGHT", "LEFT")]) for f in Flag
]
