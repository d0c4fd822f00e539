"""HiVT (Zhou, Ye, Wang, Wu and Lu, CVPR 2022). Modules are named as in its authors' checkpoints.

The local encoder gives each agent its neighbours at every step, then its own history, then its lanes. The global
interactor lets all agents read each other, and the decoder gives a Laplace distribution for each mode and step.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data.batch import Batch, MapBatch, first_rows, is_target
from data.road_map import ABSENT, Element, Part
from data.shared_keys import SharedKeys
from data.vocabulary import Flag
from models.attention import Block, Edges, KeysAndValues, SequenceAttention, attend_along, group_edges
from models.base import (
    Forecaster,
    LossWithoutKeys,
    MeanLoss,
    Tensors,
    Terms,
    laplace_cost,
    local_truth,
    of_mode,
    require_room,
    summed_distance,
)
from models.inputs import rounded_tracks, seen_twice, whole_map_of
from models.layers import (
    Dropout,
    ThinNorms,
    blocks,
    in_float32,
    initialise,
    learnt_rows,
    rows_of,
    rows_or_zeros,
    rows_where,
)
from utils.arrays import last_seen
from utils.errors import UserError
from utils.geometry import at_step, frame_of, is_within, length, unit
from utils.settings import Positive, Probability, SomeDepth, Threshold, Width

# --- The keys. They have the authors' names, and the defaults are those of HiVT-64 ---


@dataclass(frozen=True)
class HivtSettings(SharedKeys):
    section = "net"

    embed_dim: Width = 64
    num_heads: Width = 8
    dropout: Probability = 0.1
    num_temporal_layers: SomeDepth = 4
    num_global_layers: SomeDepth = 3
    local_radius: Positive = 50.0  # metres, within which an agent reads tracks and lanes
    max_scene_pairs: Threshold = 1e7  # a scene with more pairs of tracks and lane points to search is refused

    def __post_init__(self) -> None:
        if self.embed_dim % self.num_heads:
            raise UserError(f"net.embed_dim is {self.embed_dim}. Give a multiple of net.num_heads, {self.num_heads}.")


# --- The network ---


class Hivt(Forecaster):
    """The HiVT network. It encodes every agent that is seen now, since they all read each other."""

    settings_type = HivtSettings
    uses_every_parameter = True
    whole_map = True
    allows_inference_mode = True

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self.settings = settings = HivtSettings.read(cfg)
        self.local_encoder = _LocalEncoder(settings)
        self.global_interactor = GlobalInteractor(settings)
        self.decoder = _LaplaceDecoder(settings)
        initialise(self)

    @staticmethod
    def keys_shown_by(weights: Mapping[str, Any], cfg: dict[str, Any]) -> dict[str, Any]:
        shape = getattr(weights.get("global_interactor.norm.weight"), "shape", None)
        return {"embed_dim": shape[0]} if shape else {}

    def build_inputs(self, data: Batch) -> HivtInputs:
        return build_graph(data, self.settings)

    def host_builder(self) -> Callable[[Batch], HivtInputs]:
        return partial(build_graph, settings=self.settings)

    def forward(self, graph: HivtInputs) -> Tensors:
        local = self.local_encoder(graph)
        modes = self.global_interactor(local, graph.from_agents, graph.target_row)
        return self.decoder(rows_of(local, graph.target_row), modes) | {
            "anchor": graph.agents.xy[graph.target_row],
            "frame": graph.agents.frame[graph.target_row],
            "index": graph.targets,
            "focal": graph.focal,
        }

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile only the attention over time. The blocks of edges differ in number from batch to batch."""
        self.local_encoder.temporal_encoder.compile(*args, **kwargs)


class _LocalEncoder(nn.Module):
    def __init__(self, settings: HivtSettings) -> None:
        super().__init__()
        self.aa_encoder = AgentAgentEncoder(settings)
        self.temporal_encoder = TemporalEncoder(settings)
        self.al_encoder = AgentLaneEncoder(settings)

    def forward(self, graph: HivtInputs) -> Tensor:
        """Encode each agent with its neighbours, its history and its lanes: [agents, width]."""
        agents = self.temporal_encoder(self.aa_encoder.encode(graph), graph.observation)
        return self.al_encoder.encode(agents, graph.from_lanes)


# --- Inputs. Every vector is turned into the frame of the agent that reads it ---
# Tracks are all that were seen at any observed step. Agents are those that are seen now, and any other target.


TURNS = 3  # none, left and right
_CPU_BLOCK_SLOTS = 2**12  # HiVT's edges are narrow, so more of them fit in the cache
_LEAST_MOVE_M = 1e-6  # below the rounding of any city's coordinates


class AgentFrames(NamedTuple):
    scene: Tensor  # [agents]
    xy: Tensor  # [agents, 2]: where it was last seen
    frame: Tensor  # [agents, 2, 2]; its first column is the heading


class HivtInputs(NamedTuple):
    """HiVT's graph. An observation is an agent at a step at which it was seen. An edge's scalars are two vectors."""

    agents: AgentFrames
    observation: Tensor  # [agents, steps]: the row of each, or ABSENT
    observation_step: Tensor  # [observations]
    move: Tensor  # [observations, 2], from the step before
    is_first: Tensor  # [observations]: whether it was unseen at the step before
    from_tracks: Edges  # to observations: the track's move, and its offset
    from_lanes: Edges  # to agents: the segment's vector, and its start's offset. Its flags are the category
    from_agents: Edges  # to agents: the other's offset, and its heading
    target_row: Tensor  # [targets]: their rows among the agents
    targets: Tensor  # [targets, 2]
    focal: Tensor  # [scenes]


def build_graph(data: Batch, settings: HivtSettings) -> HivtInputs:
    sizes = zip(map(len, data.track_ids), whole_map_of(data).line_count.sum(1).tolist(), strict=True)
    pairs = [tracks * (tracks * settings.g_obs_len + points) for tracks, points in sizes]
    require_room(data, pairs, settings.max_scene_pairs)
    xy, valid, radius_m = data.observed.xy, data.observed.valid, settings.local_radius  # [scenes, tracks, steps, ...]
    has_move = seen_twice(valid)
    move = xy.diff(dim=2, prepend=xy[:, :, :1]) * has_move[..., None]
    is_agent = valid[:, :, -1] | is_target(data)
    scene, track = is_agent.nonzero().unbind(1)
    last_xy = at_step(xy[scene, track], last_seen(valid[scene, track]))
    agents = AgentFrames(scene, last_xy, frame_of(headings(data)[scene, track]))

    is_seen = valid[scene, track]  # [agents, steps]
    agent, step = is_seen.nonzero().unbind(1)
    observation = scene[agent], track[agent], step
    frame = rows_of(agents.frame, agent)
    agent_row = rows_where(is_agent)  # [scenes, tracks]
    return HivtInputs(
        agents=agents,
        observation=rows_where(is_seen),
        observation_step=step,
        move=torch.bmm(move[observation][:, None], frame)[:, 0],
        is_first=~has_move[observation],
        from_tracks=_from_tracks(data, move, observation, frame, radius_m),
        from_lanes=_from_lanes(data, agents, radius_m),
        from_agents=_from_agents(agents, agent_row.masked_fill(~valid[:, :, -1], ABSENT)),
        target_row=agent_row[data.targets.unbind(1)],
        targets=data.targets,
        focal=first_rows(data.target_counts, xy.device),
    )


def headings(data: Batch) -> Tensor:
    """Return the way that each track went between its last two observations, however old: [scenes, tracks, 2].

    One that did not move takes the way of the ego vehicle's last step, and failing that the city's x axis.
    """
    xy, valid = rounded_tracks(data), data.observed.valid
    last = last_seen(valid)
    is_earlier = valid & (torch.arange(valid.shape[2], device=xy.device) < last[..., None])
    own_way = (at_step(xy, last) - at_step(xy, last_seen(is_earlier))) * is_earlier.any(2, keepdim=True)
    is_ego_now = data.ego & valid[:, :, -2:].all(2)
    ego_way = (own_way * is_ego_now[..., None]).sum(1, keepdim=True)

    heading = torch.eye(2, device=xy.device)[0]
    for way in (ego_way, own_way):
        heading = torch.where(length(way)[..., None] > _LEAST_MOVE_M, unit(way), heading)
    return heading


def _from_tracks(data: Batch, move: Tensor, observation: tuple[Tensor, ...], frame: Tensor, radius_m: float) -> Edges:
    """Connect each observation to the other tracks that were within the radius at its step."""
    scene, track, step = observation
    xy, valid = data.observed.xy, data.observed.valid
    _, tracks, steps = valid.shape
    own_xy = xy[observation]
    is_other = torch.arange(tracks, device=xy.device) != track[:, None]  # [observations, tracks]
    is_near = is_other & valid[scene, :, step] & is_within(xy[scene, :, step], own_xy[:, None], radius_m)
    receiver, other = is_near.nonzero().unbind(1)
    sender = (rows_of(scene, receiver) * tracks + other) * steps + rows_of(step, receiver)
    offset = rows_of(xy.flatten(0, 2), sender) - rows_of(own_xy, receiver)
    scalars = _as_seen(rows_of(move.flatten(0, 2), sender), offset, rows_of(frame, receiver))
    return group_edges(receiver, sender, [len(scene)], scalars, cpu_slots=_CPU_BLOCK_SLOTS)


def _from_lanes(data: Batch, agents: AgentFrames, radius_m: float) -> Edges:
    """Connect each agent to the lane segments within the radius. A segment joins two points of a centre line."""
    road_map = whole_map_of(data)
    _require_centre_lines(data, road_map)
    line = road_map.point_line.clamp_min(0)  # [scenes, points]
    has_next = road_map.point_line.diff(dim=1, append=torch.full_like(line[:, :1], ABSENT)) == 0
    is_start = has_next & (road_map.point_line != ABSENT) & (road_map.line_part.gather(1, line) == Part.CENTRE)
    is_near = is_start[agents.scene] & is_within(rows_of(road_map.xy, agents.scene), agents.xy[:, None], radius_m)

    receiver, point = is_near.nonzero().unbind(1)
    sender = rows_of(agents.scene, receiver) * line.shape[1] + point
    start, end = (rows_of(road_map.xy.flatten(0, 1), rows) for rows in (sender, sender + 1))
    scalars = _as_seen(end - start, start - rows_of(agents.xy, receiver), rows_of(agents.frame, receiver))
    line_category = _categories(road_map.element_flags).gather(1, road_map.line_element.clamp_min(0))
    category = rows_of(line_category.gather(1, line).flatten(), sender)
    return group_edges(receiver, sender, [len(agents.scene)], scalars, category, _CPU_BLOCK_SLOTS)


def _categories(flags: Tensor) -> Tensor:
    """Turn flags into a place in a table of [in an intersection, turn, traffic control]: [..., Flag] -> [...]."""
    turn = torch.where(flags[..., Flag.TURN_RIGHT], 2, flags[..., Flag.TURN_LEFT].long())
    return (flags[..., Flag.INTERSECTION] * TURNS + turn) * 2 + flags[..., Flag.TRAFFIC_CONTROL]


def _require_centre_lines(data: Batch, road_map: MapBatch) -> None:
    lacking = (road_map.element_kind == Element.LANE).sum(1) - (road_map.line_part == Part.CENTRE).sum(1)
    for scene_id, count in zip(data.ids, lacking.tolist(), strict=True):
        if count > 0:
            raise UserError(f"HiVT reads lanes by their centre lines, and {count} lanes of scene {scene_id} have none.")


def _from_agents(agents: AgentFrames, row_if_seen_now: Tensor) -> Edges:
    candidates = row_if_seen_now[agents.scene]  # [agents, tracks]
    is_other = candidates != torch.arange(len(candidates), device=candidates.device)[:, None]
    receiver, column = (is_other & (candidates != ABSENT)).nonzero().unbind(1)
    sender = candidates[receiver, column]
    offset = rows_of(agents.xy, sender) - rows_of(agents.xy, receiver)
    scalars = _as_seen(offset, rows_of(agents.frame[..., 0], sender), rows_of(agents.frame, receiver))
    return group_edges(receiver, sender, [len(candidates)], scalars, cpu_slots=_CPU_BLOCK_SLOTS)


def _as_seen(first: Tensor, second: Tensor, frame: Tensor) -> Tensor:
    """Turn two vectors of each edge into its receiver's frame: [edges, 4]."""
    return torch.bmm(torch.stack([first, second], 1), frame).flatten(1)


# --- Building blocks: embeddings of vectors, gated attention along edges, and attention over time ---


_FEED_FORWARD_RATIO = 4


class VectorEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = blocks(2, width, width, head=width).append(nn.LayerNorm(width))

    def forward(self, vector: Tensor) -> Tensor:
        return self.embed(vector)


class PairEmbedding(nn.Module):
    """Embeds an edge's two vectors. Each passes an MLP of its own, and their sum passes a third."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.module_list = nn.ModuleList(blocks(2, width, head=width) for _ in range(2))
        self.aggr_embed = nn.Sequential(
            nn.LayerNorm(width), nn.ReLU(inplace=True), nn.Linear(width, width), nn.LayerNorm(width)
        )

    def forward(self, edges: Edges, category_table: Tensor | None = None) -> Edges:
        """Embed the edges. With a table, the row of each edge's category joins the sum."""
        first_linears, first_norms, _, last_linears = zip(*self.module_list, strict=True)
        first = ThinNorms(first_linears, first_norms)
        last_weights = torch.stack([linear.weight for linear in last_linears]).mT
        last_bias = last_linears[0].bias + last_linears[1].bias

        def embed(block: Block) -> Tensor:
            assert block.scalars is not None
            vectors = block.scalars.view(-1, 2, 2).transpose(0, 1)  # [2, slots, 2]
            hidden = torch.bmm(first.factors(vectors), first.matrix.mT).relu_()
            start = last_bias
            if category_table is not None and block.category is not None:
                start = F.embedding(block.category.flatten(), category_table + last_bias)
            total = torch.addbmm(start, hidden, last_weights)  # both last Linears, and their sum
            return self.aggr_embed(total).unflatten(0, block.sender.shape)

        return edges.embedded(embed)


class _GatedUnit(nn.Module):
    """Attention along edges, where a gate mixes a receiver's message with its own state. An MLP follows."""

    def __init__(self, settings: HivtSettings) -> None:
        super().__init__()
        width, hidden = settings.embed_dim, _FEED_FORWARD_RATIO * settings.embed_dim
        self.heads = settings.num_heads
        self.drop = Dropout(settings.dropout)
        self.norm1 = nn.LayerNorm(width)
        self.lin_self = nn.Linear(width, width)
        self.lin_ih = nn.Linear(width, width)
        self.lin_hh = nn.Linear(width, width)
        self.out_proj = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(inplace=True), self.drop, nn.Linear(hidden, width))

    def forward(self, x: Tensor, edges: Edges) -> Tensor:
        """Update the receivers: [receivers, width] -> [receivers, width]."""
        own = self.norm1(x)
        message = self.gather_messages(own, edges)
        gate = (self.lin_ih(message) + self.lin_hh(own)).sigmoid()
        x = x + self.drop(self.out_proj(message.lerp(self.lin_self(own), gate)))
        return x + self.drop(self.mlp(self.norm2(x)))

    def gather_messages(self, own: Tensor, edges: Edges) -> Tensor:
        raise NotImplementedError

    def attend(self, edges: Edges, query: Tensor, senders: Tensor | None, maps: KeysAndValues) -> Tensor:
        by_head = query.view(len(query), 1, self.heads, -1)
        return attend_along(edges, by_head, senders, maps, self.drop.p if self.training else 0.0)[:, 0]


class LocalUnit(_GatedUnit):
    """A gated unit whose keys and values come from the edges alone."""

    def __init__(self, settings: HivtSettings) -> None:
        super().__init__(settings)
        width = settings.embed_dim
        self.lin_q = nn.Linear(width, width)
        self.lin_k = _key_map(width)
        self.lin_v = nn.Linear(width, width)

    def gather_messages(self, own: Tensor, edges: Edges) -> Tensor:
        maps = KeysAndValues(self.lin_k.weight, self.lin_v.weight, self.lin_v.bias)
        return self.attend(edges, self.lin_q(own), None, maps)


class GlobalUnit(_GatedUnit):
    """A gated unit whose keys and values come from the edges and from the sending agents."""

    def __init__(self, settings: HivtSettings) -> None:
        super().__init__(settings)
        width = settings.embed_dim
        self.lin_q_node = nn.Linear(width, width)
        self.lin_k_node = _key_map(width)
        self.lin_k_edge = _key_map(width)
        self.lin_v_node = nn.Linear(width, width)
        self.lin_v_edge = nn.Linear(width, width)

    def gather_messages(self, own: Tensor, edges: Edges) -> Tensor:
        maps = KeysAndValues(
            key_weight=torch.cat([self.lin_k_edge.weight, self.lin_k_node.weight], 1),
            value_weight=torch.cat([self.lin_v_edge.weight, self.lin_v_node.weight], 1),
            value_bias=self.lin_v_edge.bias + self.lin_v_node.bias,
        )
        return self.attend(edges, self.lin_q_node(own), own, maps)


def _key_map(width: int) -> nn.Linear:
    """Make a Linear for keys. Its bias changes no result, so it is not trained, but the authors' files hold it."""
    linear = nn.Linear(width, width)
    linear.bias.requires_grad_(False)
    return linear


class _ShortAttention(SequenceAttention):
    """Attention with dropout. On so few steps, plain products are quicker than the fused kernel."""

    def __init__(self, settings: HivtSettings) -> None:
        super().__init__(settings.embed_dim, settings.num_heads)
        self.drop = Dropout(settings.dropout)
        for query_key_or_value in self.in_proj_weight.chunk(3):
            nn.init.xavier_uniform_(query_key_or_value)

    def weighted_values(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        assert mask is not None
        score = torch.baddbmm(mask, query.flatten(0, 1), key.flatten(0, 1).mT, alpha=query.shape[3] ** -0.5)
        return torch.bmm(self.drop(score.softmax(2)), value.flatten(0, 1)).view(query.shape)


class TemporalLayer(nn.Module):
    """Self-attention and an MLP, each after a norm."""

    def __init__(self, settings: HivtSettings) -> None:
        super().__init__()
        width, hidden = settings.embed_dim, _FEED_FORWARD_RATIO * settings.embed_dim
        self.drop = Dropout(settings.dropout)
        self.norm1 = nn.LayerNorm(width)
        self.self_attn = _ShortAttention(settings)
        self.norm2 = nn.LayerNorm(width)
        self.linear1 = nn.Linear(width, hidden)
        self.linear2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Update and return the last tokens of x, [agents, tokens, width]. `mask` is [queries, tokens]."""
        queries = len(mask)
        normed = self.norm1(x)
        x = x[:, -queries:] + self.drop(self.self_attn.among(normed[:, -queries:], normed, mask))
        return x + self.drop(self.linear2(self.drop(self.linear1(self.norm2(x)).relu_())))


# --- The four encoders ---


class AgentAgentEncoder(LocalUnit):
    def __init__(self, settings: HivtSettings) -> None:
        super().__init__(settings)
        self.bos_token = learnt_rows(settings.g_obs_len, settings.embed_dim)  # in place of a move that is not known
        self.center_embed = VectorEmbedding(settings.embed_dim)
        self.nbr_embed = PairEmbedding(settings.embed_dim)

    def encode(self, graph: HivtInputs) -> Tensor:
        """Encode each observation's move with its neighbours': [observations, width]."""
        first = rows_of(self.bos_token, graph.observation_step)
        x = torch.where(graph.is_first[:, None], first, self.center_embed(graph.move))
        return self(x, self.nbr_embed(graph.from_tracks))


class TemporalEncoder(nn.Module):
    """Sums up an agent's steps in one last token. Each token attends to itself and the earlier ones."""

    attn_mask: Tensor

    def __init__(self, settings: HivtSettings) -> None:
        super().__init__()
        steps, width = settings.g_obs_len, settings.embed_dim
        self.padding_token = learnt_rows(steps, 1, width)
        self.cls_token = learnt_rows(1, 1, width)
        self.pos_embed = learnt_rows(steps + 1, 1, width)
        self.register_buffer("attn_mask", torch.full((steps + 1, steps + 1), -torch.inf).triu(1))
        self.transformer_encoder = _TemporalStack(settings)

    def forward(self, observations: Tensor, rows: Tensor) -> Tensor:
        """Encode the histories: [observations, width] and their rows, [agents, steps] -> [agents, width]."""
        x = torch.where((rows == ABSENT)[..., None], self.padding_token[:, 0], rows_or_zeros(observations, rows))
        x = torch.cat([x, self.cls_token.expand(len(x), -1, -1)], 1) + self.pos_embed[:, 0]
        return self.transformer_encoder(x, self.attn_mask)


class _TemporalStack(nn.Module):
    def __init__(self, settings: HivtSettings) -> None:
        super().__init__()
        self.layers = nn.ModuleList(TemporalLayer(settings) for _ in range(settings.num_temporal_layers))
        self.norm = nn.LayerNorm(settings.embed_dim)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        *early_layers, last_layer = self.layers
        for layer in early_layers:
            x = layer(x, mask)
        return self.norm(last_layer(x, mask[-1:])[:, 0])  # only the last token is kept, so only it is a query


class AgentLaneEncoder(LocalUnit):
    def __init__(self, settings: HivtSettings) -> None:
        super().__init__(settings)
        self.is_intersection_embed = learnt_rows(2, settings.embed_dim)
        self.turn_direction_embed = learnt_rows(TURNS, settings.embed_dim)
        self.traffic_control_embed = learnt_rows(2, settings.embed_dim)
        self.lane_embed = PairEmbedding(settings.embed_dim)

    def encode(self, agents: Tensor, from_lanes: Edges) -> Tensor:
        """Update the agents from their lanes: [agents, width] -> [agents, width]."""
        by_flags = self.is_intersection_embed[:, None, None] + self.turn_direction_embed[:, None]
        by_flags = by_flags + self.traffic_control_embed  # [2, TURNS, 2, width]
        return self(agents, self.lane_embed(from_lanes, by_flags.flatten(0, 2)))


class GlobalInteractor(nn.Module):
    def __init__(self, settings: HivtSettings) -> None:
        super().__init__()
        width = settings.embed_dim
        self.rel_embed = PairEmbedding(width)
        self.global_interactor_layers = nn.ModuleList(GlobalUnit(settings) for _ in range(settings.num_global_layers))
        self.norm = nn.LayerNorm(width)
        self.multihead_proj = nn.Linear(width, settings.g_num_modes * width)

    def forward(self, agents: Tensor, from_agents: Edges, target: Tensor) -> Tensor:
        """Let all agents read each other: [agents, width] -> [targets, modes, width]."""
        edges = self.rel_embed(from_agents)
        for layer in self.global_interactor_layers:
            agents = layer(agents, edges)
        return self.multihead_proj(self.norm(rows_of(agents, target))).unflatten(1, (-1, agents.shape[1]))


# --- The decoder ---


_LEAST_SCALE_M = 1e-3


class _LaplaceDecoder(nn.Module):
    def __init__(self, settings: HivtSettings) -> None:
        super().__init__()
        width = settings.embed_dim
        self.aggr_embed = blocks(2 * width, width)
        self.loc = blocks(width, width, head=2 * settings.g_pred_len)
        self.scale = blocks(width, width, head=2 * settings.g_pred_len)
        self.pi = blocks(2 * width, width, width, head=1)

    def forward(self, local: Tensor, modes: Tensor) -> Tensors:
        """Decode the targets' `local` states, [targets, width], and `modes`, [targets, modes, width]."""
        local = local[:, None].expand_as(modes)
        logit = in_float32(self.pi, torch.cat([local, modes], 2))[..., 0]
        hidden = self.aggr_embed(torch.cat([modes, local], 2))
        return {
            "xy": in_float32(self.loc, hidden).unflatten(2, (-1, 2)),
            "scale": _LEAST_SCALE_M + F.elu(in_float32(self.scale, hidden)).unflatten(2, (-1, 2)) + 1,
            "logit": logit,
            "prob": logit.softmax(1),
        }


# --- The loss ---


_LEAST_OBSERVATIONS = 2  # with fewer, an agent has no heading of its own


class HivtLoss(MeanLoss):
    """The winning mode's Laplace cost, and probabilities that favour the modes which came closer."""

    settings_type = LossWithoutKeys

    def terms(self, out: Tensors, data: Batch) -> Terms:
        truth, _ = local_truth(out, data)
        valid = _steps_that_count(data, out["index"])
        steps = valid.sum(1)
        distance = summed_distance(out["xy"], truth, valid)
        winner = distance.argmin(1)
        cost = laplace_cost(of_mode(out["xy"], winner), of_mode(out["scale"], winner), truth) / 2  # a mean of x and y
        wanted_prob = (-distance / steps.clamp_min(1)[:, None]).softmax(1)
        surprise = F.cross_entropy(out["logit"], wanted_prob, reduction="none")
        return {
            "reg_loss": ((cost * valid).sum(), steps.sum()),
            "cls_loss": ((surprise * (steps > 0)).sum(), (steps > 0).sum()),
        }

    def counts(self, data: Batch) -> Tensor:
        valid = _steps_that_count(data, data.targets)
        return torch.stack([valid.sum(), valid.any(1).sum()]).float()


def _steps_that_count(data: Batch, index: Tensor) -> Tensor:
    """Return the future steps that the loss covers: [targets, steps]."""
    scene, agent = index.unbind(1)
    has_heading = data.observed.valid[scene, agent].sum(1) >= _LEAST_OBSERVATIONS
    return data.future.valid[scene, agent] & has_heading[:, None]
