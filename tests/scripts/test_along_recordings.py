import numpy as np
import pandas as pd
import pytest
from PIL import Image

import preprocess
import visualize
from data.recordings import Recording, lanes
from data.spec import AV1
from data.store import Store
from loader import Predictor
from tests.made_up_recordings import drive, write_geojson, write_sensor_log
from tests.support import assert_same_scene, evaluate, read_json
from utils.errors import UserError


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    drive(hz=25).rename(columns={"time": "time_s"}).to_csv("drive.csv", index=False)
    write_geojson(tmp_path / "lanes.geojson")
    return tmp_path


def cut(flags):
    return preprocess.main(f"{flags} --save_dir features --workers 1 --no_pbar".split())


def test_tracks_are_cut_at_a_stride_scored_and_animated(files, capsys):
    assert cut("--tracks drive.csv --lanes lanes.geojson --data_ver av1 --mode val --stride 10") == 0
    store = Store("features/val", whole_map=True)
    assert store.column("id").tolist() == ["drive-19", "drive-29", "drive-39"]
    assert_same_scene(store[1], Recording.from_path("drive.csv", "lanes.geojson").windows(AV1).scene(29))

    scores = evaluate(files, "--adv_cfg_path", "config.constant_velocity_av1_cfg", "--features_dir", "features")
    assert 0 < scores["minfde_k"] < 1.5 and read_json(files / "report.json")["groups"] == 2
    flags = "--features_dir features --predictions predictions.parquet --inches 3 --output drive.gif --recording"
    visualize.main([*flags.split(), "drive"])
    with Image.open("drive.gif") as gif:
        assert (gif.n_frames, gif.info["duration"]) == (3, 1000)
    with pytest.raises(UserError, match=r"no recording drove.*drive"):
        visualize.main([*flags.split(), "drove"])


def test_a_broken_recording_is_named_and_read_when_it_is_mended(files, capsys):
    drive(seconds=3).to_csv("short.csv", index=False)
    flags = "--tracks drive.csv short.csv --data_ver av1 --mode val"
    assert cut(flags) == 2 and "short.csv: it lasts 3 s, and one scene" in capsys.readouterr().err
    drive(seconds=5).to_csv("short.csv", index=False)
    assert cut(flags) == 0 and Store("features/val").column("city").tolist() == ["drive"] * 3 + ["short"]


def test_preprocessing_says_how_it_read_a_table(files, capsys):
    rows = drive().replace({"car": 0, "Truck": 0, "pedestrian": 1}).assign(colour="red")
    rows.assign(x=rows["x"] / 0.3048, y=rows["y"] / 0.3048).rename(columns={"x": "east"}).to_csv("a.csv", index=False)
    assert cut("--tracks a.csv --columns x=east:ft y=y:ft --types 0=car 1=person --data_ver av1 --mode val") == 0
    assert capsys.readouterr().out.splitlines()[:3] == [
        "a.csv is read: x=east:ft y=y:ft track_id=track_id type=type; "
        "its clock, time, counts seconds; not read: colour",
        "  car (vehicle): 2 tracks, usually at 5.0 m/s",
        "  person (pedestrian): 1 tracks, usually at 1.2 m/s",
    ]


def test_joined_files_are_one_recording_and_one_may_hold_the_types(files):
    rows = drive()
    rows[rows["time"] < 3].drop(columns="type").to_csv("early.csv", index=False)
    rows[rows["time"] >= 3].drop(columns="type").to_csv("late.csv", index=False)
    rows[["track_id", "type"]].drop_duplicates().to_csv("types.csv", index=False)
    assert cut("--tracks early.csv late.csv types.csv --join --data_ver av1 --mode val") == 0
    expected = Recording.from_dataframe(rows, recording_id="early").windows(AV1).scene(29)
    assert_same_scene(Store("features/val", whole_map=True)[1], expected)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_map_is_parsed_and_stored_once_and_each_case_is_a_recording(files, monkeypatch, workers):
    parsed, parse = [], lanes._from_geojson
    monkeypatch.setattr(lanes, "_from_geojson", lambda path: parsed.append(path) or parse(path))
    pd.concat(drive(seconds=5).assign(case_id=case) for case in (1.0, 2.0, 10.0)).to_csv("cases.csv", index=False)
    flags = f"--tracks drive.csv cases.csv --lanes lanes.geojson --data_ver av1 --mode val --workers {workers}"
    assert preprocess.main(f"{flags} --save_dir features --no_pbar".split()) == 0
    store = Store("features/val", whole_map=True)
    assert store.column("id").tolist()[2:] == ["drive-39", "cases_1-19", "cases_10-19", "cases_2-19"]
    assert (
        len(parsed) == 1 and len(list(store.folder.glob("city-*"))) == len(list(store.folder.glob("details-c*"))) == 1
    )
    assert_same_scene(
        store[5], Recording.from_dataframe(drive(seconds=5), "lanes.geojson", "cases_2").windows(AV1).scene(19)
    )


def test_sensor_logs_are_recognised_and_become_argoverse_2_scenes(files, raw):
    write_sensor_log(files / "logs" / "val" / "one", next(raw.glob("av2/val/*/log_map_archive_*.json")))
    assert cut("--data_dir logs --stride 5") == 0
    store = Store("features/val", whole_map=True)
    assert store.spec.name == "av2" and store.column("id").tolist() == ["one-49", "one-54"]
    assert store[0].tracks.size[1, 0].tolist() == [6, 2.5, 3] and len(store[0].drivable)


def test_a_predictor_runs_along_a_recording_with_the_map_prepared_once(files, trained, monkeypatch):
    predictor = Predictor.from_checkpoint(trained["av1"], "cpu")
    recording = Recording.from_path("drive.csv", "lanes.geojson")
    prepared, prepare = [], lanes.PreparedMap
    monkeypatch.setattr(lanes, "PreparedMap", lambda *given: prepared.append(given) or prepare(*given))
    frames = list(predictor.predict_along(recording, stride=10))
    assert len(prepared) == 1 and [scene.id for scene, _ in frames] == [f"drive-{now}" for now in range(0, 71, 10)]
    for scene, forecast in frames:
        assert forecast.xy.shape == (3, 6, 30, 2)
        np.testing.assert_array_equal(forecast.xy, predictor.predict(scene).xy)

    flags = "--recording drive.csv --lanes lanes.geojson --stride 50 --inches 3 --output drive.gif"
    visualize.main([*flags.split(), "--model_path", str(trained["av1"])])
    with Image.open("drive.gif") as gif:
        assert gif.n_frames == 2
