"""One scene from a user's own data frame of tracks, and their own lanes."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from data.past import order_by_past
from data.readers.tables import letters, table_of
from data.readers.tracks import build_tracks, with_core
from data.recordings import read_tracks
from data.recordings.lanes import LanesGiven
from data.recordings.layouts import Layout
from data.recordings.observations import Observations, seconds_of
from data.recordings.physics import checked
from data.recordings.windows import SAME_S, Resampler, may_be_scored, track_rows
from data.scene import Scene
from data.spec import DataSet, Spec, find_spec
from data.stack import Stack
from data.vocabulary import Role
from utils.errors import UserError, nearest, some

_JITTER_STEPS = 0.3  # rows that all lie this near to the data set's steps are taken to be on them


def from_dataframe(
    tracks: Any,
    lanes: LanesGiven = (),
    *,
    focal: object = None,
    now: Any = None,
    data_ver: DataSet = "av1",
    scene_id: str = "scene",
    columns: Mapping[str, str] | None = None,
    types: Mapping[Any, str] | None = None,
    clock_hz: float | None = None,
) -> Scene:
    """Build a scene from one row an observation. The table is read and checked as a `Recording`'s is.

    `now` is the clock's value at the present, by default its last. `focal` is a track's id, by default the lowest of
    those seen then. Where `data_ver` scores more than the focal agent, it scores those that are seen at every step.
    """
    spec, table = find_spec(data_ver), table_of(tracks)
    clock = {"step": "timestep", "time": ""} if "timestep" in map(letters, table.frame.columns) else {}
    given = Layout.given(columns if columns and "time" in columns else clock | dict(columns or {}), types, clock_hz)
    seen, roads, _ = read_tracks({scene_id: [table]}, given, lanes)
    if len(names := dict.fromkeys(seen.recording)) > 1:
        raise UserError(f"it holds {len(names)} recordings: {some(names, 3)}. Give the rows of one")
    seen, now_s = _around(seen, now, spec)
    seen, notes, _ = checked(seen, spec.usual_kind, roads.samples, now_s + SAME_S)
    for note in [*notes, *roads.notes]:
        warnings.warn(f"{scene_id}: {note}", stacklevel=3)

    times_s = now_s + (np.arange(spec.steps) - spec.obs_len + 1) * spec.step_s
    found = Resampler(seen, spec.step_s).at(times_s, spec.obs_len - 1)
    if not found.valid[:, : spec.obs_len].any():
        raise UserError(f"nobody is seen in the {spec.obs_len} steps up to now, which is {now}")
    ids, valid = seen.ids[found.track].astype(str), found.valid
    is_target = may_be_scored(seen.kind[found.observation[:, spec.obs_len - 1]], spec)
    with suppress(TypeError, ValueError):
        focal = focal if str(focal) in ids else f"{float(str(focal)):.15g}"  # ids such as 7.0 are read as 7
    if focal is not None and str(focal) not in ids:
        raise UserError(f"no focal track {str(focal)!r} near the present. {nearest(str(focal), ids)}")
    by_value = pd.to_numeric(pd.Series(ids), errors="coerce").to_numpy(np.float64)  # so 9 is lower than 10
    order = np.lexsort((ids, by_value, ~is_target, ~valid[:, spec.obs_len - 1], ids != str(focal)))
    has_future = spec.scores_who_stays and valid[:, spec.obs_len :].any()
    is_scored = is_target & valid[:, : None if has_future else spec.obs_len].all(1) & (spec.agents != "focal")
    role = np.where(ids == ids[order[0]], Role.FOCAL, np.where(is_scored, Role.SCORED, Role.UNSCORED))
    origin, dense = build_tracks(track_rows(seen, found, role, spec), spec.horizon)
    dense = with_core(dense, dense.core, spec.obs_len)
    scene = Scene(scene_id, spec.name, "", origin, dense, spec=spec, **roads.whole(origin, spec))
    return replace(scene, tracks=dense.take(order_by_past(Stack.of([scene]))))


def _around(seen: Observations, now: Any, spec: Spec) -> tuple[Observations, float]:
    """Return the rows, moved onto the scene's steps if they all lie near those, and the time of its present."""
    counts_steps, seen = seen.tick_s is None, seen.at_steps(spec.step_s)
    now_s = seen.clock_s.max() if now is None else seconds_of(pd.Series([now]), seen.tick_s)[0]
    if not (counts_steps or (np.abs(seen.clock_s - now_s) < SAME_S).any()):
        raise UserError(f"now must be one of the clock's values, and {now} is not")
    now_s = round(now_s - seen.clock_s.min(), 6)
    steps = (seen.time_s - now_s) / spec.step_s
    is_inside = (steps > -spec.obs_len - 1) & (steps < spec.pred_len + 1)
    if np.abs(steps - steps.round())[is_inside].max(initial=0) <= _JITTER_STEPS and seen.gap_s > 0.9 * spec.step_s:
        seen = replace(seen, time_s=np.where(is_inside, now_s + steps.round() * spec.step_s, seen.time_s))
    return seen, now_s
