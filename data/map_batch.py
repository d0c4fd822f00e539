"""The whole maps of a batch's scenes, as padded tensors. `data/road_map.py` explains the tables."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from data.road_map import ABSENT, RoadMap, Signal
from data.scene import Scene
from utils.geometry import length, points_along
from utils.padding import numbered, pad
from utils.printing import by_shapes


@dataclass(frozen=True)
class MapBatch:
    """Padding is ABSENT (-1) in the fields that hold a row, a kind or a part, and zero in the others."""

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
        """Every line as `count` points, evenly along its length on the ground: [scenes, lines, count, 2]."""
        # With all of a scene's points as one long polyline, one search serves all its lines.
        xy = self.xy.double()
        travelled = length(xy.diff(dim=1, prepend=xy[:, :1])).cumsum(1)  # [scenes, points]
        first = self.line_start
        last = first + (self.line_count - 1).clamp_min(0)
        share = torch.linspace(0, 1, count, dtype=xy.dtype, device=xy.device)
        wanted = travelled.gather(1, first)[..., None].lerp(travelled.gather(1, last)[..., None], share)
        points = points_along(xy, travelled, wanted.flatten(1)).unflatten(1, (-1, count))
        return points.float() * (self.line_count > 0)[..., None, None]


def collate_maps(scenes: Sequence[Scene], maps: Sequence[RoadMap]) -> MapBatch:
    spec = scenes[0].spec
    origins = [scene.origin for scene in scenes]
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
