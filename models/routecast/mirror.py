"""Targets with left and right exchanged, which doubles the training data and gives a second opinion in a forecast.

The network is told which views are mirrored, so that it can still learn on which side of the road people drive.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from data.vocabulary import OTHER_SIDE
from models.routecast.mixture import Mixture
from models.routecast.view import View
from utils.geometry import stack_last


def randomly_mirrored(view: View) -> View:
    """For training: about half of the targets are mirrored."""
    return _mirrored(view, torch.rand_like(view.lost_s) < 0.5)


def with_mirror_image(view: View) -> View:
    """For a forecast. Twice the rows: the targets as they are, and then mirrored."""
    return _joined(view, _mirrored(view, ~view.is_mirrored))


def with_flipped(xy: Tensor) -> Tensor:
    """Likewise for points alone: [targets, ..., 2] -> [2 x targets, ..., 2]."""
    x, y = xy.unbind(-1)
    return stack_last([torch.cat([x, x]), torch.cat([y, -y])])


def mirrored_back(mixture: Mixture, is_mirrored: Tensor) -> Mixture:
    """is_mirrored: [targets]."""
    signs = _signs(is_mirrored)
    return mixture._replace(mean=_flip(mixture.mean, signs), course=_flip(mixture.course, signs))


def pooled(both: Mixture) -> Mixture:
    """From the two rows a target of `with_mirror_image` to one, with twice the components."""
    halves = (values.unflatten(0, (2, -1)).unbind(0) for values in both)
    mixture = Mixture._make(torch.cat(pair, 1) for pair in halves)
    return mixture._replace(log_weight=mixture.log_weight.log_softmax(1))


def _mirrored(view: View, is_mirrored: Tensor) -> View:
    """is_mirrored: [targets]. The view must be as it was built, with no target mirrored."""
    others, routes, signs = view.neighbours, view.routes, _signs(is_mirrored)
    return view._replace(
        past=_flip(view.past, signs),
        velocity=_flip(view.velocity, signs),
        is_mirrored=is_mirrored,
        neighbours=others._replace(
            xy=_flip(others.xy, signs),
            velocity=_flip(others.velocity, signs),
            overall=_flip(others.overall, signs),
            facing=_flip(others.facing, signs),
        ),
        routes=routes._replace(
            xy=_flip(routes.xy, signs),
            course=_flip(routes.course, signs),
            flags=_exchanged(routes.flags, is_mirrored),
            start_flags=_exchanged(routes.start_flags, is_mirrored),
        ),
    )


def _exchanged(flags: Tensor, is_mirrored: Tensor) -> Tensor:
    """Left for right, in the mirrored targets. flags: [targets, ..., all flags or the first few]."""
    planes = flags.unbind(-1)
    other_side = [planes[flag] for flag in OTHER_SIDE[: len(planes)]]
    plain, image = torch.stack([*planes, *other_side]).chunk(2)
    is_mirrored = is_mirrored.view(-1, *[1] * (flags.ndim - 2))
    return plain.lerp(image, is_mirrored.float()).movedim(0, -1)


def _signs(is_mirrored: Tensor) -> Tensor:
    """[targets] -> [targets, 2]: what x and y are multiplied by."""
    return F.pad(1 - 2.0 * is_mirrored[None], (0, 0, 1, 0), value=1.0).T


def _flip(xy: Tensor, signs: Tensor) -> Tensor:
    """xy: [targets, ..., 2]."""
    axes_between = [1] * (xy.ndim - 2)
    return xy * signs.view(-1, *axes_between, 2)


def _joined(plain: Any, image: Any) -> Any:
    """Two views as one, tensor by tensor. A view holds tensors, records of them, and None."""
    if isinstance(plain, Tensor):
        return torch.cat([plain, image])
    if plain is None:
        return None
    return type(plain)(*(_joined(*pair) for pair in zip(plain, image, strict=True)))
