"""The change between the plane and a route's own coordinates."""

import numpy as np
from torch import Tensor

from models.routecast.loops.compiler import compiled, on_tensors, vectorised
from models.routecast.loops.maths import ONE, ZERO, along_and_left, as_points, soft_weight, unit
from models.routecast.routes import POINTS, POINTS_BEHIND, Routes
from utils.geometry import LEAST_DIRECTION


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
        x = y = cos = sin = steps = total = ZERO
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
    place = along / routes.spacing[:, None, None] + POINTS_BEHIND
    laid = along.new_empty(4, *along.shape)  # x, y, cos and sin, each in one piece of memory
    inputs = [values.flatten(0, 1) for values in (routes.xy, routes.course, place, left)]
    fill_points(inputs, [laid])
    return laid[:2].movedim(0, -1), laid[2:].movedim(0, -1)


@on_tensors
def fill_points(*arrays: np.ndarray) -> None:
    lines, courses, place, left, laid = arrays
    _lay_all(lines, courses, place, left, laid.reshape(4, *place.shape))


@vectorised
def _lay_all(lines: np.ndarray, courses: np.ndarray, place: np.ndarray, left: np.ndarray, laid: np.ndarray) -> None:
    """Fills `laid`, [4, routes, n], for the routes of all targets. `place` counts a route's points."""
    for route in range(place.shape[0]):
        line, course = lines[route], courses[route]
        for number in range(place.shape[1]):
            steps = place[route, number]
            segment = int(min(steps, POINTS - 2)) if steps > 0 else 0
            share = steps - np.float32(segment)  # outside 0 to 1 beyond the route's ends
            x, y = _within(line, segment, share)
            cos, sin = _within(course, segment, min(max(share, ZERO), ONE))
            size = max(np.sqrt(cos * cos + sin * sin), np.float32(LEAST_DIRECTION))
            cos, sin = cos / size, sin / size
            laid[0, route, number] = x - left[route, number] * sin
            laid[1, route, number] = y + left[route, number] * cos
            laid[2, route, number] = cos
            laid[3, route, number] = sin


@vectorised
def _within(line: np.ndarray, segment: int, share: np.float32) -> tuple[np.float32, np.float32]:
    """The point at this share of a segment. line: [POINTS, 2]."""
    x, y = line[segment, 0], line[segment, 1]
    return x + share * (line[segment + 1, 0] - x), y + share * (line[segment + 1, 1] - y)
