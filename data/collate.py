"""From scenes to a `Batch`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pickle import PickleBuffer
from typing import Any, NamedTuple

import numpy as np
import torch

from data.batch import Batch, Paths, collate_maps
from data.map_builder import links_of
from data.past import centred, targets_of
from data.road_map import ABSENT
from data.scene import DETAILS, SERIES, Scene
from data.stack import Runs, Stack
from data.vocabulary import Role
from utils.arrays import numbered


class Sample(NamedTuple):
    """A scene, and the rows of the agents to predict in it."""

    scene: Scene
    targets: np.ndarray  # the agents whose futures are asked for, rising from the focal agent's 0


@dataclass(frozen=True)
class Samples(Sequence[Sample]):
    """Samples whose scenes are already stacked."""

    stack: Stack
    targets: np.ndarray  # [targets]: rows of the stack's tracks

    def __len__(self) -> int:
        return len(self.stack)

    def __getitem__(self, place: int) -> Sample:  # type: ignore[override]
        agents = self.stack.agents
        return Sample(self.stack[place], agents.place[self.targets[agents.scene[self.targets] == place]])


def batch_of(scenes: Sequence[Scene], agents: str = "all") -> Batch:
    """Collate scenes. `agents` says whose futures are asked for."""
    stack = centred(Stack.of(scenes))
    return collate(Samples(stack, targets_of(stack, agents)))


def collate(samples: Sequence[Sample], to_send: bool = False) -> Batch:
    """Pad samples into a `Batch`. It has the whole map, and the source's details, if every scene does.

    A batch `to_send` from a worker is whole only when it arrives, so that none of its padding has to travel.
    """
    if not isinstance(samples, Samples):
        stack = Stack.of([sample.scene for sample in samples])
        rows = [first + np.asarray(one.targets) for first, one in zip(stack.agents.first, samples, strict=True)]
        samples = Samples(stack, np.concatenate(rows))
    stack, targets = samples.stack, samples.targets
    spec, agents, tracks, pieces, lanes = stack.spec, stack.agents, stack.tracks, stack.pieces, stack.lanes
    track_ids = tuple(tracks.ids.tolist())
    links = [links_of(own.links, lanes.xy[rows]) for own, rows in zip(stack.settings, pieces.slices, strict=True)]

    padded = partial(_padded_parts, to_send=to_send)
    series = {name: getattr(tracks, name) for name in SERIES if stack.has_maps or name not in DETAILS}
    if series.get("size") is not None:
        series["size"] = tracks.size * tracks.valid[..., None]
    steps = np.s_[:, : spec.obs_len], np.s_[:, spec.obs_len :]
    paths = {name: padded(agents, values, *steps) for name, values in series.items() if values is not None}
    if stack.has_maps:
        paths["time_s"] = [torch.tensor(_seconds_from_now(stack)[part], dtype=torch.float32) for part in steps]
    observed, future = (Paths(**{name: parts[part] for name, parts in paths.items()}) for part in (0, 1))
    batch = Batch(
        ids=tuple(own.id for own in stack.settings),
        track_ids=tuple(track_ids[rows] for rows in agents.slices),
        origin=torch.tensor(stack.origin),
        observed=observed,
        future=future,
        kind=padded(agents, tracks.kind.astype(np.int64)),
        role=padded(agents, tracks.role.astype(np.int64), fill=Role.FRAGMENT.value),
        ego=padded(agents, tracks.ego),
        lane_xy=padded(pieces, lanes.xy),
        lane_flags=padded(pieces, lanes.flags),
        lane_valid=torch.from_numpy(np.arange(max(1, pieces.counts.max())) < pieces.counts[:, None]),
        lane_links=padded(Runs(map(len, links)), np.concatenate(links), fill=ABSENT),
        targets=torch.from_numpy(np.stack([agents.scene[targets], agents.place[targets]], 1)),
        target_counts=tuple(np.bincount(agents.scene[targets], minlength=len(stack)).tolist()),
        core_agents=tuple(np.bincount(agents.scene[tracks.core], minlength=len(stack)).tolist()),
        core_pieces=tuple(own.core_pieces for own in stack.settings),
        spec=spec,
        lane_signal=padded(pieces, lanes.signals_by(spec.obs_len - 1)) if spec.has_signals else None,
    )
    if not stack.has_maps:
        return batch
    types = [""] * len(track_ids) if tracks.source_type is None else tracks.source_type
    return replace(
        batch,
        source_type=padded(agents, numbered(types, spec.agent_types)),
        map=collate_maps([own.map for own in stack.settings if own.map], stack.origin, spec),
        lane_element=None if lanes.element is None else padded(pieces, lanes.element.astype(np.int64)),
    )


def _padded_parts(runs: Runs, values: np.ndarray, *parts: Any, fill: int = 0, to_send: bool) -> Any:
    """Pad rows into a tensor, [rows, ...] -> [scenes, most rows, ...], or each of several `parts` into one."""
    pad: Any = _padded
    source: Any = np.ascontiguousarray(values)
    if to_send:
        pad = partial(_OnArrival, _padded)
        source = _OnArrival(np.ndarray, source.shape, source.dtype, PickleBuffer(source.data))
    return [pad(runs, source, part, fill) for part in parts] if parts else pad(runs, source, slice(None), fill)


def _padded(runs: Runs, values: np.ndarray, part: Any, fill: int) -> torch.Tensor:
    return torch.from_numpy(runs.padded(values[part], fill))


class _OnArrival:
    """Stands for the result of a call, which is made when it is unpickled."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _seconds_from_now(stack: Stack) -> np.ndarray:
    """Return each step's time from now, [scenes, steps], by the source's clock if known, else by the rate."""
    spec, now = stack.spec, stack.spec.obs_len - 1
    clock_s = np.full((len(stack), spec.steps), np.nan) if stack.timestamps_s is None else stack.timestamps_s
    by_clock = clock_s - clock_s[:, now, None]
    return np.where(np.isnan(by_clock), (np.arange(spec.steps) - now) * spec.step_s, by_clock)
