"""Runs train.py on one of two nodes. Each failure in FAILURES happens once, and leaves a file in the folder MARKS.

The other rank stays busy until its own launcher stops it, so the two launchers count their restarts differently.
"""

import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))


import train
from evaluation.scores import ScoreAccumulator
from train import Step

# What the ranks are doing, at which step, and the rank that fails.
FAILURES = [("training", 4, 1), ("training", 10, 0), ("validating", 14, 0), ("validating", 21, 1)]
take_step, score_batch, run_epochs = Step.__call__, ScoreAccumulator.score, train.Trainer.train
running = {}


def meet_failure(doing):
    trainer, stop = running["trainer"], running["stop"]
    for planned, step, failing_rank in FAILURES:
        waiting, failed = (Path(os.environ["MARKS"], f"{name}-{planned}-{step}") for name in ("waiting", "failed"))
        if (planned, step) != (doing, trainer.run.progress.step) or failed.exists():
            continue
        if trainer.ranks.rank == failing_rank:
            wait_for(waiting.exists)
            failed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        waiting.touch()
        wait_for(stop.here)


def wait_for(condition):
    while not condition():
        time.sleep(0.01)


def watched_epochs(self, stop):
    running.update(trainer=self, stop=stop)
    return run_epochs(self, stop)


def unlucky_step(self, *arguments):
    meet_failure("training")
    return take_step(self, *arguments)


def unlucky_scoring(self, *arguments):
    meet_failure("validating")
    return score_batch(self, *arguments)


if __name__ == "__main__":
    train.Trainer.train, Step.__call__, ScoreAccumulator.score = watched_epochs, unlucky_step, unlucky_scoring
    train.run_script(train.main)
