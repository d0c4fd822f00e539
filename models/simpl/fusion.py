"""Attention over all ordered pairs of a scene's tokens, where nine tenths of SIMPL's time goes.

These rewrites change no result:
- The pair memory is linear before its norm, so tokens are projected once each, not once a pair.
- The key projection is folded into the query, and the value projection follows the weighted sum.
- Only agents are decoded, so the last layer, and the edge update before it, have agent receivers only.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from data.batch import from_host
from models.layers import blocks
from models.simpl.features import Tokens, relative_poses


class FusionLayer(nn.Module):
    def __init__(self, width: int, edge_width: int, heads: int, dropout: float, update_edge: bool) -> None:
        super().__init__()
        self.heads, self.dropout, self.update_edge = heads, dropout, update_edge
        self.widths = [edge_width, width, width]
        self.proj_memory: Any = blocks(sum(self.widths), width)
        if update_edge:
            self.proj_edge = blocks(width, edge_width)
            self.norm_edge = nn.LayerNorm(edge_width)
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
        read = torch.einsum("...hd,hcd->...hc", pooled, value) + mass[..., None] * bias
        x = self.norm2(x + drop(self.multihead_attn.out_proj(read.flatten(-2))))
        return self.norm3(x + drop(self.linear2(drop(self.linear1(x).relu_()))))


class Fusion(nn.Module):
    """A GPU takes the whole batch at once, padded. A CPU takes `chunk_pairs` pairs at a time, which stay in cache."""

    def __init__(self, cfg: dict[str, Any]) -> None:
        super().__init__()
        width, edge_width, count = cfg["d_embed"], cfg["d_rpe"], cfg["n_scene_layer"]
        self.chunk_pairs: int = cfg.get("chunk_pairs", 1024)
        self.recompute: bool = cfg.get("recompute", False)
        self.proj_actor, self.proj_lane = blocks(cfg["d_actor"], width), blocks(cfg["d_lane"], width)
        self.proj_rpe_scene = blocks(cfg["d_rpe_in"], edge_width)
        layers = [
            FusionLayer(width, edge_width, cfg["n_scene_head"], cfg["dropout"], cfg["update_edge"] and i < count - 1)
            for i in range(count)
        ]
        self.fuse_scene = nn.ModuleDict({"fusion": nn.ModuleList(layers)})

    def forward(self, agents: Tensor, lanes: Tensor, tokens: Tokens) -> Tensor:
        """Packed agent and lane tokens -> the fused agent tokens."""
        x = torch.cat([self.proj_actor(agents), self.proj_lane(lanes)])
        counts = np.array([tokens.agent_counts, tokens.piece_counts])
        starts = (counts.cumsum() - counts.ravel()).reshape(2, -1)
        chunked = self.chunk_pairs > 0 and x.device.type == "cpu"
        fused = []
        for scenes in np.arange(counts.shape[1])[:, None] if chunked else [slice(None)]:
            (agent_count, piece_count), (agent_start, piece_start) = counts[:, scenes, None], starts[:, scenes, None]
            slot = np.arange((agent_count + piece_count).max())
            real = slot < agent_count + piece_count
            rows = np.where(slot < agent_count, agent_start + slot, piece_start + slot - agent_count) * real
            index = from_host(rows, x.device)
            mask = None if chunked else (from_host(real, x.device)[:, None, None] - 1) * 1e4
            result = self._fuse(x[index], tokens.pose[index], mask, int(agent_count.max()))
            fused.append(
                result.flatten(0, 1)[from_host(np.flatnonzero(slot[: result.shape[1]] < agent_count), x.device)]
            )
        return torch.cat(fused)

    def _fuse(self, x: Tensor, pose: Tensor, mask: Tensor | None, agents: int) -> Tensor:
        """x: [scenes, tokens, width], each scene's agents first -> [scenes, agents, width]."""
        tokens = x.shape[1]
        rows = max(1, self.chunk_pairs // tokens) if mask is None else tokens
        agent_sizes, lane_sizes = ([min(rows, n - i) for i in range(0, n, rows)] for n in (agents, tokens - agents))
        sizes = agent_sizes + lane_sizes
        edges = list(relative_poses(pose, pose).split(sizes, 1))
        layers: Any = self.fuse_scene["fusion"]
        for depth, layer in enumerate(layers):
            weight, receiver, sender, query = layer.project(x)
            remaining = len(layers) - 1 - depth
            receivers, queries = receiver.split(sizes, 1), query.split(sizes, 1)
            pooled, mass = [], []
            for i in range(len(sizes if remaining else agent_sizes)):
                update = layer.update_edge and (remaining > 1 or i < len(agent_sizes))
                step: Callable[..., Any] = partial(self.pairs, layer, depth == 0)
                if self.recompute and torch.is_grad_enabled():
                    step = partial(checkpoint, step, use_reentrant=False)
                edges[i], part, part_mass = step(edges[i], weight, receivers[i], sender, queries[i], mask, update)
                pooled.append(part)
                mass.append(part_mass)
            x = layer.finish(x if remaining else x[:, :agents], torch.cat(pooled, 1), torch.cat(mass, 1))
        return x

    def pairs(self, layer: FusionLayer, first: bool, edge: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The first layer embeds the relative poses as it goes, while they are in cache."""
        return layer.pairs(self.proj_rpe_scene(edge) if first else edge, *rest)
