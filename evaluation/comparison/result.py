"""One folder that eval.py wrote, read back."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from evaluation.report import VERSION, flat_metrics
from evaluation.scene_totals import TOTALS_FILE, SceneTotals, read_totals
from utils.errors import UserError

_FIRST_RELEASES_K = 6  # its reports name no K
_WAY_OUT = "eval.py --predictions scores the folder's predictions.parquet again."
_ID_COLUMNS = {"scenario_id": str, "track_id": str}


@dataclass(frozen=True)
class Result:
    folder: Path
    k: int
    miss_m: float | None  # None if it was not recorded
    values: dict[str, float]  # by the keys of metrics.json
    higher_is_better: list[str]
    variants: list[str]  # what was scored beside the forecasts, such as "attack". Its keys start with that word
    official_names: dict[str, str]
    ensemble: int  # how many members it has; 1 for a single model
    scenes: SceneTotals  # in the order of their ids
    interactive: bool = False  # whether each scene's pair was judged together


def read_result(folder: Path) -> Result:
    path = folder / "report.json"
    if not path.is_file():
        cause = "holds no report.json" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {cause}. Name the --output_dir of an eval.py that scored Lanecast's own scenes.")
    with _reading(path):
        report = json.loads(path.read_bytes())
        if report["version"] > VERSION:
            raise UserError(f"{path} is of version {report['version']}, and this Lanecast reads {VERSION}. Upgrade it.")
        values = {name: float(value) for name, value in flat_metrics(report).items()}
        return Result(
            folder=folder,
            k=report.get("k", _FIRST_RELEASES_K),
            miss_m=report.get("miss_m"),
            values=values,
            higher_is_better=report.get("higher_is_better", []),
            variants=list(report["compared"]),
            official_names=report.get("official_names", {}),
            ensemble=report.get("ensemble", 1),
            scenes=_read_scenes(folder, report, values).in_order_of_id(),
            interactive=report.get("data_set", {}).get("interactive", False),
        )


def _read_scenes(folder: Path, report: dict[str, Any], values: dict[str, float]) -> SceneTotals:
    has_totals = (folder / TOTALS_FILE).exists()
    path = folder / (TOTALS_FILE if has_totals else "scenes.csv")
    with _reading(path):
        scenes = read_totals(path) if has_totals else _totals_of_focal_agents(path)
    if len(scenes.scene_ids) != report["scenes"]:
        raise UserError(f"{path} has {len(scenes.scene_ids)} scenes, but report.json is about {report['scenes']}.")
    agreeing = {
        name: (sums, counts)
        for name, (sums, counts) in scenes.totals.items()
        if name in values and counts.any() and np.isclose(sums.sum() / counts.sum(), values[name])
    }
    if has_totals and len(agreeing) < len(scenes.totals):
        raise UserError(f"{path} does not add up to the report.json beside it. {_WAY_OUT}")
    return SceneTotals(scenes.scene_ids, agreeing, scenes.futures)


def _totals_of_focal_agents(path: Path) -> SceneTotals:
    """The first release wrote no totals. Its single-agent metrics were the means of the focal agents' rows."""
    rows = pd.read_csv(path, converters=_ID_COLUMNS)
    rows["scenario_id"] = rows["scenario_id"].str.removeprefix("'")  # which kept it as text for a spreadsheet
    scene_ids = rows["scenario_id"].unique()
    focal = rows[rows["role"] == "focal"].set_index("scenario_id").select_dtypes("number").reindex(scene_ids)
    totals = {name: (column.fillna(0).to_numpy(), column.notna().to_numpy(int)) for name, column in focal.items()}
    return SceneTotals(np.array(scene_ids, object), totals, futures=None)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{path} is not as eval.py wrote it: it lacks {error}. {_WAY_OUT}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not as eval.py wrote it ({error}). {_WAY_OUT}") from error
