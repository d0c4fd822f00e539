"""SIMPL (Zhang, Li, Liu and Shen, RA-L 2024). Parameters carry its authors' names, so their checkpoints load.

Every agent and lane piece becomes a token in its own frame. The fusion layers attend over all pairs of tokens, with
each pair's relative pose, and the decoder turns each agent's token into Bézier curves.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data.batch import Batch, first_rows, from_host
from data.shared_keys import SharedKeys
from data.vocabulary import STEP_S, Flag, Kind
from models.base import Forecaster, MeanLoss, Tensors, Terms, local_truth
from models.layers import LayerNorm, blocks, run_part
from utils.arrays import last_seen
from utils.errors import UserError
from utils.geometry import at_step, bernstein, direction_of, frame_of, length, unit
from utils.settings import Count, Depth, NotNegative, Number, Probability, Settings, SomeDepth, Threshold, Width

# --- The keys. The defaults are the authors', for Argoverse 1 ---


AV1_AGENT_CHANNELS = 3
STEPS_LEFT_OUT = 2  # with measured headings, the first steps are not read


@dataclass(frozen=True)
class SimplSettings(SharedKeys):
    section = "net"

    in_actor: Literal[3, 14] = 3  # channels of an agent's step: 3 from positions alone, 14 with headings and kinds
    d_actor: Width = 128
    n_fpn_scale: SomeDepth = 3
    norm: Literal["GN", "BN"] = "GN"
    in_lane: Literal[10, 16] = 10  # channels of a lane's node: 10 with Argoverse 1's flags, 16 with Argoverse 2's
    d_lane: Width = 128
    d_rpe_in: Literal[5] = 5  # channels of a relative pose
    d_rpe: Width = 128
    d_embed: Width = 128
    n_scene_layer: SomeDepth = 4
    n_scene_head: Width = 8
    dropout: Probability = 0.1
    update_edge: bool = True
    param_out: Literal["bezier", "monomial", "none"] = "bezier"
    param_order: Depth | None = 5  # of the curve; `none` has no use for it
    # Scales the curve's last layer, which otherwise takes thousands of steps to reach tens of metres.
    init_gain: Number = 1.0
    chunk_pairs: Count = 1024  # on a CPU; 0 takes the whole batch at once, as a GPU does
    recompute: bool = False  # trade time for memory: compute the pairs again in the backward pass
    max_scene_gib: Threshold = 2.5  # a scene whose pairs of tokens would take more memory than this is refused

    def __post_init__(self) -> None:
        if self.d_embed % self.n_scene_head:
            raise UserError(f"net.d_embed is {self.d_embed}. Give a multiple of net.n_scene_head, {self.n_scene_head}.")
        if self.param_out == "bezier" and not self.param_order:
            raise UserError(f"net.param_order is {self.param_order}. A Bézier curve needs 1 or more.")
        if self.param_out == "monomial" and self.param_order is None:
            raise UserError("net.param_order is None. A monomial curve needs an order.")
        if self.param_out == "none" and self.g_pred_len < 2:
            raise UserError(f"net.g_pred_len is {self.g_pred_len}. With net.param_out=none, give 2 or more.")
        if self.in_actor != AV1_AGENT_CHANNELS and self.g_obs_len <= STEPS_LEFT_OUT:
            raise UserError(
                f"net.g_obs_len is {self.g_obs_len}, and SIMPL leaves out the first {STEPS_LEFT_OUT} steps."
            )


@dataclass(frozen=True)
class SimplLossSettings(Settings):
    section = "loss"

    cls_coef: NotNegative = 0.1
    reg_coef: NotNegative = 0.9
    mgn: NotNegative = 0.2  # by how much the winner's probability should lead
    cls_th: Threshold = 2.0  # metres: a winner that ends further off teaches no probabilities
    cls_ignore: NotNegative = 0.2  # metres: a mode that ends almost as well as the winner is no rival
    yaw_loss: bool = False


# --- The network ---


_HEAD_BIAS = "pred_net.reg.6.bias"
_POSE_NUMBERS = 16  # that a pair takes beside its edge, while its relative pose is worked out
_NUMBER_BYTES = 4


class Simpl(Forecaster):
    """The SIMPL network. It predicts every core agent, whoever was asked for: the others cost it nothing more."""

    settings_type = SimplSettings
    uses_every_parameter = True

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self.settings = settings = SimplSettings.read(cfg)
        self.channels = settings.in_actor, settings.in_lane
        self.actor_net = ActorNet(settings.in_actor, settings.d_actor, settings.n_fpn_scale, settings.norm)
        self.lane_net = LaneNet(settings.in_lane, settings.d_lane)
        self.fusion_net = Fusion(settings)
        self.pred_net = CurveDecoder(settings)

    @staticmethod
    def keys_shown_by(weights: Mapping[str, Any], cfg: dict[str, Any]) -> dict[str, Any]:
        """Tell from the weights whether the head has no curve. Such a head gives two numbers a step."""
        settings = SimplSettings.read(cfg)
        outputs = getattr(weights.get(_HEAD_BIAS), "shape", None)
        fits_a_curve = outputs == (2 * ((settings.param_order or 0) + 1),)
        return {"param_out": "none"} if outputs == (2 * settings.g_pred_len,) and not fits_a_curve else {}

    def build_inputs(self, data: Batch) -> SimplInputs:
        for scene_id, agents, pieces in zip(data.ids, data.core_agents, data.core_pieces, strict=True):
            self._require_room(scene_id, agents + pieces)
        return build_tokens(data, *self.channels)

    def _require_room(self, scene_id: str, tokens: int) -> None:
        needed_gib = tokens**2 * (self.settings.d_rpe + _POSE_NUMBERS) * _NUMBER_BYTES / 2**30
        if needed_gib > self.settings.max_scene_gib:
            raise UserError(
                f"scene {scene_id} has {tokens:,} agents and lane pieces. SIMPL relates every pair of them, which "
                f"would take {needed_gib:,.1f} GiB. Give the scene fewer, or raise net.max_scene_gib."
            )

    def forward(self, tokens: SimplInputs) -> Tensors:
        fused = self.fusion_net(self.actor_net(tokens.agents), self.lane_net(tokens.lanes), tokens)
        anchor, heading = tokens.pose[: len(fused)].chunk(2, 1)
        focal = first_rows(tokens.agent_counts, self.device)
        return self.pred_net(fused) | {
            "anchor": anchor,
            "frame": frame_of(heading),
            "index": tokens.index,
            "focal": focal,
        }

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile only the work on pairs: the rest is cheap, and its shapes differ from scene to scene."""
        self.fusion_net.pairs = torch.compile(self.fusion_net.pairs, *args, **kwargs)  # type: ignore[method-assign]


# --- Inputs: each core agent and lane piece in its own frame, and the poses of those frames ---


_LANE_FLAGS = {  # by the number of lane channels
    10: [*range(Flag.TURN_LEFT, Flag.VEHICLE_LANE), Flag.LEFT_NEIGHBOUR, Flag.RIGHT_NEIGHBOUR],
    16: [*range(Flag.INTERSECTION, len(Flag))],
}


@dataclass(frozen=True)
class SimplInputs:
    """SIMPL's inputs. Agents and pieces are each packed scene after scene, without padding."""

    agents: Tensor  # [agents, channels, steps]
    lanes: Tensor  # [pieces, 10, channels]
    pose: Tensor  # [agents + pieces, 4]: the anchor and its heading
    index: Tensor  # [agents, 2], the scene and agent of each
    agent_counts: tuple[int, ...]
    piece_counts: tuple[int, ...]


def _leading(counts: tuple[int, ...], device: torch.device) -> Tensor:
    """List (scene, i) for the first `counts[scene]` of each scene."""
    return from_host(np.argwhere(np.arange(max(counts)) < np.array(counts)[:, None]), device)


def build_tokens(data: Batch, agent_channels: int, lane_channels: int) -> SimplInputs:
    index = _leading(data.core_agents, data.kind.device)
    agents, agent_pose = _agents(data, index[:, 0], index[:, 1], measured=agent_channels != AV1_AGENT_CHANNELS)

    scene, piece = _leading(data.core_pieces, data.kind.device).unbind(1)
    points = data.lane_xy[scene, piece]
    anchor, heading = points.mean(1), unit(points[:, -1] - points[:, 0])
    local = (points - anchor[:, None]) @ frame_of(heading)
    flags = data.lane_flags[scene, piece][:, None, from_host(_LANE_FLAGS[lane_channels], scene.device)]
    lanes = torch.cat([(local[:, 1:] + local[:, :-1]) / 2, local.diff(dim=1), flags.expand(-1, 10, -1)], -1)
    pose = torch.cat([agent_pose, torch.cat([anchor, heading], 1)])
    return SimplInputs(agents.mT, lanes, pose, index, data.core_agents, data.core_pieces)


def _agents(data: Batch, scene: Tensor, agent: Tensor, measured: bool) -> tuple[Tensor, Tensor]:
    """Return each agent's steps in its own frame, [agents, steps, channels], and that frame's pose, [agents, 4]."""
    observed = data.observed
    seen = observed.valid[scene, agent]
    steps = torch.arange(seen.shape[1], device=seen.device)
    first = seen.byte().argmax(1, keepdim=True)
    filled = scene[:, None], agent[:, None], torch.where(seen, steps, first).cummax(1).values
    xy = observed.xy[filled]
    if measured:
        if observed.heading is None or observed.velocity is None:
            raise UserError("net.in_actor=14 needs measured headings and velocities, and these scenes have none.")
        headings = direction_of(observed.heading[filled])
        heading = headings[:, -1]
    else:
        heading = _travel_heading(data, xy[:, -1] - xy[:, 0], scene, agent)
    frame = frame_of(heading)
    displacement = xy.diff(dim=1, prepend=xy[:, :1]) @ frame
    pose = torch.cat([xy[:, -1], heading], 1)
    if not measured:
        return torch.cat([displacement, seen[..., None]], -1), pose
    assert observed.velocity is not None
    kind = (data.kind[scene, agent, None] == torch.arange(len(Kind), device=seen.device))[:, None] & seen[..., None]
    channels = [displacement, headings @ frame, observed.velocity[scene, agent] @ frame, kind, seen[..., None]]
    return torch.cat(channels, -1)[:, STEPS_LEFT_OUT:], pose


def _travel_heading(data: Batch, travel: Tensor, scene: Tensor, agent: Tensor) -> Tensor:
    """Return the way an agent has come; else the focal agent's; else that of the focal agent's nearest lane."""
    focal = torch.arange(len(scene), device=scene.device) - agent
    nearest = length(data.lane_xy[:, :, 5]).masked_fill(~data.lane_valid, torch.inf).argmin(1)
    piece = data.lane_xy[scene, nearest[scene]]
    for fallback in (travel[focal], piece[:, -1] - piece[:, 0]):
        travel = torch.where(length(travel)[:, None] > 1e-6, travel, fallback)
    return unit(travel)


def relative_poses(receiver: Tensor, sender: Tensor) -> Tensor:
    """Describe each pair by the cosine and sine of its turn and of its bearing, and by its distance.

    [..., receivers, 4], [..., senders, 4] -> [..., receivers, senders, 5].
    """
    x, y, cos, sin = receiver[..., :, None, :].unbind(-1)
    other_x, other_y, other_cos, other_sin = sender[..., None, :, :].unbind(-1)
    dx, dy = x - other_x, y - other_y
    distance = (dx * dx + dy * dy).clamp_min(1e-24).sqrt()
    inverse = F.threshold(distance, 1e-4, torch.inf).reciprocal()  # anchors that coincide have no bearing
    turn = [cos * other_cos + sin * other_sin, cos * other_sin - sin * other_cos]
    return torch.stack([*turn, (cos * dx + sin * dy) * inverse, (cos * dy - sin * dx) * inverse, distance / 50], -1)


# --- Encoders: one token an agent, and one a lane piece ---


def _norm(kind: str, width: int) -> nn.Module:
    return nn.BatchNorm1d(width) if kind == "BN" else nn.GroupNorm(1, width)


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int, norm: str, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(inputs, width, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv1d(width, width, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = _norm(norm, width), _norm(norm, width)
        self.downsample: nn.Module = nn.Identity()
        if (inputs, stride) != (width, 1):
            self.downsample = nn.Sequential(nn.Conv1d(inputs, width, 1, stride, bias=False), _norm(norm, width))

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


class Lateral(nn.Module):
    def __init__(self, inputs: int, width: int, norm: str) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, width, 3, 1, 1, bias=False)
        self.norm = _norm(norm, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class ActorNet(nn.Module):
    """Encodes each agent's steps with a feature pyramid over time: [agents, channels, steps] -> [agents, width]."""

    def __init__(self, channels: int, width: int, scales: int, norm: str) -> None:
        super().__init__()
        widths = [32 * 2**scale for scale in range(scales)]
        self.groups = nn.ModuleList(
            nn.Sequential(Residual(inputs, outputs, norm, 2 if scale else 1), Residual(outputs, outputs, norm))
            for scale, (inputs, outputs) in enumerate(zip([channels, *widths], widths, strict=False))
        )
        self.lateral = nn.ModuleList(Lateral(inputs, width, norm) for inputs in widths)
        self.output = Residual(width, width, norm)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = []
        for group, lateral in zip(self.groups, self.lateral, strict=True):
            x = group(x)
            pyramid.append(lateral(x))
        x = pyramid.pop()
        for finer in reversed(pyramid):
            if torch.are_deterministic_algorithms_enabled():  # on CUDA, the gradient of an interpolation is not
                steps = torch.eye(x.shape[-1], device=x.device)[None]
                x = finer + x @ F.interpolate(steps, finer.shape[-1], mode="linear")[0]
            else:
                x = finer + F.interpolate(x, finer.shape[-1], mode="linear")
        return self.output(x)[:, :, -1]


class Aggregate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = blocks(width, width, width)
        self.fc2: Any = blocks(2 * width, width, width)
        self.norm = LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.fc1(x)
        joint, *rest = self.fc2
        own, pooled = joint.weight.chunk(2, 1)  # the pooled half is projected once, not once a node
        z = F.linear(y, own).add_(F.linear(y.amax(1, keepdim=True), pooled, joint.bias))
        for layer in rest:
            z = layer(z)
        return self.norm(x + z)


class LaneNet(nn.Module):
    """Encodes each lane piece's nodes as a PointNet does: [pieces, nodes, channels] -> [pieces, width]."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.proj = blocks(channels, width)
        self.aggre1, self.aggre2 = Aggregate(width), Aggregate(width)

    def forward(self, x: Tensor) -> Tensor:
        return torch.amax(self.aggre2(self.aggre1(self.proj(x))), 1)


# --- Fusion: attention over all ordered pairs of a scene's tokens, where nine tenths of the time goes ---
# These rewrites change no result:
# - The pair memory is linear before its norm, so tokens are projected once each, not once a pair.
# - The key projection is folded into the query, and the value projection follows the weighted sum.
# - Only agents are decoded, so the last layer, and the edge update before it, have agent receivers only.


_MASKED_LOGIT = 1e4  # taken from the logit of a sender that is only padding


class FusionLayer(nn.Module):
    """One layer of the symmetric fusion transformer. A pair's memory mixes its edge with its two tokens."""

    def __init__(self, width: int, edge_width: int, heads: int, dropout: float, update_edge: bool) -> None:
        super().__init__()
        self.heads, self.dropout, self.update_edge = heads, dropout, update_edge
        self.widths = [edge_width, width, width]
        self.proj_memory: Any = blocks(sum(self.widths), width)
        if update_edge:
            self.proj_edge = blocks(width, edge_width)
            self.norm_edge = LayerNorm(edge_width)
        self.multihead_attn = nn.MultiheadAttention(width, heads)  # only holds the weights
        self.linear1, self.linear2 = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.norm2, self.norm3 = nn.LayerNorm(width), nn.LayerNorm(width)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the edge's weights, each token's share of a memory as receiver and as sender, and its queries."""
        edge, receiver, sender = self.proj_memory[0].weight.split(self.widths, 1)
        query, key, _ = self.multihead_attn.in_proj_weight.chunk(3)
        queries = F.linear(x, query, self.multihead_attn.in_proj_bias[: len(query)]).unflatten(-1, (self.heads, -1))
        key = key.unflatten(0, (self.heads, -1)) * queries.shape[-1] ** -0.5
        folded = torch.einsum("...hc,hcd->...hd", queries, key).contiguous()  # the key's bias cancels in the softmax
        as_receiver = F.linear(x, receiver, self.proj_memory[0].bias)
        return edge.contiguous(), as_receiver, F.linear(x, sender), folded

    def pairs(
        self,
        edge: Tensor,
        weight: Tensor,
        receiver: Tensor,
        sender: Tensor,
        query: Tensor,
        mask: Tensor | None,
        update: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Do all the work that is done once a pair. `edge` is [scenes, receivers, senders, width].

        Returns the next edges, each head's weighted sum of memories, and the sum of its weights after dropout.
        """
        memory = self.proj_memory[1](F.linear(edge, weight).add_(receiver[:, :, None]).add_(sender[:, None])).relu_()
        logits = query @ memory.mT
        weights = F.dropout((logits if mask is None else logits + mask).softmax(-1), self.dropout, self.training)
        if update:
            edge = self.norm_edge(edge + self.proj_edge(memory))
        return edge, weights @ memory, weights.sum(-1)

    def finish(self, x: Tensor, pooled: Tensor, mass: Tensor) -> Tensor:
        """Project the pooled memories to values, and update the tokens with them and an MLP."""
        drop = partial(F.dropout, p=self.dropout, training=self.training)
        value = self.multihead_attn.in_proj_weight.chunk(3)[2].unflatten(0, (self.heads, -1))
        bias = self.multihead_attn.in_proj_bias.chunk(3)[2].view(self.heads, -1)
        attended = torch.einsum("...hd,hcd->...hc", pooled, value) + mass[..., None] * bias
        x = self.norm2(x + drop(self.multihead_attn.out_proj(attended.flatten(-2))))
        return self.norm3(x + drop(self.linear2(drop(self.linear1(x).relu_()))))


class Fusion(nn.Module):
    """The stack of fusion layers. A GPU takes the whole batch, padded, and a CPU `chunk_pairs` pairs at a time."""

    def __init__(self, settings: SimplSettings) -> None:
        super().__init__()
        width, edge_width, count = settings.d_embed, settings.d_rpe, settings.n_scene_layer
        self.chunk_pairs, self.recompute = settings.chunk_pairs, settings.recompute
        self.proj_actor, self.proj_lane = blocks(settings.d_actor, width), blocks(settings.d_lane, width)
        self.proj_rpe_scene = blocks(settings.d_rpe_in, edge_width)
        layers = []
        for depth in range(count):
            update_edge = settings.update_edge and depth < count - 1  # nothing would read the last layer's edges
            layers.append(FusionLayer(width, edge_width, settings.n_scene_head, settings.dropout, update_edge))
        self.fuse_scene = nn.ModuleDict({"fusion": nn.ModuleList(layers)})

    def forward(self, agents: Tensor, lanes: Tensor, tokens: SimplInputs) -> Tensor:
        """Fuse the packed agent and lane tokens, and return the agents': [agents, width]."""
        x = torch.cat([self.proj_actor(agents), self.proj_lane(lanes)])
        scenes = np.arange(len(tokens.agent_counts))
        in_chunks = self.chunk_pairs > 0 and x.device.type == "cpu"
        groups = np.split(scenes, len(scenes)) if in_chunks else [scenes]  # a scene by itself needs no padding
        fused = []
        for group in groups:
            slots = _slots(tokens, group)
            rows = from_host(slots.rows, x.device)
            mask = None if in_chunks else (from_host(slots.is_token, x.device)[:, None, None] - 1) * _MASKED_LOGIT
            padded = self._fuse(x[rows], tokens.pose[rows], mask, slots.is_agent.shape[1])
            fused.append(padded.flatten(0, 1)[from_host(np.flatnonzero(slots.is_agent), x.device)])
        return torch.cat(fused)

    def _fuse(self, x: Tensor, pose: Tensor, mask: Tensor | None, agents: int) -> Tensor:
        """Run the layers: [scenes, tokens, width], each scene's agents first -> [scenes, agents, width].

        The receivers are taken in chunks, each with all the senders. No chunk holds both agents and lanes, so the
        chunks of lanes can be left out once nothing depends on them.
        """
        tokens = x.shape[1]
        chunk_size = max(1, self.chunk_pairs // tokens) if mask is None else tokens
        agent_chunks = _chunk_sizes(agents, chunk_size)
        chunks = agent_chunks + _chunk_sizes(tokens - agents, chunk_size)
        edges = list(relative_poses(pose, pose).split(chunks, 1))  # each [scenes, receivers, senders, channels]

        layers: Any = self.fuse_scene["fusion"]
        for depth, layer in enumerate(layers):
            layers_after = len(layers) - 1 - depth
            edge_weight, as_receiver, as_sender, query = layer.project(x)
            receivers, queries = as_receiver.split(chunks, 1), query.split(chunks, 1)
            on_pairs = self._work_on_pairs(layer, is_first=depth == 0)
            pooled, mass = [], []
            for chunk in range(len(chunks) if layers_after else len(agent_chunks)):
                read_again = chunk < len(agent_chunks) or layers_after > 1  # the last layer has agent receivers only
                update = layer.update_edge and read_again
                edges[chunk], chunk_pooled, chunk_mass = on_pairs(
                    edges[chunk], edge_weight, receivers[chunk], as_sender, queries[chunk], mask, update
                )
                pooled.append(chunk_pooled)
                mass.append(chunk_mass)
            x = layer.finish(x if layers_after else x[:, :agents], torch.cat(pooled, 1), torch.cat(mass, 1))
        return x

    def _work_on_pairs(self, layer: FusionLayer, is_first: bool) -> Callable[..., Any]:
        """Return the layer's work on pairs. With `recompute`, the backward pass computes them again."""
        return partial(run_part, self.recompute, self.pairs, layer, is_first)

    def pairs(self, layer: FusionLayer, first: bool, edge: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Run a layer on some pairs. The first layer embeds the relative poses as it goes, while they are in cache."""
        return layer.pairs(self.proj_rpe_scene(edge) if first else edge, *rest)


class _Slots(NamedTuple):
    """Some scenes' tokens laid out one scene a row: its agents, then its lane pieces, then padding."""

    rows: np.ndarray  # [scenes, slots]: where each slot's token lies among the packed ones; 0 for padding
    is_token: np.ndarray  # [scenes, slots]
    is_agent: np.ndarray  # [scenes, the most agents in a scene]


def _slots(tokens: SimplInputs, scenes: np.ndarray) -> _Slots:
    """Lay out these scenes' tokens. They come packed: the agents of every scene, and then the pieces of every scene."""
    agent_counts, piece_counts = np.array(tokens.agent_counts), np.array(tokens.piece_counts)
    first_agent = (agent_counts.cumsum() - agent_counts)[scenes, None]
    first_piece = (agent_counts.sum() + piece_counts.cumsum() - piece_counts)[scenes, None]
    agents, pieces = agent_counts[scenes, None], piece_counts[scenes, None]
    slot = np.arange((agents + pieces).max())
    is_agent, is_token = slot < agents, slot < agents + pieces
    rows = np.where(is_agent, first_agent + slot, first_piece + slot - agents)
    return _Slots(rows * is_token, is_token, is_agent[:, : agents.max()])


def _chunk_sizes(count: int, most: int) -> list[int]:
    return [min(most, count - start) for start in range(0, count, most)]


# --- Decoder: from an agent's token to its modes ---


def curve_bases(param_out: str, order: int, steps: int, step_s: float = STEP_S) -> tuple[Tensor, Tensor]:
    """Return the matrices from a curve's parameters to its points and its velocities: each [steps, parameters]."""
    t = torch.linspace(0, 1, steps, dtype=torch.float64)
    if param_out == "bezier":
        points = bernstein(order, t)
        slopes = order * bernstein(order - 1, t) @ torch.eye(order + 1, dtype=t.dtype).diff(dim=0)
    elif param_out == "monomial":
        powers = torch.arange(order + 1)
        points, slopes = t[:, None] ** powers, powers * t[:, None] ** (powers - 1).clamp_min(0)
    else:
        points = torch.eye(steps, dtype=t.dtype)
        slopes = torch.gradient(points, dim=0)[0] * steps
    return points.float(), (slopes / (steps * step_s)).float()


class CurveDecoder(nn.Module):
    points: Tensor
    slopes: Tensor

    def __init__(self, settings: SimplSettings) -> None:
        super().__init__()
        width, self.modes = settings.d_embed, settings.g_num_modes
        points, slopes = curve_bases(
            settings.param_out, settings.param_order or 0, settings.g_pred_len, settings.g_step_s
        )
        self.register_buffer("points", points, persistent=False)
        self.register_buffer("slopes", slopes, persistent=False)
        self.multihead_proj = blocks(width, width * self.modes // 2, width * self.modes)
        self.cls = blocks(width, width, width, head=1)
        self.reg = blocks(width, width, width, head=2 * points.shape[1])
        with torch.no_grad():
            self.reg[-1].get_parameter("weight").mul_(settings.init_gain)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        modes = self.multihead_proj(x).unflatten(1, (self.modes, -1))
        logit, hidden = self.cls(modes)[..., 0], self.reg[:-1](modes)
        with torch.autocast(x.device.type, enabled=False):
            curve = self.reg[-1](hidden.float()).unflatten(-1, (-1, 2))
            return {"prob": logit.float().softmax(1), "xy": self.points @ curve, "velocity": self.slopes @ curve}


# --- The loss ---


class SimplLoss(MeanLoss):
    """The winning mode's error, a margin on its probability, and the error of its heading."""

    settings_type = SimplLossSettings

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self.settings = SimplLossSettings.read(cfg)

    def terms(self, out: Tensors, data: Batch) -> Terms:
        settings = self.settings
        truth, valid = local_truth(out, data)
        last = last_seen(valid)
        valid = valid & (last > 0)[:, None]
        rows = torch.arange(len(last), device=last.device)
        final = length(out["xy"][rows, :, last].detach() - at_step(truth, last)[:, None])
        lowest, winner = final.min(1)

        shortfall = settings.mgn - (out["prob"][rows, winner, None] - out["prob"])
        close = (last > 0) & (lowest < settings.cls_th)
        rivals = close[:, None] & (final - lowest[:, None] > settings.cls_ignore) & (shortfall > 0)
        error = F.smooth_l1_loss(out["xy"][rows, winner], truth, reduction="none").sum(-1)
        terms = {
            "cls_loss": (settings.cls_coef * (shortfall * rivals).sum(), rivals.sum()),
            "reg_loss": (settings.reg_coef * (error * valid).sum(), valid.sum()),
        }
        if settings.yaw_loss and data.future.heading is None:
            warnings.warn("loss.yaw_loss has no effect, since these scenes have no headings", stacklevel=1)
        if settings.yaw_loss and data.future.heading is not None:
            scene, agent = out["index"].unbind(1)
            kind = data.kind[scene, agent, None]
            steered = valid & (kind <= Kind.BUS) & (kind != Kind.PEDESTRIAN)
            heading = direction_of(data.future.heading[scene, agent]) @ out["frame"]
            cosine = F.cosine_similarity(out["velocity"][rows, winner], heading, dim=-1)
            terms["yaw_loss"] = (((1 - cosine) / 2 * steered).sum(), steered.sum())
        return terms
