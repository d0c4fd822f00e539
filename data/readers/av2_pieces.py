"""What every model reads of an Argoverse 2 map: its lane pieces and its polygons, from the whole map."""

import numpy as np

from data.lanes import Polylines, lane_links, scene_lanes
from data.road_map import Element, Part, RoadMap
from data.scene import Lanes
from data.spec import AV2
from utils.errors import UserError

_CENTRELINE_POINTS = 10


def lane_pieces(road_map: RoadMap, origin: np.ndarray) -> tuple[Lanes, np.ndarray]:
    """The lane pieces, and the points of the centrelines that they were cut from: [points, 2]."""
    centres = centrelines(road_map, origin)
    lanes = np.arange(len(centres))  # they are the first elements
    pieces = scene_lanes(centres, road_map.elements.flags[lanes], lane_links(road_map, lanes), AV2)
    return pieces, centres.reshape(-1, 2)


def centrelines(road_map: RoadMap, origin: np.ndarray) -> np.ndarray:
    """[lanes, points, 2]. Not every file has the `centerline` key, so they are always the mean of the boundaries."""
    lines = road_map.lines
    count = np.count_nonzero(road_map.elements.kind == Element.LANE)
    is_boundary = (lines.part == Part.LEFT_BOUNDARY) | (lines.part == Part.RIGHT_BOUNDARY)
    if np.count_nonzero(is_boundary) < 2 * count:
        raise UserError("a lane has no points")
    if not count:
        return np.zeros((0, _CENTRELINE_POINTS, 2))
    counts = np.diff(lines.offsets)
    points = lines.xyz[is_boundary.repeat(counts)] - [*origin, 0]
    points[np.isnan(points)] = 0  # a missing z
    boundaries = Polylines(points, counts[is_boundary])
    edges = boundaries.sample(np.arange(2 * count), np.linspace(0, 1, _CENTRELINE_POINTS))
    return (edges[0::2] + edges[1::2]) / 2


def polygons(road_map: RoadMap, origin: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The drivable areas and the pedestrian crossings."""

    def outline(element: int) -> np.ndarray:
        """A crossing's goes along its first edge, and back along its second."""
        parts: list[np.ndarray] = [np.zeros((0, 3))]
        for line in np.flatnonzero(road_map.lines.element == element).tolist():
            points = road_map.lines.points(line)
            parts.append(points[::-1] if road_map.lines.part[line] == Part.SECOND_EDGE else points)
        return (np.concatenate(parts)[:, :2] - origin).astype(np.float32)

    def outlines(kind: Element) -> list[np.ndarray]:
        found = map(outline, np.flatnonzero(road_map.elements.kind == kind).tolist())
        return [polygon for polygon in found if len(polygon) > 2]

    return outlines(Element.DRIVABLE_AREA), outlines(Element.CROSSING)
