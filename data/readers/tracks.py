"""From rows of observations, in any order, to dense tracks."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from data import limits
from data.scene import Scene, Tracks
from data.spec import steps_in
from data.vocabulary import STEP_S, Horizon, Kind, Role, known_kind
from utils.arrays import last_seen
from utils.errors import UserError, some

_UNSEEN = -1  # in place of a row, at a step with no observation
_VELOCITY_WINDOW_S = 0.5
_MOVING_M_S = 0.3


@dataclass(frozen=True)
class TrackRows:
    """A scene's tracks with one observation a row, in any order."""

    ids: list[str]  # the distinct track ids
    track: np.ndarray  # [rows], an index into ids
    step: np.ndarray  # [rows]
    kind: np.ndarray  # [rows] of Kind
    role: np.ndarray  # [rows] of Role
    ego: np.ndarray  # [rows]
    values: np.ndarray  # [rows, 2 or 5] float64: x and y in the city frame, then heading and velocity if measured
    source_type: np.ndarray | None = None  # [rows] of str
    z: np.ndarray | None = None  # [rows]
    size: np.ndarray | None = None  # [rows, 3]: length, width and height


def kinds_of(names: Sequence[str]) -> np.ndarray:
    """Return the `Kind` of each of a source's type names. Those that we have not met are reported."""
    if strange := sorted({name for name in names if known_kind(name) is None}):
        warnings.warn(
            f"the object types {some(map(repr, strange))} are not known, so they count as static objects. "
            f"Rename them to one of: {', '.join(kind.name.lower() for kind in Kind)}",
            stacklevel=2,
        )
    return np.array([Kind.parse(name) for name in names])


def build_tracks(rows: TrackRows, horizon: Horizon) -> tuple[np.ndarray, Tracks]:
    """Return the scene's origin and its tracks. Their kinds and roles are those of their last observed rows.

    Tracks that exist only in the future are left out: no model can see them.
    """
    _check(rows, sum(horizon))
    row_at = _rows_by_track_and_step(rows, sum(horizon))  # [tracks, steps]

    # What a track is, and why it is in the scene, is read from its last observed row.
    observed = row_at[:, : horizon.obs_len]
    latest = observed[np.arange(len(observed)), last_seen(observed != _UNSEEN)]  # [tracks]
    order = _agent_order(rows, latest)  # [agents]
    row_at, latest = row_at[order], latest[order]

    origin = rows.values[latest[0], :2].copy()
    offsets = rows.values[:, :2] - origin
    xy = offsets.astype(np.float32)
    measured = rows.values.shape[1] > 2

    def dense(values: np.ndarray) -> np.ndarray:
        """[rows, ...] -> [agents, steps, ...] in float32."""
        padded = np.zeros((len(values) + 1, *values.shape[1:]), np.float32)
        padded[:-1] = values  # so the index _UNSEEN finds a row of zeros
        return padded.take(row_at, 0)

    return origin, Tracks(
        ids=np.array(rows.ids, object)[order],
        kind=rows.kind[latest].astype(np.uint8),
        role=rows.role[latest].astype(np.uint8),
        ego=rows.ego[latest],
        core=np.ones(len(order), bool),
        valid=row_at != _UNSEEN,
        xy=dense(xy),
        heading=dense(rows.values[:, 2]) if measured else None,
        velocity=dense(rows.values[:, 3:]) if measured else None,
        source_type=None if rows.source_type is None else rows.source_type[latest].astype(object),
        xy_remainder=dense(offsets - xy),
        z=None if rows.z is None else dense(rows.z),
        size=None if rows.size is None else dense(rows.size),
    )


def _rows_by_track_and_step(rows: TrackRows, steps: int) -> np.ndarray:
    """Return each track's row at each step, or _UNSEEN: [tracks, steps]. Contradicting rows are refused."""
    track, step = rows.track, rows.step.astype(np.int64)
    row_at = np.full((len(rows.ids), steps), _UNSEEN)
    row_at[track, step] = np.arange(len(track))
    has_repeats = np.count_nonzero(row_at != _UNSEEN) < len(track)
    if has_repeats:
        kept_values = rows.values[row_at[track, step]]
        clashes = np.flatnonzero((kept_values != rows.values).any(1))
        if len(clashes):
            raise UserError(f"two positions for track {rows.ids[track[clashes[0]]]} at step {step[clashes[0]]}")
    return row_at


def _agent_order(rows: TrackRows, latest: np.ndarray) -> np.ndarray:
    """Order the observed tracks: by role, so the focal one first; then the ego vehicle; then by id."""
    role, ego = rows.role[latest].tolist(), rows.ego[latest].tolist()
    observed = np.flatnonzero(latest != _UNSEEN).tolist()
    order = sorted(observed, key=lambda track: (role[track], not ego[track], rows.ids[track]))
    focal = [rows.ids[track] for track in order if role[track] == Role.FOCAL]
    if len(focal) != 1:
        raise UserError(f"several focal tracks: {some(focal)}" if focal else "no focal track among the observed steps")
    return np.array(order, np.int64)


def _check(rows: TrackRows, steps: int) -> None:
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


def with_pair_as_targets(scene: Scene) -> Scene:
    """Make a scene's pair of interest its only scored agents. Two scored agents stand for a missing pair."""
    tracks = scene.tracks
    is_pair = tracks.role <= Role.SCORED
    if tracks.of_interest is not None and tracks.of_interest.sum() == 2:
        is_pair = tracks.of_interest
    if is_pair.sum() != 2:
        raise UserError(f"scene {scene.id} names no pair of agents that interact, so it has no interactive scores")
    role = np.where(is_pair, Role.SCORED, np.maximum(tracks.role, Role.UNSCORED)).astype(np.uint8)
    role[is_pair.argmax()] = Role.FOCAL
    tracks = replace(tracks, role=role, core=tracks.core | is_pair).take(np.argsort(~is_pair, kind="stable"))
    return replace(scene, tracks=tracks, spec=replace(scene.spec, interactive=True))


def with_estimated_motion(tracks: Tracks, step_s: float = STEP_S) -> Tracks:
    """Add headings and velocities for a source that has none, each from the half second before its step."""
    velocity = velocity_from(tracks.xy, tracks.valid, step_s)
    return replace(tracks, heading=heading_from(velocity) * tracks.valid, velocity=velocity)


def velocity_from(xy: np.ndarray, valid: np.ndarray, step_s: float) -> np.ndarray:
    """Estimate velocities from earlier steps: [agents, steps, 2], [agents, steps] -> the shape of `xy`."""
    lags = np.zeros(valid.shape, int)
    for lag in range(1, steps_in(_VELOCITY_WINDOW_S, step_s) + 1):  # the longest lag at which the agent was seen wins
        np.copyto(lags[:, lag:], lag, where=valid[:, lag:] & valid[:, :-lag])
    earlier = xy.reshape(-1, 2).take(np.arange(lags.size).reshape(lags.shape) - lags, 0)
    elapsed_s = (np.maximum(lags, 1) * step_s).astype(xy.dtype)  # without a lag, it has not moved
    return (xy - earlier) / elapsed_s[..., None]


def heading_from(velocity: np.ndarray) -> np.ndarray:
    """Return headings, [agents, steps, 2] -> [agents, steps]. One that has stopped faces the way it last moved."""
    agents, steps, _ = velocity.shape
    moving = np.linalg.norm(velocity, axis=-1) > _MOVING_M_S
    last_moving = np.maximum.accumulate(moving * np.arange(steps), axis=1)
    direction = velocity[np.arange(agents)[:, None], last_moving]
    return np.arctan2(direction[..., 1], direction[..., 0])
