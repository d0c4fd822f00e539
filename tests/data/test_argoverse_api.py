"""Objects of `argoverse-api` in, and its dicts out. The tests that need that package, and its maps, skip without it."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from data.readers.argoverse import find_splits
from data.road_map import Link, Part
from data.scene import Scene
from data.store import Store
from data.store.writer import write_store
from data.vocabulary import Flag
from evaluation.argoverse_api import to_argoverse
from evaluation.predictions import PredictionFile
from evaluation.report import OFFICIAL_NAMES
from tests.support import assert_same_scene, evaluate, predictor_for
from utils.errors import UserError


def stand_in_for_the_map(scene):
    """With the attributes of an `ArgoverseMap`, and the lanes of this scene."""
    elements, links, segments = scene.map.elements, scene.map.links, {}
    for row, (name, flags) in enumerate(zip(elements.ids, elements.flags, strict=True)):
        linked = {kind: links.other_id[(links.element == row) & (links.kind == kind)].astype(int) for kind in Link}
        segments[int(name)] = SimpleNamespace(
            id=int(name),
            centerline=scene.map.line(row, Part.CENTRE)[:, :2],
            turn_direction="LEFT" if flags[Flag.TURN_LEFT] else "RIGHT" if flags[Flag.TURN_RIGHT] else "NONE",
            has_traffic_control=flags[Flag.TRAFFIC_CONTROL],
            is_intersection=flags[Flag.INTERSECTION],
            l_neighbor_id=next(iter(linked[Link.LEFT_NEIGHBOUR]), None),
            r_neighbor_id=next(iter(linked[Link.RIGHT_NEIGHBOUR]), None),
            predecessors=linked[Link.PREDECESSOR].tolist() or None,
            successors=linked[Link.SUCCESSOR].tolist() or None,
        )
    return SimpleNamespace(
        city_lane_centerlines_dict={scene.city: segments},
        city_halluc_bbox_table={scene.city: []},
        city_halluc_tableidx_to_laneid_map={scene.city: {}},
    )


def test_a_loader_or_its_frame_gives_the_scene_that_the_file_does(raw):
    path = next(raw.glob("av1/val/data/*.csv"))
    expected, frame = Scene.from_path(path), pd.read_csv(path, converters={"X": float, "Y": float})
    city_map = stand_in_for_the_map(expected)
    from_loader = Scene.from_argoverse(SimpleNamespace(seq_df=frame, current_seq=path), city_map)
    for scene in (from_loader, Scene.from_argoverse(frame, city_map, path.stem)):
        assert_same_scene(scene, expected)
        assert scene.id == expected.id and np.array_equal(scene.map.links.other_id, expected.map.links.other_id)
    faults = {"no column X": frame.drop(columns="X"), "the map's cities are": frame.assign(CITY_NAME="OSLO")}
    for message, sequence in (faults | {"Scene.from_path": path}).items():
        with pytest.raises(UserError, match=message):
            Scene.from_argoverse(sequence, city_map)


def test_the_dicts_hold_each_focal_agents_modes_from_the_most_probable_down(features):
    scenes = [Store(features / "av1" / "val")[0], Store(features / "av1" / "test")[0]]
    forecasts = predictor_for("lanecast", "av1").predict_batch(scenes)
    dicts, (labelled, unlabelled) = to_argoverse(scenes, forecasts), (int(scene.id) for scene in scenes)
    order = np.argsort(-forecasts[0].prob[0])
    np.testing.assert_array_equal(dicts["forecasted_trajectories"][labelled], forecasts[0].xy[0, order])
    np.testing.assert_allclose(dicts["forecasted_probabilities"][labelled], forecasts[0].prob[0, order], rtol=1e-6)
    np.testing.assert_array_equal(dicts["gt_trajectories"][labelled], scenes[0].tracks.xy[0, 20:] + scenes[0].origin)
    assert list(dicts["gt_trajectories"]) == [labelled] and list(dicts["city_names"]) == [labelled, unlabelled]
    with pytest.raises(UserError, match="is paired with the forecast for"):
        to_argoverse(scenes, forecasts[::-1])
    with pytest.raises(UserError, match="two scenes have the id"):
        to_argoverse([scenes[0]] * 2, [forecasts[0]] * 2)


@pytest.fixture(scope="module")
def argoverse_map():
    map_api = pytest.importorskip("argoverse.map_representation.map_api")
    if not map_api.ROOT.is_dir():
        pytest.skip(f"argoverse-api has no maps in {map_api.ROOT}")
    return map_api.ArgoverseMap()


def test_the_packages_own_objects_give_the_scenes_that_the_files_do(argoverse_map, shared):
    from argoverse.data_loading.argoverse_forecasting_loader import ArgoverseForecastingLoader

    for split in ("val", "test_obs"):
        for sequence in ArgoverseForecastingLoader(shared / "data" / "av1" / split / "data"):
            scene, expected = Scene.from_argoverse(sequence, argoverse_map), Scene.from_path(sequence.current_seq)
            assert_same_scene(scene, expected, atol=1e-5)  # pandas reads a number's last digit loosely
            assert scene.id == expected.id and np.array_equal(scene.map.links.other_id, expected.map.links.other_id)


def test_the_packages_own_metrics_equal_ours(argoverse_map, shared, trained, tmp_path, monkeypatch):
    from argoverse.evaluation import eval_forecasting

    monkeypatch.setattr(eval_forecasting, "ArgoverseMap", lambda: argoverse_map)  # which is slow to build again
    (source,) = find_splits(shared / "data" / "av1", "val", argoverse_map.map_files_root).values()
    write_store(source, tmp_path / "val")
    ours = evaluate(tmp_path, "--model_path", trained["av1"], "--features_dir", tmp_path)
    store, file = Store(tmp_path / "val"), PredictionFile(tmp_path / "predictions.parquet")
    scenes = [store[i] for i in range(len(store))]
    dicts = to_argoverse(scenes, [file.forecast(scene.id) for scene in scenes])
    for k, suffix in ((6, "_k"), (1, "_1")):
        theirs = eval_forecasting.compute_forecasting_metrics(**dicts, max_n_guesses=k, horizon=30, miss_threshold=2)
        expected = {name: ours[key.removesuffix("_k") + suffix] for key, name in OFFICIAL_NAMES["av1"].items()}
        assert theirs == pytest.approx(expected, abs=1e-6)
