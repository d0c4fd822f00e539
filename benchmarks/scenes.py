"""The scenes that the benchmarks run on."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from data.readers.argoverse import RawSplit, find_splits
from data.scene import Lanes, Scene
from data.store import Store
from data.store.writer import write_store
from data.synthetic import Synthetic, write_raw

_MOST_SCENES = 1024


@dataclass(frozen=True)
class Corpus:
    raw: RawSplit
    store: Store


def load_corpora(roots: list[Path], map_dir: Path | None, scratch: Path) -> dict[str, Corpus]:
    """The val split of each download, by data set; synthetic files if there are none."""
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
    """A scene of any size: one agent to four lane pieces, scattered at a constant density."""
    scene, random = Synthetic(1).read("1").without_map(), np.random.default_rng(0)
    agents, pieces = tokens // 5, tokens - tokens // 5
    places = (random.uniform(-4, 4, (tokens, 1, 2)) * np.sqrt(tokens)).astype(np.float32)
    tracks = scene.tracks.take(np.arange(agents).clip(max=1))
    chosen = np.arange(pieces) % len(scene.lanes.xy)
    xy = scene.lanes.xy[chosen] - scene.lanes.xy[chosen, :1] + places[agents:]
    lanes = Lanes(xy, scene.lanes.flags[chosen], scene.lanes.links[:0], pieces)
    return replace(scene, tracks=replace(tracks, xy=tracks.xy - tracks.xy[:, 19:20] + places[:agents]), lanes=lanes)
