"""What training reports as it goes, and its watch for steps that had to be skipped."""

import math
import time
from collections.abc import Iterator
from typing import TypeVar

import torch

from training.logger import Logger
from training.step import Outcome
from utils.distributed import World
from utils.errors import UserError, some
from utils.runtime import peak_memory_mb
from utils.tensors import build_log_buffer

LOG_STEPS = 20
T = TypeVar("T")


class Monitor:
    """Outcomes wait here, unread, until `flush`: only then does the host wait for the device."""

    def __init__(self, logger: Logger, world: World, patience: int) -> None:
        self.logger, self.world, self.patience = logger, world, patience
        self.skipped_in_a_row = 0
        self._pending: list[Outcome] = []
        self.start_epoch()

    @property
    def loss(self) -> float:
        """The mean over this epoch's flushed steps."""
        return self._loss_sum / self._loss_steps if self._loss_steps else math.nan

    def start_epoch(self) -> None:
        self._loss_sum, self._loss_steps = 0.0, 0
        self._restart_clock()

    def _restart_clock(self) -> None:
        self._started, self._waited_s = time.perf_counter(), 0.0

    def wait_for(self, batches: Iterator[T]) -> T:
        asked = time.perf_counter()
        item = next(batches)
        self._waited_s += time.perf_counter() - asked
        return item

    def add(self, outcome: Outcome, step: int, learning_rate: float) -> None:
        self._pending.append(outcome)
        if len(self._pending) >= LOG_STEPS:
            self.flush(step, learning_rate)

    def flush(self, step: int, learning_rate: float) -> None:
        """All ranks call this together."""
        outcomes, self._pending = self._pending, []
        if not outcomes:
            return
        norms = torch.stack([outcome.grad_norm for outcome in outcomes]).tolist()
        taken = []
        for number, (outcome, norm) in enumerate(zip(outcomes, norms, strict=True), step - len(outcomes) + 1):
            if math.isfinite(norm):
                self.skipped_in_a_row = 0
                taken.append(outcome.losses | {"grad_norm": outcome.grad_norm})
            else:
                self._report_skip(outcome, number)

        elapsed_s = time.perf_counter() - self._started
        row = build_log_buffer()
        for name in dict.fromkeys(name for values in taken for name in values):
            row[name] = torch.stack([values[name] for values in taken if name in values]).mean()
        cuda = self.world.device.type == "cuda"
        row["peak_memory_mb"] = torch.cuda.max_memory_allocated() / 2**20 if cuda else peak_memory_mb()
        scenes = sum(len(micro_batch) for outcome in outcomes for micro_batch in outcome.scenes)
        row["scenes_per_s"] = self.world.size * scenes / elapsed_s
        row["data_wait_share"] = self._waited_s / elapsed_s
        rows = self.world.gather(dict(row))
        means = {name: sum(other.get(name, 0) for other in rows) / len(rows) for name in row}
        self._loss_sum += means.get("loss", 0) * len(taken)
        self._loss_steps += len(taken)
        self.logger.scalars("train", means | {"lr": learning_rate}, step)
        self._restart_clock()

    def _report_skip(self, outcome: Outcome, number: int) -> None:
        own = list(zip(outcome.scenes, outcome.finite.tolist(), strict=True))
        micro_batches = [micro_batch for rank in self.world.gather(own) for micro_batch in rank]
        guilty = [name for names, finite in micro_batches if not finite for name in names]
        scenes = some(guilty or [name for names, _ in micro_batches for name in names], 64)
        self.logger.print(
            f"step {number} skipped: the {'loss' if guilty else 'gradient'} is not finite in scenes {scenes}"
        )
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row >= self.patience:
            self.give_up()

    def give_up(self) -> None:
        raise UserError(
            f"the loss or gradient was not finite for {self.skipped_in_a_row} steps in a row; none of them changed the "
            "weights. Check the scenes named above, lower opt.init_lr, or use --precision fp32."
        )
