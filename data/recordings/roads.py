"""A recording's map. It is cut into lane pieces once, and each scene then takes the part around its agents."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from data.lanes import Polylines, cut_lanes, lane_links, no_lanes, plain_lane_flags
from data.map_builder import MapBuilder
from data.readers.av2_pieces import polygons
from data.road_map import Element, RoadMap
from data.spec import Spec
from data.vocabulary import PIECE_POINTS, Flag

CORE_RANGE_M = 100.0  # from the focal agent. A model that pays for every token keeps what lies within it
_TOP_SPEED_M_S = 30.0  # a scene holds the lanes that an agent could reach at this speed,
_LEAST_RANGE_M = 100.0  # or else these


@dataclass(frozen=True)
class Roads:
    road_map: RoadMap = field(default_factory=MapBuilder().build)  # its lanes are its first elements
    centres: Sequence[np.ndarray] = ()  # of those lanes, each [points, 2] in the city frame


class PreparedMap:
    def __init__(self, roads: Roads, spec: Spec) -> None:
        count = len(roads.centres)
        flags = roads.road_map.elements.flags.copy()
        flags[:count] = _flags_for(flags[:count], spec)
        self.road_map = replace(roads.road_map, elements=replace(roads.road_map.elements, flags=flags))
        self.lanes, self._lane_of_piece = no_lanes(), np.zeros(0, int)
        if count:
            lines = Polylines(np.concatenate(list(roads.centres)), [len(line) for line in roads.centres])
            links = lane_links(self.road_map, np.arange(count))
            self.lanes, self._lane_of_piece = cut_lanes(lines, flags[:count], links, spec)
        self._middles = self.lanes.xy[:, PIECE_POINTS // 2]
        self._range_m = max(_LEAST_RANGE_M, _TOP_SPEED_M_S * spec.pred_len * spec.step_s)
        self._centre = self._middles[0] if count else np.zeros(2)
        self._drivable, self._crossings = polygons(self.road_map, self._centre)  # float32, so measured from nearby

    def around(self, origin: np.ndarray, agents_xy: np.ndarray) -> dict[str, Any]:
        """A scene's fields of the map. agents_xy: [agents, 2], from `origin`."""
        shift = (self._centre - origin).astype(np.float32)
        fields: dict[str, Any] = {
            "drivable": [area + shift for area in self._drivable],
            "crossings": [crossing + shift for crossing in self._crossings],
        }
        if not len(self._middles):
            return fields | {"lanes": self.lanes, "map": self.road_map}

        offsets = self._middles - origin
        in_range = ((offsets > agents_xy.min(0) - self._range_m) & (offsets < agents_xy.max(0) + self._range_m)).all(1)
        is_core = in_range & (np.hypot(*offsets.T) < CORE_RANGE_M)
        pieces = np.concatenate([np.flatnonzero(is_core), np.flatnonzero(in_range & ~is_core)])
        is_kept = self.road_map.elements.kind != Element.LANE
        is_kept[self._lane_of_piece[pieces]] = True
        return fields | {
            "lanes": self.lanes.around(origin, pieces, int(is_core.sum())),
            "city_pieces": pieces,
            "map": self.road_map.part_of_city(np.flatnonzero(is_kept)),
        }


def _flags_for(flags: np.ndarray, spec: Spec) -> np.ndarray:
    """[lanes, Flag], as a model of this data set has met them: with a type and marks, or without."""
    is_road_flag = np.arange(len(Flag)) <= Flag.INTERSECTION
    if not spec.mark_types:
        return flags & is_road_flag
    is_plain = ~flags[:, ~is_road_flag].any(1, keepdims=True)
    return flags | (is_plain & plain_lane_flags(len(flags), spec))
