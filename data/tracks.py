"""From rows of sightings, in any order, to dense tracks."""

from dataclasses import dataclass, replace

import numpy as np

from data import limits
from data.scene import Tracks
from data.vocabulary import STEP_S, Horizon, Role
from utils.errors import UserError, some


@dataclass(frozen=True)
class Rows:
    """One sighting a row."""

    ids: list[str]  # the distinct track ids
    track: np.ndarray  # [rows], an index into ids
    step: np.ndarray
    kind: np.ndarray
    role: np.ndarray
    ego: np.ndarray
    values: np.ndarray  # [rows, 2 or 5] float64: x and y in the city frame, then heading and velocity if measured


def build_tracks(rows: Rows, horizon: Horizon) -> tuple[np.ndarray, Tracks]:
    """The scene's origin and its tracks. Neither their order nor their kinds depend on a future row.

    Tracks that exist only in the future are left out: no model can see them.
    """
    steps, count = sum(horizon), len(rows.ids)
    _check(rows, steps)
    step = rows.step.astype(np.int64)
    slot = rows.track.astype(np.int64) * steps + step
    row_at: np.ndarray = np.full(count * steps, -1)
    row_at[slot] = np.arange(len(slot))
    if np.count_nonzero(row_at >= 0) < len(slot):
        clash = np.flatnonzero((rows.values[row_at[slot]] != rows.values).any(1))
        if len(clash):
            raise UserError(f"two positions for track {rows.ids[rows.track[clash[0]]]} at step {step[clash[0]]}")
    row_at = row_at.reshape(count, steps)

    past = row_at[:, horizon.obs_len - 1 :: -1]
    latest = past[np.arange(count), (past >= 0).argmax(1)]
    role, ego = rows.role[latest], rows.ego[latest]
    rank = (2 * role + ~ego).tolist()
    order = np.array(sorted(np.flatnonzero(latest >= 0).tolist(), key=lambda i: (rank[i], rows.ids[i])), np.int64)
    focal = order[role[order] == Role.FOCAL]
    if len(focal) != 1:
        several = f"several focal tracks: {some(rows.ids[i] for i in focal)}"
        raise UserError(several if len(focal) else "no focal track among the observed steps")

    origin = rows.values[latest[focal[0]], :2].copy()
    padded = np.zeros((len(slot) + 1, rows.values.shape[1]), np.float32)  # row -1 is the zero of a step not seen
    padded[:-1] = rows.values
    for axis in (0, 1):
        padded[:-1, axis] = rows.values[:, axis] - origin[axis]
    row_at = row_at[order]
    measured = padded.shape[1] > 2
    return origin, Tracks(
        ids=np.array(rows.ids, object)[order],
        kind=rows.kind[latest[order]].astype(np.uint8),
        role=role[order].astype(np.uint8),
        ego=ego[order],
        core=np.ones(len(order), bool),
        valid=row_at >= 0,
        xy=padded[:, :2].take(row_at, 0),
        heading=padded[:, 2].take(row_at) if measured else None,
        velocity=padded[:, 3:].take(row_at, 0) if measured else None,
    )


def _check(rows: Rows, steps: int) -> None:
    if not len(rows.track):
        raise UserError("it has no rows")
    limits.at_most(limits.TRACKS, len(rows.ids), "tracks")
    if "" in rows.ids:
        raise UserError("a row has no track id")
    wrong = ~((rows.step >= 0) & (rows.step < steps) & (rows.step == np.floor(rows.step)))
    if wrong.any():
        raise UserError(f"step {rows.step[wrong][0]:g} is not a whole number from 0 to {steps - 1}")
    sane = np.abs(rows.values) < limits.COORDINATE_M
    if not sane.all():
        row, column = np.argwhere(~sane)[0]
        what = "position" if column < 2 else "heading or velocity"
        raise UserError(
            f"the {what} of track {rows.ids[rows.track[row]]} at step {rows.step[row]:g} "
            f"is not finite or out of range ({rows.values[row, column]})"
        )


def with_core(tracks: Tracks, near: np.ndarray, obs_len: int) -> Tracks:
    """Mark the core agents, and put them first: those to be scored, and those seen now that are near or the ego."""
    core = (tracks.role <= Role.SCORED) | (tracks.valid[:, obs_len - 1] & (near | tracks.ego))
    return replace(tracks, core=core).take(np.argsort(~core, kind="stable"))


def with_estimated_motion(tracks: Tracks) -> Tracks:
    """Headings and velocities for a source that has none, each from the half second before its step."""
    agents, steps = tracks.valid.shape
    velocity = np.zeros_like(tracks.xy)
    for lag in range(1, 6):  # the longest lag at which the agent was seen wins
        both = tracks.valid[:, lag:] & tracks.valid[:, :-lag]
        velocity[:, lag:][both] = (tracks.xy[:, lag:] - tracks.xy[:, :-lag])[both] / (lag * STEP_S)
    moving = np.linalg.norm(velocity, axis=-1) > 0.3
    last_moving = np.maximum.accumulate(moving * np.arange(steps), axis=1)
    course = velocity[np.arange(agents)[:, None], last_moving]
    return replace(tracks, heading=np.arctan2(course[..., 1], course[..., 0]) * tracks.valid, velocity=velocity)
