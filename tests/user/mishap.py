"""Runs train.py, but the last rank meets the mishap in MISHAP as the step in MISHAP_STEP begins."""

import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import train
from train import Step

take_step = Step.__call__


def unlucky_step(self, rank_batch, batches, number):
    first_try = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    if first_try and number == int(os.environ["MISHAP_STEP"]) and self.ranks.rank == self.ranks.size - 1:
        mishap = os.environ["MISHAP"]
        if mishap == "error":
            raise RuntimeError("this rank is cursed")
        if mishap == "SIGTERM" and self.ranks.size > 1:  # as a scheduler does: to the launcher, which passes it on
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(1)
        else:  # to the trainer and each of its data workers
            os.killpg(0, getattr(signal, mishap))
    return take_step(self, rank_batch, batches, number)


if __name__ == "__main__":
    Step.__call__ = unlucky_step
    train.run_script(train.main)
