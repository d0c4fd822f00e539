"""Multi-head attention: within padded sequences, and along the edges of a graph."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data.batch import from_host
from models.layers import drop, rows_of
from utils.devices import counts_as_a_gpu


class SequenceAttention(nn.Module):
    """Multi-head attention with the weights of `nn.MultiheadAttention`, without that module's copies."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Attend, with each input [sequences, tokens, width]. `mask` is True where a query may read a key.

        A mask of numbers is added to the scores instead.
        """
        weights, biases = self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3)
        projected = map(F.linear, (query, key, value), weights, biases)
        query, key, value = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in projected)
        return self._attend(query, key, value, mask)

    def among(self, queries: Tensor, tokens: Tensor, mask: Tensor | None) -> Tensor:
        """Attend to `tokens`, which give both the keys and the values, in one product."""
        sizes = [queries.shape[2], 2 * queries.shape[2]]
        weights, biases = self.in_proj_weight.split(sizes), self.in_proj_bias.split(sizes)
        query, both = map(F.linear, (queries, tokens), weights, biases)
        key, value = both.unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        return self._attend(query.unflatten(2, (self.heads, -1)).transpose(1, 2), key, value, mask)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Combine the heads' results. Each input is [sequences, heads, tokens, head width]."""
        return self.out_proj(self.weighted_values(query, key, value, mask).transpose(1, 2).flatten(2))

    def weighted_values(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, mask)


# --- The edges of a graph, laid out so that attention over them is a few matrix products ---
# Receivers differ in their number of senders. They are sorted by it and cut into blocks, and each block is padded to
# its own longest row, so that little of it is padding. A CPU takes small blocks, which stay in its cache.


CPU_BLOCK_SLOTS = 2**11
GPU_BLOCK_SLOTS = 2**19
_MASKED = -3e4  # which float16 can hold
_PADDING_SHARE = 1 / 8  # of a full block: with more padding, starting another block costs less


@dataclass(frozen=True)
class Block:
    """Some receivers' edges. Each receiver has a row of slots, and each slot holds one of its edges or padding."""

    mask: Tensor  # [receivers, 1, slots], to be added to the scores: zero, or far below it for padding
    sender: Tensor  # [receivers, slots]
    scalars: Tensor | None  # [receivers, slots, scalars]: what is measured along the edge
    category: Tensor | None  # [receivers, slots]: the kind of edge, as a row of some table
    embedding: Tensor | None = None  # [receivers, slots, width]


@dataclass(frozen=True)
class Edges:
    """A graph's edges, in blocks."""

    blocks: list[Block]
    order: Tensor  # [receivers]: the receiver in each row, block after block
    place: Tensor  # [receivers]: the row of each receiver
    has_sender: Tensor  # [receivers]

    def block_sizes(self) -> list[int]:
        return [len(block.sender) for block in self.blocks]

    def embedded(self, embed: Callable[[Block], Tensor]) -> "Edges":
        return replace(self, blocks=[replace(block, embedding=embed(block)) for block in self.blocks])

    def first(self, receivers: int) -> "Edges":
        """Keep the edges to the first `receivers`. That number must be one of the `stops` they were made with."""
        ends = itertools.accumulate(self.block_sizes())
        blocks = [block for block, end in zip(self.blocks, ends, strict=True) if end <= receivers]
        return Edges(blocks, self.order[:receivers], self.place[:receivers], self.has_sender[:receivers])


def group_edges(
    receiver: Tensor,
    sender: Tensor,
    stops: Sequence[int],
    scalars: Tensor | None = None,
    category: Tensor | None = None,
    cpu_slots: int = CPU_BLOCK_SLOTS,
) -> Edges:
    """Lay a list of edges out in blocks. They are sorted by receiver, and each tensor has a row an edge.

    The last of `stops` is the number of receivers. No block crosses any of them.
    """
    device = receiver.device
    starts = torch.searchsorted(receiver.contiguous(), torch.arange(stops[-1] + 1, device=device))
    first_edge, count = starts[:-1], starts.diff()  # [receivers]
    most_slots = GPU_BLOCK_SLOTS if counts_as_a_gpu(count) else cpu_slots
    order_on_host, shapes = _plan_blocks(count.cpu().numpy(), stops, most_slots)
    order = from_host(order_on_host, device)

    blocks = []
    for rows, (_, slots) in zip(order.split([receivers for receivers, _ in shapes]), shapes, strict=True):
        slot = torch.arange(slots, device=device)
        real = slot < count[rows, None]
        edge = (first_edge[rows, None] + slot) * real  # padding repeats the first edge of all
        block = Block(
            mask=torch.where(real, 0.0, _MASKED)[:, None],
            sender=rows_of(sender, edge),
            scalars=None if scalars is None else rows_of(scalars, edge),
            category=None if category is None else rows_of(category, edge),
        )
        blocks.append(block)
    return Edges(blocks, order, order.argsort(), count > 0)


def _plan_blocks(count: np.ndarray, stops: Sequence[int], most_slots: int) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """Return the order of the receivers, and each block's numbers of receivers and slots."""
    orders = [start + np.argsort(-count[start:stop], kind="stable") for start, stop in itertools.pairwise([0, *stops])]
    shapes = [shape for order in orders for shape in _block_shapes(count[order], most_slots)]
    if not stops[0]:
        shapes.insert(0, (0, 0))  # an empty block still gives the weights their gradient of zero, which DDP expects
    return np.concatenate(orders), shapes


def _block_shapes(count: np.ndarray, most_slots: int) -> Iterator[tuple[int, int]]:
    """Yield each block's numbers of receivers and slots, from the receivers' edge counts in falling order."""
    while len(count):
        slots = int(count[0])
        fitting = count[: max(1, most_slots // max(1, slots))]
        padding = (slots - fitting).cumsum()
        receivers = int(np.count_nonzero(padding <= _PADDING_SHARE * most_slots))
        yield receivers, slots
        count = count[receivers:]


# --- Attention along those edges ---


class KeysAndValues(NamedTuple):
    """The linear maps from an edge's input to its key and its value.

    The input is the edge's embedding, followed by its sender's state; either may be left out. A key needs no bias,
    since that would add the same to all of a query's scores.
    """

    key_weight: Tensor  # [heads × head width, input width]
    value_weight: Tensor
    value_bias: Tensor  # [heads × head width]


def attend_along(edges: Edges, query: Tensor, senders: Tensor | None, maps: KeysAndValues, dropout: float) -> Tensor:
    """Return each receiver's attention over its edges, or zero if it has none.

    query: [receivers, queries, heads, head width]; senders: [senders, width].
    Returns [receivers, queries, heads × head width].
    """
    scaled = query.index_select(0, edges.order) * query.shape[-1] ** -0.5
    attended = [
        _attend_in_block(block, own, senders, maps, dropout)
        for block, own in zip(edges.blocks, scaled.split(edges.block_sizes()), strict=True)
    ]
    return torch.cat(attended).index_select(0, edges.place).to(query.dtype) * edges.has_sender[:, None, None]


def _attend_in_block(
    block: Block, query: Tensor, senders: Tensor | None, maps: KeysAndValues, dropout: float
) -> Tensor:
    """Attend within one block, without giving any edge a key or a value, since edges far outnumber receivers.

    As q · (K x) = (Kᵀ q) · x, the key map moves to the query. As Σ w (V x) = V (Σ w x), the value map comes last.
    """
    receivers, queries, heads, head_width = query.shape
    inputs = _inputs_of(block, senders)  # [receivers, slots, input width]
    probe = _by_head(query, maps.key_weight.view(heads, head_width, -1)).flatten(1, 2)
    score = torch.baddbmm(block.mask, probe, inputs.mT)  # [receivers, queries × heads, slots]
    weight = drop(score.softmax(2), dropout)

    pooled = torch.bmm(weight, inputs).unflatten(1, (queries, heads))
    value = _by_head(pooled, maps.value_weight.view(heads, head_width, -1).mT)
    total_weight = weight.sum(2).view(receivers, queries, heads, 1)  # which is not 1 under dropout
    return torch.addcmul(value, total_weight, maps.value_bias.view(heads, head_width)).flatten(2)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply [receivers, queries, heads, inputs] by [heads, inputs, outputs]."""
    return torch.bmm(x.flatten(0, 1).transpose(0, 1), matrices).transpose(0, 1).unflatten(0, x.shape[:2])


def _inputs_of(block: Block, senders: Tensor | None) -> Tensor:
    parts = [] if block.embedding is None else [block.embedding]
    if senders is not None:
        parts.append(rows_of(senders, block.sender))
    return torch.cat(parts, 2) if len(parts) > 1 else parts[0]
