"""Scores with their intervals: as a table, and as files."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from data.vocabulary import Kind, Role
from evaluation.scores import Scores, Totals
from evaluation.truth import MANOEUVRES
from utils.files import atomic, write_json

VERSION = 1
RESAMPLES = 1000
_GROUP_METRICS = ["minade_k", "minfde_k", "mr_k", "brier_fde_k", "off_road"]
_GROUPS = {"kind": [kind.name.lower() for kind in Kind], "manoeuvre": MANOEUVRES}
Estimates = dict[str, dict[str, float]]


def bootstrap(totals: Totals) -> Estimates:
    """Means with 95% intervals. Whole scenes are drawn, since the agents of one are not independent."""
    if not totals:
        return {}
    sums, counts = (np.array(part, np.float64) for part in zip(*totals.values(), strict=True))
    scenes, random = sums.shape[1], np.random.default_rng(0)
    means = np.empty((RESAMPLES, len(totals)))
    with np.errstate(invalid="ignore"):  # a draw may miss a rare group
        for draw in means:
            times = np.bincount(random.integers(scenes, size=scenes), minlength=scenes).astype(np.float64)
            draw[:] = sums @ times / (counts @ times)
    columns = sums.sum(1) / counts.sum(1), *np.nanpercentile(means, [2.5, 97.5], axis=0), counts.sum(1).astype(int)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return {
        name: dict(zip(("mean", "low", "high", "count"), row, strict=True))
        for name, row in zip(totals, rows, strict=True)
    }


def build_report(scores: Scores, others: Mapping[str, Scores], facts: dict[str, Any]) -> dict[str, Any]:
    """`others` are scores on the same scenes. Each difference is ours minus theirs, paired by scene."""
    ours = scores.headline()
    report: dict[str, Any] = {"version": VERSION, "scenes": len(scores.scene_ids), "metrics": bootstrap(ours)}
    for column, labels in _GROUPS.items():
        groups = {label: scores.totals(scores.column(column) == i, _GROUP_METRICS) for i, label in enumerate(labels)}
        report[f"by_{column}"] = {label: bootstrap(totals) for label, totals in groups.items() if totals}
    report["compared"] = {}
    for label, other in others.items():
        theirs = other.headline()
        paired = {name: (ours[name][0] - theirs[name][0], ours[name][1]) for name in ours if name in theirs}
        report["compared"][label] = {"metrics": bootstrap(theirs), "difference": bootstrap(paired)}
    return report | {"worst": scores.worst(10), "unlabelled": scores.unlabelled} | facts


def format_report(report: dict[str, Any]) -> str:
    def cell(estimate: dict[str, float] | None) -> str:
        return "{mean:.3f} [{low:.3f}, {high:.3f}]".format(**estimate) if estimate else ""

    columns = {"mean [95% interval]": report["metrics"]}
    for label, other in report["compared"].items():
        columns |= {label: other["metrics"], f"this minus {label}": other["difference"]}
    rows = [[name, *(cell(column.get(name)) for column in columns.values())] for name in report["metrics"]]
    parts = [table([[f"{report['scenes']} scenes", *columns], *rows])]
    for column in _GROUPS:
        groups = report[f"by_{column}"]
        names = [name for name in _GROUP_METRICS if any(name in group for group in groups.values())]
        rows = [[label, str(g["minfde_k"]["count"]), *(cell(g.get(n)) for n in names)] for label, g in groups.items()]
        parts.append(table([[f"by {column}", "agents", *names], *rows]))
    parts.append(
        table([["worst scenes", "final error"], *([name, f"{m:.2f} m"] for name, m in report["worst"].items())])
    )
    return "\n\n".join(parts)


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def write_report(folder: Path, report: dict[str, Any], scores: Scores) -> None:
    flat = {name: estimate["mean"] for name, estimate in report["metrics"].items()}
    for label, other in report["compared"].items():
        flat |= {f"{label}_{name}": estimate["mean"] for name, estimate in other["metrics"].items()}
    write_json(folder / "metrics.json", flat | {"scenes": report["scenes"]})
    write_json(folder / "report.json", report)
    names = scores.names
    facts = np.column_stack([scores.column(name) for name in ("scene", "kind", "role", "manoeuvre")]).astype(int)
    values = np.column_stack([scores.column(name) for name in names])
    with atomic(folder / "scenes.csv") as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["scenario_id", "track_id", "kind", "role", "manoeuvre", *names])
        for track, (scene, kind, role, move), row in zip(scores.track_ids, facts, values, strict=True):
            labels = [_GROUPS["kind"][kind], Role(role).name.lower(), MANOEUVRES[move]]
            numbers = ["" if np.isnan(value) else value for value in row.tolist()]
            writer.writerow([as_text(scores.scene_ids[scene]), as_text(track), *labels, *numbers])


def as_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "'")) else cell
