"""Scores with their intervals: as a table, and as files."""

import csv
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from data.vocabulary import Kind, Role
from evaluation.intervals import bootstrap_groups, differences, estimates
from evaluation.official import OFFICIAL_NAMES
from evaluation.scores import Scores
from evaluation.truth import MANOEUVRES
from utils.files import atomic, write_json
from utils.moved import moved_names

__getattr__ = moved_names(__name__)
VERSION = 1
_GROUP_METRICS = ["minade_k", "minfde_k", "mr_k", "brier_fde_k", "off_road"]
_GROUPS = {"kind": [kind.name.lower() for kind in Kind], "manoeuvre": MANOEUVRES}
_WORST_SCENES = 10


def build_report(scores: Scores, others: Mapping[str, Scores], facts: dict[str, Any]) -> dict[str, Any]:
    """`others` are scores on the same scenes. Each difference is ours minus theirs, paired by scene."""
    report: dict[str, Any] = {
        "version": VERSION,
        "scenes": len(scores.scene_ids),
        "agents": scores.agent_count,
        "k": scores.rules.k,
        "miss_m": scores.rules.miss_m,
        "metrics": estimates(scores),
    }
    official = OFFICIAL_NAMES.get(scores.data_ver, {})
    report["official_names"] = {ours: theirs for ours, theirs in official.items() if ours in report["metrics"]}
    for column, labels in _GROUPS.items():
        groups = {label: scores.totals(scores.column(column) == i, _GROUP_METRICS) for i, label in enumerate(labels)}
        report[f"by_{column}"] = bootstrap_groups({label: totals for label, totals in groups.items() if totals})
    report["compared"] = {
        label: {"metrics": estimates(other), "difference": differences(scores, other)}
        for label, other in others.items()
    }
    return report | {"worst": scores.worst(_WORST_SCENES), "unlabelled": scores.unlabelled} | facts


def format_report(report: dict[str, Any]) -> str:
    def cell(estimate: dict[str, float] | None) -> str:
        return "{mean:.3f} [{low:.3f}, {high:.3f}]".format(**estimate) if estimate else ""

    columns = {"mean [95% interval]": report["metrics"]}
    for label, other in report["compared"].items():
        columns |= {label: other["metrics"], f"this minus {label}": other["difference"]}
    rows = [[name, *(cell(column.get(name)) for column in columns.values())] for name in _by_cell(report["metrics"])]
    rows += [[name, f"{value:.3f}", *[""] * (len(columns) - 1)] for name, value in report.get("evaluator", {}).items()]
    header = [f"{report['scenes']} scenes", *columns]
    if official := report.get("official_names"):
        header.append("the official scorer's")
        rows = [[*row, official.get(row[0], "")] for row in rows]
    parts = [table([header, *rows])]
    if "k" in report:
        parts[0] = f"{report['agents']} agents, each scored on its {report['k']} most probable modes\n{parts[0]}"
    if "ensemble" in report:
        parts[0] = f"an ensemble of {report['ensemble']}\n{parts[0]}"
    for column in _GROUPS:
        groups = report[f"by_{column}"]
        names = [name for name in _GROUP_METRICS if any(name in group for group in groups.values())]
        rows = []
        for label, group in groups.items():
            agents = max(estimate["count"] for estimate in group.values())
            rows.append([label, str(agents), *(cell(group.get(name)) for name in names)])
        parts.append(table([[f"by {column}", "agents", *names], *rows]))
    parts.append(
        table([["worst scenes", "final error"], *([name, f"{m:.2f} m"] for name, m in report["worst"].items())])
    )
    return "\n\n".join(parts)


def _by_cell(names: Collection[str]) -> list[str]:
    """The bare names first. Then those such as `vehicle_3s/min_ade`, with each cell's together."""
    cells = ["", *(name.rpartition("/")[0] for name in names)]
    return sorted(names, key=lambda name: cells.index(name.rpartition("/")[0]))


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def flat_metrics(report: dict[str, Any]) -> dict[str, float]:
    """Every metric's value, by its key in metrics.json."""
    flat = {name: estimate["mean"] for name, estimate in report["metrics"].items()}
    for label, other in report["compared"].items():
        flat |= {variant_key(label, name): estimate["mean"] for name, estimate in other["metrics"].items()}
    return flat | report.get("evaluator", {})


def variant_key(label: str, name: str) -> str:
    """The key of a metric of what is scored beside the forecasts, such as `attack_minfde_k`."""
    return f"{label}_{name}"


def write_report(folder: Path, report: dict[str, Any], scores: Scores) -> None:
    counts = {name: report[name] for name in ("scenes", "agents", "k") if name in report}
    write_json(folder / "metrics.json", flat_metrics(report) | counts)
    write_json(folder / "report.json", report)
    names = scores.names
    facts = np.column_stack([scores.column(name) for name in ("scene", "kind", "role", "manoeuvre")]).astype(int)
    values = np.reshape([scores.column(name) for name in names], (len(names), len(facts))).T
    with atomic(folder / "scenes.csv") as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["scenario_id", "track_id", "kind", "role", "manoeuvre", *names])
        for track, fact, row in zip(scores.track_ids, facts, values, strict=True):
            scene, kind, role, move = fact.tolist()
            labels = [_GROUPS["kind"][kind], Role(role).name.lower(), MANOEUVRES[move]]
            numbers = ["" if math.isnan(value) else value for value in row.tolist()]
            writer.writerow([as_text(scores.scene_ids[scene]), as_text(track), *labels, *numbers])


def as_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "'")) else cell
