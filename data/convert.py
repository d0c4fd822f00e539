"""Bringing a scene of one data set to the rate, the history and the horizon of a model that was made for another."""

import math
from dataclasses import replace

import numpy as np

from data.readers.tracks import estimated_velocity, heading_from
from data.scene import Scene, Tracks, with_steps, without_unseen
from data.spec import Converted
from data.vocabulary import PIECE_POINTS

_TRAVELLING_M_S = 1.0  # below this speed a direction is mostly noise, and a lane's is the better guess


def convert(scene: Scene, spec: Converted, shift: int = 0) -> Scene:
    """Resample a scene at the steps of `spec`, around a present that is `shift` of the scene's own steps later.

    A step that the scene does not reach is not valid. The present is always one of the scene's own steps, so no
    observed step is made from a later one.
    """
    scene = replace(scene, tracks=_with_motion(scene) if spec.has_motion else _without_motion(scene.tracks))
    from_now = (np.arange(spec.steps) - (spec.obs_len - 1)) * spec.step_s / scene.spec.step_s
    place = (scene.obs_len - 1 + shift + from_now).round(6)  # of each new step among the old ones
    is_inside = (place >= 0) & (place <= scene.spec.steps - 1)
    before, after = (rounded(place[is_inside]).astype(int) for rounded in (np.floor, np.ceil))
    converted = with_steps(scene, spec, is_inside, before)  # a signal keeps its state until the next step
    if (before != after).any():
        later = with_steps(scene, spec, is_inside, after)
        converted = _between(converted, later, (place % 1).astype(np.float32))
    return without_unseen(converted)


def draw_shift(spec: Converted, steps: int, random: np.random.Generator) -> int:
    """Turn a shift in the model's steps into one in the source's. A finer source also offers those in between."""
    return math.ceil((steps - random.random()) * spec.step_s / spec.source.step_s)


def _between(earlier: Scene, later: Scene, share: np.ndarray) -> Scene:
    """Interpolate the tracks, where both scenes have them. share: [steps], from 0 for `earlier` to 1 for `later`."""
    valid = earlier.tracks.valid & later.tracks.valid
    changed = {"valid": valid}
    for name in ("xy", "heading", "velocity", "xy_remainder", "z"):
        start, end = getattr(earlier.tracks, name), getattr(later.tracks, name)
        if start is not None:
            change = (end - start + np.pi) % (2 * np.pi) - np.pi if name == "heading" else end - start
            changed[name] = ((start.T + share[:, None] * change.T) * valid.T).T  # with the steps and the agents last
    timestamps_s = earlier.timestamps_s
    if timestamps_s is not None and later.timestamps_s is not None:
        timestamps_s = timestamps_s + share * (later.timestamps_s - timestamps_s)
    return replace(earlier, tracks=replace(earlier.tracks, **changed), timestamps_s=timestamps_s)


def _without_motion(tracks: Tracks) -> Tracks:
    return replace(tracks, heading=None, velocity=None)


def _with_motion(scene: Scene) -> Tracks:
    """Estimate headings and velocities from earlier steps, if the source has none.

    Until an agent has travelled, it faces along the lane that is nearest to where it was first seen.
    """
    tracks, lanes = scene.tracks, scene.lanes.xy
    if tracks.heading is not None:
        return tracks
    velocity = estimated_velocity(tracks, scene.spec.step_s) * tracks.valid[..., None]
    heading = heading_from(velocity)
    if len(lanes):
        is_travelling = np.hypot(velocity[..., 0], velocity[..., 1]) > _TRAVELLING_M_S
        first_xy = tracks.xy[np.arange(len(tracks.xy)), tracks.valid.argmax(1)]
        points = lanes[:, 1 : PIECE_POINTS - 1 : 2]  # [pieces, 5, 2]
        flat = points.reshape(-1, 2)
        nearest = (np.square(flat).sum(1) - 2 * first_xy @ flat.T).argmin(1)  # the squared distance, but for a constant
        along_x, along_y = (lanes[:, 2::2] - lanes[:, :-2:2]).reshape(-1, 2)[nearest].T
        travelled = heading_from(velocity * is_travelling[..., None])
        heading = np.where(is_travelling.cumsum(1) > 0, travelled, np.arctan2(along_y, along_x)[:, None])
    return replace(tracks, heading=heading * tracks.valid, velocity=velocity)
