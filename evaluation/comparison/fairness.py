"""Two results may stand in one table only if they answer the same question."""

from collections.abc import Sequence

import numpy as np

from evaluation.comparison.result import Result
from evaluation.metrics.multi_agent import WorldErrors
from utils.errors import UserError, some

_WAY_OUT = "Score both with the same --features_dir, --mode, --agents and --top_k."


def require_comparable(first: Result, other: Result, metrics: Sequence[str]) -> None:
    """`metrics` are those that the table shows."""
    if difference := _other_rules(first, other) or _other_scenes(first, other) or _other_agents(first, other, metrics):
        raise UserError(f"{first.folder} and {other.folder} cannot be compared: {difference}. {_WAY_OUT}")


def _other_rules(first: Result, other: Result) -> str | None:
    if first.k != other.k:
        return f"K is {first.k} in one and {other.k} in the other"
    if first.interactive != other.interactive:
        return "one is of the interactive challenge, and the other of the marginal one"
    if None not in (first.miss_m, other.miss_m) and first.miss_m != other.miss_m:
        return f"eval.miss_thres is {first.miss_m} m in one and {other.miss_m} m in the other"
    return None


def _other_scenes(first: Result, other: Result) -> str | None:
    ours, theirs = first.scenes, other.scenes
    if not np.array_equal(ours.scene_ids, theirs.scene_ids):
        unshared = sorted(set(ours.scene_ids) ^ set(theirs.scene_ids))
        return f"they are on different scenes, and {len(unshared)} are in only one of them: {some(unshared)}"
    if ours.futures is None or theirs.futures is None:
        return None
    if len(changed := ours.scene_ids[ours.futures != theirs.futures]):
        return f"they are on different scenes or horizons, for {len(changed)} ids have other futures: {some(changed)}"
    return None


def _other_agents(first: Result, other: Result, metrics: Sequence[str]) -> str | None:
    """Every scored agent has a final error, so that metric's counts say who was scored."""
    shows_worlds = any(name in WorldErrors.names for name in metrics)
    for name in ("minfde_k", "actor_mr") if shows_worlds else ("minfde_k",):
        if name not in first.scenes.totals or name not in other.scenes.totals:
            continue
        _, ours = first.scenes.totals[name]
        _, theirs = other.scenes.totals[name]
        if not np.array_equal(ours, theirs):
            return f"{name} is over different agents, {ours.sum()} in one and {theirs.sum()} in the other"
    return None
