"""95% intervals, by the bootstrap: the scenes are drawn again and again, and each draw is scored.

Only what is independent may be drawn apart. The agents of a scene are not, so scenes are drawn whole. Nor are the
windows of a recording, which share their people and their place, so those are drawn in groups.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from data.readers.eth_ucy import FRAMES_PER_STEP
from data.vocabulary import FOLD, RECORDINGS
from evaluation.metrics.base import Resampler
from evaluation.scores import Scores, Totals

RESAMPLES = 1000
Estimates = dict[str, dict[str, float]]  # for each metric: its `mean` (the value itself), `low`, `high` and `count`
Groups = np.ndarray | None  # [scenes]: each one's group, numbered from 0. None if the scenes are independent
_SCENES_DRAWN_AT_ONCE = 2**17  # over several resamples, which then share one matrix product
_PERCENTILES = [2.5, 97.5]

_STRETCHES = 8  # of all the scenes. Few and long ones hold together even those that lie many windows apart
_SHORTEST_STRETCH = 6  # in windows
_STUDENT_T = {1000: 1.96, 30: 2.04, 10: 2.23, 7: 2.36, 5: 2.57, 4: 2.78, 3: 3.18, 2: 4.30, 1: 12.71}  # by freedom


def groups_of(scene_ids: Sequence[str], variant: str, steps: int, named: Mapping[str, str] | None = None) -> Groups:
    """Group scenes as their source has `named` the groups, or else as windows, if their store's `variant` is of those.

    Each recording is then a group, and a long one several stretches of time.
    """
    if named:
        groups = np.unique([named[scene_id] for scene_id in scene_ids], return_inverse=True)[1]
        return groups if groups.any() else None
    if not variant.startswith((FOLD, RECORDINGS)):
        return None
    shortest = _SHORTEST_STRETCH * steps * (FRAMES_PER_STEP if variant.startswith(FOLD) else 1)
    windows = defaultdict(list)  # by recording: the time and the place of each
    for place, scene_id in enumerate(scene_ids):
        recording, _, time = scene_id.rpartition("-")
        windows[recording].append((int(time), place))

    groups, numbers = np.zeros(len(scene_ids), int), itertools.count()
    for recording in sorted(windows):
        times, places = np.array(sorted(windows[recording])).T
        count = min(_STRETCHES * len(places) // len(scene_ids), np.ptp(times) // shortest, len(places))
        for stretch in np.array_split(places, max(count, 2 if len(windows) == 1 else 1)):
            groups[stretch] = next(numbers)
    return groups if groups.any() else None


def estimates(scores: Scores, groups: Groups = None) -> Estimates:
    """Estimate every headline metric, with its interval."""
    found = bootstrap(scores.headline(), groups)
    for metric in scores.metrics:
        if not metric.is_mean:
            found |= _resampled(scores.resampler(metric), scores, groups)
    return found


def differences(ours: Scores, theirs: Scores, groups: Groups = None) -> Estimates:
    """Estimate ours minus theirs, paired by scene. Both have the same metrics and the same scenes."""

    def difference(our_values: Resampler, their_values: Resampler, times: np.ndarray | None) -> dict[str, float]:
        mine, other = our_values(times), their_values(times)
        return {name: mine[name] - other[name] for name in mine if name in other}

    mine, other = ours.headline(), theirs.headline()
    gaps = {name: (sums - other[name][0], counts) for name, (sums, counts) in mine.items() if name in other}
    found = bootstrap(gaps, groups, is_difference=True)
    for our_metric, their_metric in zip(ours.metrics, theirs.metrics, strict=True):
        if not our_metric.is_mean:
            measure = partial(difference, ours.resampler(our_metric), theirs.resampler(their_metric))
            found |= _resampled(measure, ours, groups)
    return found


def bootstrap(totals: Totals, groups: Groups = None, is_difference: bool = False) -> Estimates:
    """Estimate metrics that are means, with their intervals, from each scene's sum and count."""
    if not totals:
        return {}
    drawn = resampled_means(list(totals.values()), groups)
    found = {}
    for place, (name, (sums, counts)) in enumerate(totals.items()):
        found[name] = _estimate(sums.sum() / counts.sum(), drawn[:, place], counts, groups)
        if sums.min() >= 0 and not is_difference:  # over few groups, Student's interval may reach below any error
            found[name]["low"] = max(found[name]["low"], 0.0)
    return found


def bootstrap_each(by_label: Mapping[str, Totals], groups: Groups) -> dict[str, Estimates]:
    """Run `bootstrap` on each label's totals, with one round of draws for all."""
    flat = {f"{label}/{name}": total for label in by_label for name, total in by_label[label].items()}
    found = bootstrap(flat, groups)
    return {label: {name: found[f"{label}/{name}"] for name in totals} for label, totals in by_label.items()}


def resampled_means(totals: Sequence[tuple[np.ndarray, np.ndarray]], groups: Groups) -> np.ndarray:
    """Return each metric's mean in each resample, from its sums and counts, [scenes]: [resamples, metrics]."""
    columns = {id(one): np.asarray(one, np.float64) for total in totals for one in total}  # counts are often shared
    draws = (times.astype(np.float64) for times in _draws(len(totals[0][0]), groups))
    drawn = np.concatenate([[times @ column for column in columns.values()] for times in draws], 1)
    by_column = dict(zip(columns, drawn, strict=True))
    with np.errstate(invalid="ignore"):  # a draw may miss a rare kind of agent
        return np.stack([by_column[id(sums)] / by_column[id(counts)] for sums, counts in totals], 1)


def interval(value: float, drawn: np.ndarray, counts: np.ndarray, groups: Groups) -> tuple[float, float]:
    """Return the bounds of a value's 95% interval, from its resamples. `counts`, [scenes], is what each scene weighs.

    For independent scenes they hold the middle 95% of the resamples. Groups are few, so their spread is itself
    uncertain, and the interval is Student's. Groups of unequal weight count as fewer.
    """
    if groups is None:
        low, high = np.nanpercentile(drawn, _PERCENTILES)
        return float(low), float(high)
    weights = np.bincount(groups, counts)
    freedom = max(weights.sum() ** 2 / np.square(weights).sum() - 1, 1)
    student_t = np.interp(1 / freedom, [1 / key for key in _STUDENT_T], list(_STUDENT_T.values()))
    margin = student_t * np.nanstd(drawn) * np.sqrt(1 + 1 / freedom)
    return float(value - margin), float(value + margin)


def _resampled(measure: Resampler, scores: Scores, groups: Groups) -> Estimates:
    """Estimate a metric that is not a mean, by reducing its rows again at each draw."""
    drawn = defaultdict(list)
    for times in itertools.chain.from_iterable(_draws(len(scores.scene_ids), groups)):
        for name, value in measure(times).items():
            drawn[name].append(value)
    counts = scores.agents_by_scene
    return {name: _estimate(value, np.array(drawn[name]), counts, groups) for name, value in measure(None).items()}


def _draws(scenes: int, groups: Groups) -> Iterator[np.ndarray]:
    """Yield how often each scene is drawn in each resample, for several resamples at a time: [draws, scenes]."""
    random = np.random.default_rng(0)
    count = scenes if groups is None else groups.max() + 1
    at_once = 1 + _SCENES_DRAWN_AT_ONCE // max(scenes, 1)
    for done in range(0, RESAMPLES, at_once):
        drawn = random.integers(count, size=(min(at_once, RESAMPLES - done), count))
        times = np.array([np.bincount(resample, minlength=count) for resample in drawn])
        yield times if groups is None else times[:, groups]


def _estimate(value: float, drawn: np.ndarray, counts: np.ndarray, groups: Groups) -> dict[str, float]:
    low, high = interval(value, drawn, counts, groups)
    return {"mean": float(value), "low": low, "high": high, "count": int(counts.sum())}
