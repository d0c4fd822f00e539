"""Attention over all ordered pairs of a scene's tokens, where nine tenths of SIMPL's time goes.

These rewrites change no result:
- The pair memory is linear before its norm, so tokens are projected once each, not once a pair.
- The key projection is folded into the query, and the value projection follows the weighted sum.
- Only agents are decoded, so the last layer, and the edge update before it, have agent receivers only.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data.batch import from_host
from models.layers import LayerNorm, blocks, run_part
from models.simpl.features import Tokens, relative_poses
from models.simpl.settings import SimplSettings

_MASKED_LOGIT = 1e4  # taken from the logit of a sender that is only padding


class FusionLayer(nn.Module):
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
        """The edge's weights; each token's share of a memory as receiver and as sender; and its folded queries."""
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
        """All the work that is done once a pair. `edge` is [scenes, receivers, senders, width].

        Returns the next edges, each head's weighted sum of memories, and the sum of its weights after dropout.
        """
        memory = self.proj_memory[1](F.linear(edge, weight).add_(receiver[:, :, None]).add_(sender[:, None])).relu_()
        logits = query @ memory.mT
        weights = F.dropout((logits if mask is None else logits + mask).softmax(-1), self.dropout, self.training)
        if update:
            edge = self.norm_edge(edge + self.proj_edge(memory))
        return edge, weights @ memory, weights.sum(-1)

    def finish(self, x: Tensor, pooled: Tensor, mass: Tensor) -> Tensor:
        drop = partial(F.dropout, p=self.dropout, training=self.training)
        value = self.multihead_attn.in_proj_weight.chunk(3)[2].unflatten(0, (self.heads, -1))
        bias = self.multihead_attn.in_proj_bias.chunk(3)[2].view(self.heads, -1)
        attended = torch.einsum("...hd,hcd->...hc", pooled, value) + mass[..., None] * bias
        x = self.norm2(x + drop(self.multihead_attn.out_proj(attended.flatten(-2))))
        return self.norm3(x + drop(self.linear2(drop(self.linear1(x).relu_()))))


class Fusion(nn.Module):
    """A GPU takes the whole batch at once, padded. A CPU takes `chunk_pairs` pairs at a time, which stay in cache."""

    def __init__(self, cfg: dict[str, Any] | SimplSettings) -> None:
        super().__init__()
        settings = SimplSettings.read(cfg)
        width, edge_width, count = settings.d_embed, settings.d_rpe, settings.n_scene_layer
        self.chunk_pairs, self.recompute = settings.chunk_pairs, settings.recompute
        self.proj_actor, self.proj_lane = blocks(settings.d_actor, width), blocks(settings.d_lane, width)
        self.proj_rpe_scene = blocks(settings.d_rpe_in, edge_width)
        layers = []
        for depth in range(count):
            update_edge = settings.update_edge and depth < count - 1  # nothing would read the last layer's edges
            layers.append(FusionLayer(width, edge_width, settings.n_scene_head, settings.dropout, update_edge))
        self.fuse_scene = nn.ModuleDict({"fusion": nn.ModuleList(layers)})

    def forward(self, agents: Tensor, lanes: Tensor, tokens: Tokens) -> Tensor:
        """Packed agent and lane tokens -> the fused agent tokens, [agents, width]."""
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
        """x: [scenes, tokens, width], each scene's agents first -> [scenes, agents, width].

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
        """With `recompute`, the pairs keep nothing for the backward pass, which computes them again."""
        return partial(run_part, self.recompute, self.pairs, layer, is_first)

    def pairs(self, layer: FusionLayer, first: bool, edge: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The first layer embeds the relative poses as it goes, while they are in cache."""
        return layer.pairs(self.proj_rpe_scene(edge) if first else edge, *rest)


class _Slots(NamedTuple):
    """Some scenes' tokens laid out one scene a row: its agents, then its lane pieces, then padding."""

    rows: np.ndarray  # [scenes, slots]: where each slot's token lies among the packed ones; 0 for padding
    is_token: np.ndarray  # [scenes, slots]
    is_agent: np.ndarray  # [scenes, the most agents in a scene]


def _slots(tokens: Tokens, scenes: np.ndarray) -> _Slots:
    """The packed tokens are the agents of every scene, followed by the lane pieces of every scene."""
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
