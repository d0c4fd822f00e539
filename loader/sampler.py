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

    hands: list[list[int]]  # the released name of `micro_batches`
    weights: list[float]  # each micro-batch's share of the step's scenes; 0 for a filler, which keeps ranks in step
    epoch: int
    fraction: float  # of the epoch, before this step

    @property
    def micro_batches(self) -> list[list[int]]:
        """The scenes of each."""
        return self.hands


class Sampler:
    """Every scene is used once an epoch. A step's scenes do not depend on how it is split over ranks."""

    def __init__(
        self, sizes: np.ndarray, seed: int, batch_size: int, accumulate: int = 1, rank: int = 0, ranks: int = 1
    ) -> None:
        self.sizes, self.seed, self.accumulate, self.rank, self.ranks = sizes, seed, accumulate, rank, ranks
        self.scenes_a_step = batch_size * accumulate * ranks

    def steps(self, progress: Progress) -> list[np.ndarray]:
        """The scenes of each step that is left in the epoch.

        A resume may have changed the scenes a step. So the epoch is played again, stretch by stretch: at each change
        the scenes not yet used are grouped afresh, and the steps that were taken are struck off.
        """
        seed = [self.seed, progress.epoch]
        shuffled = np.random.default_rng(seed).permutation(len(self.sizes))
        steps_left, grouped_by = [shuffled], None
        for scenes_a_step, steps_taken in (*progress.stretches, (self.scenes_a_step, 0)):
            if steps_left and scenes_a_step != grouped_by:
                unused = np.concatenate(steps_left)
                steps_left = self._group(unused, scenes_a_step, np.random.default_rng([*seed, 1]))
                grouped_by = scenes_a_step
            steps_left = steps_left[steps_taken:]
        return steps_left

    def total_steps(self, progress: Progress, epochs: int) -> int:
        """Those that have been taken, and those that are left until the end of the run."""
        if progress.epoch >= epochs:
            return progress.step
        steps_an_epoch = math.ceil(len(self.sizes) / self.scenes_a_step)
        later_epochs = epochs - progress.epoch - 1
        return progress.step + len(self.steps(progress)) + later_epochs * steps_an_epoch

    def shares(self, progress: Progress, epochs: int) -> Iterator[Share]:
        """This rank's work from here to the end of the run."""
        while progress.epoch < epochs:
            steps = self.steps(progress)
            scenes_left = sum(len(scenes) for scenes in steps)
            for scenes in steps:
                yield self._share(scenes, progress.epoch, 1 - scenes_left / len(self.sizes))
                scenes_left -= len(scenes)
            progress = progress.next_epoch()

    def _share(self, scenes: np.ndarray, epoch: int, fraction: float) -> Share:
        own_parts = split_evenly(scenes, self.ranks * self.accumulate)[self.rank :: self.ranks]
        weights = [len(part) / len(scenes) for part in own_parts]
        filler = [int(scenes[-1])]  # the smallest scene, for a part that got none
        return Share([part.tolist() or filler for part in own_parts], weights, epoch, fraction)

    def _group(self, scenes: np.ndarray, scenes_a_step: int, random: np.random.Generator) -> list[np.ndarray]:
        """Into steps of similar scenes, each sorted from its largest down, in a random order."""
        unsorted_steps = np.array_split(scenes, math.ceil(len(scenes) / scenes_a_step))  # no tiny last step
        steps = []
        for start in range(0, len(unsorted_steps), _POOL_STEPS):
            pooled_steps = unsorted_steps[start : start + _POOL_STEPS]
            pool = np.concatenate(pooled_steps)
            largest_first = pool[np.argsort(-self.sizes[pool], kind="stable")]
            steps += np.array_split(largest_first, len(pooled_steps))
        return [steps[i] for i in random.permutation(len(steps))]


def split_evenly(scenes: np.ndarray, count: int) -> list[np.ndarray]:
    """Split scenes, sorted by size, into parts of similar cost. Three parts take them in the order 0 1 2 2 1 0 0."""
    turn = np.arange(len(scenes)) % (2 * count)
    part = np.minimum(turn, 2 * count - 1 - turn)
    return [scenes[part == number] for number in range(count)]
