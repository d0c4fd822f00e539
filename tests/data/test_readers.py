import json
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data import limits
from data.readers.av1 import map_name, read_city
from data.scene import Scene
from data.synthetic import Synthetic
from tests.support import assert_same_scene, official_av2
from utils.errors import UserError


@pytest.fixture(scope="module")
def sequence(raw):
    return pd.read_csv(raw / "av1" / "val" / "data" / "2.csv", dtype={"TRACK_ID": str})


@pytest.fixture(scope="module")
def read_csv(raw, tmp_path_factory):
    path = tmp_path_factory.mktemp("csv") / "2.csv"

    def read(content):
        content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Scene.from_path(path, raw / "av1" / "map_files")

    return read


@pytest.fixture
def scenario(raw, tmp_path):
    shutil.copytree(raw / "av2" / "val" / "2", tmp_path / "2")
    return tmp_path / "2" / "scenario_2.parquet", tmp_path / "2" / "log_map_archive_2.json"


@pytest.mark.parametrize(("data_ver", "path"), [("av1", "val/data/2.csv"), ("av2", "val/2")])
def test_raw_files_read_back_as_the_traffic_that_was_written(raw, data_ver, path):
    read, made = Scene.from_path(raw / data_ver / path), Synthetic(1, "val", data_ver).read("2")
    order = [read.tracks.ids.tolist().index(track) for track in made.tracks.ids]
    np.testing.assert_allclose(read.tracks.xy[order], made.tracks.xy, atol=1e-5)
    assert (read.tracks.role[order] == made.tracks.role).all() and len(read.lanes.links) > 10
    gaps = np.linalg.norm(read.lanes.xy[:, None, 5] - made.lanes.xy.reshape(-1, 2), axis=-1).min(1)
    assert gaps.max() < 1.5


SAVED_AGAIN = {
    "byte-order mark": lambda f: f.to_csv(index=False).encode("utf-8-sig"),
    "UTF-16 with tabs": lambda f: f.to_csv(index=False, sep="\t").encode("utf-16"),
    "CRLF": lambda f: f.to_csv(index=False, lineterminator="\r\n"),
    "decimal commas": lambda f: f.to_csv(index=False, sep=";", decimal=","),
    "quotes": lambda f: f.to_csv(index=False, quoting=1),
    "other case and order": lambda f: f[f.columns[::-1]].rename(columns=str.lower),
    "index column": lambda f: f.to_csv(),
    "blank rows": lambda f: f.to_csv(index=False).replace("PIT\n", "PIT\n\n,,,,,\n", 3),
    "title": lambda f: "Sequence 2, exported\n\n" + f.to_csv(index=False),
    "shuffled and repeated": lambda f: pd.concat([f, f[:70]]).sample(frac=1, random_state=0),
}


@pytest.mark.parametrize("way", SAVED_AGAIN)
def test_a_csv_saved_another_way_is_the_same_scene(sequence, read_csv, way):
    assert_same_scene(read_csv(SAVED_AGAIN[way](sequence)), read_csv(sequence))


BROKEN = {
    "empty": lambda f: "",
    "no rows": lambda f: f[:0],
    "truncated": lambda f: f.to_csv(index=False)[:9000],
    "no focal track": lambda f: f[f.OBJECT_TYPE != "AGENT"],
    "finite": lambda f: f.assign(X=f.X.mask(f.index == 9, np.inf)),
    "two positions for track": lambda f: pd.concat([f, f[:1].assign(X=0)]),
    "rounded until steps merged": lambda f: f.assign(TIMESTAMP=f.TIMESTAMP.round()),
    "MIA_10316_vector_map.xml is missing": lambda f: f.assign(CITY_NAME="MIA"),
    "line 2: TIMESTAMP is '#N/A'": lambda f: f.to_csv(index=False).replace("315970000.0,", "#N/A,", 1),
    "no column Y": lambda f: f.drop(columns="Y"),
    "tracks, over the limit": lambda f: pd.concat([f] * 9).pipe(lambda g: g.assign(TRACK_ID=range(len(g)))),
    "bytes, over the limit": lambda f: bytes(limits.SCENE_BYTES + 1),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_csv_is_named_with_its_cause(sequence, read_csv, cause):
    with pytest.raises(UserError, match=f"2.csv: .*{cause}"):
        read_csv(BROKEN[cause](sequence))


@given(st.integers(0, 2**20), st.integers(0, 200), st.binary(max_size=8))
def test_a_damaged_csv_is_read_or_refused_and_never_crashes(sequence, read_csv, place, lost, junk):
    content = sequence.to_csv(index=False).encode()
    place %= len(content)
    try:
        scene = read_csv(content[:place] + junk + content[place + lost :])
    except UserError as error:
        assert "2.csv" in str(error)
    else:
        assert np.isfinite(scene.tracks.xy).all()


@given(st.integers(0, 1), st.integers(0, 2**20), st.binary(min_size=1, max_size=8))
def test_a_damaged_scenario_is_read_or_refused_and_never_crashes(raw, tmp_path_factory, which, place, junk):
    folder = shutil.copytree(raw / "av2" / "val" / "2", tmp_path_factory.mktemp("damaged") / "2")
    path = sorted(folder.iterdir())[which]
    content = path.read_bytes()
    place %= len(content)
    path.write_bytes(content[:place] + junk + content[place + len(junk) :])
    try:
        scene = Scene.from_path(folder)
    except UserError as error:
        assert path.name in str(error)
    else:
        assert np.isfinite(scene.tracks.xy).all() and np.isfinite(scene.lanes.xy).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda f: f.astype({"timestep": float, "observed": float, "object_category": "int8", "track_id": "category"}),
        lambda f: f.astype({"scenario_id": int, "timestep": str}),
        lambda f: f.sample(frac=1, random_state=0),
        lambda f: f.drop(columns=["observed", "scenario_id", "focal_track_id", "num_timestamps"]),
    ],
)
def test_a_scenario_saved_another_way_is_the_same_scene(scenario, change):
    table, _ = scenario
    clean = Scene.from_path(table)
    change(pd.read_parquet(table)).to_parquet(table)
    assert_same_scene(Scene.from_path(table), clean)


def test_a_map_may_lack_its_optional_keys(scenario):
    table, archive = scenario
    clean, lanes = Scene.from_path(table), json.loads(archive.read_text())["lane_segments"]
    bare = {key: {name: value for name, value in lane.items() if "boundary" in name} for key, lane in lanes.items()}
    archive.write_text(json.dumps({"lane_segments": bare}, indent=2), encoding="utf-8-sig")
    np.testing.assert_array_equal(Scene.from_path(table).lanes.xy, clean.lanes.xy)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "missing"), ('{"lane_segments": {', "truncated"), ('{"a":' + "[" * 10**6, "nested")],
    ids=["missing", "truncated", "nested"],
)
def test_a_broken_scenario_map_is_named(scenario, content, cause):
    table, archive = scenario
    archive.write_text(content) if content else archive.unlink()
    with pytest.raises(UserError, match=f"{archive.name}: .*{cause}"):
        Scene.from_path(table)


@pytest.mark.parametrize(
    ("content", "cause"),
    [('<!DOCTYPE m [<!ENTITY a "aaaa">]><m>&a;</m>', "entities"), ("<m>" * 99, "nesting"), ("<m><node", "truncated")],
)
def test_a_broken_city_map_is_named(tmp_path, content, cause):
    (tmp_path / map_name("PIT")).write_text(content)
    with pytest.raises(UserError, match=f"vector_map.xml: .*{cause}"):
        read_city(tmp_path, "PIT")


def test_the_official_objects_give_the_scene_of_their_files(shared):
    map_type = official_av2("map.map_api").ArgoverseStaticMap
    load_scenario = official_av2("datasets.motion_forecasting.scenario_serialization").load_argoverse_scenario_parquet
    for folder in sorted((shared / "data" / "av2" / "val").iterdir()):
        scenario = load_scenario(next(folder.glob("*.parquet")))
        static_map = map_type.from_json(next(folder.glob("*.json")))
        assert_same_scene(Scene.from_av2(scenario, static_map), Scene.from_path(folder), atol=1e-4)


def test_a_data_frame_ends_at_the_present_and_gets_its_motion_estimated():
    steps = np.arange(100, 180)
    frame = pd.DataFrame({"track_id": 7, "timestep": steps, "x": 5000.0, "y": 0.5 * steps})
    scene = Scene.from_dataframe(frame, [[(5000, 0), (5000, 90)]], data_ver="av2")
    assert scene.origin.tolist() == [5000, 89.5] and scene.tracks.valid.sum() == 50 and len(scene.lanes.xy) == 6
    assert [*scene.tracks.velocity[0, 49], scene.tracks.heading[0, 49]] == pytest.approx([0, 5, np.pi / 2])
    with pytest.raises(UserError, match="no focal track '8'"):
        Scene.from_dataframe(frame, focal=8)
