"""Scoring for eval.py. Each rank scores the scenes that it predicts, and rank 0 adds the others' rows to its own."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from evaluation.coverage import Coverage
from evaluation.evaluator import TrajPredictionEvaluator
from evaluation.forecast import Forecast
from evaluation.from_files import MAIN, Item, from_file, open_predictions
from evaluation.scene_totals import future_checksum
from evaluation.score_table import ScoreTable
from evaluation.scores import Scores
from evaluation.split import Split
from evaluation.truth import Truth
from utils.distributed import World
from utils.errors import UserError


class Scored(NamedTuple):
    """What is still to be written of a scene."""

    forecast: Forecast
    entered: list[str]  # the tracks that a submission takes


class _Part(NamedTuple):
    """What a rank has scored since it last handed over."""

    scenes: list[Scored]
    tables: dict[str, ScoreTable]
    coverage: Coverage
    futures: dict[str, int]


class Tally:
    def __init__(self, args: Namespace, split: Split, evaluator: TrajPredictionEvaluator) -> None:
        if not split.labelled and (args.mode != "test" or args.baseline):
            raise UserError(f"the {args.mode} split has no labels. Give --labels, or only predict, with --mode test.")
        self.split = split
        self.enters_scored = split.agents == "scored" or "focal" not in (split.agents, split.spec.agents)
        self.baseline = open_predictions(args.baseline) if args.baseline else None
        if self.baseline:
            split.match(self.baseline)
        top_k = getattr(args, "top_k", None)
        self.scores: dict[str, Scores] = defaultdict(lambda: evaluator.new_scores(split.spec, split.agents, top_k))
        if split.store and split.labelled and any(metric.whole_map for metric in self.scores[MAIN].metrics):
            split.store.read_whole_map()
        self.coverage = Coverage()
        self.futures: dict[str, int] = {}  # each scene's checksum

    def add(self, truth: Truth, forecasts: dict[str, Forecast]) -> Scored:
        self.coverage.add(truth, forecasts[MAIN])
        self.futures[truth.scene_id] = future_checksum(truth)
        if self.baseline:
            forecasts["baseline"] = from_file(self.baseline, truth)
        for label, forecast in forecasts.items() if self.split.labelled else ():
            self.scores[label].add(truth, forecast)
        entered = np.flatnonzero(truth.chosen("scored" if self.enters_scored else "focal"))
        return Scored(forecasts[MAIN], [truth.track_ids[row] for row in entered])

    def over_ranks(self, rounds: Iterable[Iterable[Item]], world: World) -> Iterator[Scored]:
        """All ranks run this together, for as many rounds. Rank 0 gets every scene, round by round and rank by rank."""
        for items in rounds:
            if not world.is_main:
                world.collect(self._handed_over(items))
                continue
            yield from [self.add(*item) for item in items]
            nothing: _Part | UserError | None = None
            for part in world.collect(nothing):
                if isinstance(part, UserError):
                    raise part
                if part is not None:
                    self._take_in(part)
                    yield from part.scenes

    def _handed_over(self, items: Iterable[Item]) -> _Part | UserError:
        """A refusal is handed over too, so that rank 0 tells it and leaves no half-written file."""
        try:
            scenes = [self.add(*item) for item in items]
        except UserError as error:
            return error
        part = _Part(scenes, {label: one.table for label, one in self.scores.items()}, self.coverage, self.futures)
        for scores in self.scores.values():
            scores.table = ScoreTable()
        self.coverage, self.futures = Coverage(), {}
        return part

    def _take_in(self, part: _Part) -> None:
        for label, table in part.tables.items():
            self.scores[label].table.extend(table)
        self.coverage.extend(part.coverage)
        self.futures |= part.futures
