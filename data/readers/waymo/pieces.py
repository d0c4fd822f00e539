"""What every model reads of a Waymo map: its lane pieces, with their signals, and its crossings."""

from dataclasses import replace

import numpy as np

from data.lanes import Polylines, cut_lanes, lane_links, no_lanes
from data.road_map import ABSENT, Element, Part, RoadMap, Signals
from data.scene import Lanes
from data.spec import Spec


def lane_pieces(road_map: RoadMap, origin: np.ndarray, spec: Spec) -> Lanes:
    lines = road_map.lines
    is_centre = lines.part == Part.CENTRE
    if not is_centre.any():
        return no_lanes()
    counts = np.diff(lines.offsets)
    centres = Polylines(lines.xyz[is_centre.repeat(counts), :2] - origin, counts[is_centre])
    elements = lines.element[is_centre]  # [lanes]: those that have points
    pieces, lane = cut_lanes(centres, road_map.elements.flags[elements], lane_links(road_map, elements), spec)
    signal = _piece_signals(road_map.signals, elements[lane], pieces.xy[:, 0] + origin)
    return replace(pieces, xy=pieces.xy.astype(np.float32), signal=signal)


def _piece_signals(signals: Signals, element: np.ndarray, start_xy: np.ndarray) -> np.ndarray:
    """[pieces, steps]. A signal goes to the piece of its lane that begins nearest to its stop point.

    element: [pieces], the lane of each; start_xy: [pieces, 2], in the city frame.
    """
    state = np.zeros((len(element), signals.state.shape[1]), np.uint8)
    for signal in np.flatnonzero(signals.element != ABSENT):
        pieces = np.flatnonzero(element == signals.element[signal])
        if len(pieces):
            distance_m = np.hypot(*(start_xy[pieces] - signals.stop_xyz[signal, :2]).T)
            state[pieces[distance_m.argmin()]] = signals.state[signal]
    return state


def crossings(road_map: RoadMap, origin: np.ndarray) -> list[np.ndarray]:
    lines = road_map.lines
    of_crossings = np.flatnonzero(road_map.elements.kind[lines.element] == Element.CROSSING).tolist()
    outlines = [lines.points(line)[:, :2] - origin for line in of_crossings]
    return [outline.astype(np.float32) for outline in outlines if len(outline) > 2]
