"""Targets with left and right exchanged, which doubles the training data and gives a second opinion in a forecast.

The network is told which views are mirrored, so that it can still learn on which side of the road people drive.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from data.vocabulary import OTHER_SIDE
from models.routecast.mixture import Mixture
from models.routecast.view import View
from models.rows import rows_of
from utils.geometry import stack_last


def randomly_mirrored(view: View) -> View:
    """For training: about half of the targets are mirrored."""
    is_mirrored = torch.rand_like(view.lost_s) < 0.5
    targets = is_mirrored.shape[0]
    rows = torch.arange(targets, device=is_mirrored.device) + targets * is_mirrored

    def one_or_other(plain: Tensor, image: Tensor) -> Tensor:
        return plain if image is plain else rows_of(torch.cat([plain, image]), rows)

    return _merged(view, _image(view), one_or_other)


def with_mirror_image(view: View) -> View:
    """For a forecast. Twice the rows: the targets as they are, and then mirrored."""
    return _merged(view, _image(view), lambda plain, image: torch.cat([plain, image]))


def with_flipped(xy: Tensor) -> Tensor:
    """Likewise for points alone: [targets, ..., 2] -> [2 x targets, ..., 2]."""
    x, y = xy.unbind(-1)
    return stack_last([torch.cat([x, x]), torch.cat([y, -y])])


def mirrored_back(mixture: Mixture, is_mirrored: Tensor) -> Mixture:
    """is_mirrored: [targets]."""
    sign = torch.where(is_mirrored, -1.0, 1.0)[:, None, None]
    return mixture._replace(mean=_flip(mixture.mean, sign), course=_flip(mixture.course, sign))


def pooled(both: Mixture) -> Mixture:
    """From the two rows a target of `with_mirror_image` to one, with twice the components."""
    halves = (values.unflatten(0, (2, -1)).unbind(0) for values in both)
    mixture = Mixture._make(torch.cat(pair, 1) for pair in halves)
    return mixture._replace(log_weight=mixture.log_weight.log_softmax(1))


def _image(view: View) -> View:
    """Every target mirrored."""
    others, routes = view.neighbours, view.routes
    flags = routes.flags.unbind(-1)
    return view._replace(
        past=_flip(view.past),
        velocity=_flip(view.velocity),
        is_mirrored=~view.is_mirrored,
        neighbours=others._replace(
            xy=_flip(others.xy),
            velocity=_flip(others.velocity),
            overall=_flip(others.overall),
            facing=_flip(others.facing),
        ),
        routes=routes._replace(
            xy=_flip(routes.xy),
            course=_flip(routes.course),
            flags=stack_last([flags[flag] for flag in OTHER_SIDE]),
        ),
    )


def _flip(xy: Tensor, sign: Tensor | float = -1.0) -> Tensor:
    """[..., 2], with each y times `sign`."""
    x, y = xy.unbind(-1)
    return stack_last([x, sign * y])


def _merged(plain: Any, image: Any, merge: Callable[[Tensor, Tensor], Tensor]) -> Any:
    """Two views as one, tensor by tensor. A view holds tensors, records of them, and None."""
    if isinstance(plain, Tensor):
        return merge(plain, image)
    if plain is None:
        return None
    return type(plain)(*(_merged(*pair, merge) for pair in zip(plain, image, strict=True)))
