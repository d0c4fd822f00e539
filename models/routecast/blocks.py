"""Targets in blocks, whose modes are chosen together. That bounds the memory, and lets a CPU skip absent routes."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from models.routecast.centres import GREEDY_STRIDE
from models.routecast.mixture import Mixture
from models.rows import rows_of

_CPU_PAIRS = 2**21  # so few stay in the processor's cache
_LEAST_TARGETS = 6  # for fewer, a block's own calls cost more than it saves


class Block(NamedTuple):
    mixture: Mixture
    pattern: Tensor  # [components, points, 2], as in a `Cloud`
    candidates: Tensor  # [targets, candidates, 2]


def in_blocks(whole: Block, most_pairs: int) -> tuple[Tensor, Iterator[Block]]:
    """The order in which the targets come, and their blocks. `most_pairs` counts pairs of a candidate and a point."""
    targets, components = whole.mixture.log_weight.shape
    pairs_a_component = whole.candidates.shape[1] * whole.pattern.shape[1] // GREEDY_STRIDE
    device = whole.candidates.device
    if device.type != "cpu":  # the host would have to wait to learn which routes are absent
        order = torch.arange(targets, device=device)
        size = max(1, most_pairs // (components * pairs_a_component))
        return order, (_of_targets(whole, rows) for rows in order.split(size))

    counts, order = whole.mixture.is_real.sum(1).sort(descending=True, stable=True)
    sizes = _sizes(counts.tolist(), min(most_pairs, _CPU_PAIRS) // pairs_a_component)
    return order, (_without_absent(_of_targets(whole, rows)) for rows in order.split(sizes))


def _sizes(counts: list[int], most_components: int) -> list[int]:
    """`counts` has each target's number of real components, the highest first. Those with as many go together."""
    sizes: list[int] = []
    while counts:
        wanted = max(_LEAST_TARGETS, counts.count(counts[0]))
        fitting = max(1, most_components // counts[0])
        sizes.append(min(wanted, fitting, len(counts)))
        counts = counts[sizes[-1] :]
    return sizes


def _of_targets(whole: Block, rows: Tensor) -> Block:
    mixture = Mixture._make(rows_of(values, rows) for values in whole.mixture)
    return Block(mixture, whole.pattern, rows_of(whole.candidates.mT, rows).mT)


def _without_absent(block: Block) -> Block:
    kept = block.mixture.is_real.any(0).nonzero()[:, 0]
    mixture = Mixture._make(values.index_select(1, kept) for values in block.mixture)
    return Block(mixture, rows_of(block.pattern, kept), block.candidates)
