"""Which points lie in any of some polygons. A ray from a point inside one crosses an odd number of its edges."""

import numpy as np


def in_any_polygon(points: np.ndarray, polygons: list[np.ndarray]) -> np.ndarray:
    """points: [points, 2]; each polygon: [corners, 2]. Returns [points]. A point that is not finite is in none."""
    if not polygons:
        return np.zeros(len(points), bool)
    order = points[:, 1].argsort()
    x, y = points[:, 0][order], points[:, 1][order]
    start_x, start_y = np.concatenate(polygons).T  # each [edges]
    end_x, end_y = np.concatenate([part for one in polygons for part in (one[1:], one[:1])]).T
    polygon_of_edge = np.arange(len(polygons)).repeat([len(one) for one in polygons])

    # The rays run along x. As the points are sorted by y, those level with an edge are a run, and most runs are empty.
    low_y: np.ndarray = np.minimum(start_y, end_y)
    high_y: np.ndarray = np.maximum(start_y, end_y)
    first = y.searchsorted(low_y, "right")
    count = y.searchsorted(high_y, "right") - first
    count[np.maximum(start_x, end_x) < x.min(initial=np.inf)] = 0  # no ray starts before such an edge
    edge = np.arange(len(count)).repeat(count)  # [pairs]
    point = np.arange(len(edge)) + (first + count - count.cumsum())[edge]

    # A ray crosses an edge if it starts on the left of one that rises, or on the right of one that falls.
    run, rise = (end_x - start_x)[edge], (end_y - start_y)[edge]
    is_left = run * (y[point] - end_y[edge]) >= rise * (x[point] - end_x[edge])
    crosses = is_left == (rise > 0)

    cell = (len(points) * polygon_of_edge)[edge] + point
    crossings = np.bincount(cell[crosses], minlength=len(polygons) * len(points))
    is_inside = np.empty(len(points), bool)
    is_inside[order] = (crossings & 1).reshape(len(polygons), len(points)).any(0)
    return is_inside & np.isfinite(points[:, 0])
