"""Scenes as padded tensors: what every shipped network takes."""

from __future__ import annotations

import copy
import itertools
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from data.map_batch import MapBatch
from data.spec import Spec
from utils.errors import some
from utils.printing import by_shapes, described, shapes
from utils.tensors import map_leaves


@dataclass(frozen=True)
class Paths:
    """Agents' states over some steps, in metres from each scene's origin. All are zero where not valid."""

    xy: Tensor  # [scenes, agents, steps, 2]
    valid: Tensor  # [scenes, agents, steps]
    heading: Tensor | None = None  # [scenes, agents, steps]; None unless the data set measures it
    velocity: Tensor | None = None  # [scenes, agents, steps, 2]; likewise

    # These come with the whole map. `Tracks` explains the first three.
    xy_remainder: Tensor | None = None  # [scenes, agents, steps, 2]
    z: Tensor | None = None  # [scenes, agents, steps]
    size: Tensor | None = None  # [scenes, agents, steps, 3]
    time_s: Tensor | None = None  # [scenes, steps]: seconds from now, by the source's own clock

    __repr__ = by_shapes


@dataclass(frozen=True)
class Batch:
    """Agent 0 of each scene is its focal agent. The tuples stay on the host, so that reading them never waits.

    Fields of your own go in `extras`, or in a subclass. They follow the batch to its device. A batch is also split by
    scene, for several GPUs and for the attack, so whatever differs between scenes must have them as its first axis.
    """

    ids: tuple[str, ...]
    track_ids: tuple[tuple[str, ...], ...]
    origin: Tensor  # [scenes, 2] float64, in the city frame
    observed: Paths
    future: Paths  # for the loss and the evaluator alone
    kind: Tensor  # [scenes, agents]
    role: Tensor  # [scenes, agents]
    ego: Tensor  # [scenes, agents]
    lane_xy: Tensor  # [scenes, pieces, 11, 2]
    lane_flags: Tensor  # [scenes, pieces, Flag]
    lane_valid: Tensor  # [scenes, pieces]
    lane_links: Tensor  # [scenes, links, 2]; -1 is padding
    targets: Tensor  # [targets, 2]: the scene and the agent of each future that is asked for, in order
    target_counts: tuple[int, ...]
    core_agents: tuple[int, ...]  # the first so many agents and pieces of each scene are its core
    core_pieces: tuple[int, ...]

    # Keywords only, so that a subclass may add fields without defaults.
    spec: Spec | None = field(default=None, kw_only=True)
    map: MapBatch | None = field(default=None, kw_only=True)  # for a model that asks for the whole map
    source_type: Tensor | None = field(default=None, kw_only=True)  # [scenes, agents]: a place in `spec.agent_types`
    lane_signal: Tensor | None = field(default=None, kw_only=True)  # [scenes, pieces]: the last `Signal` seen
    extras: dict[str, Any] = field(default_factory=dict, kw_only=True)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]  # or @dataclass would write one that prints it all

    def __repr__(self) -> str:
        usual = {one.name for one in fields(Batch)}
        added = self.extras | {name: value for name, value in vars(self).items() if name not in usual}
        others = {"lane_xy": self.lane_xy, "lane_links": self.lane_links, "targets": self.targets, "map": self.map}
        lines = [
            f"observed: {shapes(vars(self.observed))}",
            f"future: {shapes(vars(self.future))}",
            shapes(others),
            f"added: {shapes(added)}" if added else "",
        ]
        return described(self, f"of {len(self)} scenes on {self.origin.device}: {some(self.ids, 2)}", lines)

    def __len__(self) -> int:
        return len(self.ids)

    def changed(self, **values: Any) -> Batch:
        """A copy with these fields replaced. It keeps whatever a subclass has added."""
        batch = copy.copy(self)
        vars(batch).update(values)
        return batch

    def split(self, parts: int) -> list[Batch]:
        """Up to `parts` batches of consecutive scenes."""
        edges = sorted({len(self) * i // parts for i in range(parts + 1)})
        return [self._slice(start, stop) for start, stop in itertools.pairwise(edges)]

    def _slice(self, start: int, stop: int) -> Batch:
        def cut(value: Any) -> Any:
            has_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
            return value[start:stop] if has_rows and len(value) == len(self) else value

        def is_whole(value: Any) -> bool:
            """Whether it is one value, which is not to be searched for more."""
            return isinstance(value, Spec) or (type(value) in (list, tuple) and len(value) == len(self))

        first_target, last_target = sum(self.target_counts[:start]), sum(self.target_counts[:stop])
        scene, agent = self.targets[first_target:last_target].unbind(1)
        values = map_leaves(cut, vars(self), is_leaf=is_whole)
        return self.changed(**values | {"targets": torch.stack([scene - start, agent], 1)})


def is_target(batch: Batch) -> Tensor:
    """[scenes, agents]."""
    return torch.zeros_like(batch.ego).index_put_(batch.targets.unbind(1), batch.ego.new_ones(()))


def from_host(values: Any, device: torch.device) -> Tensor:
    """Whole numbers known on the host, as a tensor that the device need not be waited for."""
    tensor = torch.as_tensor(values, dtype=torch.int64, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def first_rows(counts: tuple[int, ...], device: torch.device) -> Tensor:
    """Where each scene starts among rows that are packed scene after scene."""
    return from_host([0, *itertools.accumulate(counts[:-1])], device)
