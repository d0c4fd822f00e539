"""Two things timed turn and turn about, so that a change in the machine's speed touches both."""

import platform
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

_LEAST_S = 0.2


def seconds(work: Callable[[], object]) -> float:
    """The mean of as many calls as fill a fifth of a second."""
    started, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - started < _LEAST_S:
        work()
        calls += 1
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    return (time.perf_counter() - started) / calls


def name_hardware(device: torch.device) -> str:
    """Ratios depend on it."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    facts = Path("/proc/cpuinfo")  # which only Linux has
    names = re.findall(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else []
    return f"one thread of {names[0] if names else platform.machine()}"


def spread(values: np.ndarray, digits: int = 2) -> str:
    """The median [lowest, highest] of the repeats."""
    return f"{np.median(values):.{digits}f} [{values.min():.{digits}f}, {values.max():.{digits}f}]"


def show(name: str, figure: str, detail: str = "") -> None:
    print(f"{name:<54}{figure:<36}{detail}", flush=True)


@dataclass(frozen=True)
class Timer:
    repeats: int

    def compare(
        self,
        name: str,
        reference: Callable[[], object],
        ours: Mapping[str, Callable[[], object]],
        scenes: int,
        cost: bool = False,
    ) -> None:
        """Show each of `ours` as a speed-up over `reference`, or with `cost` as a multiple of its time."""
        works = [reference, *ours.values()]
        for work in works:
            work()
        theirs, *times = np.array([[seconds(work) for work in works] for _ in range(self.repeats)]).T * 1e3 / scenes
        for label, own in zip(ours, times, strict=True):
            ratio = own / theirs if cost else theirs / own
            figure = f"{spread(ratio)} x {'the time' if cost else 'faster'}"
            show(f"{name} {label}", figure, f"{np.median(own):.2f} against {np.median(theirs):.2f} ms a scene")
