"""What Waymo's metrics read of a scene: the true states of its tracks, and the type and shape of each target."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from data.scene import Scene
from data.tracks import with_estimated_motion
from data.vocabulary import Kind
from utils.masks import last_seen

TYPES = ("vehicle", "pedestrian", "cyclist")  # a pair takes the later of its members' types
NO_TYPE = NO_SHAPE = -1
_TYPE_OF = {Kind.VEHICLE: 0, Kind.BUS: 0, Kind.MOTORCYCLIST: 0, Kind.PEDESTRIAN: 1, Kind.CYCLIST: 2}

_STATIONARY_M_S = 2.0
_STATIONARY_M = 3.0
_STRAIGHT_RAD = np.radians(30)
_STRAIGHT_SIDEWAYS_M = 2.5


class Shape(IntEnum):
    """Of a true path. A pair takes the later of its members' shapes."""

    STATIONARY = 0
    STRAIGHT = 1
    STRAIGHT_RIGHT = 2
    STRAIGHT_LEFT = 3
    RIGHT_TURN = 4
    LEFT_TURN = 5
    LEFT_U_TURN = 6
    RIGHT_U_TURN = 7


class States(NamedTuple):
    """Of every track, in float64. Step 0 is the present."""

    xy: np.ndarray  # [tracks, steps, 2], in the city frame
    valid: np.ndarray  # [tracks, steps]
    heading: np.ndarray  # [tracks, steps]
    speed: np.ndarray  # [tracks, steps]
    size: np.ndarray | None  # [tracks, steps, 2]: length and width


def states_of(scene: Scene) -> States:
    tracks, from_now = scene.tracks, np.s_[:, scene.obs_len - 1 :]
    if tracks.heading is None or tracks.velocity is None:
        tracks = with_estimated_motion(tracks, scene.spec.step_s)
    assert tracks.heading is not None and tracks.velocity is not None
    xy = tracks.xy[from_now] + scene.origin
    if tracks.xy_remainder is not None:
        xy += tracks.xy_remainder[from_now]
    return States(
        xy=xy,
        valid=tracks.valid[from_now],
        heading=tracks.heading[from_now].astype(np.float64),
        speed=np.linalg.norm(tracks.velocity[from_now].astype(np.float64), axis=-1),
        size=None if tracks.size is None else tracks.size[from_now][..., :2].astype(np.float64),
    )


def along_and_left(offset: np.ndarray, heading: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An offset, [..., 2], in the frame of a heading, [...]."""
    x, y, cos, sin = offset[..., 0], offset[..., 1], np.cos(heading), np.sin(heading)
    return x * cos + y * sin, y * cos - x * sin


def type_of_group(kinds: np.ndarray) -> int:
    """A place in TYPES, or NO_TYPE."""
    return max(_TYPE_OF.get(kind, NO_TYPE) for kind in kinds.tolist())


def shape_of_group(states: States, members: np.ndarray) -> int:
    """Right U-turns are too rare for a class of their own, and count as right turns."""
    shape = max(shape_of(states, track) for track in members)
    return Shape.RIGHT_TURN if shape == Shape.RIGHT_U_TURN else shape


def shape_of(states: States, track: int) -> int:
    """From the present to the track's last valid step. NO_SHAPE if it lacks either."""
    last = int(last_seen(states.valid[track]))
    if not states.valid[track, 0] or last == 0:
        return NO_SHAPE
    heading = states.heading[track]
    along, left = along_and_left(states.xy[track, last] - states.xy[track, 0], heading[0])
    turn = np.angle(np.exp(1j * (heading[last] - heading[0])))

    if states.speed[track, [0, last]].max() < _STATIONARY_M_S and np.hypot(along, left) < _STATIONARY_M:
        return Shape.STATIONARY
    if abs(turn) < _STRAIGHT_RAD:
        if abs(left) < _STRAIGHT_SIDEWAYS_M:
            return Shape.STRAIGHT
        return Shape.STRAIGHT_RIGHT if left < 0 else Shape.STRAIGHT_LEFT
    if along < 0:
        return Shape.RIGHT_U_TURN if left < 0 else Shape.LEFT_U_TURN
    return Shape.RIGHT_TURN if left < 0 else Shape.LEFT_TURN
