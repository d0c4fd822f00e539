"""The metric interface, with metrics as a user would write them."""

import numpy as np
import pytest

from data.spec import AV2
from data.synthetic import Synthetic
from evaluation.forecast import Forecast
from evaluation.metrics.base import AgentMetric, Metric
from evaluation.report import build_report, format_report, write_report
from evaluation.scores import Scores
from evaluation.truth import truth_of
from tests.support import read_json
from utils.errors import UserError

SOURCE = Synthetic(4, data_ver="av2")
TRUTHS = [truth_of(SOURCE.read(item), "scored") for item in SOURCE.items]


class LargestError(Metric):
    names = ("largest",)

    def rows(self, truth, forecast):
        return {"error": np.abs(forecast.xy[:, 0] - truth.xy).ravel()}

    def reduce(self, rows):
        return {"largest": rows["error"].max()}


def scored(metric_type, errors_m):
    scores = Scores(AV2, joint=False, metric_types=[metric_type])
    for truth, error_m in zip(TRUTHS, errors_m, strict=True):
        scores.add(truth, Forecast(truth.scene_id, truth.track_ids, truth.xy[:, None] + error_m, np.ones((3, 1))))
    return scores


def test_a_metric_that_is_no_mean_gets_intervals_and_paired_differences(tmp_path):
    ours, theirs = scored(LargestError, [1, 2, 3, 4]), scored(LargestError, [2, 3, 4, 5])
    report = build_report(ours, {"baseline": theirs}, {})
    write_report(tmp_path, report, ours)
    assert read_json(tmp_path / "metrics.json")["largest"] == pytest.approx(4) and "largest" in format_report(report)
    assert report["metrics"]["largest"]["low"] == pytest.approx(2)
    difference = report["compared"]["baseline"]["difference"]["largest"]
    assert [difference[key] for key in ("low", "mean", "high")] == pytest.approx([-1, -1, -1])


def test_a_column_that_only_some_scenes_give_stays_with_its_agents():
    class Sometimes(AgentMetric):
        names = ("sometimes",)

        def rows(self, truth, forecast):
            return {"sometimes": [7, 8, 9]} if truth.scene_id == TRUTHS[2].scene_id else {}

    scores = scored(Sometimes, [0] * 4)
    np.testing.assert_array_equal(scores.column("sometimes"), [np.nan] * 6 + [7, 8, 9] + [np.nan] * 3)
    assert scores.values() == {"sometimes": 7}, "on Argoverse the headline is over the focal agents"


@pytest.mark.parametrize(
    ("names", "rows", "message"),
    [
        ((), {}, "has no `names`"),
        (("role",), {}, "role, a name that is already in use"),
        (("mine",), {"mine": [1]}, r"shape \(1,\), not one value for each of 3 agents"),
        (("mine",), {"other": [1, 2, 3]}, "other, which is not among its `names`"),
    ],
)
def test_a_faulty_metric_is_named(names, rows, message):
    faulty = type("Faulty", (AgentMetric,), {"names": names, "rows": lambda *_: rows})
    with pytest.raises(UserError, match=message):
        scored(faulty, [0] * 4)
