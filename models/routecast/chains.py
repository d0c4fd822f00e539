"""Routes as chains of lane pieces, and the points at given distances along them.

A CPU mostly runs loops/chains.py instead. Change the two together.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from data.vocabulary import PIECE_POINTS
from models.routecast.lane_graph import NO_PIECE, LaneGraph
from models.rows import rows_of

SEGMENTS = PIECE_POINTS - 1
IMPOSSIBLE = 1e6  # a route that costs so much, or more, does not exist
SHORTEST_PIECE_M = 1e-3


class Chains(NamedTuple):
    """Each target's routes, the cheapest first."""

    pieces: Tensor  # [targets, routes, chain], rows of the graph. NO_PIECE fills up either end
    start_m: Tensor  # [targets, routes]: how far along its chain the target is
    cost: Tensor  # [targets, routes]

    @property
    def is_real(self) -> Tensor:
        return self.cost < IMPOSSIBLE

    def take(self, route: Tensor, cost: Tensor) -> "Chains":
        """These routes at this cost. Both are [targets, kept routes]."""
        pieces = self.pieces.gather(1, route[..., None].expand(-1, -1, self.pieces.shape[2]))
        return Chains(pieces, self.start_m.gather(1, route), cost)

    def cheapest(self, count: int) -> "Chains":
        cost, route = self.cost.topk(count, largest=False)
        return self.take(route, cost)


class Points(NamedTuple):
    xy: Tensor  # [targets, routes, points, 2]
    piece: Tensor  # [targets, routes, points]: the one that holds each point, or else the first or the last
    along_m: Tensor  # [targets, routes, points], from the chain's beginning
    chain_m: Tensor  # [targets, routes, 1]: the length of the chain

    def pieces_within_chain(self) -> Tensor:
        """NO_PIECE for the points past either end."""
        return self.piece.masked_fill((self.along_m < 0) | (self.along_m > self.chain_m), NO_PIECE)


def points_along(graph: LaneGraph, chains: Chains, ahead_m: Tensor) -> Points:
    """ahead_m: [targets, points], from each target. Past either end of its chain a route goes straight on."""
    lengths_m = rows_of(graph.length_m, chains.pieces)  # [targets, routes, chain]
    ends_m = lengths_m.cumsum(2)
    along_m = chains.start_m[..., None] + ahead_m[:, None]

    # Find the piece that holds each point, or else the first or the last one.
    pieces_so_far = (chains.pieces != NO_PIECE).cumsum(2)
    first = (pieces_so_far == 0).sum(2, keepdim=True)
    last = pieces_so_far.argmax(2, keepdim=True)  # which takes the first of equal values
    passed = (along_m[:, :, None] > ends_m[..., None]).sum(2, dtype=torch.int32)
    link = passed.maximum(first).minimum(last)
    piece = chains.pieces.gather(2, link)

    # A piece's points are evenly spaced, so the share of its length leads straight to the segment.
    piece_m = lengths_m.clamp_min(SHORTEST_PIECE_M).gather(2, link)
    place = SEGMENTS * (1 + (along_m - ends_m.gather(2, link)) / piece_m)
    segment = place.clamp(0, SEGMENTS - 1).long()
    point = segment.add(piece, alpha=PIECE_POINTS)
    every_point = graph.xy.flatten(0, 1)
    before, after = rows_of(every_point[:-1], point), rows_of(every_point[1:], point)
    xy = torch.addcmul(before, after - before, (place - segment)[..., None])
    return Points(xy, piece, along_m, ends_m[..., -1:])
