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
from torch.utils.flop_counter import FlopCounterMode
from tqdm import tqdm

from data.batch import Batch, blank_future
from data.dataset import SceneList
from data.past import without_future
from data.spec import Converted, Spec
from data.store import Store
from evaluation.attack import Attack
from evaluation.evaluator import TrajPredictionEvaluator, focal_futures, has_own_evaluate
from evaluation.forecast import Forecast, Rows, ensemble, split_scenes
from evaluation.scores import DRAW, MAIN, BatchForecasts, Mean, ScoreAccumulator, ScoredScene, Scores
from evaluation.split import Split
from evaluation.truth import Truth, truths_of
from loader.batches import (
    Batches,
    RankBatch,
    example_batch,
    random_state,
    scene_store,
    seed_everything,
    spec_of,
    without_futures,
)
from loader.predictor import autocast, forecast_rows, require_finite, run_network
from models.base import makes_forecasts, offers_terms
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
    past: Any  # the batch that forecasts are made from. It holds nothing of the future
    labelled: Any  # the same scenes with their futures, if a loss, an evaluator or the attack needs them
    indices: list[int]  # of the scenes in their data set
    scenes: SceneList | None  # as the store holds them, if they were decoded for this batch


class SplitBatches(Batches):
    """One pass over a data set, in its order. No scene is dropped, and none is repeated to even out the ranks.

    The future is cut off before the data set's own code sees a scene, so no field that this code adds can hold it.
    `store` holds the truth, with the whole map if a metric reads it. Each scene is decoded once, for the batches and
    the truth. Only a data set with a `__getitem__` of its own, which may change its scenes, reads them apart.
    """

    def __init__(self, dataset: Any, store: Store | None, seed: int, with_labels: bool) -> None:
        super().__init__([dataset], seed)
        self._store, self._with_labels = store if self.thread_safe else None, with_labels
        self._pasts = Batches([without_futures(dataset)], seed)

    def take(self, indices: list[int]) -> SplitBatch:
        return self.read(RankBatch([indices], [1.0], 0, 0.0))

    def read(self, rank_batch: RankBatch, to_send: bool = False) -> SplitBatch:
        dataset, (indices,) = self.datasets[0], rank_batch.micro_batches
        if self._store is None:
            _, (past,) = self._pasts.read(rank_batch)
            if self._pasts.datasets[0] is dataset:
                return SplitBatch(blank_future(past), past, indices, None)
            labelled = super().read(rank_batch)[1][0] if self._with_labels else None
            return SplitBatch(blank_future(past), labelled, indices, None)
        stack = (self._store if self._store.whole_map else dataset.store).read(indices)
        given = stack if dataset.store.whole_map else stack.without_map()
        past = self.collate(dataset.samples(without_future(given)), to_send=to_send)
        labelled = self.collate(dataset.samples(given), to_send=to_send) if self._with_labels else None
        kept = stack if self._store.whole_map else stack.without_map()
        return SplitBatch(past, labelled, indices, SceneList(list(kept)))

    @contextmanager
    def of_rank(self, ranks: Ranks, batch_size: int, workers: int) -> Iterator[Iterator[SplitBatch | None]]:
        """Yield this rank's batches, on its device, and then a None if another rank has one more."""
        starts = range(ranks.rank * batch_size, len(self), ranks.size * batch_size)
        own = (RankBatch([list(range(start, min(start + batch_size, len(self))))], [1.0], 0, 0.0) for start in starts)
        with self.stream(own, ranks.device, workers) as stream:
            yield itertools.chain(stream, [None] * (self.rounds(ranks, batch_size) - len(starts)))

    def rounds(self, ranks: Ranks, batch_size: int) -> int:
        return math.ceil(len(self) / (batch_size * ranks.size))


# --- A network's forecasts ---


class ScoringPipeline(nn.Module):
    """Forecasts from a batch's past, and then runs the loss and the user's evaluator, if they are given.

    Its result holds only tensors and lists, so that those of several devices merge by concatenation.
    """

    def __init__(self, net: Any, precision: str, loss_fn: Any = None, evaluator: Any = None) -> None:
        super().__init__()
        self.net, self.precision, self.loss_fn, self.evaluator = net, precision, loss_fn, evaluator

    def forward(self, past: Any, labelled: Any, size: int, device: torch.device, forecasts: bool) -> dict[str, Any]:
        if isinstance(past, Batch):  # which may be one device's part
            size, device = len(past), past.origin.device
        started, post_out = time.perf_counter(), {}
        if makes_forecasts(self.net):
            out = run_network(self.net, past, device, self.precision)
            post_out = self.net.post_process(out)
        rows = forecast_rows(self.net, post_out, past) if forecasts else None  # which waits for the device
        result = {"rows": rows, "seconds": [time.perf_counter() - started]}
        is_labelled = forecasts and labelled is not None and labelled.track_ids == past.track_ids
        if is_labelled and has_density(self.net) and "agent_index" in post_out:
            nll = {"agent_nll": _nll(self.net, out, post_out["agent_index"], past, labelled)}
            result["rows"] = forecast_rows(self.net, post_out | nll, past)
        return result | plain(
            {"own": self._own(post_out, labelled, size), "losses": self.losses(labelled, size, device)}
        )

    def losses(self, batch: Any, size: int, device: torch.device) -> list[Mean]:
        """Run the network again, since it may need the future for its loss. No forecast is taken from this pass."""
        if self.loss_fn is None:
            return []
        out = run_network(self.net, batch, device, self.precision, for_loss=True)
        if offers_terms(self.loss_fn):
            return [(name, total, count) for name, (total, count) in self.loss_fn.terms(out, batch).items()]
        with autocast(device, self.precision):
            return [(name, mean * size, size) for name, mean in self.loss_fn(out, batch).items()]

    def _own(self, post_out: dict[str, Any], batch: Any, size: int) -> list[Mean]:
        if self.evaluator is None or batch is None:
            return []
        if focal_futures(batch) is not None:
            batch = to_device(batch, "cpu")  # where SIMPL's evaluator expects it
        count = self.evaluator.scored(batch) if hasattr(self.evaluator, "scored") else size
        means = self.evaluator.evaluate(post_out, batch) if count else {}
        return [(name, mean * count, count) for name, mean in means.items()]


def has_density(net: Any) -> bool:
    return hasattr(net, "log_likelihood")


def _nll(net: Any, out: Any, index: torch.Tensor, past: Batch, labelled: Batch) -> torch.Tensor:
    """Return each row's negative log density of its true path, [rows], or NaN unless all of that was measured."""
    scene, agent = index.unbind(1)
    xy = labelled.future.xy[scene, agent] + (labelled.origin - past.origin)[scene, None].float()
    valid = labelled.future.valid[scene, agent]
    is_resampled = isinstance(past.spec, Converted) and past.spec.step_s != past.spec.source.step_s
    return (-net.log_likelihood(out, xy, valid)).masked_fill(~valid.all(1) | is_resampled, math.nan)


_COUNTED_SCENES, _COUNTED_APART = 32, 16  # FLOPs are counted on this many at most, which lie at least this far apart


def _attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    """Count a CPU's fused attention from its inputs' shapes, as PyTorch counts a GPU's."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


@dataclass
class NetworkPredictor:
    """Forecasts a batch with one network, or with the ensemble of several, as `score_split` asks.

    What a network draws at random would depend on the batch that a scene is in. So if it draws anything, each scene is
    forecast alone, from a seed of its own, and no batch size or number of ranks changes a score.
    """

    pipelines: list[Any]  # each a ScoringPipeline, which may be spread over several devices
    batches: SplitBatches
    device: torch.device
    truths: Callable[[SplitBatch], dict[str, Truth]] | None  # by scene. None if only an evaluator can read the batches
    modes: int = 1  # that an ensemble keeps
    attack: Attack | None = None
    must_be_finite: bool = False
    draw_count: int = 1  # how often each scene is forecast
    draws: bool = False  # whether it has been seen to draw random numbers
    timings: list[tuple[float, int]] = field(default_factory=list)  # of each batch: seconds and scenes
    latest: SplitBatch | None = None  # which is run again, if it was the only one

    @torch.no_grad()
    def __call__(self, item: SplitBatch) -> BatchForecasts:
        is_alone = len(item.indices) == 1
        if is_alone or not self.draws:
            seed_everything(self.batches.seed, item.indices[0])
            predicted = self._predict(item)
            if is_alone or not self.draws:
                return predicted
        alone = [self(to_device(self.batches.take([index]), self.device)) for index in item.indices]
        return BatchForecasts(*(list(itertools.chain(*parts)) for parts in zip(*alone, strict=True)))

    def _run(self, item: SplitBatch) -> list[dict[str, Any]]:
        inputs = item.past, item.labelled, len(item.indices), self.device, self.truths is not None
        before = random_state()
        results = [pipeline(*inputs) for pipeline in self.pipelines]
        self.draws |= random_state() != before
        self.timings.append((sum(max(result["seconds"]) for result in results), len(item.indices)))
        self.latest = item
        return results

    def _predict(self, item: SplitBatch) -> BatchForecasts:
        results = self._run(item)
        if self.truths is None:
            return BatchForecasts([], results[0]["losses"], results[0]["own"])

        variants = {MAIN: self._merged(results)}
        if self.attack:
            for label, disturb in (("attack", self.attack.worst), ("noise", self.attack.noise)):
                variants[label] = self._forecasts(self.attack.pipeline(disturb(item.past, item.labelled)))
        for draw in range(2, self.draw_count + 1):
            seed_everything(self.batches.seed, item.indices[0], draw)
            variants[f"{DRAW}{draw}"] = self._merged(self._run(item))
        truths, scenes = self.truths(item), []
        for place, forecast in enumerate(variants[MAIN]):
            if truth := truths.get(forecast.scene_id):  # the network may have been asked for more agents than count
                scenes.append((truth, {label: variants[label][place].offered(truth.track_ids) for label in variants}))
        return BatchForecasts(scenes, results[0]["losses"], results[0]["own"])

    def _merged(self, results: list[dict[str, Any]]) -> list[Forecast]:
        members = [self._forecasts(result["rows"]) for result in results]
        return [ensemble(of_scene, self.modes) for of_scene in zip(*members, strict=True)]

    def _forecasts(self, rows: Rows) -> list[Forecast]:
        return split_scenes(require_finite(rows) if self.must_be_finite else rows)

    @torch.no_grad()
    def latency_ms(self) -> float:
        """Return a scene's time from a batch on the device to its forecasts. The first batch only warms up."""
        if self.latest and len(self.timings) == 1:
            self._run(self.latest._replace(labelled=None))
        seconds, scenes = map(sum, zip(*self.timings[1:], strict=True))
        return 1e3 * seconds / scenes

    @torch.no_grad()
    def flops(self) -> float | None:
        """Return the mean operations of the matrix products that forecast one scene, over some of the split's."""
        indices = range(0, len(self.batches), max(_COUNTED_APART, math.ceil(len(self.batches) / _COUNTED_SCENES)))
        fused = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
        pasts = [to_device(self.batches.take([index]).past, self.device) for index in indices]
        counter = FlopCounterMode(display=False, custom_mapping=fused)
        try:
            with counter, torch.compiler.set_stance("force_eager"):
                for past, net in itertools.product(pasts, [pipeline.net for pipeline in self.pipelines]):
                    net.post_process(net(net.pre_process(past)))
        except RuntimeError:  # the counter cannot follow a forecast that takes gradients, as guided sampling does
            return None
        return counter.get_total_flops() / len(indices)


def truths_in(split: Split, item: SplitBatch) -> dict[str, Truth]:
    """Return the truths of a batch's scenes by their ids, but for those that the split leaves out."""
    decoded = {scene.id: scene for scene in item.scenes.scenes} if item.scenes else {}
    return {name: split.truth(name, decoded.get(name)) for name in item.past.ids if name in split.scene_ids}


# --- Validation ---


def validated_agents(spec: Spec | None) -> str:
    """Return whom validation predicts: those that the data set scores, and those that its multi-agent metrics need."""
    return "scored" if spec is None or spec.agents == "focal" else spec.agents


class Validation:
    """Scores a network on a data set without writing anything: its losses, eval.py's metrics, and the evaluator's."""

    def __init__(
        self, dataset: Any, net: Any, loss_fn: Any, evaluator: Any, ranks: Ranks, precision: str, seed: int
    ) -> None:
        if not len(dataset):
            raise UserError(f"the {type(dataset).__name__} has no scenes. Check --features_dir.")
        self.net, self.loss_fn, self.ranks, self.precision = net, loss_fn, ranks, precision
        evaluator = evaluator if makes_forecasts(net) else None
        self.metric_names = list(getattr(evaluator, "metric_names", ()))
        self.higher_is_better = [name for one in (evaluator, loss_fn) for name in getattr(one, "higher_is_better", ())]
        self.knows_all_names = evaluator is None or hasattr(evaluator, "metric_names")
        self._evaluator = evaluator  # None if it would only repeat our metrics
        self._new_scores: Callable[[], Scores] | None = None
        self._truths: Callable[[SplitBatch], dict[str, Truth]] | None = None
        self._focal_fallback, self.store = False, scene_store(dataset)
        if isinstance(evaluator, TrajPredictionEvaluator):
            example = example_batch(dataset)
            evaluator.scored(example)  # which refuses a batch that it cannot read
            self.knows_all_names = not has_own_evaluate(evaluator)
            if isinstance(example, Batch):
                self._use_our_metrics(dataset, evaluator)
        self.batches = SplitBatches(dataset, self.store, seed, with_labels=True)

    def _use_our_metrics(self, dataset: Any, evaluator: TrajPredictionEvaluator) -> None:
        """Prepare the metrics that eval.py reports, and the truths that they read."""
        spec = spec_of(dataset) or evaluator.spec
        agents = validated_agents(spec)
        self._new_scores = partial(evaluator.new_scores, spec, agents, density=has_density(self.net))
        self._focal_fallback = spec.agents == "focal"
        self._evaluator = evaluator if has_own_evaluate(evaluator) else None
        scores = self._new_scores()
        self.metric_names += scores.metric_names
        self.higher_is_better += scores.higher_is_better
        if self.store is None:
            self._truths = lambda item: {truth.scene_id: truth for truth in truths_of(item.labelled, agents)}
        else:
            self.store = self.store.view(whole_map=any(metric.whole_map for metric in scores.metrics))
            self._truths = partial(truths_in, Split(self.store, None, agents, horizon=spec.horizon))

    @torch.no_grad()
    def loss_names(self) -> list[str]:
        """Return the names that the loss gives, from one scene. The network must be in evaluation mode."""
        batch = to_device(self.batches.take([0]).labelled, self.ranks.device)
        losses = ScoringPipeline(self.net, self.precision, self.loss_fn).losses(batch, 1, self.ranks.device)
        return ["loss", *(name for name, _, _ in losses)]

    def run(
        self,
        batch_size: int,
        workers: int,
        progress: bool,
        interrupted: Callable[[], int] = lambda: 0,
        report: Callable[[str], None] = print,
    ) -> dict[str, float]:
        """Return the scores, on every rank. All ranks call this, and `interrupted`, together."""
        ranks, scores = self.ranks, ScoreAccumulator(self._new_scores, self._focal_fallback)
        pipeline = ScoringPipeline(self.net, self.precision, self.loss_fn, self._evaluator)
        with self.batches.of_rank(ranks, batch_size, workers) as batches:
            shown = tqdm(batches, "validating", self.batches.rounds(ranks, batch_size), False, disable=not progress)
            until_stopped = itertools.takewhile(lambda _: not interrupted(), shown)
            score_split(
                NetworkPredictor([pipeline], self.batches, ranks.device, self._truths), until_stopped, scores, ranks
            )
        return ranks.on_main(lambda: self._values(scores, report))

    def _values(self, accumulated: ScoreAccumulator, report: Callable[[str], None]) -> dict[str, float]:
        values = accumulated.losses.values()
        if offers_terms(self.loss_fn):
            values["loss"] = sum(self.loss_fn.summed(values)) if values else 0.0
        if accumulated.labelled:
            scores = accumulated.by_variant[MAIN]
            if scores.not_finite:
                report(f"warning: the forecast is not finite for scenes {some(scores.not_finite)}")
            multi_agent = [name for metric in scores.metrics if metric.multi_agent for name in metric.names]
            left_out = multi_agent if accumulated.without_forecast else []  # the network predicts the focal agent alone
            values |= {name: value for name, value in scores.values().items() if name not in left_out}
        return values | accumulated.evaluated.values()
