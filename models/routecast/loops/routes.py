"""The change between the plane and a route's own coordinates."""

import numpy as np
from torch import Tensor

from models.routecast.loops.compiler import compiled, on_tensors, vectorised
from models.routecast.loops.maths import along_and_left, as_points, between, soft_weight, unit
from models.routecast.routes import POINTS, POINTS_BEHIND, Routes

_ZERO = np.float32(0)


def project_in_loops(routes: Routes, xy: Tensor) -> tuple[Tensor, Tensor]:
    """Points, [targets, n, 2], in each route's coordinates, and its direction there: both [targets, routes, n, 2]."""
    shape = (*routes.is_real.shape, xy.shape[1], 2)
    place, course = xy.new_empty(shape), xy.new_empty(shape)
    fill_projections([routes.xy.mT, routes.course.mT, routes.spacing, routes.is_real, xy], [place, course])
    return place, course


@on_tensors
def fill_projections(*arrays: np.ndarray) -> None:
    lines, line_courses, spacing, is_real, xy, place, course = arrays
    _project_all((lines, line_courses, spacing, is_real), as_points(xy), as_points(place), as_points(course))


@compiled
def _project_all(routes: tuple[np.ndarray, ...], xy: np.ndarray, place: np.ndarray, course: np.ndarray) -> None:
    """Fills the last two, which are [targets, routes, n]."""
    lines, line_courses, spacing, is_real = routes
    for target in range(place.shape[0]):
        for route in range(place.shape[1]):
            if is_real[target, route]:
                line, line_course = lines[target, route], line_courses[target, route]
                _project(line, line_course, spacing[target], xy[target], place[target, route], course[target, route])
                continue
            for number in range(place.shape[2]):  # an absent route is a copy of the free one
                place[target, route, number] = place[target, 0, number]
                course[target, route, number] = course[target, 0, number]


@vectorised
def _project(
    line: np.ndarray, line_course: np.ndarray, spacing: float, xy: np.ndarray, place: np.ndarray, course: np.ndarray
) -> None:
    """Fills the last two. The line and its course are [x and y, POINTS], and the others [n] of points.

    The nearest point of the route is a soft choice, so that a small move never makes the coordinates jump.
    """
    square = np.empty(POINTS, np.float32)  # of the distance, in spacings
    per_square = np.float32(1 / spacing**2)
    for number in range(len(xy)):
        for point in range(POINTS):
            x, y = line[0, point] - xy[number].real, line[1, point] - xy[number].imag
            square[point] = (x * x + y * y) * per_square
        least = square[0]
        for point in range(POINTS):
            least = min(least, square[point])

        # The route's position, course and distance along, each as a mean by closeness.
        x = y = cos = sin = steps = total = _ZERO
        for point in range(POINTS):
            weight = soft_weight(least - square[point])
            x += weight * line[0, point]
            y += weight * line[1, point]
            cos += weight * line_course[0, point]
            sin += weight * line_course[1, point]
            steps += weight * np.float32(np.int32(point - POINTS_BEHIND))
            total += weight

        course[number] = unit(complex(cos / total, sin / total))
        ahead, left = along_and_left(xy[number] - complex(x / total, y / total), course[number])
        place[number] = complex(spacing * steps / total + ahead, left)


def lay_on_in_loops(routes: Routes, along: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
    """The reverse. Coordinates, [targets, routes, n], to points and courses, [targets, routes, n, 2]."""
    xy, course = along.new_empty(*along.shape, 2), along.new_empty(*along.shape, 2)
    fill_points([routes.xy, routes.course, routes.spacing, along, left], [xy, course])
    return xy, course


@on_tensors
def fill_points(*arrays: np.ndarray) -> None:
    lines, line_courses, spacing, along, left, xy, course = arrays
    _lay_all((as_points(lines), as_points(line_courses), spacing), along, left, as_points(xy), as_points(course))


@compiled
def _lay_all(
    routes: tuple[np.ndarray, ...], along: np.ndarray, left: np.ndarray, xy: np.ndarray, course: np.ndarray
) -> None:
    """Fills the last two."""
    lines, line_courses, spacing = routes
    for target in range(xy.shape[0]):
        for route in range(xy.shape[1]):
            line, line_course = lines[target, route], line_courses[target, route]
            for number in range(xy.shape[2]):
                place = along[target, route, number] / spacing[target] + POINTS_BEHIND
                segment = int(min(place, POINTS - 2)) if place > 0 else 0
                share = place - segment  # outside 0 to 1 beyond the route's ends
                foot = between(line[segment], line[segment + 1], share)
                direction = unit(between(line_course[segment], line_course[segment + 1], min(max(share, 0), 1)))
                course[target, route, number] = direction
                xy[target, route, number] = foot + direction * complex(0, left[target, route, number])
