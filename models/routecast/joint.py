"""Routecast's joint form: K worlds, in each of which every target of a scene has one path.

A world gives each target a code: a point that says which of its futures to lean towards. No weight belongs to one
world, so the same layers make any number of them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data.batch import Batch
from models.base import Forecaster, Tensors, Terms
from models.inputs import cheapest
from models.layers import mlp, rows_of
from models.routecast.encoder import RoutecastInputs
from models.routecast.mixture import ABSENT_LOGIT, Mixture
from models.routecast.network import Outputs, Routecast, RoutecastLoss, path_errors_m, true_waypoints
from models.routecast.settings import JointLossSettings, JointSettings
from utils.geometry import bernstein, length, sunflower


class JointRoutecast(Routecast):
    """Predicts worlds for the batch's targets together, so they depend on which agents are asked for."""

    settings_type = JointSettings
    settings: JointSettings
    joint = True
    compiles_whole = True
    allows_inference_mode = True

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        settings = self.settings
        self.company = GroupCodes(settings)
        self.world_embedding = WorldEmbedding(settings)
        self.reactions = nn.ModuleList(Reaction(settings) for _ in range(settings.n_reactions))
        self.world_head = WorldHead(settings)
        self.world_logit = nn.Sequential(nn.LayerNorm(settings.d_world), nn.Linear(settings.d_world, 1, bias=False))

    def forward(self, inputs: RoutecastInputs) -> Outputs:
        out = super().forward(inputs)
        scene, agent = inputs.targets.unbind(1)

        # What each target may do by itself, whom it may meet, and how much of its scene's uncertainty is its own.
        with torch.autocast(scene.device.type, enabled=False):
            summary = summarise_mixture(out["mixture"])
            partners = choose_partners(summary.path, inputs, self.settings.n_partners)
            in_scene = scene == torch.arange(inputs.rows.shape[0], device=scene.device)[:, None]  # [scenes, targets]
            spread_m = in_scene * summary.spread_m * (inputs.rows[scene, agent] >= 0)
            shares = spread_m / spread_m.sum(1, keepdim=True)
            own_token = self._mean_token(out, inputs)

            # Each world gives each target a code, which those that keep company share.
            codes, standing = self.company(world_codes(agent, self.num_modes), shares.sum(0), summary, partners)

        # A first path for each target in each world. Then the targets see their partners' paths, and answer them.
        tokens = self.world_embedding(own_token, codes, summary.spread_m, standing)  # [targets, worlds, width]
        waypoints = self.world_head(tokens, codes, summary)
        for reaction in self.reactions:
            tokens = reaction(tokens, waypoints, summary, partners)
            waypoints = self.world_head(tokens, codes, summary)

        with torch.autocast(scene.device.type, enabled=False):
            logit = shares @ self.world_logit(tokens)[..., 0]  # [scenes, worlds]
        others = {"partners": partners, "in_scene": in_scene, "is_alone": (inputs.rows >= 0).sum(1) == 1}
        return out | {"worlds": waypoints, "world_logit": logit, **others}

    def post_process(self, out: Outputs) -> Tensors:
        with torch.autocast(self.device.type, enabled=False):
            waypoints, prob = self._worlds(out)
            xy = self.whole_paths(waypoints, out)
            if self.settings.clearance_m:
                xy = keep_apart(xy, out["partners"], self.settings.clearance_m, self.step_s)
        return Forecaster.post_process(self, out | {"xy": xy, "prob": prob})

    def _worlds(self, out: Outputs) -> tuple[Tensor, Tensor]:
        """Return each target's waypoints and probabilities. A focal agent that is alone keeps its own modes."""
        scene, agent = out["index"].unbind(1)
        modes = self.modes_of(Mixture._make(values[out["focal"]] for values in out["mixture"]))  # one row a scene
        takes_modes = out["is_alone"][scene] & (agent == 0)
        waypoints = torch.where(takes_modes[:, None, None, None], modes.waypoints[scene], out["worlds"])
        prob = torch.where(out["is_alone"][:, None], modes.prob, out["world_logit"].softmax(1))
        return waypoints, prob[scene]

    def _mean_token(self, out: Outputs, inputs: RoutecastInputs) -> Tensor:
        """Average each target's route tokens, by the routes' probabilities: [targets, width]."""
        targets, routes = inputs.targets.shape[0], out["tokens"].shape[1]
        weight = out["mixture"].log_weight.detach().exp().view(targets, -1, routes, self.settings.n_components)
        return (weight.sum((1, 3))[:, None] @ out["tokens"][:targets])[:, 0]


class JointLoss(RoutecastLoss):
    """Routecast's loss, plus the scene's error in its best world: the one with the lowest mean final error."""

    settings_type = JointLossSettings
    settings: JointLossSettings

    def terms(self, out: dict[str, Any], data: Batch) -> Terms:
        truth, valid = true_waypoints(out, data)
        mean_m, final_m = path_errors_m(out["worlds"], truth, valid)  # each [targets, worlds]
        is_scored = (out["in_scene"] & valid.any(1)).float()  # [scenes, targets]
        has_truth = is_scored.amax(1)
        scene_mean = is_scored / is_scored.sum(1, keepdim=True).clamp_min(1)

        best = (scene_mean @ final_m).argmin(1)
        error_m = (scene_mean @ (mean_m + final_m)).gather(1, best[:, None])
        surprise = F.cross_entropy(out["world_logit"], best, reduction="none") * has_truth
        return super().terms(out, data) | {
            "world_loss": (self.settings.world_coef * error_m.sum(), has_truth.sum()),
            "cls_loss": (self.settings.cls_coef * surprise.sum(), has_truth.sum()),
        }


# --- From each target's mixture to its path in each world ---


_CODE_RADIUS = 1.5
_CODE_CHANNELS = 4  # the target's own point, and one that the whole scene shares
_STANDING_CHANNELS = 5
_CURVE_ORDER = 3
_MEETING_CHANNELS = 6  # for each of two waypoints
_NEAR = 6.0  # in the model's unit


class MixtureSummary(NamedTuple):
    """A summary of each target's mixture, in its frame."""

    path: Tensor  # [targets, waypoints, 2]: the mean
    spread_m: Tensor  # [targets]: about how far from that it will end
    component_paths: Tensor  # [targets, components, waypoints x 2]
    component_ends: Tensor  # [targets, components, 2]: from the mean's end, in spreads
    log_weight: Tensor  # [targets, components]


def summarise_mixture(mixture: Mixture) -> MixtureSummary:
    """Summarise a mixture, without gradients: it is trained by its likelihood alone."""
    mixture = Mixture(*(values.detach() for values in mixture))
    weight = mixture.log_weight.exp()
    path = mixture.mean_path()
    ends = mixture.mean[:, :, -1] - path[:, None, -1]
    spread_m = (weight * length(torch.stack([length(ends), length(mixture.scale[:, :, -1])], -1))).sum(1)
    return MixtureSummary(path, spread_m, mixture.mean.flatten(2), ends / spread_m[:, None, None], mixture.log_weight)


def world_codes(agent: Tensor, worlds: int) -> Tensor:
    """Give each target a code in each world: [targets] -> [targets, worlds, 4].

    The codes are points spread evenly over a disc. Each agent takes them in an order of its own, so that the worlds
    combine the agents' futures in many ways.
    """
    world = torch.arange(worlds, device=agent.device)
    points = _CODE_RADIUS * sunflower(worlds, agent.device)
    mixed = (7919 * world + 104729 * (agent[:, None] + 1)) % 1000003  # a hash, by three primes
    order = ((mixed * mixed % 1000003) * worlds + world).argsort(1)
    return torch.cat([rows_of(points, order), points.expand(agent.shape[0], -1, -1)], 2)


class WorldEmbedding(nn.Module):
    """Makes a token for each target in each world."""

    def __init__(self, settings: JointSettings) -> None:
        super().__init__()
        self.unit_m = settings.unit_m
        self.target = nn.Sequential(nn.LayerNorm(settings.d_embed), nn.Linear(settings.d_embed, settings.d_world))
        self.code = nn.Linear(_CODE_CHANNELS + _STANDING_CHANNELS, settings.d_world)
        self.update = mlp(settings.d_world, 2 * settings.d_world, settings.d_world)

    def forward(self, own_token: Tensor, codes: Tensor, spread_m: Tensor, shares: Tensor) -> Tensor:
        """Return the tokens, [targets, worlds, width]. `shares` is as in `SharedCodes`."""
        standing = torch.cat([2 * shares, 2 * (shares + 1e-4).sqrt(), (spread_m[:, None] / self.unit_m).log()], -1)
        code = self.code(torch.cat([codes, standing[:, None].expand(-1, codes.shape[1], -1)], 2))
        tokens = self.target(own_token)[:, None] + code
        return (tokens + self.update(tokens)).float()


class WorldHead(nn.Module):
    """Turns a token into a goal. Its path is the mean of the components that end near there, plus a small curve."""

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

    def forward(self, tokens: Tensor, codes: Tensor, summary: MixtureSummary) -> Tensor:
        """Return the paths: [targets, worlds, waypoints, 2]."""
        with torch.autocast(tokens.device.type, enabled=False):
            goal, log_pull, curve = self.output(self.norm(tokens)).split(self.sizes, 2)
            goal = goal + 0.5 * codes[..., :2]
            distance = length(goal[:, :, None] - summary.component_ends[:, None])  # [targets, worlds, components]
            choice = (summary.log_weight[:, None] - log_pull.clamp(max=2).exp() * distance).softmax(2)
            extra = summary.spread_m[:, None, None] * (curve @ self.curve_basis)
            return (choice @ summary.component_paths + extra).unflatten(2, (-1, 2))


class Reaction(nn.Module):
    """Updates each target from where its partners go in the same world, and how that differs from the expected."""

    def __init__(self, settings: JointSettings) -> None:
        super().__init__()
        self.unit_m = settings.unit_m
        narrow = max(1, settings.d_world // 2)
        self.norm = nn.LayerNorm(settings.d_world)
        self.own = nn.Linear(settings.d_world, narrow)
        self.theirs = nn.Linear(settings.d_world, narrow)
        self.meeting = nn.Linear(2 * _MEETING_CHANNELS, narrow)
        self.update = mlp(settings.d_world + narrow, 2 * settings.d_world, settings.d_world)

    def forward(self, tokens: Tensor, waypoints: Tensor, summary: MixtureSummary, partners: Partners) -> Tensor:
        normed = self.norm(tokens)
        with torch.autocast(tokens.device.type, enabled=False):
            meeting = self._meeting(waypoints, summary, partners)  # [targets, partners, worlds, channels]
        messages = self.meeting(meeting) + rows_of(self.theirs(normed), partners.row) + self.own(normed)[:, None]
        message = (messages.relu() * partners.is_real[:, :, None, None]).sum(1) / partners.row.shape[1] ** 0.5
        return tokens + self.update(torch.cat([normed, message], 2))

    def _meeting(self, waypoints: Tensor, summary: MixtureSummary, partners: Partners) -> Tensor:
        """Describe the gap to each partner, its surprise and its closeness, half way and at the end."""
        middle = (waypoints.shape[2] - 1) // 2
        own = torch.stack([waypoints[:, :, middle], waypoints[:, :, -1]], 2)  # [targets, worlds, 2, 2]
        expected = torch.stack([summary.path[:, middle], summary.path[:, -1]], 1)[:, None]
        surprise = partners.turned((own - expected) / summary.spread_m[:, None, None, None])
        gap = (partners.placed(own) - own[:, None]) / self.unit_m
        distance = length(gap)[..., None]
        parts = [gap / (distance + _NEAR), surprise, 2 / (1 + distance), 2 * _NEAR / (_NEAR + distance)]
        return torch.cat(parts, -1).flatten(3)


def _for_both_axes(basis: Tensor) -> Tensor:
    """Repeat a basis for x and y, which are stored in turns: [n, waypoints] -> [n x 2, waypoints x 2]."""
    return torch.einsum("nw,ab->nawb", basis, torch.eye(2)).reshape(2 * len(basis), -1)


# --- Targets that travel together, such as two friends on foot, lean the same way in each world ---


_PAIR_CHANNELS = 6
_HIDDEN_WIDTH = 32
_SIDE_BY_SIDE = 5.0  # in the model's unit

# The logit that two keep company starts from a rule, which the network learns to correct.
_CLOSEST_LOGIT = 6.0
_LOGIT_SLOPE = 3.0  # by which it falls with their distance, and with the difference between their expected paths


class SharedCodes(NamedTuple):
    codes: Tensor  # [targets, worlds, 4], as from `world_codes`
    shares: Tensor  # [targets, 2]: its own part of its scene's spread, and that of its whole company


class GroupCodes(nn.Module):
    """Lets a target take over the codes of an earlier one that it travels with."""

    def __init__(self, settings: JointSettings) -> None:
        super().__init__()
        self.unit_m = settings.unit_m
        self.correction = mlp(_PAIR_CHANNELS, _HIDDEN_WIDTH, 1)

    def forward(self, codes: Tensor, share: Tensor, summary: MixtureSummary, partners: Partners) -> SharedCodes:
        """Share the codes, [targets, worlds, 4]. `share`, [targets], is each one's part of its scene's spread."""
        logit = torch.where(partners.is_real, self._logit(summary, partners), ABSENT_LOGIT)  # [targets, partners]
        group_share = share + (logit.sigmoid() * rows_of(share, partners.row)).sum(1)

        # Each target follows itself, at a logit of 0, or an earlier partner.
        is_earlier = partners.row < torch.arange(share.shape[0], device=share.device)[:, None]
        follows = F.pad(torch.where(is_earlier, logit, ABSENT_LOGIT), (1, 0)).softmax(1)  # [targets, 1 + partners]
        own, of_scene = codes.split(2, 2)
        theirs = partners.turned(own[:, :, None])[:, :, :, 0]  # [targets, partners, worlds, 2]
        followed = (follows[:, :, None, None] * torch.cat([own[:, None], theirs], 1)).sum(1)
        return SharedCodes(torch.cat([followed, of_scene], 2), torch.stack([share, group_share], 1))

    def _logit(self, summary: MixtureSummary, partners: Partners) -> Tensor:
        """Return the logit that each target travels with each partner: [targets, partners]."""
        travel = summary.path[:, -1]  # [targets, 2]
        their_travel = partners.turned(travel[:, None, None])[:, :, 0, 0]
        spread_m = summary.spread_m[:, None]
        parting = length(their_travel - travel[:, None]) / spread_m
        offset = partners.offset / (_SIDE_BY_SIDE * self.unit_m)
        apart = torch.stack([length(offset), parting], -1).square().log1p()
        features = [
            *apart.unbind(-1),
            *offset.abs().log1p().unbind(-1),
            (rows_of(summary.spread_m, partners.row) / spread_m).log().abs(),
            (length(travel)[:, None] / spread_m).log1p().expand_as(parting),
        ]
        correction = self.correction(torch.stack(features, -1))[..., 0]
        return _CLOSEST_LOGIT + _LOGIT_SLOPE * (correction - apart.sum(-1))


# --- The few other targets that each one may meet, and keeping their paths apart ---


_ROUNDS = 8
_MARGIN = 1.2  # paths are pushed towards this multiple of the clearance, which a few rounds then exceed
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
        """Turn the partners' vectors into a target's frame: [targets, worlds, n, 2] -> [targets, partners, ...]."""
        theirs = rows_of(vectors, self.row)
        return (theirs.flatten(2, 3) @ self.turn).view_as(theirs)

    def placed(self, points: Tensor) -> Tensor:
        """Move the partners' points into a target's frame, with the shapes of `turned`."""
        return self.turned(points) + self.offset[:, :, None, None]


def choose_partners(path: Tensor, inputs: RoutecastInputs, count: int) -> Partners:
    """Choose the other targets whose expected paths, [targets, waypoints, 2], come closest."""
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
    """Return the direction to swerve in: away from the other, or sideways if the two are passing each other."""
    passing = away - torch.cat([away[..., :1, :], away[..., :-1, :]], -2)  # their relative motion in one step
    fast_m = _FAST_PASSING * clearance_m
    along = (away * passing).sum(-1) / (passing.square().sum(-1) + fast_m**2)
    sideways = away - along[..., None] * passing
    return sideways / (length(sideways) + _UNDECIDED * clearance_m)[..., None]
