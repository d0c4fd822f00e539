"""A scene's forecast, and ways to combine its modes: into joint worlds, and with other forecasts into an ensemble."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data.batch import Batch, is_target
from data.spec import Converted
from utils.arrays import described, last_seen, shapes
from utils.errors import UserError, some
from utils.geometry import at_step, cluster
from utils.tensors import to_ndarray

FOCAL = ""  # the id of the only track in an Argoverse 1 submission, which names none


@dataclass(frozen=True)
class Forecast:
    """One scene's predicted futures, in the city frame, in float64. From a model, the focal agent comes first."""

    scene_id: str
    track_ids: list[str]
    xy: np.ndarray  # [agents, modes, steps, 2]
    prob: np.ndarray  # [agents, modes]
    error_m: np.ndarray | None = None  # [agents, modes, steps]: how far off the model expects a point of the best mode
    joint: bool = False  # whether mode k of every agent is one world, whose probability they all share
    nll: np.ndarray | None = None  # [agents]: while it is scored, the true paths' negative log density, or NaN

    def __post_init__(self) -> None:
        if self.joint and (np.abs(self.prob - self.prob[:1]) > 0).any():  # NaN passes: it is reported as such
            raise UserError(f"the forecast for scene {self.scene_id} is joint, but its agents' probabilities differ.")

    def __repr__(self) -> str:
        agents, modes = self.prob.shape
        first = [f"{prob:.2f}" for prob in self.prob[:1].ravel()]
        lines = [
            f"track_ids: {some(self.track_ids, 2)}",
            shapes({"xy": self.xy, "prob": self.prob, "error_m": self.error_m}),
            f"the first agent's probabilities: {some(first)}",
        ]
        heading = f"for scene {self.scene_id}: {agents} agents, {modes} {'worlds' if self.joint else 'modes'}"
        return described(self, heading, lines)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.xy).all() and np.isfinite(self.prob).all())

    def take(self, track_ids: Sequence[str]) -> "Forecast":
        """Keep these tracks, in this order."""
        place = {track: i for i, track in enumerate(self.track_ids)}
        if missing := [track for track in track_ids if track not in place]:
            raise UserError(
                f"scene {self.scene_id} has no forecast for track {some(missing)}. Were the predictions made with "
                "other --agents, or by a network that predicts the focal agent alone?"
            )
        rows = [place[track] for track in track_ids]
        error_m, nll = (None if values is None else values[rows] for values in (self.error_m, self.nll))
        return Forecast(self.scene_id, list(track_ids), self.xy[rows], self.prob[rows], error_m, self.joint, nll)

    def offered(self, track_ids: Sequence[str]) -> "Forecast":
        """Keep those of these tracks that it has, in this order."""
        own = set(self.track_ids)
        return self if track_ids == self.track_ids else self.take([track for track in track_ids if track in own])

    def top(self, k: int) -> "Forecast":
        """Keep each agent's `k` most probable modes, in that order, with probabilities rescaled to sum to 1."""
        xy, prob = most_probable(self.xy, self.prob, k)
        error_m = None if self.error_m is None else most_probable(self.error_m, self.prob, k)[0]
        return Forecast(self.scene_id, self.track_ids, xy, prob, error_m, self.joint)


def most_probable(xy: np.ndarray, prob: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `k` most probable modes, ties in their given order, with probabilities rescaled to sum to 1."""
    index = np.arange(len(prob))[:, None], np.argsort(-prob, axis=1, kind="stable")[:, :k]
    kept = prob[index]
    return xy[index], kept / kept.sum(1, keepdims=True)


# --- From a network's outputs to forecasts ---


Rows = dict[str, Any]  # one row a predicted agent, so that parts of a batch merge by concatenation


def target_rows(post_out: dict[str, Any], batch: Batch, joint: bool = False) -> Rows:
    """Return the forecasts of the batch's targets, or of those that the network offers, in the city frame.

    They are at the steps of the scenes' own data set. The focal agent leads each scene. `joint` is as in a `Forecast`.
    """
    if "agent_index" not in post_out:  # a network that predicts the focal agents alone
        scenes = torch.arange(len(batch), device=batch.origin.device)
        index = torch.stack([scenes, torch.zeros_like(scenes)], 1)
        xy, prob = (torch.as_tensor(post_out[key], device=scenes.device) for key in ("traj_pred", "prob_pred"))
        post_out = {"agent_traj": xy, "agent_prob": prob, "agent_index": index}
    rows = is_target(batch)[post_out["agent_index"].unbind(1)].nonzero()[:, 0]
    index = post_out["agent_index"][rows]
    pairs = index.tolist()
    prob = post_out["agent_prob"][rows].double()
    xy = post_out["agent_traj"][rows, ..., :2].double()
    error_m = post_out["agent_error"][rows].double() if "agent_error" in post_out else None
    if isinstance(batch.spec, Converted):
        now = at_step(batch.observed.xy, last_seen(batch.observed.valid))[index.unbind(1)].double()[:, None, None]
        weights = _to_source_steps(batch.spec).to(xy.device)
        xy, error_m = now + weights @ (xy - now), None if error_m is None else (error_m @ weights.T).abs()
    return {
        "scene_id": [batch.ids[scene] for scene, _ in pairs],
        "track_id": [batch.track_ids[scene][agent] for scene, agent in pairs],
        "focal": index[:, 1] == 0,
        "xy": xy + batch.origin[index[:, 0], None, None],
        "prob": prob / prob.sum(1, keepdim=True),
        "error_m": error_m,
        "joint": [joint] * len(pairs),
        "nll": post_out["agent_nll"][rows].double() if "agent_nll" in post_out else None,
    }


@cache
def _to_source_steps(spec: Converted) -> Tensor:
    """Return the matrix, [the source's steps, the model's], of a cubic spline that starts at zero at the present."""
    from scipy.interpolate import CubicSpline  # it is slow to load

    spline = CubicSpline(np.arange(spec.pred_len + 1) * spec.step_s, np.eye(spec.pred_len + 1)[:, 1:])
    return torch.from_numpy(spline(np.arange(1, spec.source.pred_len + 1) * spec.source.step_s))


def split_scenes(rows: Rows) -> list[Forecast]:
    """Turn the rows of a batch into one `Forecast` a scene."""
    xy, prob, error_m, focal, nll = to_ndarray([rows.get(key) for key in ("xy", "prob", "error_m", "focal", "nll")])
    forecasts = []
    for start, stop in itertools.pairwise([*focal.nonzero()[0], len(focal)]):
        forecast = Forecast(
            scene_id=rows["scene_id"][start],
            track_ids=rows["track_id"][start:stop],
            xy=xy[start:stop],
            prob=prob[start:stop],
            error_m=None if error_m is None else error_m[start:stop],
            joint=rows["joint"][start],
            nll=None if nll is None else nll[start:stop],
        )
        forecasts.append(forecast)
    return forecasts


# --- Worlds: one mode for each agent of a scene, with one probability ---


_BEAM = 256
_COLLISION_COST = 1e5  # in nats: more than any difference in probability


def collide(a: np.ndarray, b: np.ndarray, collision_m: float) -> np.ndarray:
    """Whether two paths, [..., steps, 2], come too close at the same step."""
    dx, dy = a[..., 0] - b[..., 0], a[..., 1] - b[..., 1]
    return np.sqrt(np.fmin.reduce(dx * dx + dy * dy, -1)) < collision_m


def form_worlds(
    xy: np.ndarray, prob: np.ndarray, count: int, joint: bool, collision_m: float
) -> tuple[np.ndarray, np.ndarray]:
    """Combine agents' modes into `count` worlds, the most probable first.

    [agents, modes, steps, 2], [agents, modes] -> [agents, worlds, steps, 2], [worlds]. `joint` modes are worlds
    already. Otherwise agents are taken as independent, and a beam search keeps the worlds with the fewest collisions,
    and of those the most probable. It is exact when no modes collide.
    """
    xy, ranked = most_probable(xy, prob, count)
    if len(xy) == 1 or joint:
        return xy, ranked[0]
    surprise = -np.log(np.maximum(ranked, 1e-30))
    clashes = _clashes_with_earlier(xy, collision_m)
    last_to_clash = max(clashes, default=-1)
    choices: np.ndarray = np.zeros((1, 0), int)  # [worlds, agents so far]
    cost: np.ndarray = np.zeros(1)  # [worlds]
    for agent in range(len(xy)):
        longer = cost[:, None] + surprise[agent]  # [worlds, its modes]
        if agent in clashes:
            near, by_modes = clashes[agent]
            longer += _COLLISION_COST * by_modes[np.arange(len(near)), choices[:, near]].sum(1)
        width = _BEAM if agent < last_to_clash else min(count, _BEAM)  # after it, no world can overtake another
        world, mode = np.divmod(longer.argsort(None, kind="stable")[:width], longer.shape[1])
        choices, cost = np.concatenate([choices[world], mode[:, None]], 1), longer[world, mode]
    agents = np.arange(len(xy))[:, None]
    choices = choices[:count].T
    log_prob = -surprise[agents, choices].sum(0)
    order = np.argsort(-log_prob, kind="stable")
    world_prob = np.exp(log_prob[order] - log_prob.max())
    return xy[agents, choices[:, order]], world_prob / world_prob.sum()


def _clashes_with_earlier(xy: np.ndarray, collision_m: float) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Find the earlier agents that each can hit, and which modes collide: [those, their modes, its modes]."""
    planes = xy.reshape(len(xy), -1, 2).swapaxes(1, 2).copy()  # [agents, 2, points]
    gaps = planes.min(2)[:, None] - planes.max(2)  # [agents, agents, 2], between the boxes around their paths
    is_apart = (gaps > collision_m).any(2)
    may_meet = np.tril(~(is_apart | is_apart.T), -1)
    found = {}
    for agent in np.flatnonzero(may_meet.any(1)).tolist():
        near = np.flatnonzero(may_meet[agent])
        by_modes = collide(xy[near, :, None], xy[agent], collision_m)
        if by_modes.any():
            found[agent] = near, by_modes
    return found


# --- Ensembles ---


def ensemble(members: Sequence[Forecast], modes: int) -> Forecast:
    """Merge several forecasts of a scene into `modes` modes, for the tracks that all members predict.

    Each agent's modes are merged apart from the others', so the result is not joint.
    """
    if len(members) == 1:
        return members[0]
    shared = [track for track in members[0].track_ids if all(track in other.track_ids for other in members[1:])]
    first, *others = members = [member.take(shared) for member in members]
    if all(np.array_equal(other.xy, first.xy) and np.array_equal(other.prob, first.prob) for other in others):
        return first
    xy = torch.from_numpy(np.concatenate([member.xy for member in members], 1))
    weight = torch.from_numpy(np.concatenate([m.prob / m.prob.sum(1, keepdims=True) for m in members], 1))
    shares, prob = cluster(xy[:, :, -1], weight, min(modes, weight.shape[1]))
    merged = torch.einsum("akm,amsc->aksc", shares, xy)  # agents, kept modes, members' modes, steps, coordinates
    return Forecast(first.scene_id, shared, merged.numpy(), prob.numpy())
