"""One junction with three or four curved arms, each with a lane in and a lane out."""

import itertools
from dataclasses import dataclass

import numpy as np

LANE_WIDTH_M = 3.6
_SEGMENTS = 4  # lanes along one arm
_POINTS = 10


@dataclass(frozen=True)
class Roads:
    """Points are complex numbers, x + iy, in the city frame."""

    lanes: np.ndarray  # [lanes, 10] centrelines
    turn: np.ndarray  # [lanes]: 1 to the left, -1 to the right, else 0
    inner: np.ndarray  # [lanes]; whether it lies in the junction
    routes: list[list[list[int]]]  # for each arm, the ways through the junction, as lanes in order
    drivable: list[np.ndarray]
    crossings: list[np.ndarray]  # each [2 edges, 2 ends]

    @property
    def links(self) -> list[tuple[int, int]]:
        return sorted({link for arm in self.routes for route in arm for link in itertools.pairwise(route)})

    @property
    def boundaries(self) -> tuple[np.ndarray, np.ndarray]:
        """The left and the right edge of each lane, both [lanes, 10]."""
        course = np.gradient(self.lanes, axis=1)
        to_left = 0.5j * LANE_WIDTH_M * course / np.abs(course)
        return self.lanes + to_left, self.lanes - to_left

    def oncoming(self, lane: int) -> int | None:
        """The lane on its left, which runs the other way. Lanes in the junction have none."""
        arm, place = divmod(lane, 2 * _SEGMENTS)
        return None if self.inner[lane] else (arm + 1) * 2 * _SEGMENTS - 1 - place

    def path(self, route: list[int]) -> tuple[np.ndarray, np.ndarray, float]:
        """A route's points, the distance along it of each, and that of its stop line."""
        points = np.append(self.lanes[route, :-1], self.lanes[route[-1], -1])
        arc = np.append(0, np.abs(np.diff(points)).cumsum())
        return points, arc, arc[_SEGMENTS * (_POINTS - 1)]


def as_xy(points: np.ndarray) -> np.ndarray:
    return np.stack([points.real, points.imag], -1)


def build_roads(random: np.random.Generator, centre: complex) -> Roads:
    bearings = random.uniform(0, 2 * np.pi) + np.arange(4) * np.pi / 2 + random.uniform(-0.2, 0.2, 4)
    bearings = bearings[: random.integers(3, 5)]
    radius = random.uniform(10, 14)
    along = np.linspace(0, random.uniform(100, 130), _SEGMENTS * (_POINTS - 1) + 1)
    cuts = np.arange(_SEGMENTS)[:, None] * (_POINTS - 1) + np.arange(_POINTS)
    lanes, drivable, crossings, mouths = [], [], [], []
    for bearing in bearings:
        bend = random.uniform(-0.6, 0.6) * np.sin(along / random.uniform(18, 45)) * np.minimum(along / 25, 1)
        course = np.exp(1j * (bearing + bend))
        spine = centre + radius * course[0] + np.append(0, (course[:-1] * along[1]).cumsum())
        left = 0.5j * LANE_WIDTH_M * course
        lanes += [*(spine + left)[::-1][cuts], *(spine - left)[cuts]]
        drivable.append(np.append(spine + 3.4 * left, (spine - 3.4 * left)[::-1]))
        crossings.append(spine[0] + np.array([[-3.5], [-0.5]]) * course[0] + np.array([-3.4, 3.4]) * left[0])
        mouths += [spine[0] + course[0] - 3.4 * left[0], spine[0] + course[0] + 3.4 * left[0]]

    turn = [0] * len(lanes)
    routes: list[list[list[int]]] = [[] for _ in bearings]
    t = np.linspace(0, 1, _POINTS)
    for start, end in itertools.permutations(range(len(bearings)), 2):
        inward, outward = 2 * _SEGMENTS * start + np.arange(_SEGMENTS), _SEGMENTS * (2 * end + 1) + np.arange(_SEGMENTS)
        first, last = lanes[inward[-1]][-1], lanes[outward[0]][0]
        way_in, way_out = -np.exp(1j * bearings[start]), np.exp(1j * bearings[end])
        pull = 0.38 * abs(last - first)
        middle = 3 * t * (1 - t) * ((1 - t) * (first + pull * way_in) + t * (last - pull * way_out))
        routes[start].append([*inward.tolist(), len(lanes), *outward.tolist()])
        lanes.append((1 - t) ** 3 * first + middle + t**3 * last)
        turn.append(round(np.angle(way_out / way_in) / (np.pi / 2)))
    inner = np.arange(len(lanes)) >= 2 * _SEGMENTS * len(bearings)
    return Roads(np.array(lanes), np.array(turn), inner, routes, [*drivable, np.array(mouths)], crossings)
