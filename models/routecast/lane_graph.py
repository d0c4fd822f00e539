"""The lanes of a whole batch as one graph, in tables that a search can step through.

A CPU mostly runs loops/lane_graph.py instead. Change the two together.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from data.vocabulary import PIECE_POINTS
from models.rows import rows_of
from utils.geometry import length, unit

NO_PIECE = 0  # the graph's first row is empty, and leads only to itself
MOST_SUCCESSORS = 4
MOST_PREDECESSORS = 3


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
    course: Tensor  # [rows, 2]: its direction from end to end
    end_course: Tensor  # [rows, 2]: its direction where it ends
    successors: Tensor  # [rows, 4], filled up with NO_PIECE
    predecessors: Tensor  # [rows, 3]
    signal: Tensor | None = None  # [rows]

    @property
    def geometry_and_links(self) -> list[Tensor]:
        return [self.xy, self.length_m, self.course, self.end_course, self.successors, self.predecessors]


def graph_row(scene: Tensor, piece: Tensor, is_real: Tensor, lanes: Lanes) -> Tensor:
    return (piece + (1 + scene * lanes.xy.shape[1])) * is_real  # or NO_PIECE, which is 0


def build_graph(lanes: Lanes) -> LaneGraph:
    xy = as_rows(lanes.xy)
    scene = torch.arange(lanes.links.shape[0], device=xy.device)[:, None, None]
    links = graph_row(scene, lanes.links, lanes.links >= 0, lanes).flatten(0, 1)  # [links, 2]
    successors, predecessors = _link_tables(links, xy.shape[0])
    first_and_last_but_one = xy[:, :: PIECE_POINTS - 2]
    course, end_course = unit(xy[:, -1:] - first_and_last_but_one).unbind(1)
    return LaneGraph(
        xy=xy,
        flags=as_rows(lanes.flags),
        length_m=length(xy[:, 1:] - xy[:, :-1]).sum(1),
        course=course,
        end_course=end_course,
        successors=successors,
        predecessors=predecessors[:, :MOST_PREDECESSORS],
        signal=None if lanes.signal is None else as_rows(lanes.signal),
    )


def as_rows(values: Tensor) -> Tensor:
    """[scenes, items, ...] -> [1 + scenes x items, ...], after a row of zeros."""
    return torch.cat([values.new_zeros(1, *values.shape[2:]), values.flatten(0, 1)])


def _link_tables(links: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Where each row's links lead, forwards and backwards: each [rows, 4].

    Each column takes the highest destination that is not yet taken. The backward table's rows follow the forward one's.
    """
    before, after = links.unbind(1)
    source, destination = torch.cat([before, after + rows]), torch.cat([after, before])
    no_links = destination.new_full((2 * rows,), NO_PIECE)
    columns = [no_links.scatter_reduce(0, source, destination, "amax")]
    while len(columns) < MOST_SUCCESSORS:
        destination = destination.masked_fill(destination == rows_of(columns[-1], source), NO_PIECE)
        columns.append(no_links.scatter_reduce(0, source, destination, "amax"))
    table = torch.stack(columns, 1)
    return table[:rows], table[rows:]
