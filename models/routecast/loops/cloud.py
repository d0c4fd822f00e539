"""Where one target's paths end, as a cloud of weighted points."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from models.routecast.cloud import LEAST_LOG_WEIGHT, LEAST_WEIGHT, point_pattern
from models.routecast.loops.compiler import vectorised
from models.routecast.mixture import ABSENT_LOGIT


class Components(NamedTuple):
    """One target's `Mixture`."""

    log_weight: np.ndarray  # [components]
    mean: np.ndarray  # [components, waypoints] of points
    course: np.ndarray  # [components, waypoints] of points
    scale: np.ndarray  # [components, waypoints, along and across]
    correlation: np.ndarray  # [components, along and across]


class Cloud(NamedTuple):
    """Each [points]."""

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray


@cache
def pattern_of(components: int, points: int) -> np.ndarray:
    """[components, along and across, points]."""
    return point_pattern(components, points, torch.device("cpu")).mT.contiguous().numpy()


@vectorised
def is_absent(mixture: Components, component: int) -> bool:
    """One whose weight is NaN is not, so that the fault is passed on."""
    return mixture.log_weight[component] < ABSENT_LOGIT / 2


@vectorised
def cloud_of(mixture: Components, pattern: np.ndarray) -> Cloud:
    """Of all the components, one after another."""
    components, _, points_each = pattern.shape
    shape = (components, points_each)
    x, y, weight = np.empty(shape, np.float32), np.empty(shape, np.float32), np.empty(shape, np.float32)
    for component in range(components):
        end, course = mixture.mean[component, -1], mixture.course[component, -1]
        scale_along, scale_left = mixture.scale[component, -1, 0], mixture.scale[component, -1, 1]
        point_weight = np.exp(max(mixture.log_weight[component], LEAST_LOG_WEIGHT)) / points_each + LEAST_WEIGHT
        for point in range(points_each):
            along, left = scale_along * pattern[component, 0, point], scale_left * pattern[component, 1, point]
            x[component, point] = end.real + (along * course.real - left * course.imag)
            y[component, point] = end.imag + (along * course.imag + left * course.real)
            weight[component, point] = point_weight
    return Cloud(x.ravel(), y.ravel(), weight.ravel())


@vectorised
def real_points(cloud: Cloud, mixture: Components, first: int, stride: int) -> Cloud:
    """Of the points `first::stride`, those that are not of an absent route."""
    x, y, weight = np.empty_like(cloud.x), np.empty_like(cloud.y), np.empty_like(cloud.weight)
    components = len(mixture.log_weight)
    points_each = len(cloud.x) // components
    point, count = first, 0
    for component in range(components):
        is_real = not is_absent(mixture, component)
        while point < (component + 1) * points_each:
            if is_real:
                x[count], y[count], weight[count] = cloud.x[point], cloud.y[point], cloud.weight[point]
                count += 1
            point += stride
    return Cloud(x[:count], y[:count], weight[:count])
