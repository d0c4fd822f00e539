"""Targets in blocks, whose modes are chosen together. That bounds the memory, and lets a CPU skip absent routes."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from models.routecast.centres import GREEDY_STRIDE
from models.routecast.cloud import Cloud
from models.rows import rows_of

_CPU_PAIRS = 2**20  # so few stay in the processor's cache
_LEAST_TARGETS = 12  # for fewer, a block's own calls cost more than it saves


class Block(NamedTuple):
    cloud: Cloud  # of the kept components
    candidates: Tensor  # [targets, candidates, 2]
    kept: Tensor  # [kept components]: their numbers in the mixture


def in_blocks(whole: Block, is_real: Tensor, most_pairs: int) -> tuple[Tensor, Iterator[Block]]:
    """The order in which the targets come, and their blocks.

    is_real: [targets, components]. `most_pairs` counts pairs of a candidate and a point.
    """
    targets, components = is_real.shape
    pairs_a_target = whole.candidates.shape[1] * whole.cloud.xy.shape[2] // GREEDY_STRIDE
    if is_real.device.type != "cpu":  # the host would have to wait to learn which routes are absent
        order = torch.arange(targets, device=is_real.device)
        return order, (_of_targets(whole, rows) for rows in order.split(max(1, most_pairs // pairs_a_target)))

    counts, order = is_real.sum(1).sort(descending=True, stable=True)
    sizes = _sizes(counts.tolist(), min(most_pairs, _CPU_PAIRS) * components // pairs_a_target)
    return order, (_without_absent(_of_targets(whole, rows), rows_of(is_real, rows)) for rows in order.split(sizes))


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
    cloud = Cloud._make(rows_of(values, rows) for values in whole.cloud)
    return Block(cloud, rows_of(whole.candidates.mT, rows).mT, whole.kept)


def _without_absent(block: Block, is_real: Tensor) -> Block:
    kept = is_real.any(0).nonzero()[:, 0]
    by_component = (values.unflatten(2, (is_real.shape[1], -1)) for values in block.cloud)
    cloud = Cloud._make(values.index_select(2, kept).flatten(2) for values in by_component)
    return Block(cloud, block.candidates, kept)
