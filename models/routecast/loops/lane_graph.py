"""The lanes of a whole batch as one graph."""

from typing import NamedTuple

import numpy as np
import torch

from models.routecast.lane_graph import MOST_PREDECESSORS, MOST_SUCCESSORS, NO_PIECE, LaneGraph, Lanes, as_rows
from models.routecast.loops.compiler import compiled, on_tensors
from models.routecast.loops.maths import as_points, length, unit


class Graph(NamedTuple):
    """The geometry and the links of a `LaneGraph`, one row a piece."""

    xy: np.ndarray  # [rows, 11] of points
    length_m: np.ndarray  # [rows]
    course: np.ndarray  # [rows] of points
    end_course: np.ndarray  # [rows] of points
    successors: np.ndarray  # [rows, 4], filled up with NO_PIECE
    predecessors: np.ndarray  # [rows, 3]


def graph_of(*arrays: np.ndarray) -> Graph:
    """From the arrays of `LaneGraph.geometry_and_links`."""
    xy, length_m, course, end_course, successors, predecessors = arrays
    return Graph(as_points(xy), length_m, as_points(course), as_points(end_course), successors, predecessors)


def graph_in_loops(lanes: Lanes) -> LaneGraph:
    xy = as_rows(lanes.xy)
    rows = xy.shape[0]
    graph = LaneGraph(
        xy=xy,
        flags=as_rows(lanes.flags),
        length_m=xy.new_zeros(rows),
        course=xy.new_empty(rows, 2),
        end_course=xy.new_empty(rows, 2),
        successors=torch.full((rows, MOST_SUCCESSORS), NO_PIECE, device=xy.device),
        predecessors=torch.full((rows, MOST_PREDECESSORS), NO_PIECE, device=xy.device),
        signal=None if lanes.signal is None else as_rows(lanes.signal),
    )
    _, *tables = graph.geometry_and_links
    fill_graph([lanes.links, xy], tables)
    return graph


@on_tensors
def fill_graph(links: np.ndarray, *arrays: np.ndarray) -> None:
    _fill_tables(graph_of(*arrays), links)


@compiled
def _fill_tables(graph: Graph, links: np.ndarray) -> None:
    """links: [scenes, links, 2]; -1 is padding."""
    rows, points = graph.xy.shape
    for row in range(rows):
        xy = graph.xy[row]
        for point in range(1, points):
            graph.length_m[row] += length(xy[point] - xy[point - 1])
        graph.course[row] = unit(xy[-1] - xy[0])
        graph.end_course[row] = unit(xy[-1] - xy[-2])

    pieces_a_scene = (rows - 1) // len(links)
    for scene in range(len(links)):
        first_row = 1 + scene * pieces_a_scene
        for link in range(links.shape[1]):
            before, after = links[scene, link, 0], links[scene, link, 1]
            if before >= 0 and after >= 0:
                _insert(graph.successors[first_row + before], first_row + after)
                _insert(graph.predecessors[first_row + after], first_row + before)


@compiled
def _insert(linked: np.ndarray, row: int) -> None:
    """`linked` keeps the highest rows, in falling order, and each only once."""
    for place in range(len(linked)):
        if linked[place] == row:
            return
        if linked[place] < row:
            linked[place], row = row, linked[place]
