"""Where the present lies in an Argoverse 2 scenario: at step 49, unless the file has been trimmed or extended."""

import warnings

import numpy as np
import pyarrow as pa

from data.readers.reading import numbers, truths
from data.spec import AV2
from utils.errors import UserError

_PRESENT = AV2.obs_len - 1


def first_step(table: pa.Table, timestamps: int) -> int:
    """The file's step that is a scene's step 0, so that the last observed step is the present."""
    if "observed" not in table.column_names:
        if timestamps not in (AV2.obs_len, AV2.steps):
            raise UserError(f"it has {timestamps} timestamps, and no column observed to say which is the present")
        return 0
    step = numbers(table, "timestep")
    observed = truths(table, "observed")
    if not observed.any():
        raise UserError("no row is marked as observed, so the scenario has no present")
    present = step[observed].max()
    if present == _PRESENT or not np.isfinite(present):  # a step that is no number is named later, with its row
        return 0
    unobserved = step[~observed & (step <= present)]
    if len(unobserved):
        raise UserError(f"step {present:g} is marked as observed, and step {unobserved.min():g} is not: which is now?")
    return int(present) - _PRESENT


def from_step(table: pa.Table, first: int, scene_id: str) -> pa.Table:
    """The rows that a scene has room for, with their steps counted from `first`."""
    if first == 0:
        return table
    step = numbers(table, "timestep") - first
    outside = (step < 0) | (step >= AV2.steps)
    if outside.any():
        warnings.warn(f"scenario {scene_id}: {outside.sum()} rows lie outside {AV2}, and are left out", stacklevel=2)
    table = table.set_column(table.column_names.index("timestep"), "timestep", pa.array(step))
    return table.filter(pa.array(~outside))


def times_from_step(times_ns: np.ndarray, first: int) -> np.ndarray:
    """[the file's steps] -> [a scene's steps] in seconds, with NaN where the file has none."""
    step = first + np.arange(AV2.steps)
    known = (step >= 0) & (step < len(times_ns))
    times_s = np.full(AV2.steps, np.nan)
    times_s[known] = times_ns[step[known]] / 1e9
    return times_s
