"""Drivers who follow lanes, slow for turns, and queue at a red light: the intelligent driver model."""

from dataclasses import dataclass

import numpy as np

from data.spec import steps_in
from data.synthetic.roads import Roads
from data.vocabulary import STEP_S, Horizon, Kind, Role

_WARM_UP_S = 1.0
_ACCELERATION, _BRAKING = 1.8, 2.5  # m/s²
_HEADWAY_S, _SPACING_M = 1.1, 6.5
_NOISE_M = 0.02


@dataclass(frozen=True)
class Traffic:
    """Track 0 is the focal agent and track 1 the ego vehicle. Points are complex numbers in the city frame."""

    position: np.ndarray  # [tracks, steps]
    velocity: np.ndarray
    heading: np.ndarray
    valid: np.ndarray
    kind: np.ndarray  # [tracks]
    role: np.ndarray


def simulate(random: np.random.Generator, roads: Roads, horizon: Horizon, step_s: float = STEP_S) -> Traffic:
    steps, now = sum(horizon), horizon.obs_len - 1
    paths = _drive(random, roads, steps, step_s)
    to_junction = np.abs(paths[:, now] - roads.lanes[roads.inner].mean())
    moves = np.abs(paths[:, -1] - paths[:, now]) > 5
    paths = paths[np.argsort(to_junction * random.uniform(0.5, 2, len(paths)) + 1e3 * ~moves)]
    velocity = np.gradient(paths, step_s, axis=1)
    heading = np.angle(velocity)

    lane = roads.lanes[random.choice(np.flatnonzero(~roads.inner), 3, replace=False)]
    course = (lane[:, 5] - lane[:, 4]) / np.abs(lane[:, 5] - lane[:, 4])
    drift = (course * np.array([0, 0, random.uniform(0.8, 1.6)]))[:, None] + np.zeros(steps)  # two parked, one walking
    beside = (lane[:, 4] - 1j * course * np.array([3, 3, 5.5]))[:, None] + drift * np.arange(steps) * step_s

    count = len(paths) + 3
    role = np.full(count, Role.UNSCORED)
    role[0], role[2:4] = Role.FOCAL, Role.SCORED
    first = random.integers(-2 * steps, now + 5, count) * (np.arange(count) > 3)
    last = np.where(np.arange(count) > 3, random.integers(now - 5, 3 * steps, count), steps)
    noise = random.normal(0, _NOISE_M, (count, steps, 2)) @ np.array([1, 1j])
    return Traffic(
        position=np.concatenate([paths, beside]) + noise,
        velocity=np.concatenate([velocity, drift]),
        heading=np.concatenate([heading, np.angle(course)[:, None] + np.zeros(steps)]),
        valid=(np.arange(steps) >= first[:, None]) & (np.arange(steps) <= last[:, None]),
        kind=np.array([Kind.VEHICLE] * (count - 1) + [Kind.PEDESTRIAN]),
        role=role,
    )


def _drive(random: np.random.Generator, roads: Roads, steps: int, step_s: float) -> np.ndarray:
    """Every driver's positions: [drivers, steps]."""
    warm_up = steps_in(_WARM_UP_S, step_s)
    queues = random.integers(2, 5, len(roads.routes))
    arm = np.repeat(np.arange(len(queues)), queues)
    routes = [roads.routes[a][random.integers(len(roads.routes[a]))] for a in arm]
    paths = [roads.path(route) for route in routes]
    stop = np.array([path[2] for path in paths])
    leads = np.append(True, np.diff(arm) > 0)
    behind = np.concatenate([random.uniform(-12, 12) + random.uniform(12, 22, n).cumsum() for n in queues])
    place = stop - behind
    wish = random.uniform(8, 13, len(arm))
    corner = np.where([roads.turn[route].any() for route in routes], random.uniform(4.5, 6.5, len(arm)), wish)
    speed = np.minimum(wish * random.uniform(0.5, 1, len(arm)), np.sqrt(corner**2 + 3 * behind))
    red_until = np.where(arm % 2 == random.integers(2), random.uniform(0.3, 1.6) * (steps + warm_up), 0)
    red_until *= speed**2 < 8 * behind  # those who cannot stop go through

    places = []
    for step in range(warm_up + steps):
        limit = np.minimum(wish, np.sqrt(corner**2 + 3 * np.maximum(np.abs(stop + 8 - place) - 8, 0)))
        gap, closing = np.where(leads, 1e3, np.roll(place, 1) - place), speed - np.roll(speed, 1)
        at_light = (step < red_until) & (stop + 4 - place < gap)
        gap, closing = np.where(at_light, stop + 4 - place, gap), np.where(at_light, speed, closing)
        wanted = _SPACING_M + np.maximum(speed * (_HEADWAY_S + closing / (2 * np.sqrt(_ACCELERATION * _BRAKING))), 0)
        push = _ACCELERATION * (1 - (speed / limit) ** 4 - (wanted / np.maximum(gap, 0.1)) ** 2)
        speed = np.maximum(speed + np.maximum(push, -6) * step_s, 1e-3)  # never quite zero, so that it has a heading
        place = place + speed * step_s
        places.append(place)
    along = np.array(places[warm_up:]).T
    return np.array([np.interp(s, arc, points) for s, (points, arc, _) in zip(along, paths, strict=True)])
