"""One pass over a split. Values travel as sums, counts and rows, so batches and ranks do not change them."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from data.batch import Batch
from data.spec import Spec
from data.window import crop
from evaluation.evaluator import TrajPredictionEvaluator, has_own_evaluate
from evaluation.from_batch import Rows, split_scenes, truths_of
from evaluation.score_table import ScoreTable
from evaluation.simpl_batch import focal_futures
from evaluation.truth import Truth, surroundings
from loader.batches import Batches, scene_store, spec_of
from loader.pipeline import Pipeline, autocast, forecast_rows, run_network
from training.step import offers_terms
from utils.checkpoint import plain
from utils.distributed import World
from utils.errors import some
from utils.tensors import to_device

_FIGURES = 3


class _Means:
    """Named means, kept as sums and counts. As in a `MeanLoss`, a vector of means stands for their sum."""

    def __init__(self) -> None:
        self._totals: dict[str, Any] = defaultdict(float)
        self._counts: dict[str, Any] = defaultdict(float)

    def add(self, name: str, total: Any, count: Any) -> None:
        self._totals[name] += np.asarray(plain(total), float)
        self._counts[name] += np.asarray(plain(count), float)

    def over_ranks(self, world: World) -> dict[str, float]:
        """All ranks call this together."""
        everyone = _Means()
        for totals, counts in world.gather((dict(self._totals), dict(self._counts))):
            for name in totals:
                everyone.add(name, totals[name], counts[name])
        return {name: everyone._mean(name) for name in everyone._totals}

    def _mean(self, name: str) -> float:
        total, count = self._totals[name], self._counts[name]
        return float(np.divide(total, count, out=np.zeros_like(total), where=count != 0).sum())


class SceneScores:
    """The metrics that eval.py reports, for the scored agents of the batches that this rank validates."""

    def __init__(self, evaluator: TrajPredictionEvaluator, dataset: Any) -> None:
        self.spec = spec_of(dataset) or evaluator.spec
        self.agents = validated_agents(self.spec)
        self.scores = evaluator.new_scores(self.spec, self.agents)
        store = scene_store(dataset)
        whole_map = any(metric.whole_map for metric in self.scores.metrics)
        self._store = None if store is None else store.view(whole_map)  # the network may read more, or less
        self._focal_alone = False

    def add(self, batch: Batch, rows: Rows) -> None:
        for truth, forecast in zip(truths_of(batch, self.agents), split_scenes(rows), strict=True):
            if self.spec.agents == "focal" and not set(truth.track_ids) <= set(forecast.track_ids):
                self._focal_alone = True
                truth = truth.take(np.array([0]))
            self.scores.add(self._with_surroundings(truth), forecast)

    def over_ranks(self, world: World, report: Callable[[str], None] = print) -> dict[str, float]:
        """All ranks call this together. A network that predicts the focal agent alone has no multi-agent metrics."""
        tables = world.gather(self.scores.table)
        self.scores.table = ScoreTable()
        for table in tables:
            self.scores.table.extend(table)
        values = self.scores.values()
        if self.scores.table.not_finite:
            report(f"warning: the forecast is not finite for scenes {some(self.scores.table.not_finite)}")
        if any(world.gather(self._focal_alone)):
            left_out = [name for metric in self.scores.metrics if metric.multi_agent for name in metric.names]
            values = {name: value for name, value in values.items() if name not in left_out}
        return values

    def _with_surroundings(self, truth: Truth) -> Truth:
        if self._store is None or truth.scene_id not in self._store.positions:
            return truth
        scene = crop(self._store.find(truth.scene_id), *self.spec.horizon)
        return replace(truth, **surroundings(scene), drivable_raster=self._store.drivable_raster(scene.city))


def validated_agents(spec: Spec | None) -> str:
    """Those that the data set scores, and those that its multi-agent metrics need."""
    return "scored" if spec is None or spec.agents == "focal" else spec.agents


@torch.no_grad()
def validate(
    net: Any,
    loss_fn: Any,
    evaluator: Any,
    batches: Batches,
    world: World,
    *,
    batch_size: int,
    workers: int,
    precision: str,
    progress: bool,
    interrupted: Callable[[], int] = lambda: 0,
    report: Callable[[str], None] = print,
) -> dict[str, float]:
    """Ranks may have different numbers of batches, so they exchange nothing until the end. `loss_fn` may be None."""
    losses, evaluated = _Means(), _Means()
    scores = SceneScores(evaluator, batches.datasets[0]) if isinstance(evaluator, TrajPredictionEvaluator) else None
    shares = batches.in_order(batch_size, world)
    with batches.stream(shares, world.device, workers) as stream:
        for share, (batch,) in tqdm(stream, "validating", len(shares), leave=False, disable=not progress):
            if interrupted():
                break
            scenes = len(share.micro_batches[0])
            out = run_network(net, batch, world.device, precision)
            if offers_terms(loss_fn):
                for name, (total, count) in loss_fn.terms(out, batch).items():
                    losses.add(name, total, count)
            elif loss_fn is not None:
                with autocast(world.device, precision):
                    for name, mean in loss_fn(out, batch).items():
                        losses.add(name, mean * scenes, scenes)

            post_out = net.post_process(out)
            if scores is not None and isinstance(batch, Batch):
                scores.add(batch, forecast_rows(net, post_out, batch))
                if not has_own_evaluate(evaluator):
                    continue
            if focal_futures(batch) is not None:
                batch = to_device(batch, "cpu")  # where SIMPL's evaluator expects it
            scored = evaluator.scored(batch) if hasattr(evaluator, "scored") else scenes
            for name, mean in evaluator.evaluate(post_out, batch).items() if scored else ():
                evaluated.add(name, mean * scored, scored)

    loss_means = losses.over_ranks(world)
    if offers_terms(loss_fn):
        loss_means["loss"] = sum(loss_means.values())
    return loss_means | (scores.over_ranks(world, report) if scores else {}) | evaluated.over_ranks(world)


@torch.no_grad()
def sample_figures(net: Any, dataset: Any, device: torch.device) -> dict[str, Any]:
    """A few scenes with their forecasts, if the data set has scenes and batches that can be drawn."""
    from evaluation.plot import draw  # Matplotlib is slow to load, and only rank 0 draws

    store = scene_store(dataset)
    if store is None:
        return {}
    stride = math.ceil(len(dataset) / _FIGURES)
    batch = dataset.collate_fn([dataset[index] for index in range(0, len(dataset), stride)])
    figures = {}
    for number, forecast in enumerate(split_scenes(Pipeline(net, device)(batch))):
        if forecast.scene_id in store.positions and forecast.is_finite:
            scene = crop(store.find(forecast.scene_id), *(batch.spec or store.spec).horizon)
            figures[f"scene_{number}"] = draw(scene, [("", forecast)], inches=5)
    return figures
