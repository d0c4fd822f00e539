"""Set the results of eval.py side by side, as a table in Markdown, LaTeX or CSV."""

from argparse import ArgumentParser
from pathlib import Path

from utils.flags import at_least, new_parser


def build_parser() -> ArgumentParser:
    parser = new_parser(
        "Set the results of eval.py side by side: a row a group, with the mean and the spread over its runs.",
        "python compare.py --group Base results/base-* --group Ours results/ours-* --output table.tex",
    )
    add = parser.add_argument_group("table").add_argument
    about_group = "a name, then an eval.py folder for each run and fold; differences are from the first group"
    add("--group", nargs="+", action="append", required=True, metavar=("NAME DIR", "DIR"), help=about_group)
    about_metrics = "as in minfde_k=minFDE, parameters, flops or latency_ms; default: the usual ones, and in a .csv all"
    add("--metrics", nargs="+", action="extend", default=[], metavar="KEY[=HEADING]", help=about_metrics)
    add("--digits", type=at_least(0), default=3, metavar="N", help="decimals in .md and .tex; default: %(default)s")
    add("--output", type=Path, required=True, metavar="FILE", help=".md, .tex or .csv")
    return parser


if __name__ == "__main__":
    build_parser().parse_args()  # --help and typing mistakes answer before the slow imports

import itertools
from collections.abc import Mapping, Sequence

from evaluation.comparison import (
    COSTS,
    Result,
    Runs,
    Summary,
    caption,
    choose_columns,
    read_runs,
    require_comparable,
    require_one_benchmark,
    shared_metrics,
    summarise,
    to_csv,
    to_latex,
    to_markdown,
    to_terminal,
    usual_metrics,
)
from utils.errors import UserError, run_script, some
from utils.files import atomic

SUFFIXES = (".md", ".tex", ".csv")


def read_groups(flags: Sequence[Sequence[str]]) -> dict[str, Runs]:
    """Read the results that the words after each --group name: its name, and then its folders."""
    groups: dict[str, Runs] = {}
    for name, *words in flags:
        folders = [Path(word) for word in words]
        if not folders:
            raise UserError(f"--group {name} has no folder. Give a name, and then one folder for each run.")
        if name.splitlines() != [name] or name.isspace():
            raise UserError(f"a group's name must be one line of text, and {name!r} is not.")
        if name in groups:
            raise UserError(f"two groups are named {name}. Give all the runs of a group after one --group.")
        if len({folder.resolve() for folder in folders}) < len(folders):
            raise UserError(f"--group {name} names a folder twice, which would count as two runs: {some(folders)}.")
        groups[name] = read_runs(folders)
    return groups


def notes_on(summary: Summary, results: Sequence[Result], metrics_were_named: bool) -> list[str]:
    """Return notes on what the table does not show."""
    notes = [f"{result.folder} is an ensemble of {result.ensemble}" for result in results if result.ensemble > 1]
    shown, shared = [*dict.fromkeys(column.metric for column in summary.columns)], shared_metrics(results)
    if not metrics_were_named:
        if unshared := sorted({key for result in results for key in result.values} - {*shared, *COSTS}):
            notes.append(f"not every result has these metrics, so they are left out: {some(unshared)}")
        if others := [key for key in shared if key not in shown]:
            notes.append(f"--metrics can also show: {some(others, len(others))}")
    if "latency_ms" in shown and len(sizes := {result.batch_size for result in results}) > 1:
        notes.append(f"the latencies are from batches of {some(sizes)} scenes. Score with one --val_batch_size")
    if unpaired := [
        key for key in shown if key not in COSTS and any(key not in result.scenes.totals for result in results)
    ]:
        notes.append(f"these have no totals by scene, so their differences have no interval: {some(unpaired)}")
    return notes


def write_table(
    groups: Mapping[str, Runs], paths: Sequence[Path], metrics: Sequence[str] = (), digits: int = 3
) -> None:
    """Write the table to each path, in the format of its suffix, and print the first."""
    results = [result for runs in groups.values() for of_fold in runs.values() for result in of_fold]
    folds = require_one_benchmark(groups)
    for path in paths:
        suffix = path.suffix.lower()
        if any(path.resolve() == (result.folder / "scenes.csv").resolve() for result in results):
            raise UserError(f"{path} is one of the results, and would be overwritten. Choose another --output.")
        repeatable = [key for key in shared_metrics(results) if key != "latency_ms"]
        keys = repeatable if suffix == ".csv" else usual_metrics(results)
        of_each_fold = keys if suffix == ".csv" else keys[:2]  # a page has no room for more
        keys = [f"{fold}/{key}" for fold in folds if fold for key in of_each_fold] + keys
        columns = choose_columns(results, metrics or keys, folds)
        # Every pair is checked, because an older result records too little to stand in for the others.
        for fold in folds:
            for first, other in itertools.combinations([one for runs in groups.values() for one in runs[fold]], 2):
                require_comparable(first, other, [column.metric for column in columns])
        summary = summarise(groups, columns)

        to_page = to_latex if suffix == ".tex" else to_markdown
        with atomic(path) as scratch:
            scratch.write_text(to_csv(summary) if suffix == ".csv" else to_page(summary, digits), encoding="utf-8")
        if path == paths[0]:
            if suffix != ".csv":  # which is too wide for a terminal
                print(to_terminal(summary, digits), end="\n\n")
            print(caption(summary))
            for note in notes_on(summary, results, bool(metrics)):
                print(f"note: {note}")
        print(f"table: {path}")


def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    if args.output.suffix.lower() not in SUFFIXES:
        raise UserError(f"--output {args.output} must end in one of {', '.join(SUFFIXES)}.")
    write_table(read_groups(args.group), [args.output], args.metrics, args.digits)


if __name__ == "__main__":
    run_script(main)
