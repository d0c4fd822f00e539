"""95% intervals, by the bootstrap. Whole scenes are drawn, since the agents of one are not independent."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from evaluation.metrics.base import Resampler
from evaluation.scores import Scores, Totals

RESAMPLES = 1000
Estimates = dict[str, dict[str, float]]  # for each metric: its `mean` (the value itself), `low`, `high` and `count`
_SCENES_DRAWN_AT_ONCE = 2**17  # over several resamples, which then share one matrix product
_PERCENTILES = [2.5, 97.5]


def bootstrap(totals: Totals) -> Estimates:
    """For metrics that are means, from each scene's sum and count."""
    if not totals:
        return {}
    drawn = resampled_means(list(totals.values()))
    return {
        name: _estimate(sums.sum() / counts.sum(), *interval(drawn[:, place]), counts.sum())
        for place, (name, (sums, counts)) in enumerate(totals.items())
    }


def bootstrap_groups(groups: Mapping[str, Totals]) -> dict[str, Estimates]:
    """`bootstrap` of each group, with one round of draws for all."""
    found = bootstrap({f"{label}/{name}": total for label in groups for name, total in groups[label].items()})
    return {label: {name: found[f"{label}/{name}"] for name in totals} for label, totals in groups.items()}


def resampled_means(totals: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """From each metric's sums and counts, [scenes], to its mean in each resample: [resamples, metrics]."""
    sums, counts = (np.array(part, np.float64) for part in zip(*totals, strict=True))  # [metrics, scenes]
    means = []
    for some_draws in _draws(sums.shape[1]):
        times = some_draws.astype(np.float64)  # [draws, scenes]
        with np.errstate(invalid="ignore"):  # a draw may miss a rare group
            means.append(times @ sums.T / (times @ counts.T))
    return np.concatenate(means)


def interval(drawn: np.ndarray | Sequence[float]) -> tuple[float, float]:
    """The bounds of the middle 95% of a value's resamples."""
    low, high = np.nanpercentile(drawn, _PERCENTILES)
    return float(low), float(high)


def estimates(scores: Scores) -> Estimates:
    """Of every headline metric."""
    found = bootstrap(scores.headline())
    for metric in scores.metrics:
        if not metric.is_mean:
            found |= _resampled(scores.resampler(metric), scores)
    return found


def differences(ours: Scores, theirs: Scores) -> Estimates:
    """Ours minus theirs, paired by scene. Both have the same metrics and the same scenes."""

    def difference(our_values: Resampler, their_values: Resampler, times: np.ndarray | None) -> dict[str, float]:
        mine, other = our_values(times), their_values(times)
        return {name: mine[name] - other[name] for name in mine if name in other}

    mine, other = ours.headline(), theirs.headline()
    found = bootstrap({name: (sums - other[name][0], counts) for name, (sums, counts) in mine.items() if name in other})
    for our_metric, their_metric in zip(ours.metrics, theirs.metrics, strict=True):
        if not our_metric.is_mean:
            found |= _resampled(partial(difference, ours.resampler(our_metric), theirs.resampler(their_metric)), ours)
    return found


def _resampled(measure: Resampler, scores: Scores) -> Estimates:
    """For any other metric, by reducing its rows again at each draw."""
    drawn = defaultdict(list)
    for times in itertools.chain.from_iterable(_draws(len(scores.scene_ids))):
        for name, value in measure(times).items():
            drawn[name].append(value)
    found = {}
    for name, value in measure(None).items():
        found[name] = _estimate(value, *interval(drawn[name]), scores.agent_count)
    return found


def _draws(scenes: int) -> Iterator[np.ndarray]:
    """How often each scene is drawn in each resample, for several resamples at a time: [draws, scenes]."""
    random = np.random.default_rng(0)
    at_once = 1 + _SCENES_DRAWN_AT_ONCE // max(scenes, 1)
    for done in range(0, RESAMPLES, at_once):
        drawn = random.integers(scenes, size=(min(at_once, RESAMPLES - done), scenes))
        yield np.array([np.bincount(resample, minlength=scenes) for resample in drawn])


def _estimate(value: float, low: float, high: float, count: float) -> dict[str, float]:
    return {"mean": float(value), "low": float(low), "high": float(high), "count": int(count)}
