"""The point at a given distance along a chain of lane pieces."""

import numpy as np

from models.routecast.chains import SEGMENTS, SHORTEST_PIECE_M
from models.routecast.lane_graph import NO_PIECE
from models.routecast.loops.compiler import compiled
from models.routecast.loops.lane_graph import Graph


@compiled
def point_along(graph: Graph, chain: np.ndarray, along_m: float) -> tuple[complex, int]:
    """The point, and the piece that holds it. Past either end the route goes straight on, and that is NO_PIECE."""
    piece, end_m = NO_PIECE, 0.0
    for link in range(len(chain)):
        if chain[link] != NO_PIECE:
            piece = chain[link]
            end_m += graph.length_m[piece]
            if along_m <= end_m:
                break

    # A piece's points are evenly spaced, so the share of its length leads straight to the segment.
    place = SEGMENTS * (1 + (along_m - end_m) / max(graph.length_m[piece], SHORTEST_PIECE_M))
    segment = int(min(place, SEGMENTS - 1)) if place > 0 else 0
    before, after = graph.xy[piece, segment], graph.xy[piece, segment + 1]
    point = before + (after - before) * (place - segment)
    is_within = 0 <= along_m <= end_m
    return point, piece if is_within else NO_PIECE
