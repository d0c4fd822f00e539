"""Targets that travel together, such as two friends on foot, lean the same way in each world."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.layers import mlp
from models.routecast.mixture import ABSENT_LOGIT
from models.routecast.partners import Partners
from models.routecast.settings import JointSettings
from models.routecast.worlds import Outlook
from models.rows import rows_of
from utils.geometry import length

_PAIR_CHANNELS = 6
_HIDDEN_WIDTH = 32
_SIDE_BY_SIDE = 5.0  # in the model's unit

# The logit that two keep company starts from a rule, which the network learns to correct.
_CLOSEST_LOGIT = 6.0
_LOGIT_SLOPE = 3.0  # by which it falls with their distance, and with the difference between their expected paths


class Together(NamedTuple):
    codes: Tensor  # [targets, worlds, 4], as from `world_codes`
    shares: Tensor  # [targets, 2]: its own part of its scene's spread, and that of its whole company


class Company(nn.Module):
    """A target takes over the codes of an earlier one that it keeps company with."""

    def __init__(self, settings: JointSettings) -> None:
        super().__init__()
        self.unit_m = settings.unit_m
        self.correction = mlp(_PAIR_CHANNELS, _HIDDEN_WIDTH, 1)

    def forward(self, codes: Tensor, share: Tensor, outlook: Outlook, partners: Partners) -> Together:
        """codes: [targets, worlds, 4]; share: [targets], each one's part of its scene's spread."""
        logit = torch.where(partners.is_real, self._logit(outlook, partners), ABSENT_LOGIT)  # [targets, partners]
        company_share = share + (logit.sigmoid() * rows_of(share, partners.row)).sum(1)

        # Each target follows itself, at a logit of 0, or an earlier partner.
        is_earlier = partners.row < torch.arange(share.shape[0], device=share.device)[:, None]
        follows = F.pad(torch.where(is_earlier, logit, ABSENT_LOGIT), (1, 0)).softmax(1)  # [targets, 1 + partners]
        own, of_scene = codes.split(2, 2)
        theirs = partners.turned(own[:, :, None])[:, :, :, 0]  # [targets, partners, worlds, 2]
        followed = (follows[:, :, None, None] * torch.cat([own[:, None], theirs], 1)).sum(1)
        return Together(torch.cat([followed, of_scene], 2), torch.stack([share, company_share], 1))

    def _logit(self, outlook: Outlook, partners: Partners) -> Tensor:
        """[targets, partners]."""
        travel = outlook.path[:, -1]  # [targets, 2]
        their_travel = partners.turned(travel[:, None, None])[:, :, 0, 0]
        spread_m = outlook.spread_m[:, None]
        parting = length(their_travel - travel[:, None]) / spread_m
        offset = partners.offset / (_SIDE_BY_SIDE * self.unit_m)
        apart = torch.stack([length(offset), parting], -1).square().log1p()
        features = [
            *apart.unbind(-1),
            *offset.abs().log1p().unbind(-1),
            (rows_of(outlook.spread_m, partners.row) / spread_m).log().abs(),
            (length(travel)[:, None] / spread_m).log1p().expand_as(parting),
        ]
        correction = self.correction(torch.stack(features, -1))[..., 0]
        return _CLOSEST_LOGIT + _LOGIT_SLOPE * (correction - apart.sum(-1))
