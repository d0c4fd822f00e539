"""Scenes as padded tensors: what every shipped network takes."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from data.road_map import ABSENT, RoadMap, Signal
from data.spec import Spec
from data.stack import Runs
from data.vocabulary import Role
from utils.arrays import by_shapes, described, numbered, shapes
from utils.errors import UserError, some
from utils.geometry import length, points_along
from utils.tensors import map_leaves


@dataclass(frozen=True)
class Paths:
    """Agents' states over some steps, in metres from each scene's origin. All are zero where not valid."""

    xy: Tensor  # [scenes, agents, steps, 2]
    valid: Tensor  # [scenes, agents, steps]
    heading: Tensor | None = None  # [scenes, agents, steps]; None unless the data set measures it
    velocity: Tensor | None = None  # [scenes, agents, steps, 2]; None where the data set has none

    # These come with the whole map. `Tracks` explains the first three.
    xy_remainder: Tensor | None = None  # [scenes, agents, steps, 2]
    z: Tensor | None = None  # [scenes, agents, steps]
    size: Tensor | None = None  # [scenes, agents, steps, 3]
    time_s: Tensor | None = None  # [scenes, steps]: seconds from now, by the source's own clock

    __repr__ = by_shapes


@dataclass(frozen=True)
class Batch:
    """Scenes as padded tensors, each with its focal agent first. The tuples stay on the host, so none is waited for.

    Fields of your own go in `extras`, or in a subclass. They follow the batch to its device. A batch is also split by
    scene, for several GPUs and for the attack, so whatever differs between scenes must have them as its first axis.
    """

    ids: tuple[str, ...]
    track_ids: tuple[tuple[str, ...], ...]
    origin: Tensor  # [scenes, 2] float64, in the city frame
    observed: Paths
    future: Paths  # for the loss and the evaluator. Where a forecast is made, nothing in it is valid
    kind: Tensor  # [scenes, agents]
    role: Tensor  # [scenes, agents]
    ego: Tensor  # [scenes, agents]
    lane_xy: Tensor  # [scenes, pieces, 11, 2]
    lane_flags: Tensor  # [scenes, pieces, Flag]
    lane_valid: Tensor  # [scenes, pieces]
    lane_links: Tensor  # [scenes, links, 2]; -1 is padding
    targets: Tensor  # [targets, 2]: the scene and the agent of each future that is asked for, in order
    target_counts: tuple[int, ...]
    core_agents: tuple[int, ...]  # how many of each scene's agents, and below of its pieces, are its core
    core_pieces: tuple[int, ...]

    # Keywords only, so that a subclass may add fields without defaults.
    spec: Spec | None = field(default=None, kw_only=True)
    map: MapBatch | None = field(default=None, kw_only=True)  # for a model that asks for the whole map
    source_type: Tensor | None = field(default=None, kw_only=True)  # [scenes, agents]: a place in `spec.agent_types`
    lane_signal: Tensor | None = field(default=None, kw_only=True)  # [scenes, pieces]: the last `Signal` seen
    lane_element: Tensor | None = field(default=None, kw_only=True)  # [scenes, pieces]: a row of `map`'s elements
    extras: dict[str, Any] = field(default_factory=dict, kw_only=True)
    inputs: Any = field(default=None, kw_only=True)  # the network's, if a data worker has built them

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
        """Return a copy with these fields replaced. It keeps whatever a subclass has added."""
        batch = copy.copy(self)
        vars(batch).update(values)
        return batch

    def by_piece(self, values: Tensor) -> Tensor:
        """Give each lane piece its map element's values: [scenes, elements, ...] -> [scenes, pieces, ...]."""
        if self.lane_element is None:
            raise UserError(
                f"scene {self.ids[0]} does not say which map element each lane piece belongs to. Give the network "
                "`whole_map = True`. If it has that, the features are older: preprocess them into a new folder."
            )
        return values[torch.arange(len(self), device=values.device)[:, None], self.lane_element]

    def split(self, parts: int) -> list[Batch]:
        """Split into at most `parts` batches of consecutive scenes."""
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


def blank_future(batch: Any) -> Any:
    """Return a batch of any type with zeros in its field `future`, and under SIMPL's keys that end in `_FUT`."""

    def blank(name: object, value: Any) -> Any:
        if name == "future" or str(name).endswith("_FUT"):
            return map_leaves(_zeros_like, value, ignore_keys=["time_s"])
        return blank_future(value) if isinstance(batch, dict) else value

    if isinstance(batch, list):
        return [blank_future(item) for item in batch]
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*map(blank, batch._fields, batch))
    if not isinstance(batch, dict) and "future" not in getattr(batch, "__dict__", {}):
        return batch
    batch = copy.copy(batch)
    values = batch if isinstance(batch, dict) else vars(batch)
    values.update({name: blank(name, value) for name, value in values.items()})
    return batch


def _zeros_like(value: Any) -> Any:
    return torch.zeros_like(value) if isinstance(value, Tensor) else np.zeros_like(value)


def is_target(batch: Batch) -> Tensor:
    """Whether each agent's future is asked for: [scenes, agents]."""
    return torch.zeros_like(batch.ego).index_put_(batch.targets.unbind(1), batch.ego.new_ones(()))


def from_host(values: Any, device: torch.device) -> Tensor:
    """Send whole numbers from the host to the device, without waiting for it."""
    tensor = torch.as_tensor(values, dtype=torch.int64, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def first_rows(counts: tuple[int, ...], device: torch.device) -> Tensor:
    """Return where each scene starts among rows that are packed scene after scene."""
    return from_host([0, *itertools.accumulate(counts[:-1])], device)


# --- The whole maps of a batch's scenes. road_map.py explains the tables ---


@dataclass(frozen=True)
class MapBatch:
    """The whole maps of a batch. Padding is -1 in the fields that hold a row, a kind or a part, and else zero."""

    element_kind: Tensor  # [scenes, elements] of Element
    element_type: Tensor  # [scenes, elements]: a place in `spec.element_types`
    element_flags: Tensor  # [scenes, elements, Flag]
    speed_limit_m_s: Tensor  # [scenes, elements]; 0 where the source has none
    interpolated: Tensor  # [scenes, elements]

    line_element: Tensor  # [scenes, lines]
    line_part: Tensor  # [scenes, lines] of Part
    line_mark: Tensor  # [scenes, lines]: a place in `spec.mark_types`
    line_start: Tensor  # [scenes, lines]: its first point
    line_count: Tensor  # [scenes, lines]: its number of points

    point_line: Tensor  # [scenes, points]
    xy: Tensor  # [scenes, points, 2] float32, in metres from each scene's origin, like the rest of the batch
    city_xyz: Tensor  # [scenes, points, 3] float64, as the source gives them; z is 0 where it has none

    link_element: Tensor  # [scenes, links]
    link_kind: Tensor  # [scenes, links] of Link
    link_other: Tensor  # [scenes, links]; also ABSENT if the other element lies outside the map
    link_span: Tensor  # [scenes, links, 4]

    signal_element: Tensor  # [scenes, signals]
    signal_state: Tensor  # [scenes, signals, observed steps] of Signal: a model must not see their future
    signal_xy: Tensor  # [scenes, signals, 2], where traffic stops, in metres from the origin

    __repr__ = by_shapes

    def resampled(self, count: int) -> Tensor:
        """Return every line as `count` points, evenly along its length on the ground: [scenes, lines, count, 2]."""
        # With all of a scene's points as one long polyline, one search serves all its lines.
        xy = self.xy.double()
        travelled = length(xy.diff(dim=1, prepend=xy[:, :1])).cumsum(1)  # [scenes, points]
        first = self.line_start
        last = first + (self.line_count - 1).clamp_min(0)
        share = torch.linspace(0, 1, count, dtype=xy.dtype, device=xy.device)
        wanted = travelled.gather(1, first)[..., None].lerp(travelled.gather(1, last)[..., None], share)
        points = points_along(xy, travelled, wanted.flatten(1)).unflatten(1, (-1, count))
        return points.float() * (self.line_count > 0)[..., None, None]


def pad(arrays: Sequence[np.ndarray], fill: int = 0) -> Tensor:
    """Stack arrays that differ in their first size."""
    return torch.from_numpy(Runs(map(len, arrays)).padded(np.concatenate(arrays), fill))


def collate_maps(maps: Sequence[RoadMap], origins: np.ndarray, spec: Spec) -> MapBatch:
    elements = [one.elements for one in maps]
    lines = [one.lines for one in maps]
    links = [one.links for one in maps]
    signals = [one.signals for one in maps]
    counts = [np.diff(one.offsets) for one in lines]

    def rows(arrays: Sequence[np.ndarray]) -> Tensor:
        return pad([array.astype(np.int64) for array in arrays], ABSENT)

    def from_origin(points: Sequence[np.ndarray]) -> Tensor:
        return pad([xyz[:, :2] - origin for xyz, origin in zip(points, origins, strict=True)]).float()

    no_signals = np.zeros((0, spec.obs_len), np.uint8)
    states = [one.state[:, : spec.obs_len] if len(one.state) else no_signals for one in signals]
    return MapBatch(
        element_kind=rows([one.kind for one in elements]),
        element_type=pad([numbered(one.source_type, spec.element_types) for one in elements]),
        element_flags=pad([one.flags for one in elements]),
        speed_limit_m_s=pad([one.speed_limit_m_s for one in elements]).nan_to_num().float(),
        interpolated=pad([one.interpolated for one in elements]),
        line_element=rows([one.element for one in lines]),
        line_part=rows([one.part for one in lines]),
        line_mark=pad([numbered(one.mark, spec.mark_types) for one in lines]),
        line_start=pad([one.offsets[:-1] for one in lines]).long(),
        line_count=pad(counts).long(),
        point_line=rows([np.repeat(np.arange(len(count)), count) for count in counts]),
        xy=from_origin([one.xyz for one in lines]),
        city_xyz=pad([one.xyz for one in lines]).nan_to_num(),
        link_element=rows([one.element for one in links]),
        link_kind=rows([one.kind for one in links]),
        link_other=rows([one.other for one in links]),
        link_span=rows([one.span for one in links]),
        signal_element=rows([one.element for one in signals]),
        signal_state=pad(states, Signal.UNKNOWN).long(),
        signal_xy=from_origin([one.stop_xyz for one in signals]),
    )


# --- The sizes that differ from batch to batch: marking them for the compiler, and padding them ---


_BY_AGENT = {"kind": 0, "role": Role.FRAGMENT.value, "ego": 0}  # each field, and what pads it
_BY_PIECE = ("lane_xy", "lane_flags", "lane_valid", "lane_signal", "lane_element")
_NO_LINK = -1
_LINKS_A_PIECE = 2  # more than real maps have, so the room for links seldom changes by itself
_TARGET_SIZES_A_DOUBLING = 4  # a padded target costs as much as a real one, so these sizes lie closer together


def mark_varying_sizes(batch: Batch) -> Batch:
    """Tell the compiler which sizes vary, so that one compilation serves every batch."""
    by_scene = [getattr(batch, name) for name in (*_BY_AGENT, *_BY_PIECE, "lane_links")]
    for paths in (batch.observed, batch.future):
        by_scene += [paths.xy, paths.valid, paths.heading, paths.velocity]
    for values in by_scene:
        if values is not None:
            torch._dynamo.maybe_mark_dynamic(values, (0, 1))
    torch._dynamo.maybe_mark_dynamic(batch.targets, 0)
    return batch


def padded_to_few_sizes(batch: Batch) -> Batch:
    """Pad a batch to one of a few sizes, each with its CUDA graph. The whole map and a user's fields stay.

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
    """Return the least power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()


def _padded_paths(paths: Paths, agents: int) -> Paths:
    by_agent = {name: values for name, values in vars(paths).items() if values is not None and name != "time_s"}
    return replace(paths, **{name: _padded(values, agents) for name, values in by_agent.items()})


def _padded(values: Tensor, size: int, fill: int = 0) -> Tensor:
    """Pad the second axis: [scenes, items, ...] -> [scenes, size, ...]."""
    later_axes = [0, 0] * (values.ndim - 2)
    return F.pad(values, (*later_axes, 0, size - values.shape[1]), value=fill)
