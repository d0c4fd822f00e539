"""EMP (Prutsch, Bischof and Possegger, IROS 2024). Modules are named as in its authors' checkpoints.

A transformer encodes each agent's steps, and a PointNet each lane. A second transformer runs over all those tokens,
and an MLP (EMP-M) or learnt queries (EMP-D) decode the target's modes.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, cast

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data.batch import Batch, first_rows, from_host
from data.road_map import ABSENT, Element, Part
from data.shared_keys import SharedKeys
from data.vocabulary import Kind
from models.attention import SequenceAttention
from models.base import (
    Forecaster,
    LossWithoutKeys,
    MeanLoss,
    Tensors,
    Terms,
    local_truth,
    of_mode,
    require_room,
    summed_distance,
)
from models.inputs import joined, lines_of, measured_motion, rounded, rounded_tracks, seen_twice, whole_map_of
from models.layers import ThinNorms, in_float32, initialise, learnt_rows, rows_by_group, rows_of, rows_or_zeros
from utils.arrays import last_seen
from utils.devices import counts_as_a_gpu
from utils.errors import UserError
from utils.geometry import at_step, direction_of, frame_of, is_within, length, unit
from utils.settings import SomeDepth, Threshold, Width

# --- The keys. They have the authors' names, and the defaults are those of EMP-M ---


@dataclass(frozen=True)
class EmpSettings(SharedKeys):
    section = "net"

    dim: Width = 128
    num_heads: Width = 8
    encoder_depth: SomeDepth = 4  # layers along each agent's steps, and as many over the scene
    drop_path: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.2  # the chance that a stack's last layer drops a branch
    decoder: Literal["mlp", "detr"] = "mlp"  # EMP-M or EMP-D
    max_scene_pairs: Threshold = 2e5  # a scene with more pairs of a target and an agent or a lane is refused

    def __post_init__(self) -> None:
        if self.dim % self.num_heads:
            raise UserError(f"net.dim is {self.dim}. Give a multiple of net.num_heads, {self.num_heads}.")


# --- The network ---


_CPU_AGENTS_AT_ONCE = 16  # or up to twice as many, so that their steps stay in the cache
_GPU_AGENTS_AT_ONCE = 2**12  # which bounds the memory when every agent is a target


class Emp(Forecaster):
    """The EMP network.

    It trains on the focal agents, and predicts any other as if it were one, at a scene's cost each.
    """

    settings_type = EmpSettings
    uses_every_parameter = True
    whole_map = True
    allows_inference_mode = True

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self.settings = EmpSettings.read(cfg)
        self.net = _EmpLayers(self.settings)

    @staticmethod
    def keys_shown_by(weights: Mapping[str, Any], cfg: dict[str, Any]) -> dict[str, Any]:
        if "net.decoder.agent_blks.0.norm1.weight" in weights:
            return {"decoder": "detr"}
        return {"decoder": "mlp"} if "net.decoder.loc.4.weight" in weights else {}

    def build_inputs(self, data: Batch) -> EmpInputs:
        return build_views(data, self.settings, only_focal=self.training)

    def host_builder(self) -> Callable[[Batch], EmpInputs]:
        return partial(build_views, settings=self.settings, only_focal=True)

    def forward(self, views: EmpInputs) -> Tensors:
        return self.net(views) | {
            "anchor": views.anchor,
            "frame": views.frame,
            "index": views.targets,
            "focal": views.focal,
        }

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile only the layers' MLPs. The groups of agents differ in number from batch to batch."""
        for layer in (*self.net.h_embed, *self.net.blocks):
            layer.feed_forward = torch.compile(layer.feed_forward, *args, **kwargs)  # type: ignore[assignment,arg-type]


class _EmpLayers(nn.Module):
    def __init__(self, settings: EmpSettings) -> None:
        super().__init__()
        width = settings.dim
        self.h_proj = nn.Linear(STEP_CHANNELS, width)
        self.h_embed = stack_of(TransformerLayer, settings.encoder_depth, settings)
        self.actor_type_embed = learnt_rows(OTHER_TYPE + 1, width)
        self.lane_embed = LanePointNet(width)
        self.lane_type_embed = learnt_rows(1, 1, width)
        self.pos_embed = nn.Sequential(nn.Linear(POSE_CHANNELS, width), nn.GELU(), nn.Linear(width, width))
        self.blocks = stack_of(TransformerLayer, settings.encoder_depth, settings)
        self.norm = nn.LayerNorm(width)
        self.decoder = MlpDecoder(settings) if settings.decoder == "mlp" else QueryDecoder(settings)
        self.dense_predictor = head(width, HEAD_WIDTH, 2 * settings.g_pred_len)
        initialise(self)
        if settings.decoder == "mlp":
            nn.init.orthogonal_(self.decoder.mode_embed.weight)

    def forward(self, views: EmpInputs) -> Tensors:
        agents, lanes = views.agents, views.lanes
        agent_tokens = self._encode_agents(agents) + in_float32(self.pos_embed, agents.pose)
        lane_tokens = self.lane_embed(lanes.points) + self.lane_type_embed[0] + in_float32(self.pos_embed, lanes.pose)

        x = torch.cat([rows_or_zeros(agent_tokens, agents.of_view), rows_or_zeros(lane_tokens, lanes.of_view)], 1)
        real, first_lane = views.real, agents.of_view.shape[1]
        *early_layers, last_layer = self.blocks
        for layer in early_layers:
            x = layer(x, real, only_rows=views.real_rows)
        x = self.norm(last_layer(x, real, None if self.decoder.reads_lanes else first_lane))

        modes = self.decoder(x[:, :1], x[:, first_lane:], real[:, first_lane:])
        logit = in_float32(self.decoder.pi, modes)[..., 0]
        others = agents.of_view[views.focal, 1:]  # [scenes, others]
        return {
            "xy": in_float32(self.decoder.loc, modes).unflatten(2, (-1, 2)),
            "logit": logit,
            "prob": logit.softmax(1),
            # For the loss: one path for each of a focal agent's neighbours, from its own position, on the focal axes.
            "others_xy": in_float32(self.dense_predictor, x[views.focal, 1:first_lane]).unflatten(2, (-1, 2)),
            "others_anchor": agents.xy[others],
            "others_agent": agents.in_batch[others],
            "others_scored": (others != ABSENT) & (agents.kind[others] != OTHER_TYPE),
        }

    def _encode_agents(self, agents: ViewAgents) -> Tensor:
        """Encode each agent's steps: [agents, width]. Unseen steps are no keys, but count in the maximum.

        A step carries its own number, so their order is free. The seen ones go first, and agents that were seen about
        as often go together. A group's keys then end at its last seen step.
        """
        seen_first = agents.seen.argsort(dim=1, descending=True, stable=True)
        steps = agents.steps.take_along_dim(seen_first[..., None], 1)
        first_layer, *later_layers = cast(Iterable[TransformerLayer], self.h_embed)  # the first drops no branch
        first_attention = FirstAttention(self.h_proj, first_layer)
        tokens = []
        for rows, real in agents.groups:
            own_steps = rows_of(steps, rows)
            x = first_layer.feed_forward(self.h_proj(own_steps) + first_attention(own_steps, real))
            for layer in later_layers:
                x = layer(x, real)
            tokens.append(x.amax(1))
        order = torch.cat([rows for rows, _ in agents.groups])
        return rows_of(torch.cat(tokens), order.argsort()) + rows_of(self.actor_type_embed, agents.kind)


# --- Inputs. A view is the scene as one target sees it: from its position, with x along its heading ---


STEP_CHANNELS = 5  # the move from the step before, the change in speed, whether it is seen, and the step's number
POINT_CHANNELS = 3  # the offset from the lane's middle, and whether it lies within the range
POSE_CHANNELS = 4  # x, y, cos and sin
OTHER_TYPE = 3
_TYPES = {Kind.VEHICLE: 0, Kind.BUS: 0, Kind.PEDESTRIAN: 1, Kind.MOTORCYCLIST: 2, Kind.CYCLIST: 2}
_RANGE_M = 150.0
_BESIDE_LANE_M = 5.0
_LANE_POINTS = 20
_BOUNDARY_POINTS = 50  # at which a lane is tested for being in range
_DISTANCES_AT_ONCE = 2**24  # between agents and lane points, which bounds the memory


class ViewAgents(NamedTuple):
    """The agents, packed view after view. A view's target is its first agent."""

    steps: Tensor  # [agents, steps, STEP_CHANNELS]
    seen: Tensor  # [agents, steps]
    kind: Tensor  # [agents]
    pose: Tensor  # [agents, POSE_CHANNELS]
    of_view: Tensor  # [views, most agents]: their rows, or ABSENT
    in_batch: Tensor  # [agents]: each one's number in its scene
    xy: Tensor  # [agents, 2]: where it is now, in the scene's frame
    groups: list[tuple[Tensor, Tensor | None]]  # that are encoded together


class ViewLanes(NamedTuple):
    points: Tensor  # [lanes, points, POINT_CHANNELS]
    pose: Tensor  # [lanes, POSE_CHANNELS]
    of_view: Tensor  # [views, most lanes]


class EmpInputs(NamedTuple):
    agents: ViewAgents
    lanes: ViewLanes
    real: Tensor  # [views, most agents + most lanes]: whether each token is no padding
    real_rows: Tensor | None  # those tokens, counted through all views. A single view has no padding
    anchor: Tensor  # [views, 2]
    frame: Tensor  # [views, 2, 2]
    targets: Tensor  # [views, 2]: the scene and the agent of each one's target
    focal: Tensor  # [scenes]


def build_views(data: Batch, settings: EmpSettings, only_focal: bool) -> EmpInputs:
    valid, index, counts = data.observed.valid, data.targets, data.target_counts
    if only_focal:
        index, counts = index[first_rows(counts, valid.device)], (1,) * len(data)
    sizes = zip(counts, data.track_ids, (whole_map_of(data).element_kind != ABSENT).sum(1).tolist(), strict=True)
    require_room(data, [views * (len(ids) + elements) for views, ids, elements in sizes], settings.max_scene_pairs)
    heading, velocity = measured_motion(data.observed, needed_by="EMP")
    xy = rounded_tracks(data)
    last = last_seen(valid)  # [scenes, agents]; for all but a rare target, it is now
    now_xy, facing = at_step(xy, last), direction_of(at_step(heading[..., None], last)[..., 0])
    scene, target = index.unbind(1)
    anchor, frame = now_xy[scene, target], frame_of(facing[scene, target])
    lanes, lane_xy = _lanes(data, scene, anchor, frame)

    # Each view takes its scene's agents in turn, from its own target on.
    turn = torch.arange(valid.shape[1], device=xy.device)
    candidate = (target[:, None] + turn) % len(turn)  # [views, agents]
    offset = (now_xy[scene[:, None], candidate] - anchor[:, None]) @ frame
    is_kept = valid[scene[:, None], candidate, -1] & (length(offset) <= _RANGE_M) & _beside_a_lane(offset, lane_xy)
    view, column = (is_kept | (turn == 0)).nonzero().unbind(1)
    chosen = scene[view], candidate[view, column]

    agents = ViewAgents(
        steps=_steps(xy[chosen], length(velocity[chosen]), valid[chosen], frame[view]),
        seen=valid[chosen],
        kind=from_host([_TYPES.get(kind, OTHER_TYPE) for kind in Kind], xy.device)[data.kind[chosen]],
        pose=torch.cat([offset[view, column], (facing[chosen][:, None] @ frame[view])[:, 0]], 1),
        of_view=rows_by_group(view, len(index)),
        in_batch=chosen[1],
        xy=now_xy[chosen],
        groups=_groups(valid[chosen]),
    )
    real = torch.cat([agents.of_view, lanes.of_view], 1) != ABSENT
    real_rows = real.flatten().nonzero()[:, 0] if len(real) > 1 else None
    return EmpInputs(agents, lanes, real, real_rows, anchor, frame, index, first_rows(counts, xy.device))


def _groups(seen: Tensor) -> list[tuple[Tensor, Tensor | None]]:
    """Group the agents that were seen about as often. Returns each group's rows, and its mask of keys or None."""
    steps_seen, order = seen.sum(1).sort(stable=True)
    count = max(1, len(order) // (_GPU_AGENTS_AT_ONCE if counts_as_a_gpu(seen) else _CPU_AGENTS_AT_ONCE))
    groups = []
    for rows, steps in zip(order.tensor_split(count), steps_seen.tensor_split(count), strict=True):
        fewest, most = int(steps[0]), int(steps[-1])
        real = None if fewest == seen.shape[1] else torch.arange(most, device=rows.device) < steps[:, None]
        groups.append((rows, real))
    return groups


def _steps(xy: Tensor, speed: Tensor, seen: Tensor, frame: Tensor) -> Tensor:
    """Build each step's channels. xy: [agents, steps, 2]; speed, seen: [agents, steps]; frame: [agents, 2, 2]."""
    change = torch.cat([xy.diff(dim=1) @ frame, speed.diff(dim=1)[..., None]], 2)
    change = F.pad(change, (0, 0, 1, 0)) * seen_twice(seen)[..., None]
    number = torch.arange(seen.shape[1], device=seen.device).expand_as(seen)
    return torch.cat([change, seen[..., None], number[..., None]], 2)


def _lanes(data: Batch, scene: Tensor, anchor: Tensor, frame: Tensor) -> tuple[ViewLanes, Tensor]:
    """Return each view's lanes, and their points, [views, most lanes × points, 2], with infinity for padding."""
    centre, boundaries, of_scene = _whole_lanes(data)
    rows = of_scene[scene]  # [views, lanes]
    along_city = rows_or_zeros(boundaries, rows) - anchor[:, None, None]
    in_range = (along_city.abs() < _RANGE_M).all(3).any(2) & (rows != ABSENT)

    xy = (rows_or_zeros(centre, rows) - anchor[:, None, None]) @ frame[:, None]  # [views, lanes, points, 2]
    is_inside = (xy.abs() <= _RANGE_M).all(3, keepdim=True)
    is_kept = in_range & is_inside.flatten(2).any(2)
    view, column = is_kept.nonzero().unbind(1)
    xy, is_inside = xy[view, column], is_inside[view, column]
    before, after = xy[:, _LANE_POINTS // 2 - 1], xy[:, _LANE_POINTS // 2]
    middle = (before + after) / 2

    xy = xy * is_inside  # a point outside the range moves to the target, as in the authors' code
    lanes = ViewLanes(
        points=torch.cat([xy - middle[:, None], is_inside], 2),
        pose=torch.cat([middle, unit(after - before)], 1),
        of_view=rows_by_group(view, len(scene)),
    )
    padded_xy = rows_or_zeros(xy, lanes.of_view).masked_fill((lanes.of_view == ABSENT)[..., None, None], torch.inf)
    return lanes, padded_xy.flatten(1, 2)


def _whole_lanes(data: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Return each lane's centre and boundary points, [lanes, points, 2] in its scene's frame, and each scene's rows."""
    road_map = whole_map_of(data)
    scene, element = (road_map.element_kind == Element.LANE).nonzero().unbind(1)
    left, right = (lines_of(road_map, scene, element, part) for part in (Part.LEFT_BOUNDARY, Part.RIGHT_BOUNDARY))
    has_both = (left.vertices > 0) & (right.vertices > 0)
    if not has_both.all():
        given_centre = lines_of(road_map, scene, element, Part.CENTRE)
        left, right = left.where(has_both, given_centre), right.where(has_both, given_centre)

    sides = joined([left, right])
    centre = sides.resampled(_LANE_POINTS, axes=3).xyz[..., :2].unflatten(0, (2, len(scene))).mean(0)
    boundaries = torch.cat(sides.resampled(_BOUNDARY_POINTS, axes=2).xyz[..., :2].tensor_split(2), 1)
    origin = data.origin[scene, None]
    return rounded(centre, origin), rounded(boundaries, origin), rows_by_group(scene, len(data))


@torch.no_grad()
def _beside_a_lane(agent_xy: Tensor, lane_xy: Tensor) -> Tensor:
    """Whether each agent is near a lane point: [views, agents, 2], [views, points, 2] -> [views, agents]."""
    views_at_once = max(1, _DISTANCES_AT_ONCE // (agent_xy.shape[1] * lane_xy.shape[1]))
    found = []
    for agents, points in zip(agent_xy.split(views_at_once), lane_xy.split(views_at_once), strict=True):
        found.append(is_within(agents[:, :, None], points[:, None], _BESIDE_LANE_M).any(2))
    return torch.cat(found)


# --- Transformer layers, and the encoder of a lane's points ---


_FEED_FORWARD_RATIO = 4
_CPU_LANES_AT_ONCE = 100  # so that their points stay in the cache
_POINT_WIDTH, _LANE_WIDTH = 128, 256


class TransformerLayer(nn.Module):
    """Self-attention and an MLP, each after a norm."""

    def __init__(self, settings: EmpSettings, drop_chance: float) -> None:
        super().__init__()
        width, hidden = settings.dim, _FEED_FORWARD_RATIO * settings.dim
        self.drop_chance = drop_chance
        self.norm1 = nn.LayerNorm(width)
        self.attn = SequenceAttention(width, settings.num_heads)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(OrderedDict(fc1=nn.Linear(width, hidden), act=nn.GELU(), fc2=nn.Linear(hidden, width)))

    def forward(
        self, x: Tensor, real: Tensor | None, queries: int | None = None, only_rows: Tensor | None = None
    ) -> Tensor:
        """Update x, [sequences, tokens, width], and return its first `queries` tokens.

        real: [sequences, keys] says which of the first `keys` tokens may be read. None allows them all.
        only_rows: the tokens that are no padding, counted through all the sequences. The MLP passes over the others.
        """
        normed = self.norm1(x)
        keys, mask = (normed, None) if real is None else (normed[:, : real.shape[1]].contiguous(), real[:, None, None])
        attended = self.attn.among(normed[:, :queries], keys, mask)
        return self.feed_forward(x[:, :queries] + self.dropped(attended), only_rows)

    def feed_forward(self, x: Tensor, only_rows: Tensor | None = None) -> Tensor:
        if only_rows is None:
            return x + self.dropped(self.mlp(self.norm2(x)))
        rows = x.flatten(0, 1)
        change = self.mlp(self.norm2(rows.index_select(0, only_rows)))
        return x + self.dropped(change.new_zeros(rows.shape).index_copy_(0, only_rows, change).view_as(x))

    def dropped(self, branch: Tensor) -> Tensor:
        """Drop a sequence's whole residual branch at random, in training."""
        if not self.training or not self.drop_chance:
            return branch
        return branch * F.dropout(branch.new_ones(len(branch), 1, 1), self.drop_chance)


class CrossLayer(TransformerLayer):
    """Queries attend to other tokens. The residual starts from the normed queries, as in the authors' code."""

    def __init__(self, settings: EmpSettings, drop_chance: float) -> None:
        super().__init__(settings, drop_chance)
        self.normk = nn.LayerNorm(settings.dim)
        self.normkv = nn.LayerNorm(settings.dim)

    def forward(self, x: Tensor, tokens: Tensor, real: Tensor) -> Tensor:  # type: ignore[override]
        """Update x, [views, queries, width], from `tokens`, [views, tokens, width], where `real`."""
        has_any = real.any(1, keepdim=True)
        values = self.normkv(tokens)
        normed = self.norm1(x)
        attended = self.attn(normed, self.normk(tokens), values, (real | ~has_any)[:, None, None])
        attended = torch.where(has_any[..., None], attended, self.attn.out_proj.bias)  # the sum over no token is zero
        return self.feed_forward(normed + self.dropped(attended))


def stack_of(layer: type[TransformerLayer], depth: int, settings: EmpSettings) -> nn.ModuleList:
    """Make a stack of layers whose chance of dropping a branch rises evenly, from zero."""
    return nn.ModuleList(layer(settings, settings.drop_path * place / max(1, depth - 1)) for place in range(depth))


class LanePointNet(nn.Module):
    """A PointNet: each point alone, then each beside the maximum over its lane, then the maximum again."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first_conv = _point_layers(POINT_CHANNELS, _POINT_WIDTH, _LANE_WIDTH)
        self.second_conv = _point_layers(2 * _LANE_WIDTH, _LANE_WIDTH, width)

    def forward(self, points: Tensor) -> Tensor:
        """Encode each lane: [lanes, points, channels] -> [lanes, width]."""
        # The second network's first layer reads [the lane's maximum, the point], and is linear. So its first half
        # runs once a lane, and its second half is multiplied into the layer before it.
        first_out, second_in = _linear_of(self.first_conv[3]), _linear_of(self.second_conv[0])
        lane_half, point_half = second_in.weight.chunk(2, 1)
        of_lane = _Linear(lane_half, second_in.bias + point_half @ first_out.bias)
        of_hidden = point_half @ first_out.weight
        if self.training or not points.is_cpu:  # in training, batch norm needs them all at once
            return self._encode(points, of_lane, of_hidden)
        return torch.cat([self._encode(part, of_lane, of_hidden) for part in points.split(_CPU_LANES_AT_ONCE)])

    def _encode(self, points: Tensor, of_lane: _Linear, of_hidden: Tensor) -> Tensor:
        by_lane = points.shape[:2]
        first_in, first_out = _linear_of(self.first_conv[0]), _linear_of(self.first_conv[3])
        second_out = _linear_of(self.second_conv[3])
        hidden = self.first_conv[1](F.linear(points.flatten(0, 1), *first_in)).relu_()  # [lanes × points, width]
        whole_lane = F.linear(hidden, *first_out).unflatten(0, by_lane).amax(1)
        mixed = F.linear(hidden, of_hidden).unflatten(0, by_lane) + F.linear(whole_lane, *of_lane)[:, None]
        hidden = self.second_conv[1](mixed.flatten(0, 1)).relu_()
        return F.linear(hidden, *second_out).unflatten(0, by_lane).amax(1)


class _Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor


def _point_layers(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv1d(inputs, hidden, 1), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Conv1d(hidden, outputs, 1))


def _linear_of(convolution: Any) -> _Linear:
    """Read a convolution of width 1 as a Linear."""
    return _Linear(convolution.weight[..., 0], convolution.bias)


# --- The first layer's attention along an agent's steps, which costs far less than the later ones' ---
# A step has five inputs, so its normed token is a matrix times seven factors, and so are its query, key and value.
# The attention can then run on the factors, with the maps on either side of it multiplied together.


class FirstAttention:
    """Computes `layer.attn` among `layer.norm1(linear(steps))`, with their weights as they are now."""

    def __init__(self, linear: nn.Linear, layer: TransformerLayer) -> None:
        attention = layer.attn
        self._thin = ThinNorms([linear], [layer.norm1])
        self._heads, factors = attention.heads, self._thin.matrix.shape[2]
        bias = F.pad(attention.in_proj_bias[:, None], (factors - 1, 0))  # the last factor is 1
        maps = attention.in_proj_weight @ self._thin.matrix[0] + bias
        to_query, to_key, to_value = maps.view(3, self._heads, -1, factors)  # each [heads, head width, factors]
        self._scale = to_key.shape[1] ** -0.5
        self._to_probes = (to_key.mT @ to_query).flatten(0, 1)  # [heads × factors, factors]
        out_by_head = attention.out_proj.weight.unflatten(1, (self._heads, -1))
        self._to_output = torch.einsum("whd,hdf->whf", out_by_head, to_value).flatten(1)  # [width, heads × factors]
        self._output_bias = attention.out_proj.bias

    def __call__(self, steps: Tensor, real: Tensor | None) -> Tensor:
        """Attend: [agents, steps, channels] -> [agents, steps, width]. `real` is as for a `TransformerLayer`."""
        agents, count, _ = steps.shape
        factors = self._thin.factors(steps.flatten(0, 1)[None]).contiguous().view(agents, 1, count, -1)
        keys, mask = (factors, None) if real is None else (factors[:, :, : real.shape[1]], real[:, None, None])
        probes = F.linear(factors, self._to_probes).view(agents, 1, count * self._heads, -1)  # a row a step and head
        pooled = F.scaled_dot_product_attention(probes, keys, keys, mask, scale=self._scale)
        return F.linear(pooled.reshape(agents, count, -1), self._to_output, self._output_bias)


# --- The two decoders. Each takes the target's token to a state for each mode: [views, modes, width] ---


HEAD_WIDTH = 256
_QUERY_LAYERS = 3


class MlpDecoder(nn.Module):
    """EMP-M: a mode is the target's token plus a learnt vector."""

    reads_lanes = False

    def __init__(self, settings: EmpSettings) -> None:
        super().__init__()
        self.mode_embed = nn.Embedding(settings.g_num_modes, settings.dim)
        self.loc = head(settings.dim, HEAD_WIDTH, settings.dim, 2 * settings.g_pred_len)
        self.pi = head(settings.dim, HEAD_WIDTH, settings.dim, 1)

    def forward(self, target: Tensor, lanes: Tensor, lane_is_real: Tensor) -> Tensor:
        return target + self.mode_embed.weight


class QueryDecoder(nn.Module):
    """EMP-D: a mode is a learnt query, which attends to the target's token and to the lanes in turn."""

    reads_lanes = True

    def __init__(self, settings: EmpSettings) -> None:
        super().__init__()
        self.mode_embed = nn.Embedding(settings.g_num_modes, settings.dim)
        self.agent_blks = stack_of(CrossLayer, _QUERY_LAYERS, settings)
        self.lane_blks = stack_of(CrossLayer, _QUERY_LAYERS, settings)
        self.loc = head(settings.dim, HEAD_WIDTH, 2 * settings.g_pred_len)
        self.pi = head(settings.dim, HEAD_WIDTH, 1)

    def forward(self, target: Tensor, lanes: Tensor, lane_is_real: Tensor) -> Tensor:
        """Decode the modes. target: [views, 1, width]; lanes: [views, lanes, width]; lane_is_real: [views, lanes]."""
        modes = self.mode_embed.weight.expand(len(target), -1, -1)
        target_is_real = lane_is_real.new_ones(len(target), 1)
        for read_target, read_lanes in zip(self.agent_blks, self.lane_blks, strict=True):
            modes = read_target(modes, target, target_is_real)
            modes = read_lanes(modes, lanes, lane_is_real)
        return modes


def head(*widths: int) -> nn.Sequential:
    """Stack Linears with a ReLU between each two."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


# --- The loss ---


class EmpLoss(MeanLoss):
    """The error of the focal agent's winning mode, that mode's probability, and one path for each neighbour."""

    settings_type = LossWithoutKeys

    def terms(self, out: Tensors, data: Batch) -> Terms:
        focal = {name: out[name][out["focal"]] for name in ("xy", "logit", "anchor", "frame", "index")}
        truth, valid = local_truth(focal, data)
        winner = summed_distance(focal["xy"], truth, valid).argmin(1)
        has_future = valid.any(1)
        surprise = F.cross_entropy(focal["logit"], winner, reduction="none")

        others = focal["index"][:, :1], out["others_agent"]  # their scenes and numbers: [scenes, others]
        others_truth = (data.future.xy[others] - out["others_anchor"][:, :, None]) @ focal["frame"][:, None]
        others_valid = data.future.valid[others] & out["others_scored"][..., None]
        return {
            "reg_loss": _smooth_l1(of_mode(focal["xy"], winner), truth, valid),
            "cls_loss": ((surprise * has_future).sum(), has_future.sum()),
            "others_reg_loss": _smooth_l1(out["others_xy"], others_truth, others_valid),
        }


def _smooth_l1(xy: Tensor, truth: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum and the count of a mean error over the seen steps, and over x and y."""
    error = F.smooth_l1_loss(xy, truth, reduction="none").mean(-1)
    return (error * valid).sum(), valid.sum()
