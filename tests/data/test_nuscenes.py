"""nuScenes, from made-up files: its reader, its metrics and its submission."""

import json
import math
import shutil
import zipfile

import numpy as np
import pytest

import preprocess
import visualize
from data.readers.nuscenes_map import centreline
from data.road_map import Element, Part
from data.store import Store
from data.vocabulary import Flag, Kind, Role
from tests.made_up_nuscenes import AGENTS, CITY, NOW, TARGETS, times_s, write_download
from tests.support import assert_pieces_lie_on_their_elements, evaluate, read_json
from utils.errors import UserError

BASELINE = ("--adv_cfg_path", "config.constant_velocity_nuscenes_cfg")


def preprocessed(root, folder, *flags):
    assert preprocess.main(["--data_dir", str(root), "--save_dir", str(folder), "--no_pbar", *flags]) == 0
    return folder


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nuscenes")
    return preprocessed(write_download(folder / "raw", drives=(3, 12, 4, 400)), folder / "features")


def path_of(name, frames):
    _, start, velocity, _ = AGENTS[name]
    return start + times_s()[frames, None] * velocity


def test_their_splits_become_ours_and_a_drive_is_a_group(stores):
    groups = {split: set(Store(stores / split).groups.values()) for split in ("train", "val", "test")}
    assert groups == {"train": {"scene-0400"}, "val": {"scene-0004"}, "test": {"scene-0003", "scene-0012"}}
    assert "test is nuScenes' val, with 8 targets" in read_json(stores / "test" / "manifest.json")["notes"]


def test_a_scene_has_every_agent_the_recording_car_and_the_true_times(stores):
    scene = Store(stores / "val", whole_map=True).find(f"d4f{NOW}")
    tracks, frames = scene.tracks, np.arange(NOW - 4, NOW + 13)
    row = {name: place for place, name in enumerate(tracks.ids)}
    assert tracks.role[[row["car4"], row["bus4"], row["walker4"]]].tolist() == [Role.FOCAL, Role.SCORED, Role.UNSCORED]
    assert tracks.kind[[row["bus4"], row["walker4"], row["cone4"]]].tolist() == [Kind.BUS, Kind.PEDESTRIAN, Kind.OTHER]
    assert tracks.ids[tracks.ego].tolist() == ["AV"]
    np.testing.assert_allclose(tracks.xy[row["AV"], :, 0] + scene.origin[0], 90 + 3 * times_s()[frames], atol=1e-4)
    np.testing.assert_allclose(tracks.xy[0] + scene.origin, path_of("car", frames), atol=1e-4)
    np.testing.assert_allclose(np.diff(scene.timestamps_s), np.diff(times_s()[frames]), atol=1e-5)
    assert tracks.size[0, 4].tolist() == [4.5, 2.0, 1.5]

    bus = row["bus4"]  # it arrives late, and its velocity is over the true gaps
    assert tracks.valid[bus].tolist() == [False] * 2 + [True] * 15
    np.testing.assert_allclose(tracks.velocity[bus, 2:], [(-1, 0.5)] * 15, atol=1e-5)
    np.testing.assert_allclose(tracks.heading[bus, 2:], math.atan2(0.5, -1), atol=1e-6)


def test_the_oldest_point_leaves_no_trace_in_the_others(stores, tmp_path):
    def move_it(tables):
        next(row for row in tables["sample_annotation"] if row["token"] == f"car4d4f{NOW - 4}")["translation"][1] += 2

    moved = preprocessed(write_download(tmp_path / "raw", drives=(4,), change=move_it), tmp_path, "--mode", "val")
    ours, theirs = (Store(folder / "val").find(f"d4f{NOW}").tracks for folder in (stores, moved))
    assert theirs.xy[0, 0, 1] == 2
    np.testing.assert_array_equal(ours.velocity[:, 1:], theirs.velocity[:, 1:])


def test_the_map_has_lanes_paint_stop_lines_crossings_and_the_drivable_area(stores):
    scene = Store(stores / "val", whole_map=True)[0]
    elements, lines = scene.map.elements, scene.map.lines
    kinds = [Element.LANE, Element.ROAD_LINE] * 2 + [Element.STOP_LINE, Element.CROSSING, Element.DRIVABLE_AREA]
    assert sorted(elements.kind.tolist()) == sorted(kinds)
    assert lines.part[elements.kind[lines.element] == Element.DRIVABLE_AREA].tolist() == [Part.OUTLINE, Part.HOLE]
    (boundary,) = np.flatnonzero(lines.part == Part.LEFT_BOUNDARY)
    assert lines.points(boundary)[:, :2].tolist() == [[90, 201.75], [140, 201.75]]
    assert len(scene.crossings) == 1
    assert_pieces_lie_on_their_elements(scene)

    turning = scene.lanes.flags[:, Flag.TURN_LEFT]
    assert turning.any() and (scene.lanes.flags[:, Flag.INTERSECTION] == turning).all()
    assert scene.lanes.flags[~turning, Flag.LEFT_CROSSABLE].all()
    np.testing.assert_allclose((scene.lanes.xy[turning] + scene.origin).max((0, 1)), (150, 212), atol=1e-3)


def test_a_centreline_ends_where_the_devkits_does():
    path = {"start_pose": [784.4807911378, 1889.4182732703, 0.2342681346], "shape": "RSR", "radius": 71.1115664877}
    points, turn_rad = centreline([path | {"segment_length": [0.0001604221, 1.1465452529, 19.2381876647]}])
    np.testing.assert_allclose(
        [*points[-1], turn_rad + 0.2342681346], [804.6818385, 1891.5801009, -0.0362694], atol=1e-6
    )


def test_the_mini_download_has_splits_of_its_own(tmp_path):
    folder = preprocessed(write_download(tmp_path / "raw", (61, 103), "v1.0-mini"), tmp_path / "features")
    assert [Store(folder / split)[0].id for split in ("train", "val", "test")] == ["d61f5", "d103f5", "d103f5"]


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("maps/expansion", f"{CITY}.json is missing.*nuscenes.org/download"),
        ("maps/prediction", "lacks maps/prediction/prediction_scenes.json.*nuscenes.org/download"),
        ("v1.0-trainval", "has no folder v1.0-trainval.*nuscenes.org/download"),
    ],
)
def test_a_missing_part_is_named_with_where_to_get_it(tmp_path, lost, message):
    shutil.rmtree(write_download(tmp_path / "raw") / lost)
    with pytest.raises(UserError, match=message):
        preprocessed(tmp_path / "raw", tmp_path / "features")


def test_a_truncated_table_is_named(tmp_path):
    path = write_download(tmp_path / "raw") / "v1.0-trainval" / "sample_annotation.json"
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(UserError, match=r"sample_annotation\.json.*truncated"):
        preprocessed(tmp_path / "raw", tmp_path / "features")


def test_the_baseline_divides_by_the_true_gap_and_steps_by_half_seconds(stores, tmp_path):
    scores = evaluate(tmp_path, *BASELINE, "--features_dir", stores, "--mode", "test")
    late_s = [abs(times_s()[now + 12] - times_s()[now] - 6) for now in (NOW, NOW + 1)]
    ahead_s = [abs(times_s()[now + 1 : now + 13] - times_s()[now] - np.arange(1, 13) / 2) for now in (NOW, NOW + 1)]
    speed = np.mean([math.hypot(*AGENTS[name][2]) for name in TARGETS])
    assert (scores["minfde_1"], scores["minade_10"]) == pytest.approx(
        speed * np.array([np.mean(late_s), np.mean(ahead_s)]), abs=1e-4
    )
    assert read_json(tmp_path / "report.json")["groups"] == 2


def submission(offsets, probabilities):
    """For each target of val, modes that lie at these offsets from the truth: [modes, 12 or 1, 2]."""
    return [
        {"instance": f"{name}4", "sample": f"d4f{now}", "probabilities": list(probabilities)}
        | {"prediction": (path_of(name, np.arange(now + 1, now + 13)) + offsets).tolist()}
        for now in (NOW, NOW + 1)
        for name in TARGETS
    ]


def score(entries, stores, folder, *flags):
    (folder / "theirs.json").write_text(json.dumps(entries))
    return evaluate(folder, "--features_dir", stores, "--predictions", folder / "theirs.json", *flags)


def test_the_first_modes_of_one_list_are_scored_each_by_its_own_best(stores, tmp_path):
    offsets = np.zeros((11, 12, 2))
    offsets[:, :, 1] = np.array([3, 9, 9, 9, 1, 0.5, 9, 9, 9, 9, 0])[:, None]
    offsets[1, -1, 1], offsets[4, 5, 1] = 0.25, 2.2  # one ends well, and one strays on its way
    scores = score(submission(offsets[::-1], np.arange(1, 12) / 66), stores, tmp_path)
    expected = {"minade_1": 3, "minade_5": 1.1, "minade_10": 0.5, "minfde_5": 0.25, "mr_5": 1, "mr_10": 0}
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-6)
    assert score(submission(offsets[:2], [0.5, 0.5]), stores, tmp_path)["minfde_1"] == pytest.approx(0.25, abs=1e-6)


def test_a_mode_is_off_the_road_outside_the_area_or_in_a_hole(stores, tmp_path):
    entries = submission(np.zeros((4, 1, 2)), [0.4, 0.3, 0.2, 0.1])
    xs = np.linspace(100, 133, 12)  # no point is on the island, though the spline between two is
    modes = [[(x, y) for x in xs] for y in (196, 201.3, 193)] + [[(110, 200)] * 12]
    assert score([entry | {"prediction": modes} for entry in entries], stores, tmp_path)["off_road"] == 0.5


def test_the_figure_of_the_worst_scene_shows_its_worst_target(stores, tmp_path):
    entries = submission(np.zeros((1, 1, 2)), [1.0])
    entries[3] = submission(np.full((1, 1, 2), (3, 4)), [1.0])[3]  # the bus, which is not the focal agent
    (tmp_path / "theirs.json").write_text(json.dumps(entries))
    flags = ["--features_dir", stores, "--predictions", tmp_path / "theirs.json", "--output", tmp_path / "worst.svg"]
    visualize.main([*map(str, flags), "--worst", "1"])
    assert "ends 5.00 m off" in (tmp_path / "worst-01-d4f6.svg").read_text()


def test_a_submission_is_written_zipped_and_scores_as_it_was_read(stores, tmp_path):
    offsets = np.random.default_rng(0).normal(0, 2, (25, 12, 2))
    scores = score(submission(offsets, np.full(25, 0.04)), stores, tmp_path, "--submission", tmp_path / "ours.zip")
    with zipfile.ZipFile(tmp_path / "ours.zip") as archive:
        entries = json.loads(archive.read("submission.json"))
    assert [np.shape(entry["prediction"]) for entry in entries] == [(25, 12, 2)] * 4
    assert all((np.diff(entry["probabilities"]) < 0).all() for entry in entries)
    again = evaluate(tmp_path / "again", "--features_dir", stores, "--predictions", tmp_path / "ours.zip")
    assert again == pytest.approx(scores, abs=1e-6)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda entries: entries[:-1], "bus4"),
        (lambda entries: entries + entries[:1], "car4_d4f5 is there twice"),
        (lambda entries: [entry | {"probabilities": [1]} for entry in entries], "a probability for each"),
        (lambda entries: {"results": entries}, "not a nuScenes submission"),
    ],
)
def test_a_faulty_submission_is_refused(stores, tmp_path, spoil, message):
    with pytest.raises(UserError, match=message):
        score(spoil(submission(np.zeros((2, 1, 2)), [0.5, 0.5])), stores, tmp_path)
