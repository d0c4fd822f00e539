"""What a model may know of a scene: nothing that comes from its future.

That rules out more than the future's positions. Where a source does not name its targets, as on ETH/UCY and in
recordings, the scored agents are those that stay to the end. Their roles, and an order that follows the roles, would
tell a model who stays. So it is asked for everyone who may yet be scored, and the forecasts of the others are dropped.
"""

from dataclasses import replace

import numpy as np

from data.road_map import Signal, Signals
from data.scene import Scene, choose_agents, window
from data.spec import ETH_UCY, SDD, Converted
from data.vocabulary import Role


def without_future(scene: Scene) -> Scene:
    """Return the scene as it is known at its present. Its future steps are there, but none is valid."""
    scene = window(centred(scene), 0, scene.spec, known_steps=scene.obs_len)
    road_map = scene.map
    if road_map is not None and len(road_map.signals.state):
        has_begun = (road_map.signals.state != Signal.UNKNOWN).any(1)
        signals = Signals(*(values[has_begun] for values in vars(road_map.signals).values()))
        road_map = replace(road_map, signals=signals)
    return replace(scene, tracks=replace(scene.tracks, role=present_roles(scene)), map=road_map)


def targets_of(scene: Scene, agents: str) -> np.ndarray:
    """Return the rows that a model is asked for. They cover `select_agents`, and depend on the past alone."""
    if agents == "focal" and _is_focal_by_staying(scene):
        agents = "scored"
    if agents == "complete" and isinstance(scene.spec, Converted):  # whose first steps may be masked
        agents = "all"
    return choose_agents(present_roles(scene), scene.tracks.valid[:, : scene.obs_len], scene.obs_len, agents)


def present_roles(scene: Scene) -> np.ndarray:
    """Return the roles as they are known at the present, [agents]: whoever may yet be scored counts as scored."""
    tracks = scene.tracks
    if not (scene.spec.scores_who_stays or scene.is_window):
        return tracks.role
    may_be_scored = (tracks.role <= Role.SCORED.value) | (tracks.core & tracks.valid[:, : scene.obs_len].all(1))
    role = np.where(may_be_scored, Role.SCORED.value, tracks.role).astype(tracks.role.dtype)
    role[0] = Role.FOCAL
    return role


def order_by_past(scene: Scene) -> np.ndarray:
    """Return the agents' rows in the order of their present roles, and then of their ids.

    A model takes the first for the focal agent. On ETH/UCY that is the lowest id of those seen so far at every step.
    If this person leaves before the end, the role `FOCAL` stays with a later row: the first who is scored.
    """
    tracks, role = scene.tracks, present_roles(scene)
    if _is_focal_by_staying(scene):
        candidates = np.flatnonzero(role <= Role.SCORED.value)
        role[0] = Role.SCORED
        role[min(candidates, key=lambda row: int(tracks.ids[row]))] = Role.FOCAL
    return np.lexsort((tracks.ids.astype(str), ~tracks.ego, role, ~tracks.core))


def centred(scene: Scene) -> Scene:
    """Move the origin to the first agent, if it lies at a focal agent who was chosen for staying."""
    tracks = scene.tracks
    if tracks.role[0] == Role.FOCAL or not _is_focal_by_staying(scene):
        return scene
    xy = tracks.xy.astype(np.float64) + (0 if tracks.xy_remainder is None else tracks.xy_remainder)
    first = xy[0, scene.obs_len - 1]
    xy = (xy - first) * tracks.valid[..., None]
    rounded = xy.astype(np.float32)
    remainder = None if scene.map is None else (xy - rounded).astype(np.float32)
    return replace(scene, origin=scene.origin + first, tracks=replace(tracks, xy=rounded, xy_remainder=remainder))


def _is_focal_by_staying(scene: Scene) -> bool:
    """Whether it is a window of ETH/UCY or Stanford Drone. A recording that is cut like one has its city's lanes."""
    return scene.data_ver in (ETH_UCY.name, SDD.name) and scene.is_window and scene.city_pieces is None
