"""What a model may know of a scene: nothing that comes from its future.

That rules out more than the future's positions. Where a source does not name its targets, as on ETH/UCY and in
recordings, the scored agents are those that stay to the end. Their roles, and an order that follows the roles, would
tell a model who stays. So it is asked for everyone who may yet be scored, and the forecasts of the others are dropped.
"""

from dataclasses import replace

import numpy as np

from data.road_map import Signal, Signals
from data.scene import is_chosen, is_window
from data.spec import ETH_UCY, SDD, Converted
from data.stack import Setting, Stack, window
from data.vocabulary import Role


def without_future(stack: Stack) -> Stack:
    """Return the scenes as they are known at their present. Their future steps are there, but none is valid."""
    stack = window(centred(stack), 0, stack.spec, known_steps=stack.spec.obs_len)
    return replace(stack.with_tracks(role=present_roles(stack)), settings=list(map(_known_signals, stack.settings)))


def _known_signals(own: Setting) -> Setting:
    """Drop the signals of a map whose state is never known."""
    if own.map is None or not len(own.map.signals.state):
        return own
    has_begun = (own.map.signals.state != Signal.UNKNOWN).any(1)
    signals = Signals(*(values[has_begun] for values in vars(own.map.signals).values()))
    return own._replace(map=replace(own.map, signals=signals))


def targets_of(stack: Stack, agents: str) -> np.ndarray:
    """Return the rows that a model is asked for. They cover `select_agents`, and depend on the past alone."""
    if agents == "complete" and isinstance(stack.spec, Converted):  # whose first steps may be masked
        agents = "all"
    role, obs_len = present_roles(stack), stack.spec.obs_len
    chosen = is_chosen(role, stack.tracks.valid[:, :obs_len], obs_len, agents)
    if agents == "focal":
        chosen |= _is_focal_by_staying(stack)[stack.agents.scene] & (role <= Role.SCORED.value)
    return np.flatnonzero(chosen)


def present_roles(stack: Stack) -> np.ndarray:
    """Return the roles as they are known at the present, [agents]: whoever may yet be scored counts as scored."""
    tracks, role = stack.tracks, stack.tracks.role.copy()
    by_staying = np.array([stack.spec.scores_who_stays or is_window(own.id, own.city) for own in stack.settings])
    if by_staying.any():
        may_be_scored = (role <= Role.SCORED.value) | (tracks.core & tracks.valid[:, : stack.spec.obs_len].all(1))
        role[may_be_scored & by_staying[stack.agents.scene]] = Role.SCORED
        role[stack.agents.first[by_staying]] = Role.FOCAL
    return role


def order_by_past(stack: Stack) -> np.ndarray:
    """Return the agents' rows: within each scene, in the order of their present roles, and then of their ids.

    A model takes the first for the focal agent. On ETH/UCY that is the lowest id of those seen so far at every step.
    If this person leaves before the end, the role `FOCAL` stays with a later row: the first who is scored.
    """
    tracks, scene, role = stack.tracks, stack.agents.scene, present_roles(stack)
    candidates = np.flatnonzero((role <= Role.SCORED.value) & _is_focal_by_staying(stack)[scene])
    by_id = candidates[np.argsort(tracks.ids[candidates].astype(int), kind="stable")]
    role[candidates] = Role.SCORED
    role[by_id[np.unique(scene[by_id], return_index=True)[1]]] = Role.FOCAL
    return np.lexsort((tracks.ids.astype(str), ~tracks.ego, role, ~tracks.core, scene))


def centred(stack: Stack) -> Stack:
    """Move each origin to the first agent, if it lies at a focal agent who was chosen for staying."""
    tracks, agents = stack.tracks, stack.agents
    moves = (tracks.role[agents.first] != Role.FOCAL.value) & _is_focal_by_staying(stack)  # [scenes]
    if not moves.any():
        return stack
    exact = tracks.xy.astype(np.float64) + (0 if tracks.xy_remainder is None else tracks.xy_remainder)
    first = exact[agents.first, stack.spec.obs_len - 1] * moves[:, None]
    exact = (exact - first[agents.scene, None]) * tracks.valid[..., None]
    xy = np.where(moves[agents.scene, None, None], exact.astype(np.float32), tracks.xy)
    remainder = (exact - xy).astype(np.float32) if stack.has_maps else None
    return replace(stack.with_tracks(xy=xy, xy_remainder=remainder), origin=stack.origin + first)


def _is_focal_by_staying(stack: Stack) -> np.ndarray:
    """Whether each scene is a window of ETH/UCY or Stanford Drone. A recording cut like one has its city's lanes."""
    is_theirs = stack.spec.name in (ETH_UCY.name, SDD.name)
    return np.array([is_theirs and is_window(own.id, own.city) and own.city_pieces is None for own in stack.settings])
