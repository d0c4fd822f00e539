"""Where a model fails: the scenes that it predicts worst, or on which two results differ most, and a page of them."""

import base64
import html
import io
import operator
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from data.store import Store
from evaluation.metrics.displacement import Displacement
from evaluation.predictions import PredictionFile
from evaluation.report import ID_COLUMNS, agent_rows, read_agent_rows
from evaluation.scores import Scores
from evaluation.split import Split
from utils.errors import UserError, nearest

_TESTS = {"<=": operator.le, ">=": operator.ge, "!=": operator.ne, "=": operator.eq, "<": operator.lt, ">": operator.gt}


class Failure(NamedTuple):
    scene_id: str
    track_id: str  # of its agent who is the worst, or differs most
    value: float  # that it is ranked by: the mean over its agents
    rows: pd.DataFrame  # that agent's, one for each file


def rows_of(store: Store, file: PredictionFile) -> pd.DataFrame:
    """Return a file's scores by scene and track: those that eval.py wrote beside it, or else its displacements."""
    written = file.path.with_name("scenes.csv")
    if file.path.name == "predictions.parquet" and written.exists():
        rows = read_agent_rows(written)
        if "speed_m_s" in rows:  # which an earlier release's lacks
            return rows.set_index(ID_COLUMNS)
    split = Split(store, None, None, True, file.horizon(store.spec), file.interactive)
    scores = Scores(split.spec, joint=False, metric_types=[Displacement])
    split.match(file)
    for note in split.notes:
        print(f"note: {note}")
    for truth in map(split.truth, split.scene_ids):
        scores.add(truth, file.forecast(truth.scene_id, truth.track_ids[0]))
    return pd.concat(agent_rows(scores)).set_index(ID_COLUMNS)


def find_failures(
    store: Store, files: Sequence[PredictionFile], count: int, by: str, where: Sequence[str], differ: bool
) -> list[Failure]:
    """Rank scenes by the first file's column `by`, or by its gap to the second's. `where` chooses the agents."""
    if len(files) < 1 + differ or not store.labelled:
        raise UserError("--worst needs --predictions, and --differ two of them. Both need a split with labels.")
    tables = [rows_of(store, file) for file in files]
    rows = tables[0].reset_index()
    if not any(condition.startswith(("role", "track_id")) for condition in where):  # so those that the data set scores
        rows = rows[rows["role"].isin(["focal"] if store.spec.agents == "focal" else ["focal", "scored"])]
    for condition in where:
        rows = rows[_meets(rows, condition)]
    for table in tables[: 1 + differ]:
        if by not in (numbers := table.select_dtypes("number")):
            raise UserError(f"--by {by} is no column of numbers. {nearest(by, numbers)}")
    values = rows.set_index(ID_COLUMNS)[by]
    values = (values - tables[1][by].reindex(values.index) if differ else values).dropna()
    if values.empty:
        raise UserError(f"no agent has a value of {by}{' and meets --where' * bool(where)}.")
    size = values.abs() if differ else values
    means = size.groupby(level=0, sort=False).mean().nlargest(count)
    worst = size.groupby(level=0).idxmax()[means.index]
    return [
        Failure(scene, track, means[scene], pd.concat([table.reindex([(scene, track)]) for table in tables]))
        for scene, track in worst
    ]


def _meets(rows: pd.DataFrame, condition: str) -> pd.Series:
    """Test a condition such as `kind=cyclist` or `speed_m_s>5` on each row."""
    found = re.fullmatch(rf"\s*(.+?)\s*({'|'.join(_TESTS)})=?\s*(.*)", condition)
    if not found or found[1] not in rows:
        raise UserError(f"--where {condition} is not as in kind=cyclist. {nearest(found[1] if found else '', rows)}")
    column, test, value = rows[found[1]], _TESTS[found[2]], found[3]
    if column.dtype.kind not in "if":
        return test(column, value if found[1] in ID_COLUMNS else value.lower())
    try:
        return test(column, float(value))
    except ValueError as error:
        raise UserError(f"--where {condition}: {found[1]} holds numbers, and {value!r} is none.") from error


_STYLE = """body { font-family: sans-serif; margin: 2em; } img { max-width: 100%; } div { overflow-x: auto; }
table { border-collapse: collapse; font-size: small; white-space: nowrap; } td, th { padding: 0.2em 0.6em; }"""


def page(title: str, names: Sequence[str], figures: Iterable[tuple[Failure, Figure]]) -> str:
    """Return one HTML page that needs no other file. `names` are those of the prediction files."""
    parts = [f'<!DOCTYPE html><meta charset="utf-8"><title>{html.escape(title)}</title><style>{_STYLE}</style>']
    parts.append(f"<h1>{html.escape(title)}</h1>")
    for rank, (failure, figure) in enumerate(figures, 1):
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=100)
        heading = html.escape(f"{rank}. Scene {failure.scene_id}, track {failure.track_id}: {failure.value:.3f}")
        table = failure.rows.set_axis(names).to_html(float_format="{:.3g}".format, na_rep="", border=0)
        source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        parts.append(f'<h2>{heading}</h2><div>{table}</div><img alt="{heading}" src="{source}">')
    return "\n".join(parts)
