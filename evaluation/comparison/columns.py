"""Which metrics a table shows, and under which headings."""

from collections.abc import Sequence
from dataclasses import dataclass

from evaluation.comparison.result import Result
from evaluation.metrics.displacement import Av1Displacement
from evaluation.metrics.multi_agent import WorldErrors
from evaluation.metrics.road import DrivableAreaCompliance, OffRoad
from evaluation.waymo.metrics import CELL_KEYS
from utils.errors import UserError, nearest

_USUAL = {"minade_k", "minfde_k", "mr_k", "brier_fde_k", "world_minade", "world_minfde"}
_SHIPPED = {*Av1Displacement.names, *WorldErrors.names, *OffRoad.names, *DrivableAreaCompliance.names}


@dataclass(frozen=True)
class Column:
    key: str
    heading: str
    higher_is_better: bool


def shared_metrics(results: Sequence[Result]) -> list[str]:
    return [key for key in results[0].values if all(key in result.values for result in results)]


def usual_metrics(results: Sequence[Result]) -> list[str]:
    """As many as a page holds: those that papers give, the data set's official minADE, and the user's own."""
    official_ade = {key for result in results for key, name in result.official_names.items() if name == "minADE"}
    rare = _SHIPPED - _USUAL - official_ade
    if not CELL_KEYS.isdisjoint(results[0].values):  # papers on Waymo give its own means instead
        rare = _SHIPPED | CELL_KEYS
    of_variants = tuple(f"{variant}_" for variant in results[0].variants)
    return [key for key in shared_metrics(results) if key not in rare and not key.startswith(of_variants)]


def choose_columns(results: Sequence[Result], wanted: Sequence[str]) -> list[Column]:
    """Each of `wanted` is `key`, or `key=heading`."""
    columns: list[Column] = []
    for text in wanted:
        key, _, heading = text.partition("=")
        if lacking := next((result for result in results if key not in result.values), None):
            raise UserError(f"{lacking.folder} has no metric {key}. {nearest(key, lacking.values)}")
        if any(column.key == key for column in columns):
            raise UserError(f"--metrics names {key} twice.")
        higher_is_better = any(key in result.higher_is_better for result in results)
        columns.append(Column(key, heading or key, higher_is_better))
    if not columns:
        raise UserError(f"{results[0].folder} and the other results have no metric in common.")
    return columns
