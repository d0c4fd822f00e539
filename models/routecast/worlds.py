"""From each target's mixture to K worlds, each with one path for every target of a scene.

A world gives each target a code: a point that says which of its futures to lean towards. No weight belongs to one
world, so the same layers make any number of them.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from models.layers import mlp
from models.routecast.mixture import Mixture
from models.routecast.partners import Partners
from models.routecast.settings import JointSettings
from models.rows import rows_of
from utils.geometry import bernstein, length, sunflower

_CODE_RADIUS = 1.5
_CODE_CHANNELS = 4  # the target's own point, and one that the whole scene shares
_STANDING_CHANNELS = 5
_CURVE_ORDER = 3
_MEETING_CHANNELS = 6  # for each of two waypoints
_NEAR = 6.0  # in the model's unit


class Outlook(NamedTuple):
    """A summary of each target's mixture, in its frame."""

    path: Tensor  # [targets, waypoints, 2]: the mean
    spread_m: Tensor  # [targets]: about how far from that it will end
    component_paths: Tensor  # [targets, components, waypoints x 2]
    component_ends: Tensor  # [targets, components, 2]: from the mean's end, in spreads
    log_weight: Tensor  # [targets, components]


def outlook_of(mixture: Mixture) -> Outlook:
    """Without gradients: the mixture is trained by its likelihood alone."""
    mixture = Mixture(*(values.detach() for values in mixture))
    weight = mixture.log_weight.exp()
    path = mixture.mean_path()
    ends = mixture.mean[:, :, -1] - path[:, None, -1]
    spread_m = (weight * length(torch.stack([length(ends), length(mixture.scale[:, :, -1])], -1))).sum(1)
    return Outlook(path, spread_m, mixture.mean.flatten(2), ends / spread_m[:, None, None], mixture.log_weight)


def world_codes(agent: Tensor, worlds: int) -> Tensor:
    """[targets] -> [targets, worlds, 4].

    The codes are points spread evenly over a disc. Each agent takes them in an order of its own, so that the worlds
    combine the agents' futures in many ways.
    """
    world = torch.arange(worlds, device=agent.device)
    points = _CODE_RADIUS * sunflower(worlds, agent.device)
    mixed = (7919 * world + 104729 * (agent[:, None] + 1)) % 1000003  # a hash, by three primes
    order = ((mixed * mixed % 1000003) * worlds + world).argsort(1)
    return torch.cat([rows_of(points, order), points.expand(agent.shape[0], -1, -1)], 2)


class WorldEmbedding(nn.Module):
    """A token for each target in each world."""

    def __init__(self, settings: JointSettings) -> None:
        super().__init__()
        self.unit_m = settings.unit_m
        self.target = nn.Sequential(nn.LayerNorm(settings.d_embed), nn.Linear(settings.d_embed, settings.d_world))
        self.code = nn.Linear(_CODE_CHANNELS + _STANDING_CHANNELS, settings.d_world)
        self.update = mlp(settings.d_world, 2 * settings.d_world, settings.d_world)

    def forward(self, summary: Tensor, codes: Tensor, spread_m: Tensor, shares: Tensor) -> Tensor:
        """summary: [targets, width]; shares: [targets, 2], its own and its company's part of the scene's spread."""
        standing = torch.cat([2 * shares, 2 * (shares + 1e-4).sqrt(), (spread_m[:, None] / self.unit_m).log()], -1)
        code = self.code(torch.cat([codes, standing[:, None].expand(-1, codes.shape[1], -1)], 2))
        tokens = self.target(summary)[:, None] + code
        return (tokens + self.update(tokens)).float()


class WorldHead(nn.Module):
    """A token names a goal. Its path is the mean of the components that end near there, and a small curve more."""

    curve_basis: Tensor

    def __init__(self, settings: JointSettings) -> None:
        super().__init__()
        self.sizes = [2, 1, 2 * _CURVE_ORDER]
        self.norm = nn.LayerNorm(settings.d_world)
        self.output = nn.Linear(settings.d_world, sum(self.sizes))
        with torch.no_grad():
            self.output.weight.mul_(0.2)
            self.output.bias.zero_()
        share = (torch.tensor(settings.waypoint_steps) + 1) / settings.g_pred_len
        basis = bernstein(_CURVE_ORDER, share)[:, 1:].T  # the curve starts at zero
        self.register_buffer("curve_basis", _for_both_axes(basis), persistent=False)

    def forward(self, tokens: Tensor, codes: Tensor, outlook: Outlook) -> Tensor:
        """-> [targets, worlds, waypoints, 2]."""
        with torch.autocast(tokens.device.type, enabled=False):
            goal, log_pull, curve = self.output(self.norm(tokens)).split(self.sizes, 2)
            goal = goal + 0.5 * codes[..., :2]
            distance = length(goal[:, :, None] - outlook.component_ends[:, None])  # [targets, worlds, components]
            choice = (outlook.log_weight[:, None] - log_pull.clamp(max=2).exp() * distance).softmax(2)
            extra = outlook.spread_m[:, None, None] * (curve @ self.curve_basis)
            return (choice @ outlook.component_paths + extra).unflatten(2, (-1, 2))


class Reaction(nn.Module):
    """Each target sees where its partners go in the same world, and how that differs from what was expected."""

    def __init__(self, settings: JointSettings) -> None:
        super().__init__()
        self.unit_m = settings.unit_m
        narrow = max(1, settings.d_world // 2)
        self.norm = nn.LayerNorm(settings.d_world)
        self.own = nn.Linear(settings.d_world, narrow)
        self.theirs = nn.Linear(settings.d_world, narrow)
        self.meeting = nn.Linear(2 * _MEETING_CHANNELS, narrow)
        self.update = mlp(settings.d_world + narrow, 2 * settings.d_world, settings.d_world)

    def forward(self, tokens: Tensor, waypoints: Tensor, outlook: Outlook, partners: Partners) -> Tensor:
        normed = self.norm(tokens)
        with torch.autocast(tokens.device.type, enabled=False):
            meeting = self._meeting(waypoints, outlook, partners)  # [targets, partners, worlds, channels]
        messages = self.meeting(meeting) + rows_of(self.theirs(normed), partners.row) + self.own(normed)[:, None]
        heard = (messages.relu() * partners.is_real[:, :, None, None]).sum(1) / partners.row.shape[1] ** 0.5
        return tokens + self.update(torch.cat([normed, heard], 2))

    def _meeting(self, waypoints: Tensor, outlook: Outlook, partners: Partners) -> Tensor:
        """Half way and at the end: the gap to each partner, its surprise, and how close it is."""
        middle = (waypoints.shape[2] - 1) // 2
        own = torch.stack([waypoints[:, :, middle], waypoints[:, :, -1]], 2)  # [targets, worlds, 2, 2]
        expected = torch.stack([outlook.path[:, middle], outlook.path[:, -1]], 1)[:, None]
        surprise = partners.turned((own - expected) / outlook.spread_m[:, None, None, None])
        gap = (partners.placed(own) - own[:, None]) / self.unit_m
        distance = length(gap)[..., None]
        parts = [gap / (distance + _NEAR), surprise, 2 / (1 + distance), 2 * _NEAR / (_NEAR + distance)]
        return torch.cat(parts, -1).flatten(3)


def _for_both_axes(basis: Tensor) -> Tensor:
    """[n, waypoints] -> [n x 2, waypoints x 2], which does the same to x and y when they are stored in turns."""
    return torch.einsum("nw,ab->nawb", basis, torch.eye(2)).reshape(2 * len(basis), -1)
