"""The scoring loop, which validation and eval.py share, and how a network's forecasts reach it."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm import tqdm

from data.batch import Batch
from data.dataset import SceneList
from data.spec import Spec
from data.store import Store
from evaluation.attack import Attack
from evaluation.evaluator import TrajPredictionEvaluator, focal_futures, has_own_evaluate
from evaluation.forecast import Forecast, Rows, ensemble, split_scenes
from evaluation.scores import MAIN, BatchForecasts, Mean, ScoreAccumulator, ScoredScene, Scores
from evaluation.split import Split
from evaluation.truth import Truth, truths_of
from loader.batches import Batches, RankBatch, scene_store, spec_of
from loader.predictor import autocast, forecast_rows, require_finite, run_network
from models.base import offers_terms
from utils.checkpoint import plain
from utils.distributed import Ranks
from utils.errors import UserError, some
from utils.tensors import to_device


def score_split(
    predict: Callable[[Any], BatchForecasts],
    batches: Iterable[Any],
    scores: ScoreAccumulator,
    ranks: Ranks,
    write: Callable[[ScoredScene], None] | None = None,
) -> None:
    """Predict and score this rank's batches. Rank 0 keeps the scores of all ranks, and writes their forecasts.

    All ranks go round equally often, so one that has run out of batches gets None.
    """
    for batch in batches:
        try:
            predicted = BatchForecasts([]) if batch is None else predict(batch)
            scenes = [scores.score(truth, forecasts) for truth, forecasts in predicted.scenes]
            own: Any = scenes, predicted.losses, predicted.evaluated
        except UserError as error:
            own = error  # rank 0 raises it, and so leaves no half-written file
        for of_rank in ranks.collect(own):  # in the split's order; empty except on rank 0
            if isinstance(of_rank, UserError):
                raise of_rank
            scenes, losses, evaluated = of_rank
            scores.losses.add(losses)
            scores.evaluated.add(evaluated)
            for scene in scenes:
                scores.keep(scene)
                if write:
                    write(scene)


# --- The batches of a split ---


class SplitBatch(NamedTuple):
    batch: Any
    size: int  # in scenes
    scenes: SceneList | None  # as the store holds them, if they were decoded for this batch


class SplitBatches(Batches):
    """One pass over a data set, in its order. No scene is dropped, and none is repeated to even out the ranks.

    `store` holds the truth, with the whole map if a metric reads it. Each scene is decoded once, for the batch and the
    truth. Only a data set with a `__getitem__` of its own, which may change its scenes, reads them apart.
    """

    def __init__(self, dataset: Any, store: Store | None, seed: int) -> None:
        super().__init__([dataset], seed)
        self._store = store if self.thread_safe else None

    def read(self, rank_batch: RankBatch) -> SplitBatch:
        dataset, (indices,) = self.datasets[0], rank_batch.micro_batches
        if self._store is None:
            return SplitBatch(super().read(rank_batch)[1][0], len(indices), None)
        scenes = [(self._store if self._store.whole_map else dataset.store)[index] for index in indices]
        seen = scenes if dataset.store.whole_map else [scene.without_map() for scene in scenes]
        batch = dataset.collate_fn([dataset.sample(scene, None) for scene in seen])
        kept = scenes if self._store.whole_map else [scene.without_map() for scene in scenes]
        return SplitBatch(batch, len(indices), SceneList(kept))

    @contextmanager
    def of_rank(self, ranks: Ranks, batch_size: int, workers: int) -> Iterator[Iterator[SplitBatch | None]]:
        """Yield this rank's batches, on its device, and then a None if another rank has one more."""
        starts = range(ranks.rank * batch_size, len(self), ranks.size * batch_size)
        own = [RankBatch([list(range(start, min(start + batch_size, len(self))))], [1.0], 0, 0.0) for start in starts]
        with self.stream(own, ranks.device, workers) as stream:
            yield itertools.chain(stream, [None] * (self.rounds(ranks, batch_size) - len(own)))

    def rounds(self, ranks: Ranks, batch_size: int) -> int:
        return math.ceil(len(self) / (batch_size * ranks.size))


# --- A network's forecasts ---


class ScoringPipeline(nn.Module):
    """Runs a network on a batch, and on its outputs the loss and the user's evaluator, if they are given.

    Its result holds only tensors and lists, so that those of several devices merge by concatenation.
    """

    def __init__(self, net: Any, precision: str, loss_fn: Any = None, evaluator: Any = None) -> None:
        super().__init__()
        self.net, self.precision, self.loss_fn, self.evaluator = net, precision, loss_fn, evaluator

    def forward(self, batch: Any, size: int, device: torch.device, forecasts: bool) -> dict[str, Any]:
        if isinstance(batch, Batch):  # which may be one device's part
            size, device = len(batch), batch.origin.device
        started = time.perf_counter()
        out = run_network(self.net, batch, device, self.precision)
        post_out = self.net.post_process(out)
        rows = forecast_rows(self.net, post_out, batch) if forecasts else None  # which waits for the device
        result = {"rows": rows, "seconds": [time.perf_counter() - started]}
        return result | plain(
            {"losses": self._losses(out, batch, size, device), "own": self._own(post_out, batch, size)}
        )

    def _losses(self, out: Any, batch: Any, size: int, device: torch.device) -> list[Mean]:
        if self.loss_fn is None:
            return []
        if offers_terms(self.loss_fn):
            return [(name, total, count) for name, (total, count) in self.loss_fn.terms(out, batch).items()]
        with autocast(device, self.precision):
            return [(name, mean * size, size) for name, mean in self.loss_fn(out, batch).items()]

    def _own(self, post_out: dict[str, Any], batch: Any, size: int) -> list[Mean]:
        if self.evaluator is None:
            return []
        if focal_futures(batch) is not None:
            batch = to_device(batch, "cpu")  # where SIMPL's evaluator expects it
        count = self.evaluator.scored(batch) if hasattr(self.evaluator, "scored") else size
        means = self.evaluator.evaluate(post_out, batch) if count else {}
        return [(name, mean * count, count) for name, mean in means.items()]


@dataclass
class NetworkPredictor:
    """Forecasts a batch with one network, or with the ensemble of several, as `score_split` asks."""

    pipelines: list[Any]  # each a ScoringPipeline, which may be spread over several devices
    device: torch.device
    truths: Callable[[SplitBatch], dict[str, Truth]] | None  # by scene. None if only an evaluator can read the batches
    modes: int = 1  # that an ensemble keeps
    attack: Attack | None = None
    must_be_finite: bool = False
    timings: list[tuple[float, int]] = field(default_factory=list)  # of each batch: seconds and scenes

    @torch.no_grad()
    def __call__(self, item: SplitBatch) -> BatchForecasts:
        batch = item.batch
        results = [pipeline(batch, item.size, self.device, self.truths is not None) for pipeline in self.pipelines]
        self.timings.append((sum(max(result["seconds"]) for result in results), item.size))
        if self.truths is None:
            return BatchForecasts([], results[0]["losses"], results[0]["own"])

        members = [self._forecasts(result["rows"]) for result in results]
        variants = {MAIN: [ensemble(of_scene, self.modes) for of_scene in zip(*members, strict=True)]}
        if self.attack:
            disturbed = {"attack": self.attack.worst(batch), "noise": self.attack.noise(batch)}
            variants |= {label: self._forecasts(self.attack.pipeline(changed)) for label, changed in disturbed.items()}
        truths = self.truths(item)
        scenes = [
            (truths[forecast.scene_id], {label: forecasts[place] for label, forecasts in variants.items()})
            for place, forecast in enumerate(variants[MAIN])
            if forecast.scene_id in truths
        ]
        return BatchForecasts(scenes, results[0]["losses"], results[0]["own"])

    def _forecasts(self, rows: Rows) -> list[Forecast]:
        return split_scenes(require_finite(rows) if self.must_be_finite else rows)

    def latency_ms(self) -> float:
        """Return a scene's time from a batch on the device to its forecasts, without the first batch's warm-up."""
        seconds, scenes = map(sum, zip(*(self.timings[1:] or self.timings), strict=True))
        return 1e3 * seconds / scenes


def truths_in(split: Split, item: SplitBatch) -> dict[str, Truth]:
    """Return the truths of a batch's scenes by their ids, but for those that the split leaves out."""
    decoded = {scene.id: scene for scene in item.scenes.scenes} if item.scenes else {}
    return {name: split.truth(name, decoded.get(name)) for name in item.batch.ids if name in split.scene_ids}


# --- Validation ---


def validated_agents(spec: Spec | None) -> str:
    """Return whom validation predicts: those that the data set scores, and those that its multi-agent metrics need."""
    return "scored" if spec is None or spec.agents == "focal" else spec.agents


class Validation:
    """Scores a network on a data set without writing anything: its losses, eval.py's metrics, and the evaluator's."""

    def __init__(self, dataset: Any, loss_fn: Any, evaluator: Any, ranks: Ranks, precision: str, seed: int) -> None:
        if not len(dataset):
            raise UserError(f"the {type(dataset).__name__} has no scenes. Check --features_dir.")
        self.loss_fn, self.ranks, self.precision = loss_fn, ranks, precision
        self.metric_names = list(getattr(evaluator, "metric_names", ()))
        self.higher_is_better = list(getattr(evaluator, "higher_is_better", ()))
        self.knows_all_names = hasattr(evaluator, "metric_names")
        self._evaluator = evaluator  # None if it would only repeat our metrics
        self._new_scores: Callable[[], Scores] | None = None
        self._truths: Callable[[SplitBatch], dict[str, Truth]] | None = None
        self._focal_fallback, store = False, None
        if isinstance(evaluator, TrajPredictionEvaluator):
            example = dataset.collate_fn([dataset[0]])
            evaluator.scored(example)  # which refuses a batch that it cannot read
            self.knows_all_names = not has_own_evaluate(evaluator)
            if isinstance(example, Batch):
                store = self._use_our_metrics(dataset, evaluator)
        self.batches = SplitBatches(dataset, store, seed)

    def _use_our_metrics(self, dataset: Any, evaluator: TrajPredictionEvaluator) -> Store | None:
        """Prepare the metrics that eval.py reports. Returns the store that holds the truth, if there is one."""
        spec, store = spec_of(dataset) or evaluator.spec, scene_store(dataset)
        agents = validated_agents(spec)
        self._new_scores, self._focal_fallback = partial(evaluator.new_scores, spec, agents), spec.agents == "focal"
        self._evaluator = evaluator if has_own_evaluate(evaluator) else None
        scores = self._new_scores()
        self.metric_names += scores.metric_names
        self.higher_is_better += scores.higher_is_better
        if store is None:
            self._truths = lambda item: {truth.scene_id: truth for truth in truths_of(item.batch, agents)}
            return None
        store = store.view(whole_map=any(metric.whole_map for metric in scores.metrics))
        self._truths = partial(truths_in, Split(store, None, agents, horizon=spec.horizon))
        return store

    def run(
        self,
        net: Any,
        batch_size: int,
        workers: int,
        progress: bool,
        interrupted: Callable[[], int] = lambda: 0,
        report: Callable[[str], None] = print,
    ) -> dict[str, float]:
        """Return the scores, on every rank. All ranks call this, and `interrupted`, together."""
        ranks, scores = self.ranks, ScoreAccumulator(self._new_scores, self._focal_fallback)
        pipeline = ScoringPipeline(net, self.precision, self.loss_fn, self._evaluator)
        with self.batches.of_rank(ranks, batch_size, workers) as batches:
            shown = tqdm(batches, "validating", self.batches.rounds(ranks, batch_size), False, disable=not progress)
            until_stopped = itertools.takewhile(lambda _: not interrupted(), shown)
            score_split(NetworkPredictor([pipeline], ranks.device, self._truths), until_stopped, scores, ranks)
        return ranks.on_main(lambda: self._values(scores, report))

    def _values(self, accumulated: ScoreAccumulator, report: Callable[[str], None]) -> dict[str, float]:
        values = accumulated.losses.values()
        if offers_terms(self.loss_fn):
            values["loss"] = sum(values.values())
        if accumulated.labelled:
            scores = accumulated.by_variant[MAIN]
            if scores.not_finite:
                report(f"warning: the forecast is not finite for scenes {some(scores.not_finite)}")
            multi_agent = [name for metric in scores.metrics if metric.multi_agent for name in metric.names]
            left_out = multi_agent if accumulated.without_forecast else []  # the network predicts the focal agent alone
            values |= {name: value for name, value in scores.values().items() if name not in left_out}
        return values | accumulated.evaluated.values()
