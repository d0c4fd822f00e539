"""Which scenes each rank trains on at each step. The order depends on the seed and the epoch alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

_POOL_STEPS = 8  # scenes are sorted by size within so many steps: little padding, and still well mixed


@dataclass(frozen=True)
class Progress:
    """How far a run has come. `stretches` lists (scenes a step, steps) within the epoch: a resume may change both."""

    epoch: int = 0
    step: int = 0  # since the run began
    stretches: tuple[tuple[int, int], ...] = ()

    def __str__(self) -> str:
        return f"step {self.step}, after {self.epoch} whole epochs"

    def after_step(self, batch: int) -> "Progress":
        *earlier, (size, steps) = self.stretches or ((batch, 0),)
        latest = [(size, steps + 1)] if size == batch else [(size, steps), (batch, 1)]
        return replace(self, step=self.step + 1, stretches=(*earlier, *latest))

    def next_epoch(self) -> "Progress":
        return Progress(self.epoch + 1, self.step)


class Share(NamedTuple):
    """One rank's part of a step."""

    hands: list[list[int]]  # the scenes of each micro-batch
    weights: list[float]  # each hand's share of the step's scenes; 0 for a filler, which only keeps ranks in step
    epoch: int
    fraction: float  # of the epoch, before this step


class Sampler:
    """Every scene is used once an epoch. A step's scenes do not depend on how it is split over ranks."""

    def __init__(
        self, sizes: np.ndarray, seed: int, batch_size: int, accumulate: int = 1, rank: int = 0, ranks: int = 1
    ) -> None:
        self.sizes, self.seed, self.accumulate, self.rank, self.ranks = sizes, seed, accumulate, rank, ranks
        self.scenes_a_step = batch_size * accumulate * ranks

    def steps(self, progress: Progress) -> list[np.ndarray]:
        """The scenes of each step that is left in the epoch."""
        seed = [self.seed, progress.epoch]
        batches, size = [np.random.default_rng(seed).permutation(len(self.sizes))], 0
        for batch, done in (*progress.stretches, (self.scenes_a_step, 0)):
            if batches and batch != size:
                batches, size = self._group(np.concatenate(batches), batch, np.random.default_rng([*seed, 1])), batch
            batches = batches[done:]
        return batches

    def shares(self, progress: Progress, epochs: int) -> Iterator[Share]:
        """This rank's work from here to the end of the run."""
        hands = self.ranks * self.accumulate
        while progress.epoch < epochs:
            steps = self.steps(progress)
            left = sum(len(scenes) for scenes in steps)
            for scenes in steps:
                turn = np.arange(len(scenes)) % (2 * hands)
                seat = np.minimum(turn, 2 * hands - 1 - turn)  # dealt there and back, which evens out the sizes
                mine = [scenes[seat == hand].tolist() for hand in range(self.rank, hands, self.ranks)]
                weights = [len(hand) / len(scenes) for hand in mine]
                filled = [hand or [int(scenes[-1])] for hand in mine]
                yield Share(filled, weights, progress.epoch, 1 - left / len(self.sizes))
                left -= len(scenes)
            progress = progress.next_epoch()

    def _group(self, order: np.ndarray, batch: int, random: np.random.Generator) -> list[np.ndarray]:
        even = np.array_split(order, math.ceil(len(order) / batch))  # no tiny last step
        batches = []
        for start in range(0, len(even), _POOL_STEPS):
            group = even[start : start + _POOL_STEPS]
            pool = np.concatenate(group)
            batches += np.array_split(pool[np.argsort(-self.sizes[pool], kind="stable")], len(group))
        return [batches[i] for i in random.permutation(len(batches))]
