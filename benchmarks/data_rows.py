"""Preprocessing, the store's size and loading, against merely parsing the raw files."""

import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.scenes import Corpus
from benchmarks.timing import Timer, show
from data.dataset import SceneDataset
from data.store.writer import write_store

SIMPL_KB = {"av1": 56, "av2": 136}  # a real scene, in its authors' format


def parse(corpus: Corpus) -> None:
    for path in (corpus.raw.folder / item for item in corpus.raw.items):
        if corpus.raw.data_ver == "av1":
            pd.read_csv(path)
        else:
            pd.read_parquet(path, use_threads=False)
            json.loads(next(path.parent.glob("log_map_archive_*.json")).read_bytes())


def preprocess(corpus: Corpus) -> None:
    """All of it, to the last synced file. The city maps were loaded before, and are cached."""
    with tempfile.TemporaryDirectory() as folder:
        write_store(corpus.raw, Path(folder), skip_bad=True)


def load(dataset: SceneDataset, order: list[int]) -> None:
    for start in range(0, len(order), 32):
        dataset.collate_fn([dataset[index] for index in order[start : start + 32]])


def run(corpora: dict[str, Corpus], timer: Timer) -> None:
    for name, corpus in corpora.items():
        scenes, folder = len(corpus.store), corpus.store.folder
        order = np.random.default_rng(0).permutation(scenes).tolist()
        ours = {
            "preprocessing": partial(preprocess, corpus),
            "load and collate": partial(load, SceneDataset(str(folder)), order),
            "with the whole map": partial(load, SceneDataset(str(folder), whole_map=True), order),
        }
        timer.compare(f"{name}, against parsing:", partial(parse, corpus), ours, scenes, cost=True)
        own_kb = size_kb(folder, "*shard-*") / scenes
        detail = f"{own_kb:.1f} KB a scene, of which the whole map {size_kb(folder, 'details-shard-*') / scenes:.1f}"
        if cities_kb := size_kb(folder, "*city-*"):
            detail += f"; {cities_kb:,.0f} KB of city maps once"
        show(f"{name} store size", f"{own_kb / SIMPL_KB[name]:.2f} x SIMPL's", detail)


def size_kb(folder: Path, pattern: str) -> float:
    return sum(path.stat().st_size for path in folder.glob(pattern)) / 1e3
