"""One `Scenario` record as a scene."""

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from data import limits
from data.readers.waymo.messages import MergedScenario, Scenario, States
from data.readers.waymo.pieces import crossings, lane_pieces
from data.readers.waymo.road import build_road_map
from data.scene import Scene, Tracks
from data.spec import Spec
from data.tracks import with_core, with_pair_as_targets
from data.vocabulary import Kind, Role
from utils.errors import UserError, some
from utils.masks import last_seen
from utils.messages import as_columns

_KINDS = {0: Kind.UNKNOWN, 1: Kind.VEHICLE, 2: Kind.PEDESTRIAN, 3: Kind.CYCLIST, 4: Kind.OTHER}
_XY, _Z, _SIZE, _HEADING, _VELOCITY, _VALID = slice(0, 2), 2, slice(3, 6), 6, slice(7, 9), 9  # columns of `States`
_NOT_A_SCENARIO = "Is it of the tf_example download? Lanecast reads the one named scenario"


def read_scenario(content: bytes, spec: Spec) -> Scene:
    try:
        scenario = Scenario.FromString(content)
        _check(scenario, spec)
        origin, tracks = _tracks(scenario, spec)
        road_map = build_road_map(scenario, MergedScenario.FromString(content), spec.steps)
    except DecodeError as error:
        raise UserError(f"it is not a Scenario ({error}). {_NOT_A_SCENARIO}") from error

    timestamps_s = np.full(spec.steps, np.nan)
    timestamps_s[: len(scenario.times_s)] = list(scenario.times_s)
    scene = Scene(
        id=scenario.id,
        data_ver=spec.name,
        city="",
        origin=origin,
        tracks=tracks,
        lanes=lane_pieces(road_map, origin, spec),
        crossings=crossings(road_map, origin),
        spec=spec,
        map=road_map,
        timestamps_s=timestamps_s,
    )
    return with_pair_as_targets(scene) if spec.interactive else scene


def _check(scenario: Any, spec: Spec) -> None:
    if not scenario.id or not isinstance(scenario.id, str) or not scenario.tracks:
        raise UserError(f"it has no scenario id, or no tracks. {_NOT_A_SCENARIO}")
    limits.at_most(limits.TRACKS, len(scenario.tracks), "tracks")
    steps, now = len(scenario.times_s), spec.obs_len - 1
    if scenario.now != now or not spec.obs_len <= steps <= spec.steps:
        raise UserError(
            f"scenario {scenario.id} has {steps} steps with the present at step {scenario.now}, not up to "
            f"{spec.steps} with the present at step {now}. The 20 s scenarios are not read"
        )
    if uneven := [track.id for track in scenario.tracks if len(track.states) != steps]:
        raise UserError(f"track {some(uneven)} of scenario {scenario.id} does not have a state for each of its steps")
    if len({track.id for track in scenario.tracks}) < len(scenario.tracks):
        raise UserError(f"two tracks of scenario {scenario.id} have the same id")
    if not scenario.targets:
        raise UserError(f"scenario {scenario.id} names no track to predict")
    if strays := [target.index for target in scenario.targets if not 0 <= target.index < len(scenario.tracks)]:
        raise UserError(f"scenario {scenario.id} has {len(scenario.tracks)} tracks, but its target is {some(strays)}")


def _tracks(scenario: Any, spec: Spec) -> tuple[np.ndarray, Tracks]:
    """The origin and the tracks. The first target is the focal agent. Those seen only in the future are left out."""
    states = _states(scenario, spec.steps)  # [tracks, steps, columns]
    valid = states[..., _VALID] > 0
    is_observed = np.asarray(valid[:, : spec.obs_len].any(1))
    difficulty = {target.index: target.difficulty for target in scenario.targets}
    if unseen := [scenario.tracks[index].id for index in difficulty if not is_observed[index]]:
        raise UserError(f"the target {some(unseen)} of scenario {scenario.id} is never observed")
    order = [*difficulty, *(index for index in np.flatnonzero(is_observed).tolist() if index not in difficulty)]
    states, valid = states[order], valid[order]
    chosen = [scenario.tracks[index] for index in order]

    # A state that is not valid may hold leftovers. Only its size is kept, since Waymo's overlap metric reads that.
    size = np.nan_to_num(states[..., _SIZE]).astype(np.float32)
    states[~valid] = 0
    if not (np.abs(states) < limits.COORDINATE_M).all():
        raise UserError(f"a valid state of scenario {scenario.id} is not finite, or out of range")
    origin = states[0, last_seen(valid[0, : spec.obs_len]), _XY].copy()
    offsets = (states[..., _XY] - origin) * valid[..., None]
    xy = offsets.astype(np.float32)

    role = np.full(len(order), Role.UNSCORED, np.uint8)
    role[: len(difficulty)] = Role.SCORED
    role[0] = Role.FOCAL
    kinds = [_KINDS.get(track.type, Kind.OTHER) for track in chosen]
    tracks = Tracks(
        ids=np.array([str(track.id) for track in chosen], object),
        kind=np.array(kinds, np.uint8),
        role=role,
        ego=np.equal(order, scenario.ego_index) & scenario.HasField("ego_index"),
        core=np.ones(len(order), bool),
        valid=valid,
        xy=xy,
        heading=states[..., _HEADING].astype(np.float32),
        velocity=states[..., _VELOCITY].astype(np.float32),
        source_type=np.array([kind.name.lower() for kind in kinds], object),
        xy_remainder=(offsets - xy).astype(np.float32),
        z=states[..., _Z].astype(np.float32),
        size=size,
        of_interest=np.isin([track.id for track in chosen], list(scenario.ids_of_interest)),
        difficulty=np.array([difficulty.get(index, 0) for index in order]).astype(np.uint8),
    )
    return origin, with_core(tracks, tracks.core, spec.obs_len)


def _states(scenario: Any, steps: int) -> np.ndarray:
    """[tracks, steps, columns]. An absent field is 0, and so are the steps after a scenario that ends early."""
    encoded: list[bytes] = []
    for track in scenario.tracks:
        encoded += track.states[:]  # a slice is quicker to go through than the field
    given = as_columns(encoded, States, absent=0.0).reshape(len(scenario.tracks), len(scenario.times_s), -1)
    missing = steps - given.shape[1]
    return np.pad(given, ((0, 0), (0, missing), (0, 0))) if missing else given
