"""The lanes of a whole batch as one graph, in tables that a search can step through."""

from typing import NamedTuple

import torch
from torch import Tensor

from utils.geometry import length, unit

NO_PIECE = 0  # the graph's first row is empty, and leads only to itself
_MOST_SUCCESSORS = 4
_MOST_PREDECESSORS = 3


class Lanes(NamedTuple):
    """As in a `Batch`."""

    xy: Tensor  # [scenes, pieces, 11, 2]
    flags: Tensor  # [scenes, pieces, Flag]
    valid: Tensor  # [scenes, pieces]
    links: Tensor  # [scenes, links, 2]; -1 is padding
    signal: Tensor | None = None  # [scenes, pieces] of Signal


class LaneGraph(NamedTuple):
    """One row a piece, scene after scene."""

    xy: Tensor  # [rows, 11, 2]
    flags: Tensor  # [rows, Flag]
    length_m: Tensor  # [rows]
    end_course: Tensor  # [rows, 2]: its direction where it ends
    successors: Tensor  # [rows, 4], filled up with NO_PIECE
    predecessors: Tensor  # [rows, 3]
    signal: Tensor | None = None  # [rows]


def graph_row(scene: Tensor, piece: Tensor, is_real: Tensor, lanes: Lanes) -> Tensor:
    return torch.where(is_real, 1 + scene * lanes.xy.shape[1] + piece, NO_PIECE)


def build_graph(lanes: Lanes) -> LaneGraph:
    xy = _as_rows(lanes.xy)
    scene = torch.arange(lanes.links.shape[0], device=xy.device)[:, None, None]
    before, after = _as_rows(graph_row(scene, lanes.links, lanes.links >= 0, lanes)).unbind(1)  # each [links]
    return LaneGraph(
        xy=xy,
        flags=_as_rows(lanes.flags),
        length_m=length(xy[:, 1:] - xy[:, :-1]).sum(1),
        end_course=unit(xy[:, -1] - xy[:, -2]),
        successors=_link_table(before, after, xy.shape[0], _MOST_SUCCESSORS),
        predecessors=_link_table(after, before, xy.shape[0], _MOST_PREDECESSORS),
        signal=None if lanes.signal is None else _as_rows(lanes.signal),
    )


def _as_rows(values: Tensor) -> Tensor:
    """[scenes, items, ...] -> [1 + scenes x items, ...], after a row of zeros."""
    return torch.cat([values.new_zeros(1, *values.shape[2:]), values.flatten(0, 1)])


def _link_table(source: Tensor, destination: Tensor, rows: int, width: int) -> Tensor:
    """Where each row's links lead: [rows, width]. Each column takes the highest destination that is not yet taken."""
    columns = []
    for _ in range(width):
        highest = destination.new_full((rows,), NO_PIECE).scatter_reduce(0, source, destination, "amax")
        destination = torch.where(destination == highest[source], NO_PIECE, destination)
        columns.append(highest)
    return torch.stack(columns, 1)
