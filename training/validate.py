"""One pass over a split. Values travel as sums and counts, so batches and ranks do not change them."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from tqdm import tqdm

from data.collate import Sample, collate
from data.scene import select_agents
from data.store import Store
from loader.batches import Batches
from loader.pipeline import Pipeline, split_scenes
from training.step import autocast, offers_terms
from utils.distributed import World

_FIGURES = 3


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
) -> dict[str, float]:
    """Ranks may have different numbers of batches, so they exchange nothing until the end."""
    sums: dict[str, list[Any]] = defaultdict(lambda: [0.0, 0.0])
    term_names: list[str] = []

    def add(name: str, total: Any, count: Any) -> None:
        sums[name][0] += float(total)
        sums[name][1] += float(count)

    shares = batches.in_order(batch_size, world)
    with batches.stream(shares, world.device, workers) as stream:
        for share, (batch,) in tqdm(stream, "validating", len(shares), leave=False, disable=not progress):
            if interrupted():
                break
            scenes, inputs = len(share.hands[0]), net.pre_process(batch)
            with autocast(world.device, precision):
                out = net(inputs)
                losses = {} if offers_terms(loss_fn) else loss_fn(out, batch)
            terms = loss_fn.terms(out, batch) if offers_terms(loss_fn) else {}
            term_names = list(terms)
            for name, (total, count) in (terms | {n: (v * scenes, scenes) for n, v in losses.items()}).items():
                add(name, total, count)
            scored = evaluator.scored(batch) if hasattr(evaluator, "scored") else scenes
            for name, mean in evaluator.evaluate(net.post_process(out), batch).items() if scored else ():
                add(name, mean * scored, scored)

    parts = world.gather(dict(sums))
    sums.clear()
    for name, (total, count) in (item for part in parts for item in part.items()):
        add(name, total, count)
    means = {name: total / count if count else 0.0 for name, (total, count) in sums.items()}
    return means | ({"loss": sum(means[name] for name in term_names)} if term_names else {})


@torch.no_grad()
def sample_figures(net: Any, dataset: Any, device: torch.device) -> dict[str, Any]:
    """A few scenes with their forecasts, if the data set and the network are of a kind that can be drawn."""
    from evaluation.plot import draw  # Matplotlib is slow to load, and only rank 0 draws

    store = getattr(dataset, "store", None)
    if not isinstance(store, Store) or dataset.collate_fn is not collate:
        return {}
    scenes = [store[i] for i in range(0, len(store), -(-len(store) // _FIGURES))]
    rows = Pipeline(net, device)(collate([Sample(scene, select_agents(scene, "scored")) for scene in scenes]))
    forecasts = split_scenes(rows)
    return {f"scene_{i}": draw(s, [("", f)], inches=5) for i, (s, f) in enumerate(zip(scenes, forecasts, strict=True))}
