"""A forecast as it is entered in Waymo's challenge. The metrics judge exactly what a submission would hold."""

from typing import NamedTuple

import numpy as np

from data.spec import Spec, steps_in
from evaluation.forecast import Forecast
from evaluation.worlds import are_worlds, form_worlds

POINT_S = 0.5  # from one point of a submitted path to the next


class Entry(NamedTuple):
    """A group is one target, or the pair of the interactive challenge. Its most confident mode is first."""

    xy: np.ndarray  # [groups, members, modes, points, 2], in the city frame
    confidence: np.ndarray  # [groups, modes]; it need not sum to 1
    is_mode: np.ndarray  # [groups, modes]; False where a group has fewer modes than the others


def point_steps(spec: Spec) -> np.ndarray:
    """The future steps that a submission holds, counted from 0."""
    stride = steps_in(POINT_S, spec.step_s)
    return np.arange(stride - 1, spec.pred_len, stride)


def entry_of(forecast: Forecast, spec: Spec, modes: int) -> Entry:
    xy, confidence = _pair(forecast, spec, modes) if spec.interactive else (forecast.xy[:, None], forecast.prob)
    repeats_the_first = (xy == xy[:, :, :1]).all((1, 3, 4))  # [groups, modes]
    is_mode = (confidence > 0) | ~repeats_the_first  # which is how a prediction file fills up a track's modes

    order = np.argsort(-np.where(is_mode, confidence, -1), axis=1, kind="stable")[:, :modes]
    xy = np.take_along_axis(xy[..., point_steps(spec), :], order[:, None, :, None, None], 2)
    return Entry(
        xy=xy.astype(np.float32).astype(np.float64),  # a submission's precision
        confidence=np.take_along_axis(confidence, order, 1),
        is_mode=np.take_along_axis(is_mode, order, 1),
    )


def _pair(forecast: Forecast, spec: Spec, modes: int) -> tuple[np.ndarray, np.ndarray]:
    """[1, 2, worlds, steps, 2] and [1, worlds]. Confidences are compared across scenes, so joint ones stay as given."""
    if are_worlds(forecast.prob) if forecast.joint is None else forecast.joint:
        return forecast.xy[None], forecast.prob[:1]
    xy, prob = form_worlds(forecast.xy, forecast.prob, modes, False, spec.collision_m)
    return xy[None], prob[None]
