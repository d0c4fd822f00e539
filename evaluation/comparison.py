"""Results of eval.py side by side, as compare.py shows them: reading them, checking that they compare, and tables."""

import csv
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data.vocabulary import FOLD
from evaluation.intervals import Groups, groups_of, interval, resampled_means
from evaluation.metrics.displacement import Av1Displacement, DrivableAreaCompliance, OffRoad, WindowErrors, WorldErrors
from evaluation.metrics.nuscenes import ListErrors
from evaluation.metrics.waymo import CELL_KEYS
from evaluation.report import (
    SEEN_MARK,
    TOTALS_FILE,
    VERSION,
    SceneTotals,
    as_text,
    flat_metrics,
    read_agent_rows,
    read_totals,
    table,
)
from utils.errors import UserError, nearest, some

# --- One folder that eval.py wrote, read back ---


_FIRST_RELEASES_K = 6  # its reports name no K
_WAY_OUT = "eval.py --predictions scores the folder's predictions.parquet again."
COSTS = {"parameters": ",.0f", "flops": ",.0f", "latency_ms": ".2f"}  # keys of report.json, and how they are written


@dataclass(frozen=True)
class Result:
    folder: Path
    k: int
    miss_m: float | None  # None if it was not recorded
    values: dict[str, float]  # by the keys of metrics.json, and those of COSTS
    batch_size: int | None  # at which its latency was measured
    higher_is_better: list[str]
    variants: list[str]  # what was scored beside the forecasts, such as "attack". Its keys start with that word
    official_names: dict[str, str]
    ensemble: int  # how many members it has; 1 for a single model
    scenes: SceneTotals  # in the order of their ids
    interactive: bool  # whether each scene's pair was judged together
    groups: Groups  # of those scenes, for the intervals
    is_seen: bool  # whether the model had trained on them
    fold: str  # as its store names it, or ""
    benchmark: str  # what the folds of a benchmark share: the data set, the split and any convention


Runs = dict[str, list[Result]]  # by fold, with a result for each run. Without folds, the only key is ""


def read_runs(folders: Sequence[Path]) -> Runs:
    """Read a group's folders. One is a result, which may be of a fold, or it holds a result for each fold."""
    runs: Runs = {}
    for folder in folders:
        inner = [] if (folder / "report.json").exists() else sorted(folder.glob("*/report.json"))
        for result in [read_result(path.parent) for path in inner] or [read_result(folder)]:
            runs.setdefault(result.folder.name if inner else result.fold, []).append(result)
    return dict(sorted(runs.items())) if len(runs) > 1 else {"": next(iter(runs.values()))}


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
        scenes, data_set = _read_scenes(folder, report, values).in_order_of_id(), report.get("data_set", {})
        steps = data_set.get("obs_len", 0) + data_set.get("pred_len", 0)
        variant, split = data_set.get("variant", ""), report.get("made_by", {}).get("data", {}).get("split", "")
        fold, _, convention = variant.removeprefix(FOLD).partition(",") if variant.startswith(FOLD) else ("", "", "")
        groups = groups_of(scenes.scene_ids.tolist(), variant, steps) if scenes.groups is None else scenes.groups
        return Result(
            folder=folder,
            k=report.get("k", _FIRST_RELEASES_K),
            miss_m=report.get("miss_m"),
            values=values | {name: float(report[name]) for name in COSTS if report.get(name) is not None},
            batch_size=report.get("batch_size"),
            higher_is_better=report.get("higher_is_better", []),
            variants=list(report["compared"]),
            official_names=report.get("official_names", {}),
            ensemble=report.get("ensemble", 1),
            scenes=scenes,
            interactive=data_set.get("interactive", False),
            groups=groups,
            is_seen=bool(report.get("seen")),
            fold=fold,
            benchmark=f"{data_set.get('name', '')} {split}{convention}",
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
    return SceneTotals(scenes.scene_ids, agreeing, scenes.futures, scenes.groups)


def _totals_of_focal_agents(path: Path) -> SceneTotals:
    """Rebuild the totals from scenes.csv, for a folder that has none, from its focal agents' rows."""
    rows = read_agent_rows(path)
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


# --- Two results may stand in one table only if they answer the same question ---


_SCORE_ALIKE = "Score both with the same --features_dir, --mode, --agents and --top_k."


def require_comparable(first: Result, other: Result, metrics: Sequence[str]) -> None:
    """Refuse two results on other rules, scenes or agents. `metrics` are those that the table shows."""
    if difference := _other_rules(first, other) or _other_scenes(first, other) or _other_agents(first, other, metrics):
        raise UserError(f"{first.folder} and {other.folder} cannot be compared: {difference}. {_SCORE_ALIKE}")


def require_one_benchmark(groups: Mapping[str, Runs]) -> list[str]:
    """Return the groups' folds. Refuse them unless each run has every fold, and their mean is a benchmark's score."""
    folds = list(dict.fromkeys(fold for runs in groups.values() for fold in runs))
    for name, runs in groups.items():
        counts = {fold or "no fold": len(runs.get(fold, ())) for fold in folds}
        if len(set(counts.values())) > 1:
            found = some(f"{count} of {fold}" for fold, count in counts.items())
            raise UserError(f"every run needs a result for each fold, and {name} has {found}.")
    for first, other in itertools.combinations([of_fold[0] for of_fold in next(iter(groups.values())).values()], 2):
        cause = _other_rules(first, other)
        if first.benchmark != other.benchmark:
            cause = f"one is of {first.benchmark}, and the other of {other.benchmark}"
        elif not _other_scenes(first, other):
            cause = "they are on the same scenes. If they are runs, name each one's folder"
        if cause:
            raise UserError(f"{first.folder} and {other.folder} are not folds of one benchmark: {cause}.")
    return folds


def _other_rules(first: Result, other: Result) -> str | None:
    if first.k != other.k:
        return f"K is {first.k} in one and {other.k} in the other"
    if first.interactive != other.interactive:
        return "one is of the interactive challenge, and the other of the marginal one"
    if None not in (first.miss_m, other.miss_m) and first.miss_m != other.miss_m:
        return f"eval.miss_thres is {first.miss_m} m in one and {other.miss_m} m in the other"
    return None


def _other_scenes(first: Result, other: Result) -> str | None:
    ours, theirs = first.scenes, other.scenes
    if not np.array_equal(ours.scene_ids, theirs.scene_ids):
        unshared = sorted(set(ours.scene_ids) ^ set(theirs.scene_ids))
        return f"they are on different scenes, and {len(unshared)} are in only one of them: {some(unshared)}"
    if ours.futures is None or theirs.futures is None:
        return None
    if len(changed := ours.scene_ids[ours.futures != theirs.futures]):
        return f"they are on different scenes or horizons, for {len(changed)} ids have other futures: {some(changed)}"
    return None


def _other_agents(first: Result, other: Result, metrics: Sequence[str]) -> str | None:
    """Describe how the scored agents differ, if they do. The counts of the final error say who was scored."""
    shows_worlds = any(name in WorldErrors.names for name in metrics)
    for name in ("minfde_k", "actor_mr") if shows_worlds else ("minfde_k",):
        if name not in first.scenes.totals or name not in other.scenes.totals:
            continue
        _, ours = first.scenes.totals[name]
        _, theirs = other.scenes.totals[name]
        if not np.array_equal(ours, theirs):
            return f"{name} is over different agents, {ours.sum()} in one and {theirs.sum()} in the other"
    return None


# --- Which metrics a table shows ---


_USUAL = {"minade_k", "minfde_k", "mr_k", "brier_fde_k", "world_minade", "world_minfde"}
_SHIPPED = {*Av1Displacement.names, *OffRoad.names, *DrivableAreaCompliance.names}
_SHIPPED |= {*WorldErrors.names, *WindowErrors.names}


@dataclass(frozen=True)
class Column:
    key: str  # the metric's, or as in `eth/minade_k` for one fold
    metric: str
    folds: Sequence[str]  # of which it is the plain mean
    heading: str
    higher_is_better: bool


def shared_metrics(results: Sequence[Result]) -> list[str]:
    return [key for key in results[0].values if all(key in result.values for result in results)]


def usual_metrics(results: Sequence[Result]) -> list[str]:
    """Choose as many metrics as a page holds: those of papers, the official minADE, and the user's own."""
    official_ade = {key for result in results for key, name in result.official_names.items() if name == "minADE"}
    rare = _SHIPPED - _USUAL - official_ade
    if not CELL_KEYS.isdisjoint(results[0].values):  # papers on Waymo give its own means instead
        rare = _SHIPPED | CELL_KEYS
    if "minade_5" in results[0].values:  # and those on nuScenes these
        rare = set(ListErrors.names) - {"minade_5", "minade_10", "mr_5", "mr_10", "minfde_1"}
    of_variants = tuple(f"{variant}_" for variant in results[0].variants)
    return [key for key in shared_metrics(results) if key not in rare | set(COSTS) and not key.startswith(of_variants)]


def choose_columns(results: Sequence[Result], wanted: Sequence[str], folds: Sequence[str]) -> list[Column]:
    """Make a column for each of `wanted`, which is `key` or `key=heading`."""
    columns: list[Column] = []
    for text in wanted:
        key, _, heading = text.partition("=")
        fold, _, metric = key.partition("/")
        metric, its_folds = (metric, [fold]) if fold in folds else (key, list(folds))
        if lacking := next((result for result in results if metric not in result.values), None):
            raise UserError(f"{lacking.folder} has no metric {metric}. {nearest(metric, lacking.values)}")
        if any(column.key == key for column in columns):
            raise UserError(f"--metrics names {key} twice.")
        higher_is_better = any(metric in result.higher_is_better for result in results)
        columns.append(Column(key, metric, its_folds, heading or key, higher_is_better))
    if not columns:
        raise UserError(f"{results[0].folder} and the other results have no metric in common.")
    return columns


# --- Each group's mean and spread over its runs, and its difference from the first group ---


@dataclass(frozen=True)
class TableCell:
    mean: float
    std: float | None  # the sample standard deviation; None for a single run
    difference: float | None  # this mean minus the first group's; None in the first group
    interval: tuple[float, float] | None  # of the difference; None also for a metric that has no totals by scene


@dataclass(frozen=True)
class TableRow:
    group: str
    runs: int
    cells: list[TableCell]  # one a column
    is_seen: bool  # whether any of its models had trained on the scenes

    @property
    def name(self) -> str:
        return f"{self.group} {SEEN_MARK}" if self.is_seen else self.group


@dataclass(frozen=True)
class Summary:
    columns: list[Column]
    rows: list[TableRow]
    scenes: int
    k: int
    folds: list[str]


def summarise(groups: Mapping[str, Runs], columns: list[Column]) -> Summary:
    """Compute the numbers of a table. The results must be comparable."""
    first, metrics = next(iter(groups.values())), list(dict.fromkeys(column.metric for column in columns))
    rows = []
    for name, runs in groups.items():
        margins = {} if runs is first else {fold: _margins(runs[fold], first[fold], metrics) for fold in runs}
        cells = []
        for column in columns:
            values, of_first = (
                np.mean([_values(group[fold], column.metric) for fold in column.folds], 0) for group in (runs, first)
            )
            std = float(values.std(ddof=1)) if len(values) > 1 else None
            difference, bounds = None if runs is first else float(values.mean() - of_first.mean()), None
            if difference is not None and all(column.metric in margins[fold] for fold in column.folds):
                # Folds have scenes of their own, so their errors are independent, and add up as squares.
                squares = np.square([margins[fold][column.metric] for fold in column.folds])
                below, above = (np.sqrt(squares.sum(0)) / len(squares)).tolist()
                bounds = difference - below, difference + above
            cells.append(TableCell(float(values.mean()), std, difference, bounds))
        is_seen = any(run.is_seen for of_fold in runs.values() for run in of_fold)
        rows.append(TableRow(name, len(values), cells, is_seen))
    samples = [of_fold[0] for of_fold in first.values()]
    return Summary(columns, rows, sum(len(one.scenes.scene_ids) for one in samples), samples[0].k, list(first))


def _values(runs: Sequence[Result], key: str) -> np.ndarray:
    """Return a metric's value in each run: [runs]."""
    return np.array([run.values[key] for run in runs])


def _margins(runs: Sequence[Result], first: Sequence[Result], keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Return how far the interval of each metric's difference reaches below and above it, on one fold."""
    scene_groups, margins = first[0].groups, {}
    ours, theirs = (_drawn_means(group, keys, scene_groups) for group in (runs, first))
    for key in ours.keys() & theirs.keys():
        difference, (_, counts) = _values(runs, key).mean() - _values(first, key).mean(), first[0].scenes.totals[key]
        low, high = interval(difference, ours[key] - theirs[key], counts, scene_groups)
        margins[key] = np.abs([difference - low, high - difference])
    return margins


def _drawn_means(runs: Sequence[Result], keys: Sequence[str], scene_groups: Groups) -> dict[str, np.ndarray]:
    """Return each metric's mean over the runs, at each draw of the scenes: [draws].

    Every call draws the same scenes, which is what pairs one group with another.
    """
    keys = [key for key in keys if all(key in run.scenes.totals for run in runs)]
    if not keys:
        return {}
    totals = [run.scenes.totals[key] for key in keys for run in runs]
    means = resampled_means(totals, scene_groups).reshape(-1, len(keys), len(runs))  # [draws, metrics, runs]
    return dict(zip(keys, means.mean(2).T, strict=True))


# --- Markdown, LaTeX and CSV. The names of groups and columns stay text in each ---


_MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]<>|~&$]")
_LATEX_SIGNS = {sign: "\\" + sign for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "[": "{[}",  # at the start of a row, this and the star would be read as options of the line break before it
    "*": "{*}",
}


@dataclass(frozen=True)
class _Style:
    """How a format writes the parts of a cell."""

    text: Callable[[str], str]
    bold: Callable[[str], str]
    signed: Callable[[str], str]  # for numbers that have signs
    plus_minus: str
    minus: str  # as a word between two groups


def to_markdown(summary: Summary, digits: int) -> str:
    style = _Style(_markdown_text, lambda text: f"**{text}**", str, "±", "minus")
    header, means, differences = _grid(summary, style, digits)
    alignment = [":--", *["--:"] * (len(header) - 1)]
    lines = [f"| {' | '.join(row)} |" for row in (header, alignment, *means, *differences)]
    return "\n".join([*lines, "", caption(summary), ""])


def to_latex(summary: Summary, digits: int) -> str:
    """Write a `tabular` that needs no package."""
    style = _Style(_latex_text, lambda text: rf"\textbf{{{text}}}", lambda text: f"${text}$", r"$\pm$", "$-$")
    header, means, differences = _grid(summary, style, digits, stacked=True)
    lines = [rf"\begin{{tabular}}{{l{'c' * (len(header) - 1)}}}", r"\hline"]
    for rows in filter(None, ([header], means, differences)):
        lines += [" & ".join(row) + r" \\" for row in rows]
        lines.append(r"\hline")
    return "\n".join([*lines, r"\end{tabular}", ""])


def to_terminal(summary: Summary, digits: int) -> str:
    header, means, differences = _grid(summary, _Style(str, str, str, "+-", "minus"), digits, stacked=True)
    return table([header, *means, *differences])


def to_csv(summary: Summary) -> str:
    """Write every digit as CSV. A figure that does not exist, such as the spread of one run, is an empty cell."""
    keys = [column.key for column in summary.columns]
    header = ["group", "runs"]
    header += [as_text(key + suffix) for key in keys for suffix in ("", "_std")]
    header += [as_text(key + suffix) for key in keys for suffix in ("_diff", "_diff_low", "_diff_high")]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    for row in summary.rows:
        means = [value for cell in row.cells for value in (cell.mean, cell.std)]
        differences = [value for cell in row.cells for value in (cell.difference, *(cell.interval or (None, None)))]
        writer.writerow([as_text(row.name), row.runs, *means, *differences])
    return text.getvalue()


def caption(summary: Summary) -> str:
    text = f"Means and standard deviations over runs, on {summary.scenes:,} scenes with K = {summary.k}."
    if len(summary.folds) > 1:
        text += f" A metric that names no fold is the plain mean of {len(summary.folds)} folds."
    if len(summary.rows) > 1:
        text += " Differences are paired by scene. Their 95% intervals cover the choice of scenes, not of seeds."
    return text


def _grid(
    summary: Summary, style: _Style, digits: int, stacked: bool = False
) -> tuple[list[str], list[list[str]], list[list[str]]]:
    """Return the header, the rows of means, and the rows of differences. `stacked` gives intervals their own rows."""
    header = ["group", "runs", *(style.text(column.heading) for column in summary.columns)]
    best = _best_means(summary, digits)
    forms = [COSTS.get(column.metric, f".{digits}f") for column in summary.columns]
    means = []
    for row in summary.rows:
        cells = [_mean(*one, style, digits) for one in zip(row.cells, best, forms, strict=True)]
        means.append([style.text(row.name), str(row.runs), *cells])

    differences = []
    for row in summary.rows[1:]:
        name = f"{style.text(row.name)} {style.minus} {style.text(summary.rows[0].name)}"
        gaps = [style.signed(f"{cell.difference:+{form}}") for cell, form in zip(row.cells, forms, strict=True)]
        intervals = [_interval(cell, style, digits) for cell in row.cells]
        if stacked:
            differences += [[name, "", *gaps], ["", "", *intervals]]
        else:
            differences.append([name, "", *(" ".join(pair).strip() for pair in zip(gaps, intervals, strict=True))])
    return header, means, differences


def _best_means(summary: Summary, digits: int) -> list[float | None]:
    """Return each column's best mean, rounded as it is shown, so that ties are both bold. None for a lone row."""
    best = []
    for place, column in enumerate(summary.columns):
        means = [round(row.cells[place].mean, digits) for row in summary.rows]
        choose = max if column.higher_is_better else min
        best.append(choose(filter(math.isfinite, means), default=None) if len(means) > 1 else None)
    return best


def _mean(cell: TableCell, best: float | None, form: str, style: _Style, digits: int) -> str:
    text = f"{cell.mean:{form}}"
    if round(cell.mean, digits) == best:
        text = style.bold(text)
    is_a_count = "," in form and not cell.std
    return text if cell.std is None or is_a_count else f"{text} {style.plus_minus} {cell.std:{form}}"


def _interval(cell: TableCell, style: _Style, digits: int) -> str:
    if cell.interval is None:
        return ""
    low, high = cell.interval
    return style.signed(f"[{low:+.{digits}f}, {high:+.{digits}f}]")


def _markdown_text(text: str) -> str:
    """Escape text for Markdown. An underscore between two letters or digits is plain text as it is."""

    def escape(sign: re.Match[str]) -> str:
        before, after = text[: sign.start()][-1:], text[sign.end() :][:1]
        inside_a_word = sign[0] == "_" and before.isalnum() and after.isalnum()
        return sign[0] if inside_a_word else "\\" + sign[0]

    return _MARKDOWN_SIGNS.sub(escape, text)


def _latex_text(text: str) -> str:
    escaped = "".join(_LATEX_SIGNS.get(letter, letter) for letter in text)
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would be joined into a dash
