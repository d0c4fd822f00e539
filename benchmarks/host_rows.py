"""What the host does beside the network: receiving a batch from a worker, and scoring and writing forecasts."""

import contextlib
import io
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.data_rows import parse
from benchmarks.model_rows import Contestant, some_scenes
from benchmarks.scenes import Corpus
from benchmarks.timing import Timer, show
from data.dataset import SceneDataset
from evaluation.forecast import Forecast
from evaluation.from_files import MAIN
from evaluation.metrics.base import MISS_M
from evaluation.results import Evaluation
from evaluation.split import Split
from loader import Predictor
from loader.batches import Batches
from loader.data_workers import from_workers
from loader.sampler import Progress, Sampler
from utils.flags import eval_flags

_BATCH_SIZE = 32
_BATCHES = 30  # that are timed, in each repeat
_DISTINCT_SCENES = 24
_SCORED_SCENES = 600


def run(corpora: dict[str, Corpus], timer: Timer) -> None:
    for name, corpus in corpora.items():
        receiving(name, corpus, timer)
        for agents in ("focal", "scored"):
            scoring(name, corpus, agents, timer)


def receiving(name: str, corpus: Corpus, timer: Timer) -> None:
    """Against PyTorch's own way, in which each tensor travels by itself."""
    data = Batches([SceneDataset(str(corpus.store.folder))] * -(-_BATCH_SIZE // len(corpus.store)), 0)
    endless = partial(Sampler(data.sizes(), 0, _BATCH_SIZE).shares, Progress(), 10**6)
    theirs = iter(DataLoader(data, batch_size=None, sampler=endless(), num_workers=1, collate_fn=tuple))
    with from_workers(data, endless(), workers=1) as ours:
        _, *turns = [(_cpu_ms(theirs), _cpu_ms(ours)) for _ in range(1 + timer.repeats)]
    their_ms, our_ms = np.array(turns).T
    ratio = our_ms / their_ms
    figure = f"{np.median(ratio):.2f} [{ratio.min():.2f}, {ratio.max():.2f}] x the CPU time"
    show(f"{name} receiving a batch", figure, f"{np.median(our_ms):.2f} against {np.median(their_ms):.2f} ms")


def _cpu_ms(batches: Iterator[Any]) -> float:
    started = time.process_time()
    for _ in range(_BATCHES):
        next(batches)
    return 1e3 * (time.process_time() - started) / _BATCHES


def scoring(name: str, corpus: Corpus, agents: str, timer: Timer) -> None:
    """The ranks share the scoring. The writing, with the report's intervals, is rank 0's alone."""
    scenes = some_scenes(corpus, min(_DISTINCT_SCENES, len(corpus.store)))
    predictor = Predictor(Contestant("routecast", name, torch.device("cpu")).net, corpus.store.spec.horizon)
    forecasts = predictor.predict(scenes, agents) * (_SCORED_SCENES // len(scenes))
    turns = []
    for _ in range(timer.repeats):
        started = time.perf_counter()
        parse(corpus)
        parsing_s = (time.perf_counter() - started) / len(corpus.raw.items)
        turns.append([parsing_s, *_score_and_write(Split(corpus.store, None, agents), forecasts)])
    parsing_ms, *parts_ms = 1e3 * np.array(turns).T
    for part, own_ms in zip(("scoring", "writing"), parts_ms, strict=True):
        ratio = own_ms / parsing_ms
        figure = f"{np.median(ratio):.3f} [{ratio.min():.3f}, {ratio.max():.3f}] x parsing"
        show(f"{name} {part}, {agents} agents", figure, f"{np.median(own_ms):.2f} ms a scene")


def _score_and_write(split: Split, forecasts: list[Forecast]) -> tuple[float, float]:
    """The seconds that each takes for a scene."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        args = eval_flags().parse_args(["--no_pbar", "--mode", "val"])
        args.output_dir = Path(folder)
        evaluation = Evaluation(args, split, MISS_M)
        started = time.perf_counter()
        scenes = [evaluation.tally.add(split.truth(forecast.scene_id), {MAIN: forecast}) for forecast in forecasts]
        scored = time.perf_counter()
        evaluation.write(iter(scenes))
        written = time.perf_counter()
    return (scored - started) / len(forecasts), (written - scored) / len(forecasts)
