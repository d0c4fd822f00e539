"""compare.py's tables, against figures worked by hand, and what report.json says of its own making."""

import csv
import hashlib
import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest

import compare
from data.store import Store
from tests.support import ROOT, evaluate, read_json
from utils.errors import UserError

X = np.arange(1.0, 61)
ODD_NAME = "=a_b|c%"


def scored(folder, errors, *flags, scenes="abcd", truth_y=0.0):
    """An eval.py folder in which each scene's only mode runs beside the truth, so many metres off."""
    folder.mkdir(parents=True)
    keys = {"scenario_id": list(scenes), "track_id": "1"}
    labels = {"is_focal_track": True, "gt_trajectory_x": [X] * 4, "gt_trajectory_y": [np.full(60, truth_y)] * 4}
    paths = [np.full(60, truth_y + error) for error in errors]
    modes = {"probability": 1.0, "predicted_trajectory_x": [X] * 4, "predicted_trajectory_y": paths}
    pd.DataFrame(keys | labels).to_parquet(folder / "labels.parquet")
    pd.DataFrame(keys | modes).to_parquet(folder / "modes.parquet")
    evaluate(folder, "--labels", folder / "labels.parquet", "--predictions", folder / "modes.parquet", *flags)
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Three base runs with mean errors of 3, 4 and 8 m, and two others with 4 and 5 m.

    Over their runs, the others are half a metre better in every scene, while the scenes differ by metres.
    """
    folder = tmp_path_factory.mktemp("results")
    base = [scored(folder / f"base{shift}", np.array([0.0, 1, 4, 7]) + shift) for shift in (0, 1, 5)]
    ours = [
        scored(folder / "ours1", [1.0, 2, 5, 8]),
        scored(folder / "ours2", [9.0, 6, 3, 2], scenes="dcba"),  # pairs are by id, not by place
    ]
    return base, ours


def table_of(output, groups, *flags):
    words = [word for name, folders in groups.items() for word in ("--group", name, *folders)]
    compare.main([*map(str, [*words, *flags]), "--output", str(output)])
    text = output.read_text(encoding="utf-8")
    return list(csv.DictReader(text.splitlines())) if output.suffix == ".csv" else text.splitlines()


def test_the_figures_are_those_worked_by_hand(runs, tmp_path):
    base, ours = table_of(tmp_path / "t.csv", {"base": runs[0], ODD_NAME: runs[1]})
    assert list(base)[:4] == ["group", "runs", "minade_1", "minade_1_std"]
    assert [(row["group"], row["runs"]) for row in (base, ours)] == [("base", "3"), (f"'{ODD_NAME}", "2")]
    # The base runs miss 2, 2 and 4 of the four scenes, and the others 2 and 3.
    expected = {"minfde_k": 5, "minfde_k_std": math.sqrt(7), "mr_k": 2 / 3, "mr_k_std": math.sqrt(1 / 12)}
    assert {key: float(base[key]) for key in expected} == pytest.approx(expected)
    expected = {"minfde_k": 4.5, "minfde_k_std": math.sqrt(0.5), "mr_k": 5 / 8, "mr_k_diff": 5 / 8 - 2 / 3}
    expected |= dict.fromkeys(["minfde_k_diff", "minfde_k_diff_low", "minfde_k_diff_high"], -0.5)
    assert {key: float(ours[key]) for key in expected} == pytest.approx(expected)
    assert base["minfde_k_diff"] == base["minfde_k_diff_low"] == ""


def test_an_interval_is_that_of_the_binomial_distribution(runs, tmp_path):
    """One scene of four is 4 m worse. It is drawn 0 times in 32% of draws, 3 times in 4.7% and 4 times in 0.4%."""
    worse = scored(tmp_path / "worse", [4.0, 1, 4, 7])
    _, row = table_of(tmp_path / "t.csv", {"base": runs[0][:1], "worse": [worse]})
    assert [row[f"minfde_k{end}"] for end in ("_std", "_diff", "_diff_low", "_diff_high")] == ["", "1.0", "0.0", "3.0"]


def test_markdown_and_latex_keep_names_as_text_and_bold_the_best(runs, tmp_path):
    groups, flags = {"base": runs[0], ODD_NAME: runs[1]}, ["--metrics", "minfde_k=FDE_6", "--digits", 2]
    assert table_of(tmp_path / "t.md", groups, *flags)[:5] == [
        "| group | runs | FDE_6 |",
        "| :-- | --: | --: |",
        "| base | 3 | 5.00 ± 2.65 |",
        r"| =a_b\|c% | 2 | **4.50** ± 0.71 |",
        r"| =a_b\|c% minus base |  | -0.50 [-0.50, -0.50] |",
    ]
    assert [line for line in table_of(tmp_path / "t.tex", groups, *flags) if line != r"\hline"] == [
        r"\begin{tabular}{lcc}",
        r"group & runs & FDE\_6 \\",
        r"base & 3 & 5.00 $\pm$ 2.65 \\",
        r"=a\_b\textbar{}c\% & 2 & \textbf{4.50} $\pm$ 0.71 \\",
        r"=a\_b\textbar{}c\% $-$ base &  & $-0.50$ \\",
        r" &  & $[-0.50, -0.50]$ \\",
        r"\end{tabular}",
    ]


def test_a_metric_of_the_users_own_is_shown_and_may_be_better_when_higher(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "closeness.py").write_text(
        "import numpy as np\n"
        "from evaluation.metrics.base import AgentMetric\n"
        "class Closest(AgentMetric):\n"
        "    names, higher_is_better = ('closest',), True\n"
        "    def rows(self, truth, forecast): return {'closest': 10 - forecast.xy[:, 0, -1, 1]}\n"
        "    def reduce(self, rows): return {'closest': np.max(rows['closest'])}\n"
    )
    flags = ["--adv_cfg_path", "config.constant_velocity_av2_cfg", "--set", "eval.extra_metrics=['closeness:Closest']"]
    groups = {name: [scored(tmp_path / name, [error] * 4, *flags)] for name, error in (("near", 1.0), ("far", 3.0))}
    header, _, near, far, difference = table_of(tmp_path / "t.md", groups)[:5]
    assert header == "| group | runs | minade_k | minfde_k | mr_k | brier_fde_k | lowest_ade_k | closest |"
    assert near.endswith("| **9.000** |") and "**" not in far and difference.endswith("| -2.000 |")
    printed = capsys.readouterr().out
    assert "no interval: closest" in printed and "can also show: minade_1" in printed


@pytest.mark.parametrize(
    "flags, changes, cause",
    [
        (["--top_k", 1], {}, "K is 6 in one and 1 in the other"),
        ([], {"scenes": "abce"}, "different scenes, and 2 are in only one of them: d, e"),
        ([], {"truth_y": 0.5}, "different scenes or horizons, for 4 ids have other futures"),
        (["--adv_cfg_path", "config.constant_velocity_av2_cfg", "--set", "eval.miss_thres=1.0"], {}, "miss_thres"),
    ],
)
def test_results_of_another_question_are_refused(runs, tmp_path, flags, changes, cause):
    other = scored(tmp_path / "other", [1.0] * 4, *flags, **changes)
    for groups in ({"a": runs[0], "b": [other]}, {"a": [*runs[0], other]}):
        with pytest.raises(UserError, match=f"base0 and .*other cannot be compared: .*{cause}"):
            table_of(tmp_path / "t.md", groups)
    assert not (tmp_path / "t.md").exists()


def test_worlds_of_different_agents_are_refused_and_their_focal_agents_are_not(features, tmp_path):
    flags = ["--adv_cfg_path", "config.constant_velocity_av2_cfg", "--features_dir", features / "av2"]
    groups = {agents: [tmp_path / agents] for agents in ("scored", "complete")}
    for agents in groups:
        evaluate(tmp_path / agents, *flags, "--agents", agents)
    with pytest.raises(UserError, match="actor_mr is over different agents"):
        table_of(tmp_path / "t.md", groups)
    assert table_of(tmp_path / "t.csv", groups, "--metrics", "minfde_k")[1]["minfde_k_diff_high"] == "0.0"


def test_mistakes_are_named(runs, tmp_path):
    first, second = runs[1]
    (tmp_path / "empty").mkdir()
    cut = shutil.copytree(first, tmp_path / "cut")
    (cut / "report.json").write_text("{")
    mixed = shutil.copytree(first, tmp_path / "mixed")
    shutil.copy(second / "scene_totals.parquet", mixed)
    for words, cause in (
        (["a"], "has no folder"),
        (["a", first, first], "names a folder twice"),
        (["a", first, "--group", "a", second], "two groups are named a"),
        (["a\nb", first], "one line of text"),
        (["a", tmp_path / "empty"], "holds no report.json"),
        (["a", cut], "cut/report.json is not as eval.py wrote it"),
        (["a", mixed], "mixed/scene_totals.parquet does not add up"),
        (["a", first, "--metrics", "minfd_k"], "no metric minfd_k. Did you mean minfde_k"),
        (["a", first, "--output", "t.txt"], "must end in one of"),
        (["a", first, "--output", first / "scenes.csv"], "would be overwritten"),
    ):
        with pytest.raises(UserError, match=cause):
            compare.main(["--output", str(tmp_path / "t.md"), "--group", *map(str, words)])


def test_a_folder_of_the_first_release_is_compared_with_a_new_one(tmp_path):
    stored, old = ROOT / "tests" / "formats" / "v1" / "av1", tmp_path / "old"
    evaluate(old, "--predictions", stored / "predictions.parquet", "--features_dir", stored)
    (old / "scene_totals.parquet").unlink()
    shutil.copy(stored / "report.json", old)
    evaluate(tmp_path / "new", "--adv_cfg_path", "config.constant_velocity_av1_cfg", "--features_dir", stored)
    before, after = table_of(tmp_path / "t.csv", {"old": [old], "new": [tmp_path / "new"]})
    assert float(before["minfde_k"]) == read_json(stored / "metrics.json")["minfde_k"]
    assert float(after["minfde_k_diff"]) == pytest.approx(float(after["minfde_k"]) - float(before["minfde_k"]))


def test_without_totals_the_focal_agents_rows_give_the_same_intervals(runs, tmp_path):
    old = shutil.copytree(runs[1][1], tmp_path / "old")
    expected = table_of(tmp_path / "t.csv", {"base": runs[0], "old": [old]})
    (old / "scene_totals.parquet").unlink()
    assert table_of(tmp_path / "t.csv", {"base": runs[0], "old": [old]}) == expected
    assert float(expected[1]["mr_k_diff_low"]) < float(expected[1]["mr_k_diff_high"])


def test_a_report_says_what_made_it(trained, features, tmp_path, capsys):
    checkpoint, data = trained["av1"], ["--features_dir", str(features / "av1")]
    evaluate(tmp_path / "one", "--model_path", checkpoint, *data, "--set", "eval.miss_thres=1.5")
    report = read_json(tmp_path / "one" / "report.json")
    made_by, run = report["made_by"], read_json(checkpoint.parent / "config.json")
    (model,) = made_by["models"]
    assert model["checkpoint"]["sha256"] == hashlib.sha256(checkpoint.read_bytes()).hexdigest()
    assert (model["checkpoint"]["path"], model["checkpoint"]["run_id"]) == (str(checkpoint), run["run_id"])
    assert model["config"]["net"] == run["config"]["net"] and model["config"]["eval"]["miss_thres"] == 1.5
    assert made_by["command"][-4:] == [*data, "--set", "eval.miss_thres=1.5"]
    assert made_by["data"]["fingerprint"] == Store(features / "av1" / "val").fingerprint
    assert "ensemble" not in report

    file = tmp_path / "one" / "predictions.parquet"
    for flag, path in (("--model_path", checkpoint), ("--predictions", file)):
        evaluate(tmp_path / "two", flag, path, path, *data)
        report = read_json(tmp_path / "two" / "report.json")
        assert report["ensemble"] == 2 == json.dumps(report).count(f'"path": "{path}"')
    table_of(tmp_path / "t.md", {"both": [tmp_path / "two"]})
    assert "two is an ensemble of 2" in capsys.readouterr().out
