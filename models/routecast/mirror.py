"""Targets with left and right exchanged, which doubles the training data and gives a second opinion in a forecast.

The network is told which views are mirrored, so that it can still learn on which side of the road people drive.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from data.vocabulary import OTHER_SIDE
from models.routecast.mixture import Mixture
from models.routecast.routes import Routes
from models.routecast.view import Neighbours, View


def randomly_mirrored(view: View) -> View:
    """For training: about half of the targets are mirrored."""
    return _mirrored(view, torch.rand_like(view.lost_s) < 0.5)


def with_mirror_image(view: View) -> View:
    """For a forecast. Twice the rows: the targets as they are, and then mirrored."""
    *own, neighbours, routes = view
    twice = View._make([*_twice(own), Neighbours._make(_twice(neighbours)), Routes._make(_twice(routes))])
    return _mirrored(twice, torch.cat([view.is_mirrored, ~view.is_mirrored]))


def with_flipped(xy: Tensor) -> Tensor:
    """Likewise for points alone: [targets, ..., 2] -> [2 x targets, ..., 2]."""
    return torch.cat([xy, torch.stack([xy[..., 0], -xy[..., 1]], -1)])


def mirrored_back(mixture: Mixture, is_mirrored: Tensor) -> Mixture:
    return mixture._replace(mean=_flip(mixture.mean, is_mirrored), course=_flip(mixture.course, is_mirrored))


def pooled(both: Mixture) -> Mixture:
    """From the two rows a target of `with_mirror_image` to one, with twice the components."""
    halves = (values.unflatten(0, (2, -1)).unbind(0) for values in both)
    mixture = Mixture._make(torch.cat(pair, 1) for pair in halves)
    return mixture._replace(log_weight=mixture.log_weight.log_softmax(1))


def _mirrored(view: View, is_mirrored: Tensor) -> View:
    """is_mirrored: [targets]."""

    def flip(xy: Tensor) -> Tensor:
        return _flip(xy, is_mirrored)

    others, routes = view.neighbours, view.routes
    other_side = torch.stack([routes.flags[..., flag] for flag in OTHER_SIDE], -1)
    chosen = is_mirrored[:, None, None, None].expand_as(other_side).contiguous()  # a broadcast mask is slow on a CPU
    flags = (other_side & chosen) | (routes.flags & ~chosen)
    return view._replace(
        past=flip(view.past),
        velocity=flip(view.velocity),
        is_mirrored=is_mirrored,
        neighbours=others._replace(
            xy=flip(others.xy), velocity=flip(others.velocity), overall=flip(others.overall), facing=flip(others.facing)
        ),
        routes=routes._replace(xy=flip(routes.xy), course=flip(routes.course), flags=flags),
    )


def _flip(xy: Tensor, is_mirrored: Tensor) -> Tensor:
    """[targets, ..., 2], [targets]."""
    sign = torch.where(is_mirrored, -1.0, 1.0).view(-1, *[1] * (xy.ndim - 2))
    return torch.stack([xy[..., 0], sign * xy[..., 1]], -1)


def _twice(record: Iterable[Any]) -> list[Any]:
    return [None if values is None else torch.cat([values, values]) for values in record]
