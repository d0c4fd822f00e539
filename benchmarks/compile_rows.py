"""Routecast under --compile: how often it compiles in an epoch, and what that gains."""

import time
from functools import partial

import torch
from torch._dynamo.utils import counters

from benchmarks.model_rows import PLAIN, SCENES, Contestant, batches_of, some_scenes
from benchmarks.scenes import Corpus
from benchmarks.timing import Timer, show
from loader.batches import Batches, Progress, Sampler

_TIMED_STEPS = 2


def run(corpora: dict[str, Corpus], timer: Timer, device: torch.device) -> None:
    for name, corpus in corpora.items():
        torch.compiler.reset()
        training(name, corpus, timer, device)
        inference(name, corpus, timer, device)


def training(name: str, corpus: Corpus, timer: Timer, device: torch.device) -> None:
    """The corpus serves as the training set, with the recipe's augmentation and batch size."""
    eager, compiled = Contestant("routecast", name, device), Contestant("routecast", name, device)
    compiled.step.compile()
    size = compiled.loader.config.recipe["scenes_a_step"]
    vars(compiled.loader.args).update(features_dir=corpus.store.folder.parent, data_aug=True)
    copies = -(-_TIMED_STEPS * size // len(corpus.store))
    data = Batches([compiled.loader.get_split("val", training=True)] * copies, 0)
    with data.stream(Sampler(data.sizes(), 0, size).rank_batches(Progress(), 1), device, workers=0) as stream:
        epoch = [batch for _, (batch,) in stream]

    counters.clear()
    started = time.perf_counter()
    compiled.train(epoch)
    figure = f"{counters['graph_break'].total()} graph breaks, {counters['stats']['unique_graphs']} compilations"
    show(f"{name} routecast, compiled epoch", figure, f"{len(epoch)} steps in {time.perf_counter() - started:.0f} s")

    timed = epoch[:_TIMED_STEPS]
    works = {"compiled": partial(compiled.train, timed)}
    timer.compare(f"{name} routecast training step:", partial(eager.train, timed), works, sum(map(len, timed)))


def inference(name: str, corpus: Corpus, timer: Timer, device: torch.device) -> None:
    batches = batches_of(some_scenes(corpus, min(SCENES, len(corpus.store))), 1, device)
    ours = {label: Contestant("routecast", name, device) for label in ("Routecast", "Routecast, compiled")}
    ours["Routecast, compiled"].net.compile()
    plain = Contestant("simpl", name, device, PLAIN)
    works = {label: partial(one.infer, batches) for label, one in ours.items()}
    timer.compare(f"{name} inference:", partial(plain.infer, batches), works, len(batches))
