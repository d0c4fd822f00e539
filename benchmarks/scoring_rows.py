"""What scoring and writing a scene costs rank 0, which is the busiest rank of eval.py.

The ranks are real processes. The time is rank 0's CPU time, so they need not have a core each.
"""

import contextlib
import io
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

import eval as eval_script
from benchmarks.data_rows import parse
from benchmarks.model_rows import Contestant, some_scenes
from benchmarks.scenes import Corpus
from benchmarks.timing import Timer, show, spread
from data.store import Store
from evaluation.evaluator import TrajPredictionEvaluator
from evaluation.forecast import Forecast
from evaluation.scores import MAIN, BatchForecasts
from evaluation.split import Split
from loader import Predictor
from utils.distributed import Ranks

_RANKS = (1, 2, 8)
_BATCH_SIZE = 32
_DISTINCT_SCENES = 24
_SCORED_SCENES = 3 * _BATCH_SIZE * max(_RANKS)


class _Job(NamedTuple):
    store_folder: Path
    forecasts: dict[str, list[Forecast]]  # by the value of --agents
    repeats: int
    world_size: int
    meeting_file: Path


def run(name: str, corpus: Corpus, timer: Timer) -> None:
    scenes = some_scenes(corpus, min(_DISTINCT_SCENES, len(corpus.store)))
    predictor = Predictor(Contestant("routecast", name, torch.device("cpu")).net, corpus.store.spec.horizon)
    copies = _SCORED_SCENES // len(scenes)
    forecasts = {agents: predictor.predict(scenes, agents) * copies for agents in ("focal", "scored")}
    for size in _RANKS:
        with tempfile.TemporaryDirectory() as scratch:
            job = _Job(corpus.store.folder, forecasts, timer.repeats, size, Path(scratch) / "meeting")
            others = start_processes(_other_rank, (job,), nprocs=size - 1, join=False, daemon=True)
            with _joined(job, rank=0) as ranks:
                for agents in forecasts:
                    _show_row(f"{name} scoring and writing, {agents}, {size} ranks", corpus, job, agents, ranks)
            while others and not others.join():
                pass


def _show_row(label: str, corpus: Corpus, job: _Job, agents: str, ranks: Ranks) -> None:
    turns = []
    for _ in range(job.repeats):
        started = time.process_time()
        parse(corpus)
        parsing_s = (time.process_time() - started) / len(corpus.raw.items)
        turns.append((parsing_s, _score_and_write(job, agents, ranks)))
    parsing_ms, own_ms = 1e3 * np.array(turns).T
    figure = f"{spread(own_ms / parsing_ms, digits=3)} x parsing"
    show(label, figure, f"{np.median(own_ms):.2f} ms a scene")


def _other_rank(index: int, job: _Job) -> None:
    with _joined(job, rank=1 + index) as ranks:
        for agents in job.forecasts:
            for _ in range(job.repeats):
                _score_and_write(job, agents, ranks)


@contextlib.contextmanager
def _joined(job: _Job, rank: int) -> Iterator[Ranks]:
    dist.init_process_group("gloo", job.meeting_file.as_uri(), rank=rank, world_size=job.world_size)
    yield Ranks(torch.device("cpu"), rank, job.world_size)
    dist.barrier()
    dist.destroy_process_group()


def _score_and_write(job: _Job, agents: str, ranks: Ranks) -> float:
    """This rank's CPU seconds, for each scene of the whole job."""
    split, forecasts = Split(Store(job.store_folder), None, agents), job.forecasts[agents]
    starts = range(0, len(forecasts), _BATCH_SIZE * ranks.size)
    batches = [forecasts[start + ranks.rank * _BATCH_SIZE :][:_BATCH_SIZE] for start in starts]

    def predict(batch: list[Forecast]) -> BatchForecasts:
        return BatchForecasts([(split.truth(one.scene_id), {MAIN: one}) for one in batch])

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        args = eval_script.build_parser().parse_args(["--no_pbar", "--mode", "val", "--output_dir", folder])
        started = time.process_time()
        eval_script.score_and_write(args, ranks, split, TrajPredictionEvaluator({}), predict, batches, dict)
        return (time.process_time() - started) / len(forecasts)
