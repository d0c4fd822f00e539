"""Argoverse's formats as other people write them: trimmed, for other cities, or small on disk and huge unpacked."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import preprocess
from data.scene import Scene
from data.store import Store
from evaluation.predictions import PredictionFile
from tests.support import assert_same_scene, evaluate
from utils.errors import UserError

POOLS = []  # a memory pool must outlive whatever was allocated from it


@pytest.fixture
def scenario(raw, tmp_path):
    """The path of a scenario's table, which a test may change."""
    return shutil.copytree(raw / "av2" / "val" / "2", tmp_path / "2") / "scenario_2.parquet"


def test_the_last_observed_step_is_the_present_of_a_trimmed_scenario(scenario):
    whole, rows = Scene.from_path(scenario), pd.read_parquet(scenario)
    rows = rows[rows.timestep >= 30]
    rows.assign(timestep=rows.timestep - 30, num_timestamps=80).to_parquet(scenario)
    trimmed = Scene.from_path(scenario)
    np.testing.assert_array_equal(trimmed.origin, whole.origin)
    np.testing.assert_array_equal(trimmed.tracks.xy[0, 30:], whole.tracks.xy[0, 30:])
    assert not trimmed.tracks.valid[:, :30].any()


def test_a_scenario_with_a_longer_past_names_the_rows_that_it_leaves_out(scenario):
    rows = pd.read_parquet(scenario)
    later = Scene.from_path(scenario).origin + Scene.from_path(scenario).tracks.xy[0, 59]
    rows.assign(observed=rows.timestep < 60).to_parquet(scenario)
    with pytest.warns(UserWarning, match="rows lie outside"):
        np.testing.assert_allclose(Scene.from_path(scenario).origin, later, atol=1e-4)


def test_a_trimmed_scenario_that_does_not_say_where_its_present_is_gets_refused(scenario):
    rows = pd.read_parquet(scenario).drop(columns="observed")
    rows[rows.timestep < 80].assign(num_timestamps=80).to_parquet(scenario)
    with pytest.raises(UserError, match="scenario_2.parquet: it has 80 timestamps, and no column observed"):
        Scene.from_path(scenario)


def test_a_height_that_is_nan_leaves_the_same_scene(scenario):
    clean, path = Scene.from_path(scenario), scenario.with_name("log_map_archive_2.json")
    archive = json.loads(path.read_text())
    next(iter(archive["drivable_areas"].values()))["area_boundary"][0]["z"] = float("nan")
    next(iter(archive["lane_segments"].values()))["left_lane_boundary"][0]["z"] = float("nan")
    path.write_text(json.dumps(archive))
    assert_same_scene(Scene.from_path(scenario), clean)


def test_a_scenario_with_an_unused_empty_category_is_the_same_scene(scenario):
    clean, rows = Scene.from_path(scenario), pd.read_parquet(scenario)
    for name in ("track_id", "object_type", "city", "focal_track_id"):
        rows[name] = pd.Categorical(rows[name], ["", *rows[name].unique()])
    rows.to_parquet(scenario)
    assert_same_scene(Scene.from_path(scenario), clean)
    rows.assign(track_id=rows.track_id.mask(rows.index == 3)).to_parquet(scenario)
    with pytest.raises(UserError, match="scenario_2.parquet: a row has no track id"):
        Scene.from_path(scenario)


def repeated_text(rows, letters):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["0" * letters])


def peak_bytes_of_refusal(read, cause):
    pool, before = pa.proxy_memory_pool(pa.default_memory_pool()), pa.default_memory_pool()
    POOLS.append(pool)
    pa.set_memory_pool(pool)
    try:
        with pytest.raises(UserError, match=cause):
            read()
    finally:
        pa.set_memory_pool(before)
    return pool.max_memory()


@pytest.mark.parametrize("column", ["position_x", "timestep", "track_id"])
def test_a_small_scenario_that_unpacks_to_gigabytes_is_refused_unpacked(scenario, column):
    table = pq.read_table(scenario).take(np.zeros(100_000, int))
    table = table.set_column(table.column_names.index(column), column, repeated_text(len(table), 20_000))
    pq.write_table(table, scenario, store_schema=False)
    assert scenario.stat().st_size < 2**17
    assert peak_bytes_of_refusal(lambda: Scene.from_path(scenario), "scenario_2.parquet: .*over the limit") < 2**26


def test_so_is_a_file_of_predictions(tmp_path):
    paths = dict.fromkeys(["predicted_trajectory_x", "predicted_trajectory_y"], [[0.0]] * 1000)
    columns = {"scenario_id": repeated_text(1000, 10**6), "track_id": ["a"] * 1000, "probability": np.ones(1000)}
    pq.write_table(pa.table(columns | paths), tmp_path / "p.parquet", store_schema=False)
    assert peak_bytes_of_refusal(lambda: PredictionFile(tmp_path / "p.parquet"), "p.parquet: .*over the limit") < 2**26


def write_own_city(folder, steps):
    """One car that drives along the only lane of a city named BSP."""
    nodes = "".join(f'<node id="{i}" x="{10 * i}" y="0"/>' for i in range(10))
    lane = "".join(f'<nd ref="{i}"/>' for i in range(10))
    for name in ("map_files", "val/data"):
        (folder / name).mkdir(parents=True)
    (folder / "map_files" / "pruned_nuscenes_BSP_10318_vector_map.xml").write_text(
        f'<ArgoverseVectorMap>{nodes}<way lane_id="1">{lane}</way></ArgoverseVectorMap>'
    )
    time = np.arange(steps)
    car = {"TIMESTAMP": time / 10, "TRACK_ID": "a", "OBJECT_TYPE": "AGENT", "X": 1.0 * time, "Y": 0, "CITY_NAME": "BSP"}
    pd.DataFrame(car).to_csv(folder / "val" / "data" / "1.csv", index=False)


def test_any_city_that_has_a_map_is_read(tmp_path):
    write_own_city(tmp_path / "raw", 50)
    assert preprocess.main(["--data_dir", str(tmp_path / "raw"), "--save_dir", str(tmp_path), "--no_pbar"]) == 0
    scene = Store(tmp_path / "val")[0]
    assert (scene.city, len(scene.lanes.xy)) == ("BSP", 9)


@pytest.mark.parametrize(("road_ends_m", "compliance"), [(60, 1), (40, 0)])
def test_a_citys_raster_gives_its_drivable_area_compliance(tmp_path, road_ends_m, compliance):
    """The forecast runs from x = 20 to x = 49, along y = 0."""
    write_own_city(tmp_path / "raw", 50)
    road = np.zeros((10, 100))
    road[5, : road_ends_m + 2] = 1
    maps = tmp_path / "raw" / "map_files"
    np.save(maps / "BSP_10318_driveable_area_mat_2019_05_28.npy", road)
    np.save(maps / "BSP_10318_npyimage_to_city_se2_2019_05_28.npy", [[1, 0, 2], [0, 1, 5], [0, 0, 1]])
    preprocess.main(["--data_dir", str(tmp_path / "raw"), "--save_dir", str(tmp_path), "--no_pbar"])
    metrics = evaluate(tmp_path, "--adv_cfg_path", "config.constant_velocity_av1_cfg", "--features_dir", tmp_path)
    assert metrics["dac_1"] == compliance


def test_a_long_recording_is_not_called_truncated(tmp_path):
    write_own_city(tmp_path, 80)
    with pytest.raises(UserError, match="1.csv: 80 distinct timestamps.*Cut a longer recording") as refusal:
        Scene.from_path(tmp_path / "val" / "data" / "1.csv")
    assert "is the file truncated" not in str(refusal.value)


@pytest.mark.parametrize("name", ["val.tar", "forecasting_val_v1.1.tar.gz", "downloads/val.zip"])
def test_a_download_that_was_not_unpacked_is_named(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    with pytest.raises(UserError, match=f"{name}. Unpack them first"):
        preprocess.main(["--data_dir", str(tmp_path), "--save_dir", str(tmp_path / "features")])
