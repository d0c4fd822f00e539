"""The columns that a reviewer asks for, and the search for where a model fails."""

import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import torch

import compare
import export
import visualize
from data.scene import Scene
from data.store import Store
from data.store.writer import write_store
from evaluation.truth import circumstances, truth_of
from loader import Predictor
from tests.support import TINY, USER, evaluate, read_json
from utils.errors import UserError

CONSTANT = ["--adv_cfg_path", "config.constant_velocity_av1_cfg"]


@pytest.fixture(scope="module")
def results(features, trained, tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("columns"), ["--features_dir", features / "av1"]
    evaluate(folder / "constant", *data, *CONSTANT)
    evaluate(folder / "known", *data, "--adv_cfg_path", USER / "known_density_cfg.py")
    evaluate(
        folder / "routecast",
        *data,
        "--model_path",
        trained["av1"],
        "--baseline",
        folder / "constant/predictions.parquet",
    )
    return folder


def test_nll_equals_a_hand_calculation(features, results):
    squares = np.array(
        [np.square(one.tracks.xy[0, -1] - one.tracks.xy[0, 19]).sum() for one in Store(features / "av1/val")]
    )
    density = sum(w * np.exp(-squares / (2 * m**2)) / (2 * np.pi * m**2) for w, m in ((0.25, 5), (0.75, 20)))
    np.testing.assert_allclose(pd.read_csv(results / "known/scenes.csv")["nll"], -np.log(density), rtol=1e-5)
    assert read_json(results / "known/metrics.json")["nll"] == pytest.approx(-np.log(density).mean())
    assert "nll" not in read_json(results / "constant/metrics.json")


def test_routecasts_nll_is_that_of_its_predictor(features, trained, results):
    scene, predictor = Store(features / "av1/val")[0], Predictor.from_checkpoint(trained["av1"], "cpu")
    expected = -predictor.log_likelihood(scene, truth_of(scene, "focal").xy[:, None], "focal")[0, 0]
    assert pd.read_csv(results / "routecast/scenes.csv")["nll"][0] == pytest.approx(expected, rel=1e-4)


def test_flops_count_attention_and_compare_shows_the_costs(results, tmp_path):
    constant, known, routecast = (
        read_json(results / name / "report.json") for name in ("constant", "known", "routecast")
    )
    assert known["flops"] - constant["flops"] == 1600 and routecast["flops"] > routecast["parameters"]
    groups = ["--group", "a", results / "constant", "--group", "b", results / "routecast"]
    compare.main(
        [*map(str, groups), "--output", str(tmp_path / "t.md"), "--metrics", "parameters", "flops", "latency_ms"]
    )
    cells = (tmp_path / "t.md").read_text().replace("*", "").splitlines()[3].split(" | ")[2:]
    assert cells == [f"{routecast['parameters']:,}", f"{routecast['flops']:,.0f}", f"{routecast['latency_ms']:.2f} |"]


def test_a_forecast_that_takes_gradients_is_scored_without_flops(features, results, tmp_path):
    flags = ["--adv_cfg_path", USER / "known_density_cfg.py", "--set", "net.network=known_density:Guided"]
    scores = evaluate(tmp_path, "--features_dir", features / "av1", *flags)
    assert (
        scores == read_json(results / "constant/metrics.json") and read_json(tmp_path / "report.json")["flops"] is None
    )


def braking_scene(scene_id="scene", stop=1.0):
    """The focal car drives at 10 m/s, and then at `stop` of that. One car is 5 m from it, and another 50 m."""
    time_s = np.arange(-19, 31) / 10
    x = 10 * np.where(time_s > 0, stop * time_s, time_s)
    cars = [
        pd.DataFrame({"id": name, "timestep": range(50), "x": x, "y": y})
        for name, y in (("007", 0), ("8", 5), ("9", 50))
    ]
    return Scene.from_dataframe(pd.concat(cars), now=19, scene_id=scene_id)


def test_an_agents_circumstances():
    scene = braking_scene(stop=0.5)
    scene = replace(scene, tracks=replace(scene.tracks, difficulty=np.array([2, 0, 1])))
    found = {name: values.round(4).tolist() for name, values in circumstances(truth_of(scene, "all")).items()}
    assert found == {"speed_m_s": [10] * 3, "neighbours": [1, 1, 0], "cv_error_m": [15] * 3, "difficulty": [2, 0, 1]}


def test_the_break_downs_share_out_the_agents_by_quartiles(results):
    report, rows = read_json(results / "constant/report.json"), pd.read_csv(results / "constant/scenes.csv")
    for title, column in (("speed", "speed_m_s"), ("crowding", "neighbours"), ("cv_error", "cv_error_m")):
        parts = report[f"by_{title}"]
        assert sum(part["minfde_k"]["count"] for part in parts.values()) == len(rows) and len(parts) > 1
        lowest = rows[rows[column].round(2) <= rows[column].round(2).quantile(0.25)]
        assert next(iter(parts.values()))["minfde_k"]["mean"] == pytest.approx(lowest["minfde_k"].mean())


class Stops:
    data_ver, items = "av1", ["=1+1", "<script>&", "0042", "steady"]

    def fingerprint(self, items):
        return ""

    def reader(self):
        return self

    def read(self, item):
        return braking_scene(item, [0.2, 0.0, 0.5, 1.0][self.items.index(item)])


class Headings(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert all(value.startswith("data:") for name, value in attributes if name in ("src", "href"))

    def handle_data(self, data):
        self.texts += re.findall(r"Scene (.*), track (.*):", data)


def test_a_page_shows_the_worst_scenes_and_keeps_ids_as_text(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_store(Stops(), tmp_path / "val")
    (
        evaluate(tmp_path / "a", "--features_dir", ".", *CONSTANT),
        evaluate(tmp_path / "b", "--features_dir", ".", "--model_path", trained["av1"]),
    )

    def shown(*flags, files=("a/predictions.parquet",)):
        visualize.main(
            ["--features_dir", ".", "--inches", "2", "--output", "page.html", *flags, "--predictions", *files]
        )
        return Headings(tmp_path / "page.html")

    page = shown("--worst", "2")
    assert page.texts == [("<script>&", "007"), ("=1+1", "007")] and "script" not in page.tags
    assert page.tags.count("img") == 2
    assert shown("--worst", "3", "--where", "cv_error_m<20", "scenario_id!=steady", "kind=Vehicle").texts == [
        ("0042", "007")
    ]
    (tmp_path / "alone.parquet").write_bytes((tmp_path / "a/predictions.parquet").read_bytes())
    assert shown("--worst", "1", files=["alone.parquet"]).texts == page.texts[:1]
    a, b = (pd.read_csv(f"{name}/scenes.csv", dtype={"scenario_id": str}) for name in "ab")
    furthest = a["scenario_id"][(a["minade_k"] - b["minade_k"]).abs().idxmax()].removeprefix("'")
    both = ("a/predictions.parquet", "b/predictions.parquet")
    assert shown("--differ", "1", "--by", "minade_k", files=both).texts == [(furthest, "007")]
    for flags, cause in [
        ("--where sped_m_s>1", "speed_m_s"),
        ("--where kind=bus", "no agent"),
        ("--by kind", "no column of"),
    ]:
        with pytest.raises(UserError, match=cause):
            shown("--worst", "1", *flags.split())


def test_a_predictor_takes_track_ids(trained):
    predictor, scene = Predictor.from_checkpoint(trained["av1"], "cpu"), braking_scene()
    chosen = predictor.predict(scene, [9, "007"])
    assert chosen.track_ids == ["9", "007"] and np.array_equal(chosen.xy, predictor.predict(scene).xy[[2, 0]])
    with pytest.raises(UserError, match="no track 07 .*Did you mean 007"):
        predictor.predict(scene, ["07"])


def test_weights_alone_and_a_bare_state_dict_give_the_same_scores(features, trained, results, tmp_path):
    export.main(["--model_path", str(trained["av1"]), "--output", str(tmp_path / "weights.tar")])
    weights = torch.load(tmp_path / "weights.tar", weights_only=True)
    torch.save(weights["state_dict"], tmp_path / "bare.pt")
    data, expected = ["--features_dir", features / "av1"], read_json(results / "routecast/metrics.json")["minfde_k"]
    config = ["--adv_cfg_path", "config.routecast_av1_cfg", "--set", *TINY["routecast"]]
    assert "opt_state" not in weights
    assert evaluate(tmp_path, *data, "--model_path", tmp_path / "weights.tar")["minfde_k"] == expected
    assert evaluate(tmp_path, *data, "--model_path", tmp_path / "bare.pt", *config)["minfde_k"] == expected
    with pytest.raises(UserError, match="has trained on"):
        evaluate(tmp_path, *data, "--model_path", tmp_path / "weights.tar", "--mode", "train")
    with pytest.raises(UserError, match="Name its config"):
        evaluate(tmp_path, *data, "--model_path", tmp_path / "bare.pt")
    with pytest.raises(UserError, match="would be lost"):
        export.main(["--model_path", str(tmp_path / "weights.tar"), "--output", str(trained["av1"])])
