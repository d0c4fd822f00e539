"""From the clock of a user's data frame, in whatever unit, to a scene's steps."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from data.spec import Spec
from utils.errors import UserError

TICKS_A_SECOND = {"seconds": 1, "milliseconds": 1e3, "microseconds": 1e6, "nanoseconds": 1e9}
_RATE_TOLERANCE = 0.1  # how far the usual gap between sightings may be from one step, as a share of it
_JITTER_STEPS = 0.3  # how far a sighting may be from its step
_SPARSEST_STEPS = 5  # whole numbers that are usually further apart than this are not taken for steps
_SAME_STEPS = 1e-4  # times in seconds that are this close differ only by rounding
_WAY_OUT = "Resample the tracks to that rate, and number their steps 0, 1, 2 and so on."


def scene_steps(clock: pd.Series, track: np.ndarray, now: Any, spec: Spec) -> np.ndarray:
    """Each row's step, [rows]. `now`, by default the latest time, becomes the last observed step."""
    is_time = clock.dtype.kind in "mM"
    times, present = _as_seconds(clock, now) if is_time else _as_numbers(clock, now)
    if not np.isfinite(times).all():
        raise UserError("a row lacks its timestep")
    gap = _usual_gap(times, track)
    if not is_time and _counts_steps(times, gap, spec):
        return times - present + spec.obs_len - 1

    unit = _unit(gap, spec, ["seconds"] if is_time else list(TICKS_A_SECOND))
    from_now = (times - present) / (spec.step_s * TICKS_A_SECOND[unit])  # in steps
    if np.abs(from_now).min() > (_SAME_STEPS if unit == "seconds" else 0):
        raise UserError(f"the clock in timestep counts {unit}, so now must be one of its values, and {now} is not.")
    step = np.round(from_now) + spec.obs_len - 1
    inside = (step >= 0) & (step < spec.steps)
    off_step = np.abs(from_now - np.round(from_now))[inside].max()
    if off_step > _JITTER_STEPS:
        raise UserError(
            f"the clock in timestep counts {unit}, and a row lies {off_step:.2f} of a step from those of {spec}. "
            + _WAY_OUT
        )
    return step


def _as_seconds(clock: pd.Series, now: Any) -> tuple[np.ndarray, float]:
    """Dates or durations, measured from the present."""
    try:
        present = clock.max() if now is None else pd.Series([now]).astype(clock.dtype).iloc[0]
        return (clock - present).dt.total_seconds().to_numpy(np.float64), 0.0
    except (TypeError, ValueError) as error:
        raise UserError(f"the clock in timestep holds {clock.dtype}, so now must too, and is {now!r}.") from error


def _as_numbers(clock: pd.Series, now: Any) -> tuple[np.ndarray, float]:
    try:
        times = clock.astype(np.float64).to_numpy()
        return times, float(times.max() if now is None else now)
    except (TypeError, ValueError) as error:
        raise UserError(f"timestep and now must be numbers or datetimes, as from pd.to_datetime: {error}") from error


def _usual_gap(times: np.ndarray, track: np.ndarray) -> float | None:
    """The median time from a sighting to the same track's next. None if no track is seen twice."""
    order = np.lexsort((times, track))
    gaps = np.diff(times[order])
    same_track = np.diff(track[order]) == 0
    gaps = gaps[same_track & (gaps > 0)]
    return float(np.median(gaps)) if len(gaps) else None


def _counts_steps(times: np.ndarray, gap: float | None, spec: Spec) -> bool:
    if (times != np.floor(times)).any():
        return False
    if gap is None or gap == 1:
        return True
    fits_a_scene = np.ptp(times) < spec.steps
    if gap > _SPARSEST_STEPS and not fits_a_scene:
        return False
    warnings.warn(
        f"the clock in timestep is taken to count steps of {spec.step_s:g} s, though it usually moves by {gap:g}",
        stacklevel=2,
    )
    return True


def _unit(gap: float | None, spec: Spec, units: list[str]) -> str:
    """The one in which the usual gap is a step."""
    for unit in units:
        if gap is None or abs(gap / (spec.step_s * TICKS_A_SECOND[unit]) - 1) <= _RATE_TOLERANCE:
            return unit
    raise UserError(
        f"the clock in timestep usually moves by {gap:g}. That is not one step of {spec}, in steps or in "
        f"{', '.join(units)}. {_WAY_OUT}"
    )
