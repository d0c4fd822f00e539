"""The few other targets that each one may meet, and keeping their paths apart."""

from typing import NamedTuple

import torch
from torch import Tensor

from models.routecast.network import Inputs
from models.rows import rows_of
from models.select import cheapest
from utils.geometry import length

_ROUNDS = 8
_MARGIN = 1.2  # paths are pushed towards so many times the clearance, which a few rounds then exceed
_SWERVE_S = 0.8  # the standard deviation, in time, of a push
_FAST_PASSING = 0.3  # clearances a step
_UNDECIDED = 0.05  # of the clearance: nearer than this, the push fades, because its direction is a matter of rounding
_PARTING_M_S = 1.0  # two that are too close now need to part no faster than this


class Partners(NamedTuple):
    row: Tensor  # [targets, partners]: each one's row among the targets
    is_real: Tensor  # [targets, partners]
    turn: Tensor  # [targets, partners, 2, 2] and
    offset: Tensor  # [targets, partners, 2]: `xy @ turn + offset` goes from its frame to the target's

    def turned(self, vectors: Tensor) -> Tensor:
        """From each target's own, [targets, worlds, n, 2], to its partners', [targets, partners, worlds, n, 2]."""
        theirs = rows_of(vectors, self.row)
        return (theirs.flatten(2, 3) @ self.turn).view_as(theirs)

    def placed(self, points: Tensor) -> Tensor:
        """Likewise, for points."""
        return self.turned(points) + self.offset[:, :, None, None]


def choose_partners(path: Tensor, inputs: Inputs, count: int) -> Partners:
    """Those whose expected paths, [targets, waypoints, 2], come closest."""
    frames, rows = inputs.frames, inputs.rows
    scene, agent = inputs.targets.unbind(1)
    in_scene = path @ frames.frame.mT + frames.anchor[:, None]
    in_scene = torch.cat([frames.anchor[:, None], in_scene], 1)
    others = rows[scene]  # [targets, agents]
    closest_m = length(rows_of(in_scene, others.clamp_min(0)) - in_scene[:, None]).amin(2)
    is_other = (others >= 0) & (torch.arange(rows.shape[1], device=rows.device) != agent[:, None])
    chosen = cheapest(closest_m, is_other, count)
    row = others.gather(1, chosen.item).clamp_min(0)
    turn = rows_of(frames.frame, row).mT @ frames.frame[:, None]
    offset = (rows_of(frames.anchor, row) - frames.anchor[:, None]) @ frames.frame
    return Partners(row, chosen.real, turn, offset)


def keep_apart(xy: Tensor, partners: Partners, clearance_m: float, step_s: float) -> Tensor:
    """Wherever two paths of a world come too close, make both swerve. xy: [targets, worlds, steps, 2]."""
    time_s = step_s * (torch.arange(xy.shape[2], device=xy.device) + 1)
    bell = (-((time_s[:, None] - time_s) / _SWERVE_S).square().clamp(max=60) / 2).exp()
    swerve = bell * (time_s[:, None] / time_s).clamp(max=1)  # [steps moved, steps pushed]; it starts from zero

    allowed_m = length(partners.offset)[..., None] + _PARTING_M_S * time_s  # [targets, partners, steps]
    wanted_m = allowed_m.clamp(max=_MARGIN * clearance_m) * partners.is_real[..., None]
    for _ in range(_ROUNDS):
        away = xy[:, None] - partners.placed(xy)  # [targets, partners, worlds, steps, 2]
        overlap_m = (wanted_m[:, :, None] - length(away)).relu()
        # Each of the two makes up half of the worst overlap, which is shared out over the steps that overlap.
        share = overlap_m / (overlap_m.sum(3, keepdim=True) + 1e-6)
        push_m = share * overlap_m.amax(3, keepdim=True) / 2
        push = _way_out(away, clearance_m) * push_m[..., None]
        xy = xy + swerve @ push.sum(1)
    return xy


def _way_out(away: Tensor, clearance_m: float) -> Tensor:
    """Straight away from the other, or sideways if the two are passing, since braking would only delay the meeting."""
    passing = away - torch.cat([away[..., :1, :], away[..., :-1, :]], -2)  # their relative motion in one step
    fast_m = _FAST_PASSING * clearance_m
    along = (away * passing).sum(-1) / (passing.square().sum(-1) + fast_m**2)
    sideways = away - along[..., None] * passing
    return sideways / (length(sideways) + _UNDECIDED * clearance_m)[..., None]
