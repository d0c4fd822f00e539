"""QCNet (Zhou, Wang, Li and Huang, CVPR 2023). Modules are named as in its authors' checkpoint.

Every polygon of the map and every step of an agent is described in its own frame, and edges carry what one is to
another. Each mode proposes a path, a part at a time, and then reads that path again to refine it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data.batch import Batch, MapBatch, first_rows, from_host, is_target
from data.road_map import ABSENT, Element, Link, Part
from data.shared_keys import SharedKeys
from data.spec import AV2, Spec
from data.vocabulary import Flag, Kind
from models.attention import Block, Edges, KeysAndValues, attend_along, group_edges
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
from models.inputs import MapLines, joined, lines_of, measured_motion, rounded, rounded_tracks, seen_twice, whole_map_of
from models.layers import Dropout, blocks, in_float32, initialise, rows_by_group, rows_of, rows_where, run_part
from utils.arrays import last_seen, numbered
from utils.devices import counts_as_a_gpu
from utils.errors import UserError
from utils.geometry import direction_of, frame_of, is_within, length, to_axes
from utils.settings import Positive, Probability, Size, SomeDepth, Threshold, Width

# --- The keys. They have the authors' names, and the defaults are their recipe's ---


@dataclass(frozen=True)
class QcnetSettings(SharedKeys):
    section = "net"

    hidden_dim: Width = 128
    num_heads: Width = 8
    head_dim: Width = 16
    num_freq_bands: Width = 64
    dropout: Probability = 0.1
    num_map_layers: SomeDepth = 1
    num_agent_layers: SomeDepth = 2
    num_dec_layers: SomeDepth = 2
    num_recurrent_steps: SomeDepth = 3  # the parts in which the proposal is made, one after the other
    time_span: Size | None = 10  # how many steps back a token looks; None is all of them
    num_t2m_steps: Size | None = 30  # how many of its agent's latest tokens a mode reads; None is all

    # In metres. "pl" is a polygon of the map, "a" an agent and "m" a mode; the sender is named first.
    pl2pl_radius: Positive = 150.0
    pl2a_radius: Positive = 50.0
    a2a_radius: Positive = 50.0
    pl2m_radius: Positive = 150.0
    a2m_radius: Positive = 150.0

    recompute: bool = False  # trade time for memory: compute each layer again in the backward pass
    max_scene_pairs: Threshold = 3e7  # a scene with more pairs of tokens and polygons to search is refused

    def __post_init__(self) -> None:
        if self.g_pred_len % self.num_recurrent_steps:
            raise UserError(
                f"net.num_recurrent_steps is {self.num_recurrent_steps}. Give a number that divides net.g_pred_len, "
                f"{self.g_pred_len}."
            )

    def steps_of(self, span: int | None) -> int:
        """`time_span` or `num_t2m_steps`, within the observed steps."""
        return min(span or self.g_obs_len, self.g_obs_len)


# --- The network ---


class Qcnet(Forecaster):
    """The QCNet network. The fewer targets are asked for, the less of the scene it needs to encode."""

    settings_type = QcnetSettings
    uses_every_parameter = True
    whole_map = True

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__(cfg, device)
        self.settings = settings = QcnetSettings.read(cfg)
        self.encoder = nn.ModuleDict({"map_encoder": MapEncoder(settings), "agent_encoder": AgentEncoder(settings)})
        self.decoder = QcnetDecoder(settings)
        initialise(self)

    def build_inputs(self, data: Batch) -> QcnetInputs:
        return build_graph(data, self.settings)

    def host_builder(self) -> Callable[[Batch], QcnetInputs]:
        return partial(build_graph, settings=self.settings)

    def forward(self, graph: QcnetInputs) -> Tensors:
        polygons = self.encoder["map_encoder"](graph.polygons)
        tokens = self.encoder["agent_encoder"](graph.tokens, polygons)
        # Training keeps the refinement's gradient from the proposal. The gradient by the positions must be whole.
        detach_proposal = not graph.target_poses.xy.requires_grad
        return self.decoder(tokens, polygons, graph.target_senders, graph.from_modes, detach_proposal) | {
            "anchor": graph.target_poses.xy,
            "frame": frame_of(graph.target_poses.facing()),
            "index": graph.targets,
            "focal": graph.focal,
        }

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile only the layers' gates and MLPs. The blocks of edges differ in number from batch to batch."""
        for layer in self.modules():
            if isinstance(layer, AttentionLayer):
                layer.mix = torch.compile(layer.mix, *args, **kwargs)  # type: ignore[method-assign]


# --- The encoder ---


_TOKEN_SCALARS = 4


class MapEncoder(nn.Module):
    def __init__(self, settings: QcnetSettings) -> None:
        super().__init__()
        width = settings.hidden_dim
        self.type_pt_emb = nn.Embedding(POINT_TYPES, width)
        self.side_pt_emb = nn.Embedding(SIDES, width)
        self.type_pl_emb = nn.Embedding(POLYGON_TYPES, width)
        self.int_pl_emb = nn.Embedding(INTERSECTION_CODES, width)
        self.type_pl2pl_emb = nn.Embedding(LINK_TYPES, width)
        self.x_pt_emb = FourierEmbedding(1, settings)
        self.x_pl_emb = FourierEmbedding(0, settings)
        self.r_pt2pl_emb = FourierEmbedding(POSE_SCALARS, settings)
        self.r_pl2pl_emb = FourierEmbedding(POSE_SCALARS, settings)
        self.pt2pl_layers = attention_layers(settings.num_map_layers, settings)
        self.pl2pl_layers = attention_layers(settings.num_map_layers, settings, among_peers=True)

    def forward(self, polygons: Polygons) -> Tensor:
        """Encode each polygon from its points and its neighbours: [polygons, width]."""
        point_rows = [self.type_pt_emb(polygons.point_kind), self.side_pt_emb(polygons.point_side)]
        points = self.x_pt_emb(polygons.point_length[:, None], point_rows)
        x = self.x_pl_emb.to_out(self.type_pl_emb(polygons.kind) + self.int_pl_emb(polygons.intersection))  # no scalar
        from_points = self.r_pt2pl_emb.of_edges(polygons.from_points)
        from_polygons = self.r_pl2pl_emb.of_edges(polygons.from_polygons, self.type_pl2pl_emb.weight)
        for read_points, read_polygons in zip(self.pt2pl_layers, self.pl2pl_layers, strict=True):
            x = read_points(x, points, from_points)
            x = read_polygons(x, x, from_polygons)
        return x


class AgentEncoder(nn.Module):
    def __init__(self, settings: QcnetSettings) -> None:
        super().__init__()
        self.time_span = settings.steps_of(settings.time_span)
        self.type_a_emb = nn.Embedding(AGENT_TYPES, settings.hidden_dim)
        self.x_a_emb = FourierEmbedding(_TOKEN_SCALARS, settings)
        self.r_t_emb = FourierEmbedding(POSE_SCALARS + 1, settings)
        self.r_pl2a_emb = FourierEmbedding(POSE_SCALARS, settings)
        self.r_a2a_emb = FourierEmbedding(POSE_SCALARS, settings)
        self.t_attn_layers = attention_layers(settings.num_agent_layers, settings, among_peers=True)
        self.pl2a_attn_layers = attention_layers(settings.num_agent_layers, settings)
        self.a2a_attn_layers = attention_layers(settings.num_agent_layers, settings, among_peers=True)

    def forward(self, tokens: AgentTokens, polygons: Tensor) -> Tensor:
        """Update the tokens from their past, the map and each other: [the last stage's tokens, width]."""
        x = self.x_a_emb(tokens.scalars, [self.type_a_emb(tokens.kind)])
        from_past = self.r_t_emb.of_edges_in_time(tokens.senders.past, self.time_span)
        from_polygons = self.r_pl2a_emb.of_edges(tokens.senders.polygons)
        from_agents = self.r_a2a_emb.of_edges(tokens.senders.agents)
        for layer, (alone, together) in enumerate(tokens.stages):
            x = self.t_attn_layers[layer](x[:alone], x, from_past.first(alone))
            x = self.pl2a_attn_layers[layer](x, polygons, from_polygons.first(alone))
            x = self.a2a_attn_layers[layer](x[:together], x, from_agents.first(together))
        return x


# --- The decoder ---


_LEAST_SCALE_M = 0.1
_GRU_GATES = 3


class _Context(NamedTuple):
    """What every pass of the modes reads."""

    tokens: Tensor
    polygons: Tensor
    senders: Senders
    from_modes: Edges


class QcnetDecoder(nn.Module):
    def __init__(self, settings: QcnetSettings) -> None:
        super().__init__()
        width, layers = settings.hidden_dim, settings.num_dec_layers
        self.modes, self.parts, self.recompute = settings.g_num_modes, settings.num_recurrent_steps, settings.recompute
        self.steps_read = settings.steps_of(settings.num_t2m_steps)
        self.mode_emb = nn.Embedding(self.modes, width)
        self.r_t2m_emb = FourierEmbedding(POSE_SCALARS + 1, settings)
        self.r_pl2m_emb = FourierEmbedding(POSE_SCALARS, settings)
        self.r_a2m_emb = FourierEmbedding(POSE_SCALARS, settings)
        self.y_emb = FourierEmbedding(2, settings)
        self.traj_emb = _path_reader(width)
        self.traj_emb_h0 = nn.Parameter(torch.zeros(1, width))

        self.t2m_propose_attn_layers = attention_layers(layers, settings)
        self.pl2m_propose_attn_layers = attention_layers(layers, settings)
        self.a2m_propose_attn_layers = attention_layers(layers, settings)
        self.m2m_propose_attn_layer = AttentionLayer(settings, among_peers=True, reads_edges=False)
        self.t2m_refine_attn_layers = attention_layers(layers, settings)
        self.pl2m_refine_attn_layers = attention_layers(layers, settings)
        self.a2m_refine_attn_layers = attention_layers(layers, settings)
        self.m2m_refine_attn_layer = AttentionLayer(settings, among_peers=True, reads_edges=False)

        self.to_loc_propose_pos = _Head(width, 2 * settings.g_pred_len // self.parts)
        self.to_scale_propose_pos = _Head(width, 2 * settings.g_pred_len // self.parts)
        self.to_loc_refine_pos = _Head(width, 2 * settings.g_pred_len)
        self.to_scale_refine_pos = _Head(width, 2 * settings.g_pred_len)
        self.to_pi = _Head(width, 1)

    def forward(
        self, tokens: Tensor, polygons: Tensor, senders: Senders, from_modes: Edges, detach_proposal: bool
    ) -> Tensors:
        """Propose and refine the paths. They and their scales are [targets, modes, steps, 2], in own frames."""
        targets = len(senders.past.order)
        embedded = Senders(
            past=self.r_t2m_emb.of_edges_in_time(senders.past, self.steps_read),
            polygons=self.r_pl2m_emb.of_edges(senders.polygons),
            agents=self.r_a2m_emb.of_edges(senders.agents),
        )
        context = _Context(tokens, polygons, embedded, from_modes)
        shape = (targets, self.modes, -1, 2)

        x = self.mode_emb.weight.repeat(targets, 1)  # [targets × modes, width]
        moves, widenings = [], []
        for _ in range(self.parts):
            x = self._propose(x, context)
            moves.append(self.to_loc_propose_pos(x))
            widenings.append(F.elu(self.to_scale_propose_pos(x)) + 1)
        proposal = torch.cat(moves, 1).view(shape).cumsum(2)
        proposal_scale = _LEAST_SCALE_M + torch.cat(widenings, 1).view(shape).cumsum(2)

        anchor = proposal.detach() if detach_proposal else proposal
        x = self._refine(run_part(self.recompute, self._read_paths, anchor.flatten(0, 1)), context)
        logit = self.to_pi(x).view(targets, self.modes)
        return {
            "proposal": proposal,
            "proposal_scale": proposal_scale,
            "xy": anchor + self.to_loc_refine_pos(x).view(shape),
            "scale": _LEAST_SCALE_M + F.elu(self.to_scale_refine_pos(x)).view(shape) + 1,
            "logit": logit,
            "prob": logit.softmax(1),
        }

    def _propose(self, x: Tensor, context: _Context) -> Tensor:
        layers = self.t2m_propose_attn_layers, self.pl2m_propose_attn_layers, self.a2m_propose_attn_layers
        return self._pass(x, context, layers, self.m2m_propose_attn_layer)

    def _refine(self, x: Tensor, context: _Context) -> Tensor:
        layers = self.t2m_refine_attn_layers, self.pl2m_refine_attn_layers, self.a2m_refine_attn_layers
        return self._pass(x, context, layers, self.m2m_refine_attn_layer)

    def _pass(self, x: Tensor, context: _Context, layers: tuple[nn.ModuleList, ...], read_modes: nn.Module) -> Tensor:
        for read_past, read_polygons, read_agents in zip(*layers, strict=True):
            x = read_past(x, context.tokens, context.senders.past, self.modes)
            x = read_polygons(x, context.polygons, context.senders.polygons, self.modes)
            x = read_agents(x, context.tokens, context.senders.agents, self.modes)
        return read_modes(x, x, context.from_modes, self.modes)

    def _read_paths(self, paths: Tensor) -> Tensor:
        """Encode each proposed path with a GRU: [paths, steps, 2] -> [paths, width]."""
        count, steps, _ = paths.shape
        points = self.y_emb(paths.transpose(0, 1).flatten(0, 1)).view(steps, count, -1)
        self.traj_emb.train()  # it has no dropout, and cuDNN gives no gradients in evaluation mode
        with torch.autocast(paths.device.type, enabled=False):  # which would run it in float16 even under bfloat16
            _, last_state = self.traj_emb(points.float(), self.traj_emb_h0.repeat(1, count, 1))
        return last_state[0]


class _Head(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.mlp = blocks(width, width, head=outputs)

    def forward(self, x: Tensor) -> Tensor:
        return in_float32(self.mlp, x)


def _path_reader(width: int) -> nn.GRU:
    """Make a GRU whose gates start with a Xavier-uniform input matrix and an orthogonal recurrent one."""
    gru = nn.GRU(width, width)
    for gate in gru.get_parameter("weight_ih_l0").chunk(_GRU_GATES):
        nn.init.xavier_uniform_(gate)
    for gate in gru.get_parameter("weight_hh_l0").chunk(_GRU_GATES):
        nn.init.orthogonal_(gate)
    nn.init.zeros_(gru.get_parameter("bias_ih_l0"))
    nn.init.zeros_(gru.get_parameter("bias_hh_l0"))
    return gru


# --- The loss ---


class QcnetLoss(MeanLoss):
    """The winning mode's Laplace cost, proposed and refined, and that of the mixture at the last step."""

    settings_type = LossWithoutKeys

    def terms(self, out: Tensors, data: Batch) -> Terms:
        truth, valid = local_truth(out, data)
        winner = summed_distance(out["proposal"], truth, valid).argmin(1)

        def mean_of_steps(xy: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
            """Give each step a mean of its own, so that late ones, which fewer targets reach, weigh the same."""
            cost = laplace_cost(of_mode(xy, winner), of_mode(scale, winner), truth) * valid
            return cost.sum(0) / valid.shape[1], valid.sum(0)

        final_cost = laplace_cost(out["xy"][:, :, -1], out["scale"][:, :, -1], truth[:, None, -1]).detach()
        mixture_cost = -(out["logit"].log_softmax(1) - final_cost).logsumexp(1)
        return {
            "reg_loss_propose": mean_of_steps(out["proposal"], out["proposal_scale"]),
            "reg_loss_refine": mean_of_steps(out["xy"], out["scale"]),
            "cls_loss": ((mixture_cost * valid[:, -1]).sum(), valid[:, -1].sum()),
        }

    def counts(self, data: Batch) -> Tensor:
        seen = data.future.valid[data.targets.unbind(1)].sum(0).float()  # [steps]
        return torch.cat([seen, seen, seen[-1:]])


# --- Gated attention ---


_FEED_FORWARD_RATIO = 4


class AttentionLayer(nn.Module):
    """Receivers attend to their senders and edges. A gate mixes that message with their own state."""

    def __init__(self, settings: QcnetSettings, among_peers: bool = False, reads_edges: bool = True) -> None:
        """With `among_peers`, the receivers are the first of the senders, and share their norm."""
        super().__init__()
        width, inner = settings.hidden_dim, settings.num_heads * settings.head_dim
        self.heads, self.dropout = settings.num_heads, settings.dropout
        self.among_peers, self.reads_edges, self.recompute = among_peers, reads_edges, settings.recompute
        self.to_q = nn.Linear(width, inner)
        self.to_k = nn.Linear(width, inner, bias=False)
        self.to_v = nn.Linear(width, inner)
        if reads_edges:
            self.to_k_r = nn.Linear(width, inner, bias=False)
            self.to_v_r = nn.Linear(width, inner)
            self.attn_prenorm_r = nn.LayerNorm(width)
        self.to_s = nn.Linear(width, inner)
        self.to_g = nn.Linear(inner + width, inner)
        self.to_out = nn.Linear(inner, width)
        hidden = _FEED_FORWARD_RATIO * width
        self.ff_mlp = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(inplace=True), Dropout(settings.dropout), nn.Linear(hidden, width)
        )
        self.attn_prenorm_x_src = nn.LayerNorm(width)
        self.attn_prenorm_x_dst = self.attn_prenorm_x_src if among_peers else nn.LayerNorm(width)
        self.attn_postnorm = nn.LayerNorm(width)
        self.ff_prenorm = nn.LayerNorm(width)
        self.ff_postnorm = nn.LayerNorm(width)

    def forward(self, x: Tensor, senders: Tensor, edges: Edges, queries: int = 1) -> Tensor:
        """Update x, [receivers × queries, width], from `senders`, [senders, width], along each receiver's edges."""
        return run_part(self.recompute, self._update, x, senders, edges, queries)

    def _update(self, x: Tensor, senders: Tensor, edges: Edges, queries: int) -> Tensor:
        senders = self.attn_prenorm_x_src(senders)
        own = senders[: len(x)] if self.among_peers else self.attn_prenorm_x_dst(x)
        query = self.to_q(own).unflatten(1, (self.heads, -1)).unflatten(0, (len(x) // queries, queries))
        dropout = self.dropout if self.training else 0.0
        message = attend_along(edges, query, senders, self._maps(), dropout).flatten(0, 1)
        return self.mix(x, own, message)

    def mix(self, x: Tensor, own: Tensor, message: Tensor) -> Tensor:
        gate = self.to_g(torch.cat([message, own], 1)).sigmoid()
        x = x + self.attn_postnorm(self.to_out(message.lerp(self.to_s(own), gate)))
        return x + self.ff_postnorm(self.ff_mlp(self.ff_prenorm(x)))

    def _maps(self) -> KeysAndValues:
        """Return the key and value maps. The edges come normalised, so this layer's norm is folded in."""
        if not self.reads_edges:
            return KeysAndValues(self.to_k.weight, self.to_v.weight, self.to_v.bias)
        scale, shift = self.attn_prenorm_r.weight, self.attn_prenorm_r.bias
        return KeysAndValues(
            key_weight=torch.cat([self.to_k_r.weight * scale, self.to_k.weight], 1),
            value_weight=torch.cat([self.to_v_r.weight * scale, self.to_v.weight], 1),
            value_bias=self.to_v_r(shift) + self.to_v.bias,
        )


def attention_layers(count: int, settings: QcnetSettings, among_peers: bool = False) -> nn.ModuleList:
    return nn.ModuleList(AttentionLayer(settings, among_peers) for _ in range(count))


# --- The Fourier embedding of scalars. A scene has tens of thousands of edges, so most time is spent here ---


POSE_SCALARS = 3  # of an edge: distance, bearing and heading


class FourierEmbedding(nn.Module):
    """Embeds scalars. Each passes waves of learnt frequencies and an MLP of its own, and these are summed."""

    def __init__(self, scalars: int, settings: QcnetSettings) -> None:
        super().__init__()
        width, bands = settings.hidden_dim, settings.num_freq_bands
        self.width, self.recompute = width, settings.recompute
        if scalars:
            self.freqs = nn.Embedding(scalars, bands)
        self.mlps = nn.ModuleList(blocks(2 * bands + 1, width, head=width) for _ in range(scalars))
        self.to_out = nn.Sequential(nn.LayerNorm(width), nn.ReLU(inplace=True), nn.Linear(width, width))

    def forward(self, scalars: Tensor, table_rows: Sequence[Tensor] = ()) -> Tensor:
        """Embed [rows, scalars] as [rows, width]. The `table_rows`, each [rows, width], join the sum."""
        return self._embed(self._wave_linears(scalars), scalars, table_rows)

    def of_edges(self, edges: Edges, category_table: Tensor | None = None) -> Edges:
        """Embed the edges a block at a time, and normalise them once for all the layers that read them."""
        wave_linears = self._wave_linears(torch.cat([_scalars_of(block) for block in edges.blocks]))
        ones = torch.ones(self.width, device=edges.order.device)
        zeros = torch.zeros_like(ones)  # a CPU's LayerNorm is quicker with a scale and a shift than without

        def embed(scalars: Tensor, block: Block) -> Tensor:
            table_rows = []
            if category_table is not None and block.category is not None:
                table_rows.append(F.embedding(block.category.flatten(), category_table))
            embedding = self._embed(wave_linears, scalars, table_rows)
            return F.layer_norm(embedding, [self.width], ones, zeros).unflatten(0, block.sender.shape)

        return edges.embedded(lambda block: run_part(self.recompute, embed, _scalars_of(block), block))

    def of_edges_in_time(self, edges: Edges, most_steps: int) -> Edges:
        """Embed edges whose fourth scalar is minus the steps back. It has few values, so its term is a table."""
        values = -torch.arange(most_steps + 1.0, device=edges.order.device)
        waves = self._wave_linear(POSE_SCALARS, values)(values)
        return self.of_edges(edges, self._term(POSE_SCALARS, waves))

    def _wave_linears(self, scalars: Tensor) -> list[WaveLinear]:
        return [self._wave_linear(number, values) for number, values in enumerate(scalars.unbind(1))]

    def _wave_linear(self, number: int, all_values: Tensor) -> WaveLinear:
        linear, *_ = self.mlps[number].children()
        return WaveLinear(linear, 2 * math.pi * self.freqs.weight[number], all_values)

    def _term(self, number: int, waves: Tensor) -> Tensor:
        """Run the rest of one scalar's MLP."""
        _, norm, relu, linear = self.mlps[number].children()
        return linear(relu(norm(waves)))

    def _embed(self, wave_linears: list[WaveLinear], scalars: Tensor, table_rows: Sequence[Tensor]) -> Tensor:
        terms = [self._term(number, waves_of(scalars[:, number])) for number, waves_of in enumerate(wave_linears)]
        total, *others = *terms, *table_rows
        return self.to_out(sum(others, total))


def _scalars_of(block: Block) -> Tensor:
    assert block.scalars is not None
    return block.scalars.flatten(0, 1)


_MOST_GRID_SHARE = 0.5  # with more grid points than this for each value, the grid saves nothing
_MOST_PHASE_STEP = 1 / 8  # radians between grid points. A cubic's error is at most 3/128 of its fourth power
_NEAREST = (-1, 0, 1, 2)  # grid points, counted from the one below the value


class WaveLinear:
    """A Linear of the waves [cos(ω x), sin(ω x), x] of one scalar x.

    That is a smooth function of x. For many values it is quicker to work it out on a grid, and to pass a cubic through
    the four nearest grid points. The grid follows the fastest wave, and is so fine that no wave is off by more than
    6e-6. That is what float32 loses anyway in a phase of 100 radians.

    A GPU takes no grid, whose size the host would have to wait for. It makes the waves again for the gradient.
    """

    def __init__(self, linear: nn.Module, omega: Tensor, all_values: Tensor) -> None:
        """`all_values` are those that it will be called with, at once or a part at a time."""
        self._linear, self._omega = linear, omega
        self._table: Tensor | None = None
        if counts_as_a_gpu(all_values) or not len(all_values):
            return
        lowest, highest, fastest = torch.stack([*all_values.detach().aminmax(), omega.detach().abs().max()]).tolist()
        if not math.isfinite(lowest + highest + fastest):
            return
        self._step = 2.0 ** math.floor(math.log2(_MOST_PHASE_STEP / max(fastest, _MOST_PHASE_STEP)))  # divides exactly
        self._first = math.floor(lowest / self._step) + _NEAREST[0]
        last = math.floor(highest / self._step) + _NEAREST[-1]
        if last - self._first < _MOST_GRID_SHARE * len(all_values):
            grid = torch.arange(self._first, last + 1, device=omega.device) * self._step
            self._table = self._directly(grid).float()

    def __call__(self, values: Tensor) -> Tensor:
        """Evaluate it: [rows] -> [rows, width]."""
        if self._table is None:
            return run_part(counts_as_a_gpu(values), self._directly, values)
        place = values / self._step
        below = place.detach().floor()
        t = place - below
        a, b, c = t + 1, t - 1, t - 2  # like t, the distances from the nearest points
        weights = torch.stack([t * b * c / -6, a * b * c / 2, a * t * c / -2, a * t * b / 6], 1)  # Lagrange's
        nearest = torch.arange(_NEAREST[0], _NEAREST[-1] + 1, device=values.device)
        rows = below.long()[:, None] - self._first + nearest
        return F.embedding_bag(rows, self._table, mode="sum", per_sample_weights=weights)

    def _directly(self, values: Tensor) -> Tensor:
        phase = values[:, None] * self._omega
        return self._linear(torch.cat([phase.cos(), phase.sin(), values[:, None]], 1))


# --- Inputs: the agents' tokens, the targets, and the edges that reach each ---


AGENT_TYPES = len(AV2.agent_types)
_TYPE_OF_KIND = numbered(["static" if kind == Kind.OTHER else kind.name.lower() for kind in Kind], AV2.agent_types)


class Senders(NamedTuple):
    """What tokens, or targets, attend to."""

    past: Edges  # their own agent's tokens; an edge's category is its number of steps
    polygons: Edges
    agents: Edges  # the other agents' tokens of the same step


class AgentTokens(NamedTuple):
    scalars: Tensor  # [tokens, 4]: the length and the angle of its last move, and of its velocity
    kind: Tensor  # [tokens]
    stages: list[Stage]
    senders: Senders


class QcnetInputs(NamedTuple):
    polygons: Polygons
    tokens: AgentTokens
    target_senders: Senders
    from_modes: Edges  # to each target, from its own modes
    target_poses: Poses  # when each was last seen, which is nearly always now
    targets: Tensor  # [targets, 2]
    focal: Tensor  # [scenes]


def build_graph(data: Batch, settings: QcnetSettings) -> QcnetInputs:
    sizes = zip(map(len, data.track_ids), (whole_map_of(data).element_kind != ABSENT).sum(1).tolist(), strict=True)
    pairs = [(agents * settings.g_obs_len + elements) * (agents + elements) for agents, elements in sizes]
    require_room(data, pairs, settings.max_scene_pairs)
    valid = data.observed.valid
    heading, velocity = measured_motion(data.observed, needed_by="QCNet")
    device = valid.device
    polygons = build_polygons(data, settings.pl2pl_radius)
    xy = rounded_tracks(data)  # [scenes, agents, steps, 2]
    scene, agent = data.targets.unbind(1)
    last_step = last_seen(valid[scene, agent])
    targets = Poses(xy[scene, agent, last_step], heading[scene, agent, last_step])

    is_other = ~torch.eye(valid.shape[1], dtype=torch.bool, device=device)
    near_target = is_within(xy[scene, :, -1], targets.xy[:, None], settings.a2m_radius) & is_other[agent]
    near_token = is_within(xy[:, :, None], xy[:, None], settings.a2a_radius) & is_other[..., None]
    steps_read = settings.steps_of(settings.num_t2m_steps)
    is_read = _read_by_decoder(data, near_target, steps_read)
    needs = find_needed_tokens(
        is_read, valid, near_token, settings.steps_of(settings.time_span), settings.num_agent_layers
    )

    place = needs.scene, needs.agent, needs.step
    row = torch.full_like(valid, ABSENT, dtype=torch.int64)  # [scenes, agents, steps]
    row[place] = torch.arange(len(needs.step), device=device)
    poses = Poses(xy[place], heading[place])
    move = poses.xy - xy[needs.scene, needs.agent, needs.step - 1]
    facing = poses.facing()
    tokens = AgentTokens(
        scalars=torch.cat([polar(move, facing), polar(velocity[place], facing)], 1),
        kind=_agent_types(data)[needs.scene, needs.agent],
        stages=needs.stages,
        senders=_token_senders(needs, poses, row, near_token, polygons, settings),
    )

    steps_back = torch.arange(steps_read - 1, -1, -1, device=device)
    target_senders = Senders(
        past=connect(targets, poses, row[scene, agent, -steps_read:], category=steps_back),
        polygons=_from_polygons(targets, scene, polygons, settings.pl2m_radius),
        agents=connect(targets, poses, row[scene, :, -1], near_target),
    )
    mode = torch.arange(len(scene) * settings.g_num_modes, device=device)
    from_modes = group_edges(mode // settings.g_num_modes, mode, [len(scene)])
    focal = first_rows(data.target_counts, device)
    return QcnetInputs(polygons, tokens, target_senders, from_modes, targets, data.targets, focal)


def _read_by_decoder(data: Batch, near_target: Tensor, steps_read: int) -> Tensor:
    """Mark the targets' latest steps, and their neighbours' present: [scenes, agents, steps]."""
    is_read = torch.zeros_like(data.observed.valid)
    is_read[:, :, -steps_read:] = is_target(data)[..., None]
    targets_nearby = torch.zeros_like(data.kind).index_add_(0, data.targets[:, 0], near_target.long())
    is_read[:, :, -1] |= targets_nearby > 0
    return is_read


def _token_senders(
    needs: NeededTokens, poses: Poses, row: Tensor, is_near: Tensor, polygons: Polygons, settings: QcnetSettings
) -> Senders:
    """Connect the tokens that the first layer updates. The later layers use the first of those edges."""
    stops = [stage.alone for stage in reversed(needs.stages)]
    receivers = poses.first(stops[-1])
    scene, agent, step = (values[: stops[-1], None] for values in (needs.scene, needs.agent, needs.step))
    steps_back = torch.arange(1, settings.steps_of(settings.time_span) + 1, device=row.device)
    earlier = row[scene, agent, (step - steps_back).clamp_min(0)]  # step 0 has no token
    from_past = connect(receivers, poses, earlier, category=steps_back, stops=stops)
    from_polygons = _from_polygons(receivers, scene[:, 0], polygons, settings.pl2a_radius, stops)

    stops = [stage.together for stage in reversed(needs.stages)]
    receivers = poses.first(stops[-1])
    scene, agent, step = (values[: stops[-1]] for values in (needs.scene, needs.agent, needs.step))
    from_agents = connect(receivers, poses, row[scene, :, step], is_near[scene, agent, :, step], stops=stops)
    return Senders(from_past, from_polygons, from_agents)


def _from_polygons(
    receivers: Poses, scene: Tensor, polygons: Polygons, radius_m: float, stops: Sequence[int] = ()
) -> Edges:
    candidates = polygons.of_scene[scene]
    is_near = within(radius_m, receivers, polygons.poses, candidates)
    return connect(receivers, polygons.poses, candidates, is_near, stops=stops)


def _agent_types(data: Batch) -> Tensor:
    """Return Argoverse 2's ten types, [scenes, agents]: the source's own if it is one, and else by its `Kind`."""
    by_kind = from_host(_TYPE_OF_KIND, data.kind.device)[data.kind]
    if data.source_type is None or data.spec is None:
        return by_kind
    type_of_name = numbered([*data.spec.agent_types, ""], AV2.agent_types)
    by_name = from_host(type_of_name, data.kind.device)[data.source_type]
    return torch.where(by_name < AGENT_TYPES, by_name, by_kind)


# --- Which tokens a forecast depends on ---
# A token is one agent at one step, if it was also seen at the step before. The decoder reads only the latest tokens of
# its targets, and the present ones of their neighbours. Walking the edges back from those finds what each layer must
# update, and the rest is never computed.


class Stage(NamedTuple):
    """How many tokens one layer of the encoder updates. They are always the first ones."""

    alone: int  # from their agent's past and from the map
    together: int  # and then from the other agents


class NeededTokens(NamedTuple):
    """The tokens that are needed. The longer one is needed, the earlier it is listed."""

    scene: Tensor  # [tokens]
    agent: Tensor
    step: Tensor
    stages: list[Stage]  # from the first layer to the last


def find_needed_tokens(is_read: Tensor, valid: Tensor, is_near: Tensor, time_span: int, layers: int) -> NeededTokens:
    """Find each layer's tokens. is_read, valid: [scenes, agents, steps]; is_near: [scenes, to, from, steps]."""
    has_token = seen_twice(valid)
    needed = [is_read & has_token]
    for _ in range(layers):
        neighbours = (is_near & needed[-1][:, :, None]).any(1)
        needed.append(needed[-1] | (neighbours & has_token))
        now_or_soon = F.pad(needed[-1], (0, time_span)).unfold(2, time_span + 1, 1).any(3)
        needed.append(now_or_soon & has_token)

    masks = torch.stack(needed).flatten(1)  # each holds the one before
    counts = masks.sum(1).tolist()
    order = masks.sum(0).argsort(descending=True, stable=True)[: counts[-1]]
    _, agents, steps = valid.shape
    stages = [Stage(alone=counts[2 * layer + 1], together=counts[2 * layer]) for layer in reversed(range(layers))]
    return NeededTokens(order // (agents * steps), order // steps % agents, order % steps, stages)


# --- The graph of the map: points send to their polygon, and polygons to each other ---


SIDES = 3  # left, right and centre
NO_LINK = 0  # then predecessor, successor, left neighbour and right neighbour
LINK_TYPES = 5


class Polygons(NamedTuple):
    """The map's graph. It lists the lanes of all scenes, then the crossings, then the crossings the other way."""

    poses: Poses
    of_scene: Tensor  # [scenes, most polygons]: their rows, or ABSENT
    kind: Tensor  # [polygons]
    intersection: Tensor  # [polygons]
    point_length: Tensor  # [points]: the distance to the next vertex. Every vertex of a line but its last is a point
    point_kind: Tensor  # [points]
    point_side: Tensor  # [points]
    from_points: Edges
    from_polygons: Edges


def build_polygons(data: Batch, radius_m: float) -> Polygons:
    road_map = whole_map_of(data)
    groups = [lane_outlines(road_map, data.spec or AV2), *crossing_outlines(road_map)]
    scene = torch.cat([group.scene for group in groups])
    origin = data.origin[scene, None]  # [polygons, 1, 2]
    start, towards = rounded(torch.cat([group.axis for group in groups])[..., :2], origin).unbind(1)
    poses = Poses(start, heading_of(towards - start))

    lefts, rights, centres = zip(*((group.left, group.right, group.centre) for group in groups), strict=True)
    lines = joined([*lefts, *rights, *centres])
    xyz, count, mark = (values.unflatten(0, (SIDES, len(scene))).transpose(0, 1) for values in lines)
    xy = rounded(xyz[..., :2], origin[:, None])  # [polygons, sides, vertices, 2]
    is_point = torch.arange(xy.shape[2], device=xy.device) < count[..., None] - 1
    polygon, side, vertex = is_point.nonzero().unbind(1)
    point_xy = xy[polygon, side, vertex]
    to_next = xy[polygon, side, vertex + 1] - point_xy

    of_scene = rows_by_group(scene, len(data))
    others = of_scene[scene]  # [polygons, most polygons]
    is_other = others != torch.arange(len(scene), device=scene.device)[:, None]
    link = _link_types(road_map, others)
    is_neighbour = (is_other & within(radius_m, poses, poses, others)) | (link != NO_LINK)
    return Polygons(
        poses=poses,
        of_scene=of_scene,
        kind=torch.cat([group.kind for group in groups]),
        intersection=torch.cat([group.intersection for group in groups]),
        point_length=length(to_next),
        point_kind=mark[polygon, side],
        point_side=side,
        from_points=connect(poses, Poses(point_xy, heading_of(to_next)), rows_where(is_point).flatten(1)),
        from_polygons=connect(poses, poses, others, is_neighbour, link),
    )


def _link_types(road_map: MapBatch, others: Tensor) -> Tensor:
    """Return what each of its scene's polygons is to a polygon, shaped as `others`. Of two links, the higher counts."""
    is_lane = road_map.element_kind == Element.LANE
    lane_row = rows_where(is_lane)  # [scenes, elements]
    lane_column = is_lane.cumsum(1) - 1  # since a scene's lanes come first among its polygons

    is_read = (road_map.link_other != ABSENT) & (road_map.link_kind <= Link.RIGHT_NEIGHBOUR)
    is_read &= is_lane.gather(1, road_map.link_element.clamp_min(0))
    is_read &= is_lane.gather(1, road_map.link_other.clamp_min(0))
    scene, link = is_read.nonzero().unbind(1)
    row = lane_row[scene, road_map.link_element[scene, link]]
    column = lane_column[scene, road_map.link_other[scene, link]]
    types = torch.full_like(others, NO_LINK).flatten()
    types.scatter_reduce_(0, row * others.shape[1] + column, road_map.link_kind[scene, link] + 1, "amax")
    return types.view_as(others)


# --- The lines of the polygons. A polygon is a whole lane, or a crossing in one of its two directions ---


# The rows of the network's tables. Lanes' types and boundaries' marks come first, in Argoverse 2's order.
CROSSING = len(AV2.element_types)
POLYGON_TYPES = CROSSING + 1
INTERSECTION_CODES = 3
IN_INTERSECTION, OUTSIDE_INTERSECTION, ON_CROSSING = range(INTERSECTION_CODES)
CROSSING_EDGE = len(AV2.mark_types)
CENTRE_LINE = CROSSING_EDGE + 1
POINT_TYPES = CENTRE_LINE + 1

_CENTRE_SPACING_M = 2.0  # of the vertices of a centre line that the map does not give


class Outlines(NamedTuple):
    """Some polygons, by their three lines."""

    scene: Tensor  # [polygons]
    kind: Tensor
    intersection: Tensor
    left: MapLines  # here a line's mark is its points' type
    right: MapLines
    centre: MapLines
    axis: Tensor  # [polygons, 2, 3]: where it starts, and a point that it is headed to


def lane_outlines(road_map: MapBatch, spec: Spec) -> Outlines:
    scene, element = (road_map.element_kind == Element.LANE).nonzero().unbind(1)
    parts = (Part.LEFT_BOUNDARY, Part.RIGHT_BOUNDARY, Part.CENTRE)
    left, right, centre = (lines_of(road_map, scene, element, part) for part in parts)
    lacks_centre = centre.vertices == 0
    if lacks_centre.any():
        mean_length_m = (left.travelled(axes=2)[:, -1] + right.travelled(axes=2)[:, -1]) / 2
        centre = _midway(left, right, mean_length_m * lacks_centre, axes=2).where(lacks_centre, centre)

    marks = _renumbering(spec.mark_types, AV2.mark_types, "UNKNOWN", scene.device)
    kinds = _renumbering(spec.element_types, AV2.element_types, "VEHICLE", scene.device)
    in_intersection = road_map.element_flags[scene, element, Flag.INTERSECTION]
    return Outlines(
        scene=scene,
        kind=kinds[road_map.element_type[scene, element]],
        intersection=torch.where(in_intersection, IN_INTERSECTION, OUTSIDE_INTERSECTION),
        left=left._replace(mark=marks[left.mark]),
        right=right._replace(mark=marks[right.mark]),
        centre=centre._replace(mark=torch.full_like(scene, CENTRE_LINE)),
        axis=centre.xyz[:, :2],
    )


def crossing_outlines(road_map: MapBatch) -> tuple[Outlines, Outlines]:
    """Outline each crossing from the start of its edges to their end, and then back."""
    scene, line = (road_map.line_part == Part.SECOND_EDGE).nonzero().unbind(1)
    element = road_map.line_element[scene, line]
    first, second = (
        lines_of(road_map, scene, element, part)._replace(mark=torch.full_like(scene, CROSSING_EDGE))
        for part in (Part.FIRST_EDGE, Part.SECOND_EDGE)
    )
    first_ends, second_ends = (torch.stack([edge.xyz[:, 0], edge.xyz[:, -1]], 1) for edge in (first, second))
    axis = (first_ends + second_ends) / 2
    across_road = axis[:, 1] - axis[:, 0]
    to_first = first_ends.mean(1) - axis[:, 0]
    first_is_left = torch.linalg.cross(across_road, to_first)[:, 2] > 0

    left, right = first.where(first_is_left, second), second.where(first_is_left, first)
    centre = _midway(left, right, across_road.norm(dim=1), axes=3)._replace(mark=torch.full_like(scene, CENTRE_LINE))
    kind, intersection = torch.full_like(scene, CROSSING), torch.full_like(scene, ON_CROSSING)
    there = Outlines(scene, kind, intersection, left, right, centre, axis)
    back = Outlines(scene, kind, intersection, right.reversed(), left.reversed(), centre.reversed(), axis.flip(1))
    return there, back


def _midway(left: MapLines, right: MapLines, length_m: Tensor, axes: int) -> MapLines:
    count = (length_m / _CENTRE_SPACING_M).ceil().long() + 1
    left, right = left.resampled(count, axes), right.resampled(count, axes)
    return left._replace(xyz=(left.xyz + right.xyz) / 2)


def _renumbering(names: tuple[str, ...], ours: tuple[str, ...], other: str, device: torch.device) -> Tensor:
    """Return a table from a batch's numbers for `names` to places in `ours`. Any other name counts as `other`."""
    return from_host(numbered([name if name in ours else other for name in (*names, other)], ours), device)


# --- Where elements are, and what an edge between two of them measures ---
# An angle near ±π takes its sign from the last bit of a sine. So sines, cosines and headings are worked out in float64
# and then rounded, which gives the same float32 on every device and in every batch.


class Poses(NamedTuple):
    xy: Tensor  # [elements, 2]
    heading: Tensor  # [elements], in radians

    def facing(self) -> Tensor:
        """Return the heading as a unit vector: [elements, 2]."""
        return direction_of(self.heading.double()).float()

    def first(self, count: int) -> Poses:
        return Poses(self.xy[:count], self.heading[:count])


def heading_of(vector: Tensor) -> Tensor:
    """Return each vector's angle: [..., 2] -> [...]."""
    x, y = vector.double().unbind(-1)
    return torch.atan2(y, x).float()


def polar(vector: Tensor, facing: Tensor) -> Tensor:
    """Return each vector's length, and its angle from `facing`: [..., 2]. A vector of no length has the angle 0."""
    ahead, left = to_axes(vector, facing).unbind(-1)
    is_zero = (ahead == 0) & (left == 0)
    return torch.stack([length(vector), torch.atan2(left, torch.where(is_zero, 1.0, ahead))], -1)


def within(radius_m: float, receivers: Poses, senders: Poses, candidates: Tensor) -> Tensor:
    """Whether each candidate lies near its receiver. `candidates` is [receivers, any number] of rows or ABSENT."""
    xy_or_nowhere = torch.cat([senders.xy, senders.xy.new_full((1, 2), math.inf)])  # ABSENT finds the last row
    return is_within(xy_or_nowhere[candidates], receivers.xy[:, None], radius_m)


def connect(
    receivers: Poses,
    senders: Poses,
    candidates: Tensor,
    chosen: Tensor | None = None,
    category: Tensor | None = None,
    stops: Sequence[int] = (),
) -> Edges:
    """Make an edge from each chosen candidate, or from all. `category` broadcasts to the candidates' shape.

    An edge's scalars are the sender's distance, its bearing and its heading, as the receiver sees them.
    """
    is_edge = candidates != ABSENT if chosen is None else chosen & (candidates != ABSENT)
    receiver, column = is_edge.nonzero().unbind(1)
    sender = candidates[receiver, column]
    offset = rows_of(senders.xy, sender) - rows_of(receivers.xy, receiver)
    turn = rows_of(senders.heading, sender) - rows_of(receivers.heading, receiver)
    wrapped_turn = (turn + math.pi) % (2 * math.pi) - math.pi
    scalars = torch.cat([polar(offset, rows_of(receivers.facing(), receiver)), wrapped_turn[:, None]], 1)
    if category is not None:
        category = category.expand_as(candidates)[receiver, column]
    return group_edges(receiver, sender, stops or [len(candidates)], scalars, category)
