"""Resampling scenes in time: for a model that was made for another data set, or as an augmentation."""

from dataclasses import replace

import numpy as np

from data.readers.tracks import heading_from, velocity_from
from data.spec import Converted, Spec
from data.stack import Stack, with_steps, without_unseen
from data.vocabulary import PIECE_POINTS

_TRAVELLING_M_S = 1.0  # below this speed a direction is mostly noise, and a lane's is the better guess


def convert(stack: Stack, spec: Converted, shift: int | np.ndarray = 0) -> Stack:
    """Resample scenes at the steps of `spec`, around a present that is `shift`, [scenes], of their own steps later.

    A step that a scene does not reach is not valid. The present is always one of the scene's own steps, so no
    observed step is made from a later one.
    """
    stack = _with_motion(stack) if spec.has_motion else stack.with_tracks(heading=None, velocity=None)
    from_now = (np.arange(spec.steps) - (spec.obs_len - 1)) * spec.step_s / stack.spec.step_s
    now = stack.spec.obs_len - 1 + np.broadcast_to(shift, len(stack))
    return without_unseen(_resampled(stack, spec, now[:, None] + from_now))


def retime(stack: Stack, shift: np.ndarray, pace: np.ndarray) -> Stack:
    """Move each present by a part of a step, and play each scene `pace` times as fast. Both are [scenes].

    A coarse source then offers other moments than its own steps. This is for training only, since the new present is
    made from the steps on both sides of it. Velocities are estimated anew.
    """
    old, scene, steps, now = stack.tracks, stack.agents.scene, np.arange(stack.spec.steps), stack.spec.obs_len - 1
    before, after = (rounded(now + shift).astype(int) for rounded in (np.floor, np.ceil))
    sees_focal = (before >= 0) & old.valid[stack.agents.first, before] & old.valid[stack.agents.first, after]
    changes = sees_focal & ((shift != 0) | (pace != 1))
    place = np.where(changes[:, None], now + shift[:, None] + pace[:, None] * (steps - now), steps)  # [scenes, steps]
    retimed = _resampled(stack, stack.spec, place)

    # Straight lines between steps would hide how an agent speeds up and turns, so they are bent into a cubic spline.
    bend = np.zeros_like(old.xy)  # [agents, steps, 2]
    bend[:, 1:-1] = np.diff(old.xy, 2, axis=1) * (old.valid[:, :-2] & old.valid[:, 2:])[..., None]
    before, share = np.floor(place).astype(int)[scene, :, None], (place % 1).astype(np.float32)[scene, :, None]
    earlier, later = (np.take_along_axis(bend, step.clip(0, steps[-1]), 1) for step in (before, before + 1))
    valid = retimed.tracks.valid
    xy = retimed.tracks.xy - share * (1 - share) / 2 * ((1 - share) * earlier + share * later) * valid[..., None]
    if old.velocity is None:
        return retimed.with_tracks(xy=xy)
    velocity = np.where(changes[scene, None, None], velocity_from(xy, valid, stack.spec.step_s), old.velocity)
    return retimed.with_tracks(xy=xy, velocity=velocity)


def _resampled(stack: Stack, spec: Spec, place: np.ndarray) -> Stack:
    """Interpolate the tracks linearly, between two seen steps. place: [scenes, new steps], among the old steps."""
    place = place.round(6)
    is_inside = (place >= 0) & (place <= stack.spec.steps - 1)

    def at(steps: np.ndarray) -> Stack:
        return with_steps(stack, spec, list(is_inside), list(map(np.compress, is_inside, steps.astype(int))))

    earlier, share = at(np.floor(place)), (place % 1).astype(np.float32)  # the earlier signals and sizes are kept
    if not share[is_inside].any():
        return earlier
    later = at(np.ceil(place))
    valid = earlier.tracks.valid & later.tracks.valid
    changed = {"valid": valid}
    for name in ("xy", "heading", "velocity", "xy_remainder", "z"):
        start, end = getattr(earlier.tracks, name), getattr(later.tracks, name)
        if start is not None:
            change = (end - start + np.pi) % (2 * np.pi) - np.pi if name == "heading" else end - start
            changed[name] = ((start.T + share[stack.agents.scene].T * change.T) * valid.T).T  # steps and agents last
    timestamps_s = earlier.timestamps_s
    if timestamps_s is not None and later.timestamps_s is not None:
        timestamps_s = timestamps_s + share * (later.timestamps_s - timestamps_s)
    return replace(earlier.with_tracks(**changed), timestamps_s=timestamps_s)


def _with_motion(stack: Stack) -> Stack:
    """Estimate headings and velocities from earlier steps, if the source has none.

    Until an agent has travelled, it faces along the lane that is nearest to where it was first seen.
    """
    tracks = stack.tracks
    if tracks.heading is not None:
        return stack
    velocity = velocity_from(tracks.xy, tracks.valid, stack.spec.step_s) * tracks.valid[..., None]
    has_no_lanes = stack.pieces.counts[stack.agents.scene, None] == 0
    is_travelling = has_no_lanes | (np.hypot(velocity[..., 0], velocity[..., 1]) > _TRAVELLING_M_S)
    heading = heading_from(velocity * is_travelling[..., None])
    first_xy = tracks.xy[np.arange(len(tracks.xy)), tracks.valid.argmax(1)]
    for agents, pieces in zip(stack.agents.slices, stack.pieces.slices, strict=True):
        if len(lanes := stack.lanes.xy[pieces]):
            points = lanes[:, 1 : PIECE_POINTS - 1 : 2].reshape(-1, 2)
            nearest = (np.square(points).sum(1) - 2 * first_xy[agents] @ points.T).argmin(1)  # by the squared distance
            along_x, along_y = (lanes[:, 2::2] - lanes[:, :-2:2]).reshape(-1, 2)[nearest].T
            has_not_moved = is_travelling[agents].cumsum(1) == 0
            np.copyto(heading[agents], np.arctan2(along_y, along_x)[:, None], where=has_not_moved)
    return stack.with_tracks(heading=heading * tracks.valid, velocity=velocity)
