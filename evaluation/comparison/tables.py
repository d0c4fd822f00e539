"""A summary as Markdown, LaTeX or CSV. The names of groups and columns stay text in each."""

import csv
import io
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from evaluation.comparison.summary import Cell, Summary
from evaluation.report import as_text, table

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
    """A `tabular` that needs no package."""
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
    """Every digit is kept. A figure that does not exist, such as the spread of one run, is an empty cell."""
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
        writer.writerow([as_text(row.group), row.runs, *means, *differences])
    return text.getvalue()


def caption(summary: Summary) -> str:
    text = f"Means and standard deviations over runs, on {summary.scenes:,} scenes with K = {summary.k}."
    if len(summary.rows) > 1:
        text += " Differences are paired by scene. Their 95% intervals cover the choice of scenes, not of seeds."
    return text


def _grid(
    summary: Summary, style: _Style, digits: int, stacked: bool = False
) -> tuple[list[str], list[list[str]], list[list[str]]]:
    """The header, the rows of means, and the rows of differences. `stacked` gives the intervals rows of their own."""
    header = ["group", "runs", *(style.text(column.heading) for column in summary.columns)]
    best = _best_means(summary, digits)
    means = []
    for row in summary.rows:
        cells = [_mean(cell, top, style, digits) for cell, top in zip(row.cells, best, strict=True)]
        means.append([style.text(row.group), str(row.runs), *cells])

    differences = []
    for row in summary.rows[1:]:
        name = f"{style.text(row.group)} {style.minus} {style.text(summary.rows[0].group)}"
        gaps = [style.signed(f"{cell.difference:+.{digits}f}") for cell in row.cells]
        intervals = [_interval(cell, style, digits) for cell in row.cells]
        if stacked:
            differences += [[name, "", *gaps], ["", "", *intervals]]
        else:
            differences.append([name, "", *(" ".join(pair).strip() for pair in zip(gaps, intervals, strict=True))])
    return header, means, differences


def _best_means(summary: Summary, digits: int) -> list[float | None]:
    """Of each column, rounded as it is shown, so that means that look the same are both bold. None for a lone row."""
    best = []
    for place, column in enumerate(summary.columns):
        means = [round(row.cells[place].mean, digits) for row in summary.rows]
        choose = max if column.higher_is_better else min
        best.append(choose(filter(math.isfinite, means), default=None) if len(means) > 1 else None)
    return best


def _mean(cell: Cell, best: float | None, style: _Style, digits: int) -> str:
    text = f"{cell.mean:.{digits}f}"
    if round(cell.mean, digits) == best:
        text = style.bold(text)
    return text if cell.std is None else f"{text} {style.plus_minus} {cell.std:.{digits}f}"


def _interval(cell: Cell, style: _Style, digits: int) -> str:
    if cell.interval is None:
        return ""
    low, high = cell.interval
    return style.signed(f"[{low:+.{digits}f}, {high:+.{digits}f}]")


def _markdown_text(text: str) -> str:
    """An underscore between two letters or digits is plain text as it is."""

    def escape(sign: re.Match[str]) -> str:
        before, after = text[: sign.start()][-1:], text[sign.end() :][:1]
        inside_a_word = sign[0] == "_" and before.isalnum() and after.isalnum()
        return sign[0] if inside_a_word else "\\" + sign[0]

    return _MARKDOWN_SIGNS.sub(escape, text)


def _latex_text(text: str) -> str:
    escaped = "".join(_LATEX_SIGNS.get(letter, letter) for letter in text)
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would be joined into a dash
