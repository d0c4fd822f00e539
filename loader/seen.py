"""Whether a model has trained on the scenes that it is scored on.

A checkpoint keeps 64-bit keys of its training data, under `trained_on`. They stand for the data themselves, so the same
scene is known in any folder, and the same stretch of a recording under any name and at any stride.
"""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from data.scene import Scene, is_window
from data.spec import WAYMO
from data.store import MANIFEST, Store
from data.store.writer import read_json
from data.vocabulary import FOLD
from utils.checkpoint import Checkpoint

_MOST_KEYS = 2**18  # 2 MB. Of more, the lowest are kept, which is a fair sample
_CELL_M = 0.00731  # positions are rounded to this. Few files have numbers that lie on the edge of such a cell
_RUN_STEPS = 4  # in one key of a window. At fewer, two recordings of one street could agree by chance
_X, _Y, _MIX = (np.uint64(odd) for odd in (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93))


def fingerprint(dataset: Any) -> str:
    return f"{len(dataset)} scenes {getattr(getattr(dataset, 'store', None), 'fingerprint', '')}".strip()


def trained_on(checkpoint: Checkpoint | None, features_dir: str, datasets: Iterable[Any] = ()) -> np.ndarray:
    """Return the keys of all that a checkpoint has trained on, and of the data sets that it will train on next."""
    stores = [dataset.store for dataset in datasets if isinstance(getattr(dataset, "store", None), Store)]
    kept = np.asarray((checkpoint or {}).get("trained_on", ()), np.int64)
    if checkpoint and not len(kept):
        stores += _stores_named_by(checkpoint, Path(features_dir))
    return np.unique(np.concatenate([kept, *(_keys(store)[0] for store in stores)]))[:_MOST_KEYS]


def count_seen(keys: np.ndarray, dataset: Any) -> int:
    """Count the scenes of a data set's store that hold any data with these keys."""
    if not len(keys) or not isinstance(getattr(dataset, "store", None), Store):
        return 0
    own_keys, scene = _keys(dataset.store)
    return len(np.unique(scene[np.isin(own_keys, keys)]))


def _stores_named_by(checkpoint: Checkpoint, features_dir: Path) -> list[Store]:
    """Find an older checkpoint's training data, of which it has only the fingerprints, here or in another fold."""
    wanted = {str(checkpoint.get("data", {}).get(split)).rpartition(" ")[2] for split in ("train", "val")}
    nearby = [
        path for split in ("train", "val") for path in features_dir.resolve().parent.glob(f"*/{split}/{MANIFEST}")
    ]
    return [Store(path.parent) for path in nearby if read_json(path).get("fingerprint") in wanted]


def _keys(store: Store) -> tuple[np.ndarray, np.ndarray]:
    """Return a store's keys, and the scene of each. A scene has one key, and a window one for each of its steps."""
    store = store.view(whole_map=False)
    first = store[0]
    if not is_window(first.id, first.city):
        ids = [name.encode() for name in store.column("id")]
        is_known_by_id = store.data_ver == WAYMO.name  # whose two challenges store one scenario differently
        content = [zlib.crc32(name[::-1]) for name in ids] if is_known_by_id else store.column("checksum")
        return np.array(list(map(zlib.crc32, ids)), np.int64) << 32 | content, np.arange(len(store))
    is_named = store.variant.startswith(FOLD)  # the benchmark's recordings always have the same names
    parts = (store.read(range(len(store))[start : start + 64]) for start in range(0, len(store), 64))
    keys = [_window_keys(scene, zlib.crc32(scene.city.encode()) if is_named else 0) for part in parts for scene in part]
    return np.concatenate(keys).view(np.int64), np.arange(len(store)).repeat([len(part) for part in keys])


def _window_keys(scene: Scene, salt: int) -> np.ndarray:
    """Hash where everyone is, over each run of a few steps throughout which something moves."""
    cells = np.rint((scene.tracks.xy + scene.origin) / _CELL_M).astype(np.int64).view(np.uint64)  # [agents, steps, 2]
    mixed = cells[..., 0] * _X + cells[..., 1] * _Y + np.uint64(salt)
    by_step = ((mixed ^ mixed >> np.uint64(32)) * _MIX * scene.tracks.valid).sum(0)  # a sum ignores the agents' order
    runs = np.lib.stride_tricks.sliding_window_view(by_step, min(_RUN_STEPS, len(by_step)))  # [runs, steps]
    return runs[runs.all(1) & np.diff(runs).all(1)].sum(1)
