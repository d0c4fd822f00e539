"""A split to tune on, made from the train split alone, so that val and test stay unseen until the end.

Whole blocks of a city are set aside. A random choice of scenes would put the same streets on both sides, and would
reward a model for learning them by heart.
"""

import zlib
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from data.readers.source import Reader, Source
from utils.errors import UserError
from utils.workers import map_in_order

BLOCK_M = 250.0
_TASK_SCENES = 64


@dataclass(frozen=True)
class _Part:
    """Some scenes of a source."""

    source: Source
    items: list[str]
    variant: str

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)


def set_aside(train: Source, share: float, workers: int) -> dict[str, Source]:
    """As `val`, the blocks that hold at least this share of the focal agents; as `train`, the rest."""
    items = train.items
    tasks = [items[start : start + _TASK_SCENES] for start in range(0, len(items), _TASK_SCENES)]
    with closing(map_in_order(partial(_blocks_of, train.reader()), tasks, min(workers, len(tasks)))) as results:
        blocks = [block for result in results for block in result]

    scenes_in = Counter(block for block in blocks if block is not None)
    chosen: set[str] = set()
    scenes = 0
    for block in sorted(scenes_in, key=lambda name: (zlib.crc32(name.encode()), name)):  # mixed, and always the same
        if scenes < share * len(items):
            chosen.add(block)
            scenes += scenes_in[block]
    if len(chosen) == len(scenes_in):
        raise UserError(
            f"--set_aside {share:g} leaves nothing to train on: the scenes lie in only {len(scenes_in)} blocks of "
            f"{BLOCK_M:g} m. Give a smaller share, or more scenes."
        )

    def part(is_set_aside: bool) -> Source:
        kept = [item for item, block in zip(items, blocks, strict=True) if (block in chosen) == is_set_aside]
        return cast(Source, _Part(train, kept, f"the train split, with {share:g} of it set aside as val"))

    return {"train": part(False), "val": part(True)}


def _blocks_of(reader: Reader, items: list[str]) -> list[str | None]:
    blocks: list[str | None] = []
    for item in items:
        try:
            scene = reader.read(item)
        except UserError:
            blocks.append(None)  # it stays in `train`, whose writer reports it
            continue
        column, row = scene.origin // BLOCK_M
        blocks.append(f"{scene.city} {column:.0f} {row:.0f}")
    return blocks
