"""The Lanecast model: each target reads a fixed number of nearby tokens, in its own frame.

It embeds each target's view once, proposes its modes, and then refines them along the lanes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data.batch import Batch, Paths, first_rows, from_host
from data.shared_keys import SharedKeys
from data.spec import steps_in
from data.vocabulary import OTHER_SIDE, PIECE_POINTS, STEP_S, Flag
from models.base import Forecaster, MeanLoss, Tensors, Terms, local_truth
from models.inputs import (
    IDENTITY_CHANNELS,
    Choice,
    LanesAround,
    Motion,
    cheapest,
    corridor_cost,
    motion_of,
    search_in_blocks,
    travel_heading,
)
from models.layers import mlp
from utils.arrays import last_seen
from utils.errors import UserError
from utils.geometry import at_step, bernstein, cluster, direction_of, frame_of, length
from utils.settings import Depth, NotNegative, Number, Positive, Probability, Settings, Width

# --- The keys. The defaults are the small size, for Argoverse 1 ---


@dataclass(frozen=True)
class LanecastSettings(SharedKeys):
    section = "net"

    use_heading: bool = False  # read the measured headings and velocities, which the data set must then have
    n_lanes: Width = 31  # lane pieces that each target sees
    n_agents: Width = 8  # other agents that it sees
    d_hidden: Width = 96  # the width of the layers that embed those
    d_token: Width = 32  # the width of their tokens
    d_embed: Width = 96  # the width of a mode
    n_head: Width = 4
    n_propose: Depth = 2  # layers before the first paths
    n_refine: Depth = 2  # passes that improve them
    param_order: Depth = 5  # of the Bézier curves
    dropout: Probability = 0.0
    # Test-time augmentation: the focal agent is also predicted with the scene scaled by each of these pairs, along
    # and across its heading. A negative second factor mirrors the scene.
    lenses: tuple[tuple[Number, Number], ...] = ((1, -1),)
    temperature: Positive = 1.0  # softens the probabilities that it reports; the loss does not see it

    def __post_init__(self) -> None:
        if any(0 in factors for factors in self.lenses):
            raise UserError(f"net.lenses is {[list(factors) for factors in self.lenses]}. No factor may be 0.")

    @property
    def horizon_s(self) -> float:
        return self.g_pred_len * self.g_step_s


@dataclass(frozen=True)
class LanecastLossSettings(Settings):
    section = "loss"

    final_coef: NotNegative = 0.5  # of the final error, beside the mean error
    early_coef: NotNegative = 0.5  # of every pass but the last
    cls_coef: NotNegative = 1.0
    error_coef: NotNegative = 0.05
    focal_weight: NotNegative = 2.0  # the other targets weigh 1


# --- The network ---


_ERROR_ORDER = 2  # of the curve that gives the log of the expected error over time
_CURVE_M_S = 10 / 3  # an output of 1 moves a path's end as far as this speed would
_REFINING_SCALE = 0.5  # of a refining curve, against a proposing one
_ABSENT_LOGIT = -1e4


class LanecastModes(NamedTuple):
    xy: Tensor  # [rows, modes, steps, 2]
    prob: Tensor  # [rows, modes]
    error: Tensor  # [rows, modes, steps]


class CurveHead(nn.Module):
    """Predicts a Bézier curve to add to each mode's path."""

    basis: Tensor

    def __init__(self, settings: LanecastSettings, scale: float) -> None:
        super().__init__()
        control_points, steps = settings.param_order + 1, settings.g_pred_len
        self.norm, self.curve = nn.LayerNorm(settings.d_embed), nn.Linear(settings.d_embed, 2 * control_points)
        with torch.no_grad():
            self.curve.weight.mul_(0.1)
            self.curve.bias.zero_()
        reach_m = scale * _CURVE_M_S * settings.horizon_s * torch.linspace(0.05, 1, control_points)  # later, further
        weights = bernstein(settings.param_order, torch.arange(1, steps + 1) / steps)  # [steps, control points]
        basis = (weights * reach_m).T.clone(memory_format=torch.contiguous_format)
        self.register_buffer("basis", torch.kron(basis, torch.eye(2)), persistent=False)  # for x and y at once

    def forward(self, x: Tensor) -> Tensor:
        """Return the curves: [targets, modes, width] -> [targets, modes, steps, 2]."""
        with torch.autocast(x.device.type, enabled=False):
            return (self.curve(self.norm(x.float())) @ self.basis).unflatten(-1, (-1, 2))


class Lanecast(Forecaster):
    """The Lanecast network. It also gives `error`, the expected distance at each step of the best mode.

    The loss reads `stages` (the paths after each pass), `logit` and `spread` (that error). No test-time augmentation
    reaches those.
    """

    settings_type = LanecastSettings
    uses_every_parameter = True
    error_basis: Tensor
    lenses: Tensor

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self.settings = settings = LanecastSettings.read(cfg)
        width, token = settings.d_embed, settings.d_token
        self.own = mlp(own_channels(settings), 2 * width, width)
        self.neighbour = mlp(NEIGHBOUR_CHANNELS, settings.d_hidden, token)
        self.lane = mlp(LANE_CHANNELS, settings.d_hidden, token)
        self.blank = nn.Parameter(0.1 * torch.randn(token))  # a token to attend to when nothing else matters
        self.spread = nn.Linear(width, width * self.num_modes)  # sets the modes apart
        nn.init.normal_(self.spread.bias, std=0.5)
        self.propose = nn.ModuleList(CrossAttention(settings) for _ in range(settings.n_propose))
        self.refine = nn.ModuleList(Refiner(settings) for _ in range(settings.n_refine))
        self.heads = nn.ModuleList(
            CurveHead(settings, scale) for scale in [1.0] + [_REFINING_SCALE] * settings.n_refine
        )
        self.confidence = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1 + _ERROR_ORDER + 1))
        time = torch.arange(1, self.pred_len + 1) / self.pred_len
        self.register_buffer("error_basis", bernstein(_ERROR_ORDER, time).T.contiguous(), persistent=False)
        self.register_buffer("lenses", torch.tensor(settings.lenses).float().view(-1, 2), persistent=False)

    def build_inputs(self, data: Batch) -> Tensors:
        lanes = data.lane_xy, data.lane_flags, data.lane_valid
        focal = first_rows(data.target_counts, self.device)
        return self.look(data.observed, data.kind, data.ego, lanes, data.targets, focal)

    def look(
        self, observed: Paths, kind: Tensor, ego: Tensor, lanes: LaneTensors, targets: Tensor, focal: Tensor
    ) -> Tensors:
        """Build the inputs from plain tensors: one row a target, then one a focal agent and test-time augmentation.

        targets: [targets, 2]; focal: [scenes], the row of each scene's focal agent.
        """
        all_targets, all_factors = targets, self.lenses.new_ones(targets.shape)
        if not self.training and len(self.lenses):
            extra_targets = targets[focal][:, None].expand(-1, len(self.lenses), -1).flatten(0, 1)
            all_targets = torch.cat([targets, extra_targets])
            all_factors = torch.cat([all_factors, self.lenses.repeat(focal.shape[0], 1)])
        views = build_views(observed, kind, ego, lanes, all_targets, all_factors, self.settings)
        return views | {"focal": focal, "index": targets}

    def forward(self, views: Tensors) -> dict[str, Any]:
        own = self.own(views["own"]).float()  # [rows, width]
        tokens, bias = self._embed_tokens(views)

        # Propose: the modes start from the target's own past, and add a curve to the constant-velocity prior.
        differences = self.spread(F.layer_norm(own, own.shape[1:])).unflatten(1, (self.num_modes, -1))
        x = own[:, None] + differences  # [rows, modes, width]
        for layer in self.propose:
            x = layer(x, tokens, bias)
        stages = [views["coasting"][:, None] + self.heads[0](x)]

        # Refine: each pass sees how the paths lie against the lanes, and adds another curve.
        for stage, refiner in enumerate(self.refine, 1):
            xy = stages[-1].detach() if self.training else stages[-1]  # each pass has its own loss
            x = refiner(x, xy, tokens, bias, views)
            stages.append(xy + self.heads[stage](x))

        with torch.autocast(x.device.type, enabled=False):
            confidence = self.confidence(x)
            logit = confidence[..., 0]
            error = (confidence[..., 1:] @ self.error_basis).exp()
            final = self._final_modes(LanecastModes(stages[-1], logit.softmax(1), error), views)

        targets = views["index"].shape[0]  # the rows after these are the test-time augmentations
        return {
            "xy": final.xy[:targets],
            "prob": final.prob[:targets],
            "error": final.error[:targets],
            "anchor": views["anchor"][:targets],
            "frame": views["frame"][:targets],
            "index": views["index"],
            "focal": views["focal"],
            "stages": [xy[:targets] for xy in stages],
            "logit": logit[:targets],
            "spread": error[:targets],
        }

    def _embed_tokens(self, views: Tensors) -> tuple[Tensor, Tensor]:
        """Embed the blank, neighbours and pieces, [rows, tokens, width], with a bias that hides absent ones."""
        blank = self.blank.expand(views["own"].shape[0], 1, -1)
        neighbours, lanes = self.neighbour(views["neighbours"]), self.lane(views["lanes"])
        tokens = F.layer_norm(torch.cat([blank, neighbours, lanes], 1), self.blank.shape)
        tokens = tokens.to(lanes.dtype)  # under autocast, each attention would otherwise keep its own two copies
        present = F.pad(views["seen"], (1, 0), value=True)
        return tokens, torch.where(present, 0.0, _ABSENT_LOGIT)[:, None]

    def _final_modes(self, modes: LanecastModes, views: Tensors) -> LanecastModes:
        """Undo the test-time augmentations, merge them into the focal agents' modes, and apply the temperature."""
        modes = modes._replace(xy=modes.xy / views["lens"][:, None, None])
        if not self.training and len(self.lenses):
            modes = _merge_augmented(modes, views["focal"], views["index"].shape[0])
        return modes._replace(prob=((modes.prob + 1e-12).log() / self.settings.temperature).softmax(1))


def _merge_augmented(modes: LanecastModes, focal: Tensor, targets: int) -> LanecastModes:
    """Replace each focal agent's modes with the clusters of its own and those of its rows after the first `targets`."""

    def pooled(values: Tensor) -> Tensor:
        """Pool a focal agent's rows: [rows, modes, ...] -> [scenes, modes x (1 + augmentations), ...]."""
        augmented = values[targets:].reshape(focal.shape[0], -1, *values.shape[2:])
        return torch.cat([values[focal], augmented], 1)

    pool = LanecastModes(*map(pooled, modes))
    shares, prob = cluster(pool.xy[:, :, -1], pool.prob, modes.prob.shape[1])  # shares: [scenes, modes, pooled modes]
    xy = (shares @ pool.xy.flatten(2)).unflatten(2, (-1, 2))
    merged = LanecastModes(xy, prob, shares @ pool.error)
    return LanecastModes(*(old.index_put((focal,), new) for old, new in zip(modes, merged, strict=True)))


# --- The layers that update a target's modes from the tokens around it ---


class CrossAttention(nn.Module):
    """The modes attend to the tokens, share their mean, and pass an MLP. The attributes' names are checkpoint keys.

    The tokens are their own keys and values: those projections are folded into `query` and `out`, since there are
    fewer modes than tokens. So each head of each mode is simply one more query.
    """

    def __init__(self, settings: LanecastSettings) -> None:
        super().__init__()
        width, all_heads = settings.d_embed, settings.n_head * settings.d_token
        self.dropout = settings.dropout
        self.read_norm, self.think_norm = nn.LayerNorm(width), nn.LayerNorm(width)  # before attention, and the MLP
        self.query, self.out = nn.Linear(width, all_heads), nn.Linear(all_heads, width)
        self.share = nn.Linear(width, width)
        self.think = mlp(width, 2 * width, width)

    def forward(self, x: Tensor, tokens: Tensor, bias: Tensor) -> Tensor:
        """Update x, [targets, modes, width], from `tokens`. `bias` is [targets, 1 or modes x heads, tokens]."""
        normed = self.read_norm(x)
        tokens, bias = tokens[:, None], bias[:, None]  # to PyTorch, it is all one head
        queries = self.query(normed).flatten(1)
        queries = queries.unflatten(1, (1, -1, tokens.shape[-1]))  # [targets, 1, modes x heads, token width]
        attended = F.scaled_dot_product_attention(queries, tokens, tokens, bias)
        attended = attended.flatten(1).unflatten(1, (x.shape[1], -1))  # [targets, modes, heads x token width]
        x = x + self.out(attended) + self.share(normed.mean(1, keepdim=True))
        return x + F.dropout(self.think(self.think_norm(x)), self.dropout, self.training)


class Refiner(nn.Module):
    """Tells each mode how its path lies against the lanes, and turns its attention to where that path ends."""

    def __init__(self, settings: LanecastSettings) -> None:
        super().__init__()
        self.step_s = settings.g_step_s
        self.probe = mlp(PROBE_CHANNELS, settings.d_embed, settings.d_embed)
        self.focus = nn.Parameter(torch.linspace(-3.6, -0.6, settings.n_head))  # log of the logits lost a metre
        self.reader = CrossAttention(settings)

    def forward(self, x: Tensor, xy: Tensor, tokens: Tensor, bias: Tensor, views: Tensors) -> Tensor:
        """Update the modes, given the paths so far, xy: [targets, modes, steps, 2]."""
        with torch.autocast(x.device.type, enabled=False):
            features = lane_relative_features(xy, views, self.step_s)
            distance = _distance_to_tokens(xy[:, :, -1], views["places"])
            penalty = distance[:, :, None] * self.focus.exp()[:, None]  # [targets, modes, heads, tokens]
        return self.reader(x + self.probe(features), tokens, (bias - penalty.flatten(1, 2)).clamp_min(LOWEST_LOGIT))


def _distance_to_tokens(ends: Tensor, places: Tensor) -> Tensor:
    """Measure [targets, modes, 2] against [2, targets, tokens] -> [targets, modes, the blank + tokens]."""
    dx, dy = (ends.permute(2, 0, 1)[..., None] - places[:, :, None]).unbind(0)
    return F.pad((dx * dx + dy * dy + 1e-6).sqrt(), (1, 0), value=RANGE_M)


# --- How a predicted path lies against the lanes, at a few probe points along it ---


PROBES = 3
PROBE_CHANNELS = 10 * PROBES
LOWEST_LOGIT = -40  # below this a weight is denormal, and arithmetic on those is slow
_VELOCITY_WINDOW_S = 0.2
_FORWARD_M_S = 0.5  # added to a velocity, so that a path at rest faces forward
_ALIGNMENT_M2 = 12.0  # what a lane's direction is worth, against its squared distance
_SOFTNESS_M2 = 2.0
_TURN_GAIN = 3.0


def lane_relative_features(xy: Tensor, views: Tensors, step_s: float = STEP_S) -> Tensor:
    """Describe each probe: the path's state, and the offset and turn to the nearest lane that runs its way.

    [targets, modes, steps, 2] -> [targets, modes, PROBE_CHANNELS]. Below, `points` stands for modes x probes.
    """
    position, velocity = _probe(xy, step_s)  # each [targets, 2, points]
    forward, sideways = velocity[:, :1] + _FORWARD_M_S, velocity[:, 1:]
    bearing = torch.cat([forward, sideways], 1) * (forward * forward + sideways * sideways + 0.01).rsqrt()

    segments = views["segments"]
    piece_valid = views["seen"][:, -(segments.shape[2] // SEGMENTS_PER_PIECE) :]  # the pieces are the last tokens
    lane = _nearest_segment(position, bearing, segments, piece_valid.repeat(1, SEGMENTS_PER_PIECE))
    lane_x, lane_y, lane_cos, lane_sin = lane.unbind(1)  # each [targets, points]

    dx, dy = lane_x - position[:, 0], lane_y - position[:, 1]
    lateral = dy * lane_cos - dx * lane_sin  # how far the lane lies to the left
    turn = bearing[:, 0] * lane_sin - bearing[:, 1] * lane_cos  # the sine of the angle from the path to the lane
    log_distance = (dx * dx + dy * dy).log1p() / 2
    relative = [lateral.asinh(), (-lateral * lane_sin).asinh(), _TURN_GAIN * turn, lane_cos, lane_sin, log_distance]
    has_lanes = piece_valid.any(1)[:, None, None]
    features = torch.cat([position / RANGE_M, velocity / SPEED_M_S, torch.stack(relative, 1) * has_lanes], 1)
    return features.mT.unflatten(1, (xy.shape[1], PROBES)).flatten(2)


def _probe(xy: Tensor, step_s: float) -> tuple[Tensor, Tensor]:
    """Return positions and velocities at evenly spaced steps, the last at the path's end: each [targets, 2, points]."""
    steps, lag = xy.shape[2], steps_in(_VELOCITY_WINDOW_S, step_s)
    stride = steps // PROBES
    probes = [steps - 1 - strides_left * stride for strides_left in reversed(range(PROBES))]
    position = torch.stack([xy[:, :, step] for step in probes], 2)
    earlier = torch.stack([xy[:, :, max(step - lag, 0)] for step in probes], 2)
    position, earlier = position.flatten(1, 2).mT, earlier.flatten(1, 2).mT
    return position, (position - earlier) / (lag * step_s)


def _nearest_segment(position: Tensor, bearing: Tensor, segments: Tensor, valid: Tensor) -> Tensor:
    """Find the nearest segment that runs each point's way: [targets, 4, points], its x, y, cos and sin.

    It is a soft choice, so that rounding cannot flip it. segments: [targets, 4, segments]; valid: [targets, segments].
    """
    # The score is the alignment minus the squared distance. Expanded, -|p - m|² is 2 p·m - |m|² - |p|², and the last
    # term is the same for every segment, so one matrix product and one term a segment give the whole score.
    query = torch.cat([2 * position, _ALIGNMENT_M2 * bearing], 1).mT  # [targets, points, 4]
    own_term = torch.where(valid, -segments[:, 0].square() - segments[:, 1].square(), -1e9)
    score = torch.baddbmm(own_term[:, None], query, segments, beta=1 / _SOFTNESS_M2, alpha=1 / _SOFTNESS_M2)

    # A softmax over the segments, written out so that its lowest weights can be raised.
    weights = score.sub_(score.detach().amax(-1, keepdim=True)).clamp_min_(LOWEST_LOGIT).exp_()
    return segments @ weights.mT / weights.sum(-1)[:, None]


# --- The loss ---


class LanecastLoss(MeanLoss):
    """The winning mode's error after each pass, and proper scores for its probability and its uncertainty."""

    settings_type = LanecastLossSettings

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self.settings = LanecastLossSettings.read(cfg)

    def counts(self, data: Batch) -> Tensor:
        return self._weights(data).sum().repeat(3)

    def terms(self, out: dict[str, Any], data: Batch) -> Terms:
        settings, weight = self.settings, self._weights(data)
        truth, valid = local_truth(out, data)
        last, share = last_seen(valid), valid / valid.sum(1, keepdim=True).clamp_min(1)
        rows, end = torch.arange(len(last), device=last.device), at_step(truth, last)
        regression = torch.zeros_like(weight)
        for xy in out["stages"]:
            winner = length(xy.detach()[rows, :, last] - end[:, None]).argmin(1)
            distance = length(xy[rows, winner] - truth)
            error = (distance * share).sum(1) + settings.final_coef * distance[rows, last]
            regression = regression + error * (1 if xy is out["stages"][-1] else settings.early_coef)

        expected = out["spread"][rows, winner]  # the likelihood below is highest when this is the mean distance
        losses = {
            "reg_loss": regression,
            "cls_loss": settings.cls_coef * F.cross_entropy(out["logit"], winner, reduction="none"),
            "error_loss": settings.error_coef * ((distance.detach() / expected + expected.log()) * share).sum(1),
        }
        return {name: ((loss * weight).sum(), weight.sum()) for name, loss in losses.items()}

    def _weights(self, data: Batch) -> Tensor:
        scene, agent = data.targets.unbind(1)
        return data.future.valid[scene, agent].any(1) * torch.where(agent == 0, self.settings.focal_weight, 1.0)


# --- Inputs. A target's view is its own past, its nearest agents and its nearest lanes, in its own frame ---


LaneTensors = tuple[Tensor, Tensor, Tensor]  # a batch's lane_xy, lane_flags and lane_valid
_EXTRA_REACH_M = 5.0  # beyond where its present speed takes a target
_PRESENT_S = 0.3  # an agent that was seen so lately can be a neighbour


def own_channels(settings: LanecastSettings) -> int:
    return (9 if settings.use_heading else 5) * settings.g_obs_len + 3 + IDENTITY_CHANNELS


def build_views(
    observed: Paths,
    kind: Tensor,
    ego: Tensor,
    lanes: LaneTensors,
    targets: Tensor,
    lens: Tensor,
    settings: LanecastSettings,
) -> Tensors:
    """Build the network's inputs, as a dict with the keys below.

    targets  [targets, 2]: the scene and the agent of each
    lens     [targets, 2]: test-time augmentation, as factors along and across each target's heading
    """
    lane_xy, lane_flags, _ = lanes
    scene, agent = targets.unbind(1)
    everyone = motion_of(observed, kind, ego, settings.use_heading, settings.g_step_s)
    motion = Motion(*(values[scene, agent] for values in everyone))

    # Each target's frame, the stretch of road that it may cover, and the lane pieces nearest to that.
    heading, reach_m, *chosen = search_in_blocks(partial(_search, lanes, settings), scene, motion, lane_xy.shape[1])
    pieces = Choice(*chosen)
    frame = frame_of(heading)
    view = frame * lens[:, None]
    velocity = (motion.velocity[:, None] @ view)[:, 0]
    viewers = ViewTargets(scene, agent, motion, view, lens[:, 1] < 0, velocity)

    # Those pieces, and the agents nearest to the same stretch, as the target sees them.
    points = lane_points(viewers, pieces, lane_xy)
    agents = _nearest_agents(viewers, everyone, observed.valid, heading, reach_m, settings)
    neighbours = neighbour_features(viewers, agents, everyone, observed.valid)

    future_steps = torch.arange(settings.g_pred_len, device=kind.device) + settings.g_obs_len
    ahead_s = (future_steps - motion.last[:, None]) * settings.g_step_s  # [targets, steps], from its last observation
    neighbour_ends = neighbours.position + neighbours.velocity * ahead_s[:, -1:, None]
    return {
        "own": own_features(viewers, observed, settings),  # [targets, channels]
        "neighbours": neighbours.features,  # [targets, neighbours, channels]
        "lanes": lane_features(viewers, pieces, points, lane_flags),  # [targets, pieces, channels]
        "seen": torch.cat([agents.real, pieces.real], 1),  # [targets, tokens]: the neighbours, then the pieces
        "segments": lane_segments(points),  # [targets, 4, segments]
        "places": torch.cat([neighbour_ends.permute(2, 0, 1), points[:, MIDDLE_POINT]], 2),  # [2, targets, tokens]
        "coasting": velocity[:, None] * ahead_s[..., None],  # [targets, steps, 2]: the constant-velocity prior
        "lens": lens,
        "anchor": motion.now,  # [targets, 2]
        "frame": frame,  # [targets, 2, 2]
        "index": targets,
    }


def _search(lanes: LaneTensors, settings: LanecastSettings, scene: Tensor, motion: Motion) -> tuple[Tensor, ...]:
    """Return each target's heading, [targets, 2], its reach, [targets], and the `Choice` of its lane pieces."""
    reach_m = length(motion.velocity) * settings.horizon_s + _EXTRA_REACH_M
    lane_xy, _, lane_valid = lanes
    around = LanesAround(lane_xy, lane_valid, scene, motion.now)
    heading = motion.facing if settings.use_heading else travel_heading(motion, *around.nearest_direction())
    return heading, reach_m, *around.ahead(heading, reach_m, settings.n_lanes)


def _nearest_agents(
    targets: ViewTargets, everyone: Motion, valid: Tensor, heading: Tensor, reach_m: Tensor, settings: LanecastSettings
) -> Choice:
    present = valid[:, :, -steps_in(_PRESENT_S, settings.g_step_s) :].any(-1)[targets.scene]  # [targets, agents]
    is_other = torch.arange(valid.shape[1], device=valid.device) != targets.agent[:, None]
    x, y = (everyone.now[targets.scene] - targets.motion.now[:, None]).unbind(-1)
    return cheapest(corridor_cost(x, y, heading, reach_m), present & is_other, settings.n_agents)


# --- The features of a target, of its neighbours and of its lane pieces ---
# Lane points are kept as planes, [2, ...], with x and y first: arithmetic on those is vectorised, and on pairs not.


RANGE_M, SPEED_M_S = 10.0, 5.0  # the units in which lengths and speeds enter the network
MIDDLE_POINT = PIECE_POINTS // 2
SEGMENTS_PER_PIECE = PIECE_POINTS // 2
_NEAR_M = 3.0  # the scale of the features that tell small distances apart
_FADE_M = 5.0
_OWN_SPEED_M_S = 3.0
_CHANGE_SPEED_M_S = 2.0
_NEIGHBOUR_POINTS = 5
NEIGHBOUR_CHANNELS = 3 * _NEIGHBOUR_POINTS + 12 + IDENTITY_CHANNELS
LANE_CHANNELS = 15 + len(Flag)


class ViewTargets(NamedTuple):
    """The agents to predict, and how each sees its scene. Every tensor starts with [targets]."""

    scene: Tensor
    agent: Tensor
    motion: Motion
    view: Tensor  # [targets, 2, 2]: `offset @ view` is in its frame, scaled by any test-time augmentation
    mirrored: Tensor  # [targets]: whether that augmentation exchanges left and right
    velocity: Tensor  # [targets, 2], in its view


class ViewNeighbours(NamedTuple):
    features: Tensor  # [targets, neighbours, NEIGHBOUR_CHANNELS]
    position: Tensor  # [targets, neighbours, 2]
    velocity: Tensor  # [targets, neighbours, 2]


def own_features(targets: ViewTargets, observed: Paths, settings: LanecastSettings) -> Tensor:
    """Describe a target's past, as its departure from constant velocity: [targets, channels]."""
    motion, valid = targets.motion, observed.valid[targets.scene, targets.agent]
    steps = torch.arange(valid.shape[1], device=valid.device)
    time_s = (steps - motion.last[:, None]) * settings.g_step_s  # [targets, steps], up to 0
    departure = (motion.past @ targets.view - time_s[..., None] * targets.velocity[:, None]) * valid[..., None]

    both_seen = valid[:, 1:] & valid[:, :-1]
    change = F.pad((departure[:, 1:] - departure[:, :-1]) * both_seen[..., None], (0, 0, 1, 0))
    change = change * (1 / (settings.g_step_s * _CHANGE_SPEED_M_S))
    features = [
        departure.asinh().flatten(1),
        change.asinh().flatten(1),
        valid.float() - 1,
        targets.velocity / _OWN_SPEED_M_S,
        length(targets.velocity).log1p()[:, None],
        motion.identity,
    ]
    if settings.use_heading:
        assert observed.heading is not None and observed.velocity is not None
        heading_change = direction_of(observed.heading[targets.scene, targets.agent]) - motion.facing[:, None]
        velocity_change = observed.velocity[targets.scene, targets.agent] - motion.velocity[:, None]
        for vectors in (heading_change, velocity_change):
            features.append((vectors @ targets.view * valid[..., None]).asinh().flatten(1))
    return torch.cat(features, 1)


def neighbour_features(targets: ViewTargets, chosen: Choice, everyone: Motion, valid: Tensor) -> ViewNeighbours:
    """Describe each neighbour by a few steps of its past. valid: [scenes, agents, steps]."""
    steps = [point * valid.shape[2] // _NEIGHBOUR_POINTS for point in range(_NEIGHBOUR_POINTS)]
    past = torch.stack([everyone.past[:, :, step] for step in steps], 2)
    seen = torch.stack([valid[:, :, step] for step in steps], 2)
    present = [everyone.velocity / SPEED_M_S, everyone.velocity - everyone.overall, everyone.facing]
    vectors = torch.cat([past / RANGE_M, torch.stack(present, 2)], 2)  # [scenes, agents, points + 3, 2]

    vectors = chosen.rows(vectors, targets.scene)  # [targets, neighbours, points + 3, 2]
    vectors = (vectors.flatten(1, 2) @ targets.view).view_as(vectors)
    scaled_velocity = vectors[:, :, _NEIGHBOUR_POINTS]
    position = (chosen.rows(everyone.now, targets.scene) - targets.motion.now[:, None]) @ targets.view
    features = [
        vectors.flatten(2),
        position / (2 * RANGE_M),
        (position / _NEAR_M).tanh(),
        scaled_velocity - targets.velocity[:, None] / SPEED_M_S,
        chosen.rows(seen, targets.scene).float(),
        chosen.rows(everyone.identity, targets.scene),
    ]
    return ViewNeighbours(torch.cat(features, -1), position, scaled_velocity * SPEED_M_S)


def lane_points(targets: ViewTargets, chosen: Choice, lane_xy: Tensor) -> Tensor:
    """Move the chosen pieces to each target's view: [scenes, all pieces, 11, 2] -> [2, 11, targets, pieces]."""
    x, y = chosen.rows(lane_xy, targets.scene).permute(3, 2, 0, 1).contiguous().unbind(0)
    now, view = targets.motion.now, targets.view
    x, y = x - now[:, :1], y - now[:, 1:]
    return torch.stack([x * view[:, :1, axis] + y * view[:, 1:, axis] for axis in (0, 1)])


def lane_features(targets: ViewTargets, chosen: Choice, points: Tensor, lane_flags: Tensor) -> Tensor:
    """Describe each piece's shape, where it passes the target, and its flags: [targets, pieces, LANE_CHANNELS]."""
    flags = chosen.rows(lane_flags, targets.scene).float()
    swapped = flags.index_select(2, from_host(OTHER_SIDE, flags.device))
    flags = torch.where(targets.mirrored[:, None, None], swapped, flags)

    start, middle, end = points[:, 0], points[:, MIDDLE_POINT], points[:, -1]  # each [2, targets, pieces]
    entering, leaving, chord = points[:, 1] - start, end - points[:, -2], end - start
    share = (-(start * chord).sum(0) / _norm(chord).square()).clamp(0, 1)  # of the chord, where it is nearest
    bulge = 4 * middle - 2 * (start + end)  # of the parabola through the three points
    nearest = start + share * (chord + (1 - share) * bulge)
    passing = entering + share * (leaving - entering)
    planes = [
        torch.cat([start, middle, end]) / (2 * RANGE_M),
        *(bearing / _norm(bearing) for bearing in (entering, leaving, passing)),
        (nearest / _NEAR_M).tanh(),
        (-_norm(nearest) / _FADE_M).exp()[None],
        flags.permute(2, 0, 1),
    ]
    return torch.cat(planes).permute(1, 2, 0)


def lane_segments(points: Tensor) -> Tensor:
    """Cut each piece into five stretches, each with its middle and direction: [targets, 4, 5 x pieces]."""
    along = points[:, 2::2] - points[:, :-2:2]
    return torch.cat([points[:, 1::2], along / _norm(along)]).permute(2, 0, 1, 3).flatten(2)


def _norm(planes: Tensor) -> Tensor:
    return (planes[0] * planes[0] + planes[1] * planes[1]).clamp_min(1e-6).sqrt()
