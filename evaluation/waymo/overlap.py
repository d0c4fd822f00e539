"""Whether a forecast drives its agent's box into where another agent really was."""

from typing import NamedTuple

import numpy as np

from evaluation.waymo.targets import States, along_and_left


class Boxes(NamedTuple):
    xy: np.ndarray  # [..., 2]: the centre
    heading: np.ndarray  # [...]
    size: np.ndarray  # [..., 2]: length and width


def overlaps(path: np.ndarray, track: int, states: States, steps: np.ndarray) -> np.ndarray:
    """At each point of one track's predicted path: [points, 2] -> [points]. `steps` has the step of each."""
    assert states.size is not None
    is_other = states.valid[:, 0] & (np.arange(len(states.valid)) != track)
    others = np.flatnonzero(is_other)[:, None]
    ours = Boxes(path, path_headings(path), states.size[track, steps])
    theirs = Boxes(states.xy[others, steps], states.heading[others, steps], states.size[others, steps])
    return np.asarray((share_area(ours, theirs) & states.valid[others, steps]).any(0))


def path_headings(path: np.ndarray) -> np.ndarray:
    """[points, 2] -> [points]: halfway between the directions of the segments on either side."""
    step = np.diff(path, axis=0)
    direction = np.exp(1j * np.arctan2(step[:, 1], step[:, 0]))  # a segment of no length points along x
    return np.angle(np.concatenate([direction[:1], direction[:-1] + direction[1:], direction[-1:]]))


def share_area(first: Boxes, second: Boxes) -> np.ndarray:
    """Two boxes do, unless one of them has no area, or the line of one's side passes between them."""
    have_area = (first.size > 0).all(-1) & (second.size > 0).all(-1)
    return have_area & ~_lies_beyond_a_side(first, second) & ~_lies_beyond_a_side(second, first)


def _lies_beyond_a_side(box: Boxes, other: Boxes) -> np.ndarray:
    along, left = along_and_left(other.xy - box.xy, box.heading)
    angle = other.heading - box.heading
    cos, sin = np.abs(np.cos(angle)), np.abs(np.sin(angle))
    length, width = other.size[..., 0], other.size[..., 1]
    reach_along = (box.size[..., 0] + length * cos + width * sin) / 2
    reach_left = (box.size[..., 1] + length * sin + width * cos) / 2
    return (np.abs(along) >= reach_along) | (np.abs(left) >= reach_left)
