"""Scores with their intervals, as a printed table and as files: report.json, metrics.json and the scenes' own rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from data.spec import AV1, AV2, NUSCENES
from data.vocabulary import Kind, Role
from evaluation.intervals import Groups, bootstrap_each, differences, estimates
from evaluation.scores import Scores, Totals
from evaluation.truth import CIRCUMSTANCES, MANOEUVRES
from utils.errors import UserError
from utils.files import atomic, write_json

_NUSCENES_NAMES = {"minade": "MinADEK", "minfde": "MinFDEK", "mr": "MissRateTopK_2"}
OFFICIAL_NAMES = {
    AV1.name: {
        "minade_k": "minADE",
        "minfde_k": "minFDE",
        "mr_k": "MR",
        "brier_ade_k": "brier-minADE",
        "brier_fde_k": "brier-minFDE",
        "p_ade_k": "p-minADE",
        "p_fde_k": "p-minFDE",
        "p_mr_k": "p-MR",
        "dac_k": "DAC",
    },
    NUSCENES.name: {"off_road": "OffRoadRate"}
    | {f"{ours}_{k}": f"{theirs}, k = {k}" for k in NUSCENES.ranks for ours, theirs in _NUSCENES_NAMES.items()},
    AV2.name: {
        "lowest_ade_k": "minADE",
        "minfde_k": "minFDE",
        "mr_k": "MR",
        "brier_ade_k": "brier-minADE",
        "brier_fde_k": "brier-minFDE",
    },
}


VERSION = 1
SEEN_MARK = "(seen in training)"
_BREAK_DOWN_METRICS = ["minade_k", "minfde_k", "mr_k", "brier_fde_k", "off_road"]
_BREAK_DOWNS = {"kind": [kind.name.lower() for kind in Kind], "manoeuvre": MANOEUVRES}
_BY_QUARTILE = {"speed": "speed_m_s", "crowding": "neighbours", "cv_error": "cv_error_m"}
_WORST_SCENES = 10
_ROWS_AT_ONCE = 2048  # that are written to a file, which bounds the memory


def build_report(
    scores: Scores, others: Mapping[str, Scores], facts: dict[str, Any], groups: Groups = None
) -> dict[str, Any]:
    """Assemble report.json. `others` are scores on the same scenes, and each gets its paired difference."""
    report: dict[str, Any] = {
        "version": VERSION,
        "scenes": len(scores.scene_ids),
        "agents": int(scores.agents_by_scene.sum()),
        "k": scores.rules.k,
        "miss_m": scores.rules.miss_m,
        "metrics": estimates(scores, groups),
    }
    if groups is not None:
        report["groups"] = int(groups.max()) + 1
    official = OFFICIAL_NAMES.get(scores.data_ver, {})
    report["official_names"] = {ours: theirs for ours, theirs in official.items() if ours in report["metrics"]}
    for column, chosen in _break_downs(scores).items():
        parts = {label: scores.totals(agents, _BREAK_DOWN_METRICS) for label, agents in chosen.items()}
        report[f"by_{column}"] = bootstrap_each({label: totals for label, totals in parts.items() if totals}, groups)
        del parts  # before the next are made
    report["compared"] = {
        label: {"metrics": estimates(other, groups), "difference": differences(scores, other, groups)}
        for label, other in others.items()
    }
    return report | {"worst": scores.worst(_WORST_SCENES), "unlabelled": scores.unlabelled} | facts


def _break_downs(scores: Scores) -> dict[str, dict[str, np.ndarray]]:
    """Return the agents of each row, [agents], of each break-down. A number is cut at its quartiles."""
    found = {
        column: {label: scores.column(column) == number for number, label in enumerate(labels)}
        for column, labels in _BREAK_DOWNS.items()
    }
    for title, column in _BY_QUARTILE.items():
        values = scores.column(column).round(2)
        if np.isfinite(values).any():
            quarter = np.searchsorted(np.nanquantile(values, [0.25, 0.5, 0.75]), values)
            parts = [quarter == number for number in np.unique(quarter)]
            found[title] = {"{:g} to {:g}".format(*np.quantile(values[part], [0, 1])): part for part in parts}
    return found


def spread_of(draws: Sequence[Scores]) -> dict[str, Any]:
    """Return each metric's mean and sample standard deviation over a sampler's draws."""
    values = [draw.values() for draw in draws]
    columns = {name: np.array([one[name] for one in values]) for name in values[0]}
    spread = {name: {"mean": float(one.mean()), "std": float(one.std(ddof=1))} for name, one in columns.items()}
    return {"count": len(draws), "metrics": spread}


def format_report(report: dict[str, Any]) -> str:
    def cell(estimate: dict[str, float] | None) -> str:
        return "{mean:.3f} [{low:.3f}, {high:.3f}]".format(**estimate) if estimate else ""

    columns = {"mean [95% interval]": report["metrics"]}
    for label, other in report["compared"].items():
        columns |= {label: other["metrics"], f"this minus {label}": other["difference"]}
    rows = [[name, *(cell(column.get(name)) for column in columns.values())] for name in _by_cell(report["metrics"])]
    rows += [[name, f"{value:.3f}", *[""] * (len(columns) - 1)] for name, value in report.get("evaluator", {}).items()]
    mark = f" {SEEN_MARK}" if report.get("seen") else ""
    header = [f"{report['scenes']} scenes{mark}", *columns]
    if draws := report.get("draws"):
        header.append(f"over {draws['count']} draws")
        spread = {name: "{mean:.3f} +- {std:.3f}".format(**one) for name, one in draws["metrics"].items()}
        rows = [[*row, spread.get(row[0], "")] for row in rows]
    if official := report.get("official_names"):
        header.append("the official scorer's")
        rows = [[*row, official.get(row[0], "")] for row in rows]
    parts = [table([header, *rows])]
    parts[0] = f"{report['agents']} agents, each scored on its {report['k']} most probable modes\n{parts[0]}"
    if "groups" in report:
        parts[0] += f"\nThe scenes overlap, so the intervals are over {report['groups']} recordings or stretches."
    if "ensemble" in report:
        parts[0] = f"an ensemble of {report['ensemble']}\n{parts[0]}"
    for column in [column for column in (*_BREAK_DOWNS, *_BY_QUARTILE) if f"by_{column}" in report]:
        groups = report[f"by_{column}"]
        names = [name for name in _BREAK_DOWN_METRICS if any(name in group for group in groups.values())]
        rows = []
        for label, group in groups.items():
            agents = max(estimate["count"] for estimate in group.values())
            rows.append([label, str(agents), *(cell(group.get(name)) for name in names)])
        parts.append(table([[f"by {_BY_QUARTILE.get(column, column)}{mark}", "agents", *names], *rows]))
    parts.append(
        table([["worst scenes", "final error"], *([name, f"{m:.2f} m"] for name, m in report["worst"].items())])
    )
    return "\n\n".join(parts)


def _by_cell(names: Collection[str]) -> list[str]:
    """Sort the keys: the bare names first, then those such as `vehicle_3s/min_ade`, with each cell's together."""
    cells = ["", *(name.rpartition("/")[0] for name in names)]
    return sorted(names, key=lambda name: cells.index(name.rpartition("/")[0]))


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def flat_metrics(report: dict[str, Any]) -> dict[str, float]:
    """Return every metric's value, by its key in metrics.json."""
    flat = {name: estimate["mean"] for name, estimate in report["metrics"].items()}
    for label, other in report["compared"].items():
        flat |= {variant_key(label, name): estimate["mean"] for name, estimate in other["metrics"].items()}
    return flat | report.get("evaluator", {})


def variant_key(label: str, name: str) -> str:
    """Return the key of a variant's metric, such as `attack_minfde_k`."""
    return f"{label}_{name}"


def write_report(folder: Path, report: dict[str, Any], scores: Scores) -> None:
    """Write metrics.json, report.json and scenes.csv."""
    counts = {name: report[name] for name in ("scenes", "agents", "k", "seen") if name in report}
    write_json(folder / "metrics.json", flat_metrics(report) | counts)
    write_json(folder / "report.json", report)
    with atomic(folder / "scenes.csv") as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        for number, rows in enumerate(agent_rows(scores)):
            rows[ID_COLUMNS] = rows[ID_COLUMNS].map(as_text)
            rows.to_csv(file, header=not number, index=False, lineterminator="\r\n")


ID_COLUMNS = ["scenario_id", "track_id"]


def agent_rows(scores: Scores) -> Iterator[pd.DataFrame]:
    """Yield the table of scenes.csv, with one row a scored agent, a part at a time."""
    labels = {"scene": scores.scene_ids, "kind": _BREAK_DOWNS["kind"], "role": [role.name.lower() for role in Role]}
    numbers = [*scores.names, *(name for name in CIRCUMSTANCES if np.isfinite(scores.column(name)).any())]
    for start in range(0, max(1, len(scores.track_ids)), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        facts = {
            name: [own[number] for number in scores.column(name, rows).astype(int)]
            for name, own in (labels | {"manoeuvre": MANOEUVRES}).items()
        }
        ids = dict(zip(ID_COLUMNS, (facts.pop("scene"), scores.track_ids[rows]), strict=True))
        yield pd.DataFrame(ids | facts | {name: scores.column(name, rows) for name in numbers})


def read_agent_rows(path: Path) -> pd.DataFrame:
    """Read scenes.csv, without the apostrophes that kept its ids as text."""
    return pd.read_csv(path, converters=dict.fromkeys(ID_COLUMNS, lambda cell: cell.removeprefix("'")))


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "'")) else cell


# --- scene_totals.parquet: each scene's share of every headline metric, by which compare.py pairs results ---


TOTALS_FILE = "scene_totals.parquet"
TOTALS_VERSION = 1
_VERSION_KEY = b"lanecast_version"
_SUM, _COUNT = "sum:", "count:"  # a metric's two columns start so


@dataclass(frozen=True)
class SceneTotals:
    scene_ids: np.ndarray  # [scenes] of str
    totals: Totals
    futures: np.ndarray | None  # [scenes]: each one's `future_checksum`, or None if they were not recorded
    groups: Groups = None  # None also if they were not recorded

    def in_order_of_id(self) -> "SceneTotals":
        order = np.argsort(self.scene_ids)
        totals = {name: (sums[order], counts[order]) for name, (sums, counts) in self.totals.items()}
        futures, groups = (None if values is None else values[order] for values in (self.futures, self.groups))
        return SceneTotals(self.scene_ids[order], totals, futures, groups)


def write_totals(path: Path, scene_ids: list[str], totals: Totals, futures: Sequence[int], groups: Groups) -> None:
    """Write each scene's sums and counts. `futures` has each scene's `future_checksum`."""
    columns = {"scenario_id": scene_ids, "future_checksum": np.array(futures, np.int64)}
    grouping = {} if groups is None else {"group": groups}
    table = pa.table(columns | grouping, metadata={_VERSION_KEY: str(TOTALS_VERSION)})
    for name, (sums, counts) in totals.items():
        table = table.append_column(_SUM + name, pa.array(sums))
        table = table.append_column(_COUNT + name, pa.array(counts))
    with atomic(path) as scratch:
        pq.write_table(table, scratch, _ROWS_AT_ONCE)


def read_totals(path: Path) -> SceneTotals:
    table = pq.read_table(path)
    version = int((table.schema.metadata or {})[_VERSION_KEY])
    if version > TOTALS_VERSION:
        raise UserError(f"{path} is of version {version}, and this Lanecast reads up to {TOTALS_VERSION}. Upgrade it.")
    names = [column.removeprefix(_SUM) for column in table.column_names if column.startswith(_SUM)]
    totals = {name: (table[_SUM + name].to_numpy(), table[_COUNT + name].to_numpy()) for name in names}
    groups = table["group"].to_numpy() if "group" in table.column_names else None
    return SceneTotals(table["scenario_id"].to_numpy(), totals, table["future_checksum"].to_numpy(), groups)
