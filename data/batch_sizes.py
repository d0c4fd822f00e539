"""The sizes that differ from batch to batch: telling the compiler which they are, and padding them to a few values."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from data.batch import Batch, Paths
from data.vocabulary import Role

_BY_AGENT = {"kind": 0, "role": Role.FRAGMENT.value, "ego": 0}  # each field, and what pads it
_BY_PIECE = ("lane_xy", "lane_flags", "lane_valid", "lane_signal")
_NO_LINK = -1
_LINKS_A_PIECE = 2  # more than real maps have, so the room for links seldom changes by itself
_TARGET_SIZES_A_DOUBLING = 4  # a padded target costs as much as a real one, so these sizes lie closer together


def mark_varying_sizes(batch: Batch) -> Batch:
    """Then one compilation serves every batch, and all other sizes are constants in it."""
    by_scene = [getattr(batch, name) for name in (*_BY_AGENT, *_BY_PIECE, "lane_links")]
    for paths in (batch.observed, batch.future):
        by_scene += [paths.xy, paths.valid, paths.heading, paths.velocity]
    for values in by_scene:
        if values is not None:
            torch._dynamo.maybe_mark_dynamic(values, (0, 1))
    torch._dynamo.maybe_mark_dynamic(batch.targets, 0)
    return batch


def padded_to_few_sizes(batch: Batch) -> Batch:
    """A CUDA graph is recorded for each set of sizes. The whole map and a user's own fields stay as they are.

    The added targets are an agent of the last scene who is never seen, so no loss counts them.
    """
    agents = _power_of_two(batch.kind.shape[1] + 1)
    pieces = _power_of_two(batch.lane_xy.shape[1])
    links = max(_power_of_two(batch.lane_links.shape[1]), _LINKS_A_PIECE * pieces)
    stride = max(1, _power_of_two(len(batch.targets)) // (2 * _TARGET_SIZES_A_DOUBLING))
    added_targets = -len(batch.targets) % stride

    scene, agent = batch.targets.unbind(1)
    scene = F.pad(scene, (0, added_targets), value=len(batch) - 1)
    agent = F.pad(agent, (0, added_targets), value=agents - 1)
    return batch.changed(
        observed=_padded_paths(batch.observed, agents),
        future=_padded_paths(batch.future, agents),
        **{name: _padded(getattr(batch, name), agents, fill) for name, fill in _BY_AGENT.items()},
        **{name: _padded(getattr(batch, name), pieces) for name in _BY_PIECE if getattr(batch, name) is not None},
        lane_links=_padded(batch.lane_links, links, _NO_LINK),
        targets=torch.stack([scene, agent], 1),
        target_counts=(*batch.target_counts[:-1], batch.target_counts[-1] + added_targets),
    )


def _power_of_two(size: int) -> int:
    """The least that holds so many."""
    return 1 << (size - 1).bit_length()


def _padded_paths(paths: Paths, agents: int) -> Paths:
    by_agent = {name: values for name, values in vars(paths).items() if values is not None and name != "time_s"}
    return replace(paths, **{name: _padded(values, agents) for name, values in by_agent.items()})


def _padded(values: Tensor, size: int, fill: int = 0) -> Tensor:
    """[scenes, items, ...] -> [scenes, size, ...]."""
    later_axes = [0, 0] * (values.ndim - 2)
    return F.pad(values, (*later_axes, 0, size - values.shape[1]), value=fill)
