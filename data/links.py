"""Links between lane pieces, for a map that came without any."""

import numpy as np

from data.scene import Lanes

GAP_M = 0.5  # a piece follows another if it begins so close to the other's end, and does not turn back
_MOST_STARTS = 16  # that are tried in one column of three grid cells, which keeps the cost linear


def links_of(lanes: Lanes) -> np.ndarray:
    """The lanes' own links, if they have any; else those that their positions imply."""
    return lanes.links if len(lanes.links) or len(lanes.xy) < 2 else links_by_position(lanes.xy)


def links_by_position(xy: np.ndarray) -> np.ndarray:
    """[pieces, points, 2] -> [links, 2]: a piece, and one that follows it."""
    points = xy[..., 0] + 1j * xy[..., 1].astype(np.float64)
    start, end = points[:, 0], points[:, -1]

    # Put the starts in a grid. Complex numbers sort by x and then by y, so a column of cells is one run.
    order = np.argsort(_cell(start), kind="stable")
    sorted_cells = _cell(start)[order]
    found = []
    for column in (-1, 0, 1):
        first = np.searchsorted(sorted_cells, _cell(end) + column - 1j)
        stop = np.searchsorted(sorted_cells, _cell(end) + column + 1j, "right")
        before, place = np.nonzero(np.arange(_MOST_STARTS) < (stop - first)[:, None])
        found.append(np.stack([before, order[first[before] + place]], 1))

    pairs = np.concatenate(found)
    before, after = pairs.T
    turn = (points[after, 1] - start[after]) * (end[before] - points[before, -2]).conj()
    follows = (np.abs(start[after] - end[before]) < GAP_M) & (turn.real > 0) & (before != after)
    return pairs[follows].astype(np.int32)


def _cell(point: np.ndarray) -> np.ndarray:
    return np.floor(point.real / GAP_M) + 1j * np.floor(point.imag / GAP_M)
