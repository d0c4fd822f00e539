"""scene_totals.parquet: each scene's share of every headline metric, from which compare.py pairs two results."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from evaluation.scores import Totals
from evaluation.truth import Truth
from utils.errors import UserError
from utils.files import atomic

TOTALS_FILE = "scene_totals.parquet"
VERSION = 1
_VERSION_KEY = b"lanecast_version"
_SUM, _COUNT = "sum:", "count:"  # a metric's two columns start so


@dataclass(frozen=True)
class SceneTotals:
    scene_ids: np.ndarray  # [scenes] of str
    totals: Totals
    futures: np.ndarray | None  # [scenes]: each one's `future_checksum`, or None if they were not recorded

    def in_order_of_id(self) -> "SceneTotals":
        order = np.argsort(self.scene_ids)
        totals = {name: (sums[order], counts[order]) for name, (sums, counts) in self.totals.items()}
        return SceneTotals(self.scene_ids[order], totals, None if self.futures is None else self.futures[order])


def future_checksum(truth: Truth) -> int:
    """Of the focal agent's true future. It tells apart scenes that share an id, as those of Argoverse 1's splits do."""
    centimetres = np.rint(100 * truth.xy[0, truth.valid[0]])
    return zlib.crc32(centimetres.astype("<i8").tobytes())


def write_totals(path: Path, scene_ids: list[str], totals: Totals, futures: Mapping[str, int]) -> None:
    """`futures` has each scene's `future_checksum`. One that it lacks gets 0."""
    columns = {"scenario_id": scene_ids, "future_checksum": [futures.get(scene, 0) for scene in scene_ids]}
    table = pa.table(columns, metadata={_VERSION_KEY: str(VERSION)})
    for name, (sums, counts) in totals.items():
        table = table.append_column(_SUM + name, pa.array(sums))
        table = table.append_column(_COUNT + name, pa.array(counts))
    with atomic(path) as scratch:
        pq.write_table(table, scratch)


def read_totals(path: Path) -> SceneTotals:
    table = pq.read_table(path)
    version = int((table.schema.metadata or {})[_VERSION_KEY])
    if version > VERSION:
        raise UserError(f"{path} is of version {version}, and this Lanecast reads up to {VERSION}. Upgrade it.")
    names = [column.removeprefix(_SUM) for column in table.column_names if column.startswith(_SUM)]
    totals = {name: (table[_SUM + name].to_numpy(), table[_COUNT + name].to_numpy()) for name in names}
    return SceneTotals(table["scenario_id"].to_numpy(), totals, table["future_checksum"].to_numpy())
