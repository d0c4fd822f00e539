"""Chains of lane pieces as evenly spaced polylines, in each target's frame.

A CPU mostly runs loops/polylines.py instead. Change the two together.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from models.routecast.chains import Chains, points_along
from models.routecast.lane_graph import NO_PIECE, LaneGraph
from utils.geometry import unit


class Polylines(NamedTuple):
    """Of the free route, and then of those along the lanes. An absent route is a copy of the free one."""

    xy: Tensor  # [targets, routes, POINTS, 2]
    course: Tensor  # [targets, routes, POINTS, 2]
    pieces: Tensor  # [targets, routes, POINTS]: the row of the lane graph that holds each point, or NO_PIECE


def polylines_of(
    graph: LaneGraph, chains: Chains, ahead_m: Tensor, free_xy: Tensor, now: Tensor, to_view: Tensor
) -> Polylines:
    """ahead_m: [targets, POINTS]; free_xy: [targets, 1, POINTS, 2]. `(xy - now) @ to_view` is in a target's frame."""
    is_real = chains.is_real[..., None]
    points = points_along(graph, chains, ahead_m)
    local = ((points.xy.flatten(1, 2) - now[:, None]) @ to_view).view_as(points.xy)
    xy = torch.cat([free_xy, torch.where(is_real[..., None], local, free_xy)], 1)
    pieces = F.pad(points.pieces_within_chain() * is_real, (0, 0, 1, 0), value=NO_PIECE)
    return Polylines(*smoothed(xy), pieces)


def smoothed(xy: Tensor) -> tuple[Tensor, Tensor]:
    """A polyline with its corners rounded, and its direction at each point. All are [..., points, 2]."""
    inner = (xy[..., :-2, :].add(xy[..., 1:-1, :], alpha=2) + xy[..., 2:, :]) / 4
    xy = torch.cat([xy[..., :1, :], inner, xy[..., -1:, :]], -2)
    course = unit(xy[..., 2:, :] - xy[..., :-2, :])
    return xy, torch.cat([course[..., :1, :], course, course[..., -1:, :]], -2)
