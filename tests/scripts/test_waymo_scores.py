import tarfile
from dataclasses import replace

import numpy as np
import pytest

import compare
import preprocess
import train
import visualize
from data.readers.waymo import read_scenario
from data.readers.waymo_format import SubmissionMessage
from data.spec import WAYMO
from data.store import Store
from evaluation.metrics.waymo import Boxes, Match, Ranking, Shape, shape_of, share_area, states_of
from tests.made_up_waymo import GREEN, NOW, scenario, write_waymo
from tests.support import TINY, evaluate, history, predictor_for, read_json
from utils.errors import UserError

CONSTANT = ("--adv_cfg_path", "config.constant_velocity_waymo_cfg")


def stored(raw, folder, *flags):
    assert not preprocess.main(["--data_dir", str(raw), "--save_dir", str(folder), "--workers", "1", *flags])
    return folder


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """By the challenge."""
    folder = tmp_path_factory.mktemp("waymo")
    raw = write_waymo(folder / "raw")
    return {name: stored(raw, folder / name, "--convention", name) for name in ("marginal", "interactive")}


@pytest.fixture(scope="module")
def golden(shared, tmp_path_factory):
    """The features, and what Waymo's own scorer says of the two submissions."""
    features = stored(shared / "data" / "waymo_made_up", tmp_path_factory.mktemp("golden"))
    return features, read_json(shared / "spec" / "golden" / "waymo_synthetic_metrics.json")


@pytest.fixture(scope="module")
def submitted(stores, tmp_path_factory):
    folder = tmp_path_factory.mktemp("submitted")
    evaluate(folder, *CONSTANT, "--features_dir", stores["marginal"], "--submission", folder / "s.binproto")
    return (folder / "s.binproto").read_bytes()


@pytest.mark.parametrize("kind", ["marginal", "joint"])
def test_every_cell_is_that_of_waymos_scorer(shared, golden, tmp_path, kind):
    features, expected = golden
    path = shared / "spec" / "golden" / f"waymo_synthetic_{kind}.binproto"
    ours = evaluate(tmp_path, "--predictions", path, "--features_dir", features)
    cells = expected[kind]["metrics"]
    assert len(cells) == 9
    for name in cells["vehicle_3s"]:
        values = {f"{cell}/{name}": of_cell[name] for cell, of_cell in cells.items()}
        assert {key: ours[key] for key in values} == pytest.approx(values, abs=1e-6)
        assert ours[name] == pytest.approx(np.mean(list(values.values())), abs=1e-6)
        interval = read_json(tmp_path / "report.json")["metrics"][name]
        assert interval["low"] < ours[name] < interval["high"]


def test_every_shape_is_that_of_waymos_scorer(golden):
    features, expected = golden
    store = Store(features / "val", whole_map=True)
    for name, shape in expected["shape_class"].items():
        scene_id, track = name.split("/")
        scene = store.find(scene_id)
        assert Shape(shape_of(states_of(scene), scene.tracks.ids.tolist().index(track))).name == shape.upper()


def test_average_precision_by_hand():
    """Two groups. The first one's second match comes between the first matches, and a miss ties with the last."""
    outcome = np.array([Match.FIRST_MATCH, Match.FURTHER_MATCH, Match.FIRST_MATCH, Match.MISS])
    ranking = Ranking(np.array([0.9, 0.8, 0.5, 0.5]), outcome, np.array([1, 0, 1, 0], bool), np.array([0, 0, 1, 1]))
    assert ranking.average_precisions(np.array([1, 1])) == pytest.approx(((1 + 2 / 4) / 2, (1 + 2 / 3) / 2))
    assert ranking.average_precisions(np.array([0, 3])) == pytest.approx((0.5, 0.5))


@pytest.mark.parametrize(
    ("xy", "heading", "size", "overlap"),
    [((3.9, 0), 0, (4, 2), True), ((4, 0), 0, (4, 2), False), ((0, 0), 0, (0, 2), False)]
    + [((2.8, 1.8), np.pi / 4, (4, 0.5), True), ((2.8, 1.8), -np.pi / 4, (4, 0.5), False)],
)
def test_boxes_overlap_where_they_share_area(xy, heading, size, overlap):
    car = Boxes(np.zeros(2), np.array(0.0), np.array([4.0, 2.0]))
    assert share_area(car, Boxes(np.array(xy), np.array(heading), np.array(size))) == overlap


@pytest.mark.parametrize("challenge", ["marginal", "interactive"])
def test_validation_eval_and_the_submission_give_the_same_scores(stores, tmp_path, challenge, no_figures):
    features = ["--features_dir", str(stores[challenge])]
    flags = "--adv_cfg_path config.routecast_waymo_cfg --train_epochs 1 --device cpu --workers 0 --no_pbar --data_aug"
    flags += " --rank_metric mean_average_precision"
    train.main([*flags.split(), *features, "--output_dir", str(tmp_path), "--set", *TINY["routecast"]])
    archive = tmp_path / "entry.tar.gz"
    model = ["--model_path", tmp_path / "best.tar", "--submission", archive]
    ours = evaluate(tmp_path / "model", *model, *features, "--submission_info", "authors=A. N. Other, Zoë")
    again = evaluate(tmp_path / "file", "--predictions", archive, "--features_dir", stores["marginal"])
    official = {key: value for key, value in ours.items() if "/" in key}
    assert len(official) == (54 if challenge == "marginal" else 18) and ours["min_fde"] > 0
    for other in (history(tmp_path)[-1], again):
        assert {key: other[key] for key in official} == pytest.approx(official, abs=1e-3)

    with tarfile.open(archive) as members:
        message = SubmissionMessage.FromString(members.extractfile("submission.binproto").read())
    assert (message.kind, list(message.authors)) == (1 + (challenge == "interactive"), ["A. N. Other", "Zoë"])
    assert message.HasField("uses_lidar_data") and message.num_model_parameters.endswith("K")


def test_constant_velocity_is_right_about_steady_tracks_and_is_tabled_and_drawn(stores, submitted, tmp_path):
    path = tmp_path / "s.binproto"
    path.write_bytes(submitted)
    flags = ["--predictions", str(path), "--features_dir", str(stores["marginal"])]
    scores = evaluate(tmp_path / "cv", *flags)
    assert scores["min_fde"] < 1e-3 and scores["miss_rate"] == scores["overlap_rate"] == 0
    assert scores["soft_mean_average_precision"] == 1
    compare.main(["--group", "cv", str(tmp_path / "cv"), "--output", str(tmp_path / "table.csv")])
    assert "mean_average_precision" in (tmp_path / "table.csv").read_text()
    visualize.main([*flags, "--scene", "va1", "--output", str(tmp_path / "scene.svg")])
    assert all(label in (tmp_path / "scene.svg").read_text() for label in ("signal: stop", "stop sign", "road edge"))


def test_the_test_split_is_submitted_without_labels(stores, tmp_path, capsys):
    flags = ["--features_dir", stores["marginal"], "--mode", "test", "--submission", tmp_path / "s.binproto"]
    assert evaluate(tmp_path, *CONSTANT, *flags) is None and "account_name=" in capsys.readouterr().out
    scenarios = SubmissionMessage.FromString((tmp_path / "s.binproto").read_bytes()).scenarios
    assert [[agent.id for agent in one.marginal.agents] for one in scenarios] == [[20, 30, 40]] * 4
    with pytest.raises(UserError, match="scored"):
        evaluate(tmp_path / "focal", *CONSTANT, *flags, "--agents", "focal")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda first: first.marginal.agents[0].modes[0].path.x.pop(), "15 x and 16 y"),
        (lambda first: first.marginal.agents[0].modes[0].path.x.__setitem__(0, np.nan), "not finite"),
        (lambda first: first.marginal.agents.pop(), "40"),
        (lambda first: setattr(first.marginal.agents[1], "id", 20), "a track twice"),
        (lambda first: setattr(first, "id", "va1"), "va1 is there twice"),
        (lambda first: setattr(first, "id", "other"), "va0"),
        (lambda first: first.joint.worlds.add(), "partly marginal"),
    ],
)
def test_a_faulty_submission_is_refused_by_its_cause(stores, submitted, tmp_path, spoil, cause):
    message = SubmissionMessage.FromString(submitted)
    spoil(message.scenarios[0])
    (tmp_path / "s.binproto").write_bytes(message.SerializeToString())
    with pytest.raises(UserError, match=cause):
        evaluate(tmp_path, "--predictions", tmp_path / "s.binproto", "--features_dir", stores["marginal"])


def test_routecast_reads_the_signal_on_its_route_but_not_its_future():
    predictor = predictor_for("routecast", "waymo")
    red, green = (read_scenario(scenario("a", signal=state), WAYMO) for state in (4, GREEN))
    stays_red = red.lanes.signal.copy()
    stays_red[:, NOW:] = stays_red[:, NOW, None]
    at_red, at_green = predictor.predict(red).xy, predictor.predict(green).xy
    assert np.abs(at_red[0] - at_green[0]).max() > 1e-3
    np.testing.assert_array_equal(at_red[1], at_green[1])  # the pedestrian is on no lane
    np.testing.assert_array_equal(
        predictor.predict(replace(red, lanes=replace(red.lanes, signal=stays_red))).xy, at_red
    )
