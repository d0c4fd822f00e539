"""The benchmarks' scenes, and a timer that runs its contestants in turns, so that a busy machine slows all alike."""

import itertools
import platform
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from data.readers.argoverse import RawSplit, find_splits
from data.scene import Lanes, Scene
from data.store import Store
from data.store.writer import write_store
from data.synthetic import Synthetic, write_raw

_LEAST_S = 0.2


def seconds(work: Callable[[], object]) -> float:
    """Return the seconds that a call takes, as the mean of as many calls as fill a fifth of a second."""
    started, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - started < _LEAST_S:
        work()
        calls += 1
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    return (time.perf_counter() - started) / calls


def name_hardware(device: torch.device) -> str:
    """Name the processor or the GPU, on which the ratios depend."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    facts = Path("/proc/cpuinfo")  # which only Linux has
    names = re.findall(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else []
    return f"one thread of {names[0] if names else platform.machine()}"


def spread(values: np.ndarray, digits: int = 2) -> str:
    """Format repeated measurements as "median [lowest, highest]"."""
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


# --- The scenes ---


_MOST_SCENES = 1024


@dataclass(frozen=True)
class Corpus:
    """A split's raw files, and the store that was made from them."""

    raw: RawSplit
    store: Store


def load_corpora(roots: list[Path], map_dir: Path | None, scratch: Path) -> dict[str, Corpus]:
    """Preprocess the val split of each download, or synthetic files if there are none."""
    if not roots:
        for data_ver in ("av1", "av2"):
            write_raw(scratch / data_ver, [Synthetic(64, "val", data_ver)])
        roots = [scratch]
    corpora: dict[str, Corpus] = {}
    inner = [[folder / name for name in ("av1", "av2") if (folder / name).is_dir()] or [folder] for folder in roots]
    for root in itertools.chain(*inner):
        raw = find_splits(root, "val", map_dir)["val"]
        raw, folder = replace(raw, items=raw.items[:_MOST_SCENES]), scratch / f"features{len(corpora)}" / "val"
        write_store(raw, folder, skip_bad=True)
        corpora[raw.data_ver] = Corpus(raw, Store(folder))
    return corpora


def crowded(tokens: int) -> Scene:
    """Make up a scene of `tokens` agents and lane pieces, one to four, scattered at a constant density."""
    scene, random = Synthetic(1).read("1").without_map(), np.random.default_rng(0)
    agents, pieces = tokens // 5, tokens - tokens // 5
    places = (random.uniform(-4, 4, (tokens, 1, 2)) * np.sqrt(tokens)).astype(np.float32)
    tracks = scene.tracks.take(np.arange(agents).clip(max=1))
    chosen = np.arange(pieces) % len(scene.lanes.xy)
    xy = scene.lanes.xy[chosen] - scene.lanes.xy[chosen, :1] + places[agents:]
    lanes = Lanes(xy, scene.lanes.flags[chosen], scene.lanes.links[:0], pieces)
    return replace(scene, tracks=replace(tracks, xy=tracks.xy - tracks.xy[:, 19:20] + places[:agents]), lanes=lanes)
