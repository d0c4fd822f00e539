"""Resampling a scene in time: for a model that was made for another data set, or as an augmentation."""

import math
from dataclasses import replace

import numpy as np

from data.readers.tracks import estimated_velocity, heading_from
from data.scene import Scene, Tracks, with_steps, without_unseen
from data.spec import Converted, Spec
from data.vocabulary import PIECE_POINTS

_TRAVELLING_M_S = 1.0  # below this speed a direction is mostly noise, and a lane's is the better guess


def convert(scene: Scene, spec: Converted, shift: int = 0) -> Scene:
    """Resample a scene at the steps of `spec`, around a present that is `shift` of the scene's own steps later.

    A step that the scene does not reach is not valid. The present is always one of the scene's own steps, so no
    observed step is made from a later one.
    """
    scene = replace(scene, tracks=_with_motion(scene) if spec.has_motion else _without_motion(scene.tracks))
    from_now = (np.arange(spec.steps) - (spec.obs_len - 1)) * spec.step_s / scene.spec.step_s
    return without_unseen(_resampled(scene, spec, scene.obs_len - 1 + shift + from_now))


def draw_shift(spec: Converted, steps: int, random: np.random.Generator) -> int:
    """Turn a shift in the model's steps into one in the source's. A finer source also offers those in between."""
    return math.ceil((steps - random.random()) * spec.step_s / spec.source.step_s)


def retime(scene: Scene, shift: float, pace: float) -> Scene:
    """Move the present by a part of a step, and play the scene `pace` times as fast. Velocities are estimated anew.

    A coarse source then offers other moments than its own steps. This is for training only, since the new present is
    made from the steps on both sides of it.
    """
    now, old = scene.obs_len - 1, scene.tracks
    place = now + shift + pace * (np.arange(scene.spec.steps) - now)
    retimed = _resampled(scene, scene.spec, place)
    if not retimed.tracks.valid[0, now]:
        return scene

    # Straight lines between steps would hide how an agent speeds up and turns, so they are bent into a cubic spline.
    bend = np.zeros_like(old.xy)  # [agents, steps, 2]
    bend[:, 1:-1] = np.diff(old.xy, 2, axis=1) * (old.valid[:, :-2] & old.valid[:, 2:])[..., None]
    before, share = np.floor(place).astype(int), (place % 1).astype(np.float32)[:, None]
    bend = (1 - share) * bend.take(before, 1, mode="clip") + share * bend.take(before + 1, 1, mode="clip")
    valid = retimed.tracks.valid[..., None]
    tracks = replace(retimed.tracks, xy=retimed.tracks.xy - share * (1 - share) / 2 * bend * valid)
    if tracks.velocity is not None:
        tracks = replace(tracks, velocity=estimated_velocity(tracks, scene.spec.step_s))
    return replace(retimed, tracks=tracks)


def _resampled(scene: Scene, spec: Spec, place: np.ndarray) -> Scene:
    """Interpolate the tracks linearly, between two seen steps. place: [new steps], where each lies among the old."""
    place = place.round(6)
    is_inside = (place >= 0) & (place <= scene.spec.steps - 1)
    before, after = (rounded(place[is_inside]).astype(int) for rounded in (np.floor, np.ceil))
    earlier = with_steps(scene, spec, is_inside, before)  # whose signals and sizes are kept
    if (before == after).all():
        return earlier
    later, share = with_steps(scene, spec, is_inside, after), (place % 1).astype(np.float32)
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
