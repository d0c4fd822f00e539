import json
import shutil
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest
import torch

from data.augment import shift_time, warp
from data.collate import batch_of
from data.dataset import SceneDataset
from data.map_builder import MapBuilder, Polylines
from data.readers.argoverse import find_splits
from data.road_map import ABSENT, Element, Link, Part, Signal
from data.scene import DETAILS, Scene
from data.stack import crop
from data.store import Store
from data.store.writer import write_store
from data.synthetic import Synthetic
from tests.support import changed, mirrored, official_av2
from utils.errors import UserError


def assert_same_details(a, b, atol=0.0):
    def flat(scene):
        tables = {name: table for name, table in asdict(scene.map).items() if name != "city_elements"}
        arrays = {f"{name}.{key}": values for name, table in tables.items() for key, values in table.items()}
        return arrays | {name: getattr(scene.tracks, name) for name in DETAILS} | {"clock": scene.timestamps_s}

    for (name, ours), theirs in zip(flat(a).items(), flat(b).values(), strict=True):
        if ours is not None and ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol, err_msg=name)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=name)


def linked_ids(road_map, element, kind):
    links = road_map.links
    return [int(other) for other in links.other_id[(links.element == element) & (links.kind == kind)]]


def city_xy(scene):
    return scene.origin + (scene.tracks.xy.astype(np.float64) + scene.tracks.xy_remainder)


@pytest.mark.parametrize("split", ["val", "test"])
def test_the_stored_av2_map_is_the_official_packages_point_for_point(shared, real, split):
    map_type = official_av2("map.map_api").ArgoverseStaticMap
    store = Store(real / "av2" / split, whole_map=True)
    for folder in sorted((shared / "data" / "av2" / split).iterdir()):
        path = next(folder.glob("*.json"))
        ours, theirs = store.find(folder.name).map, map_type.from_json(path)
        in_file = json.loads(path.read_bytes())["lane_segments"]
        official = {
            Element.LANE: theirs.vector_lane_segments,
            Element.CROSSING: theirs.vector_pedestrian_crossings,
            Element.DRIVABLE_AREA: theirs.vector_drivable_areas,
        }
        for kind, by_id in official.items():
            assert sorted(map(int, ours.elements.ids[ours.elements.kind == kind])) == sorted(by_id)
        for row, (name, kind) in enumerate(zip(ours.elements.ids, ours.elements.kind, strict=True)):
            one = official[kind][int(name)]
            if kind == Element.LANE:
                centre = [[point[axis] for axis in "xyz"] for point in in_file[name]["centerline"]]
                lines = [centre, one.left_lane_boundary.xyz, one.right_lane_boundary.xyz]
                marks = ours.lines.mark[ours.lines.element == row].tolist()
                assert marks == ["", one.left_mark_type.value, one.right_mark_type.value]
                assert ours.elements.source_type[row] == one.lane_type.value
                neighbours = [[other] if other else [] for other in (one.left_neighbor_id, one.right_neighbor_id)]
                found = [linked_ids(ours, row, link) for link in list(Link)[:4]]
                assert found == [one.predecessors, one.successors, *neighbours]
            else:  # the package closes an area by repeating its first point
                lines = [one.edge1.xyz, one.edge2.xyz] if kind == Element.CROSSING else [one.xyz[:-1]]
            for line, points in zip(np.flatnonzero(ours.lines.element == row), lines, strict=True):
                np.testing.assert_array_equal(ours.lines.points(line), points)
        inside = ours.links.other != ABSENT
        assert (ours.elements.ids[ours.links.other[inside]] == ours.links.other_id[inside]).all()
        assert not set(ours.links.other_id[~inside]) & set(in_file)


def test_av2_tracks_keep_their_types_their_clock_and_every_digit(shared, real):
    load_scenario = official_av2("datasets.motion_forecasting.scenario_serialization").load_argoverse_scenario_parquet
    store = Store(real / "av2" / "val", whole_map=True)
    for path in sorted((shared / "data" / "av2" / "val").glob("*/*.parquet")):
        scene, scenario = store.find(path.parent.name), load_scenario(path)
        tracks = {track.track_id: track for track in scenario.tracks}
        np.testing.assert_allclose(scene.timestamps_s, scenario.timestamps_ns / 1e9, rtol=0, atol=1e-6)
        for row, name in enumerate(scene.tracks.ids):
            ours = city_xy(scene)[row, scene.tracks.valid[row]]
            theirs = np.array([state.position for state in tracks[name].object_states])
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-11)
            np.testing.assert_array_equal(ours.astype(np.float32), theirs.astype(np.float32))
            assert scene.tracks.source_type[row] == tracks[name].object_type.value


def test_an_av1_scene_has_its_clock_and_every_lane_point_within_50_m_of_an_agent(shared, real):
    source = find_splits(shared / "data" / "av1", "val", None)["val"]
    store = Store(real / "av1" / "val", whole_map=True)
    for index, item in enumerate(source.items):
        scene = store[index]
        city = source.reader().city_road_map(scene.city)
        assert scene.timestamps_s == pytest.approx(np.unique(pd.read_csv(source.folder / item).TIMESTAMP), abs=1e-6)
        agents = city_xy(scene)[scene.tracks.valid[:, 19], 19] @ [1, 1j]
        near = (np.abs((city.lines.xyz[:, :2] @ [1, 1j])[:, None] - agents) < 50).any(1)
        assert near.any() and np.isin(city.lines.xyz[near, :2] @ [1, 1j], scene.map.lines.xyz[:, :2] @ [1, 1j]).all()


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_the_store_gives_back_the_details_of_raw_files_only_on_request(raw, tmp_path, data_ver):
    source = find_splits(raw / data_ver, "val", None)["val"]
    write_store(source, tmp_path, shard_scenes=2)
    for index, item in enumerate(source.items):
        assert_same_details(Store(tmp_path, whole_map=True)[index], source.reader().read(item))
    for path in tmp_path.glob("details-*"):
        path.unlink()
    batch = SceneDataset.collate_fn([SceneDataset(str(tmp_path))[0]])
    assert batch.map is None and batch.observed.xy_remainder is None
    with pytest.raises(UserError, match="damaged: details-shard-00000.arrow is missing"):
        Store(tmp_path, whole_map=True)
    write_store(source, tmp_path, shard_scenes=2)
    assert len(Store(tmp_path, whole_map=True)[2].map.lines.xyz)


def test_damaged_details_are_noticed_or_harmless(features, tmp_path):
    clean = Store(features / "av2" / "val", whole_map=True)
    path = shutil.copytree(clean.folder, tmp_path / "val") / "details-shard-00000.arrow"
    content, noticed = path.read_bytes(), 0
    for place in [*range(0, 700, 37), *range(700, len(content), len(content) // 10)]:
        path.unlink()
        path.write_bytes(content[:place] + bytes([content[place] ^ 0x55]) + content[place + 1 :])
        try:
            store = Store(path.parent, whole_map=True)
            for index in range(len(clean)):
                assert_same_details(store[index], clean[index])
        except UserError as error:
            assert "damaged" in str(error)
            noticed += 1
    assert noticed >= 10


@pytest.fixture
def signalled():
    """A scene with all that Waymo's maps and tracks have, and Argoverse's lack."""
    scene = Synthetic(1, data_ver="av2").read("1")
    x, y = scene.origin
    builder = MapBuilder()
    builder.add_element(7, Element.LANE, "SURFACE_STREET", speed_limit_m_s=11.0, interpolated=True)
    builder.add_line(Part.CENTRE, [(x, y + 1, 5.0), (x + 10, y + 1, 5.5)])
    builder.add_link(Link.LEFT_NEIGHBOUR, 8, (0, 1, 0, 0))
    builder.add_link(Link.RIGHT_BOUNDARY, 9, (0, 1, ABSENT, ABSENT))
    builder.add_link(Link.SUCCESSOR, 99)
    builder.add_signal(np.where(np.arange(110) < 50, Signal.STOP, Signal.GO), (x + 10, y + 1, 5.5))
    builder.add_element(8, Element.LANE)
    builder.add_line(Part.CENTRE, [(x, y + 4, 5.0)])
    builder.add_element(9, Element.ROAD_LINE)
    builder.add_line(Part.SHAPE, [(x, y - 1), (x + 10, y - 1)], "SOLID_WHITE")
    builder.add_element(10, Element.STOP_SIGN)
    builder.add_line(Part.SHAPE, [(x + 10, y - 2, 7.0)])
    builder.add_link(Link.CONTROLLED_LANE, 7)
    valid = scene.tracks.valid
    tracks = replace(scene.tracks, z=5 * valid.astype("f4"), size=valid[..., None] * np.float32([4.5, 2, 1.5]))
    return replace(scene, tracks=tracks, map=builder.build())


def test_signals_spans_and_sizes_pass_through_the_store_into_a_batch(signalled, tmp_path):
    class One(Synthetic):
        def read(self, item):
            return signalled

    write_store(One(1, data_ver="av2"), tmp_path)
    assert_same_details(Store(tmp_path, whole_map=True)[0], signalled)
    batch = batch_of([Store(tmp_path, whole_map=True)[0], Synthetic(1, data_ver="av2").read("4")])
    road_map = batch.map
    assert road_map.link_other[0, :5].tolist() == [1, 2, ABSENT, 0, ABSENT]
    assert road_map.link_span[0, 0].tolist() == [0, 1, 0, 0]
    assert road_map.signal_state[0].tolist() == [[Signal.STOP] * 50], "the future's green must stay hidden"
    assert road_map.signal_element.tolist() == [[0], [ABSENT]] and road_map.signal_xy[0, 0].tolist() == [10, 1]
    assert road_map.element_type[:, 0].tolist() == [3, 0], "a type that the spec does not list is numbered last"
    assert batch.spec.mark_types[road_map.line_mark[0, 2]] == "SOLID_WHITE"
    assert batch.observed.size[:, 0, -1].tolist() == [[4.5, 2, 1.5], [0, 0, 0]]
    assert batch.observed.time_s[0, -2:].tolist() == pytest.approx([-0.1, 0]) and road_map.city_xyz.isfinite().all()
    torch.testing.assert_close(vars(batch.split(2)[1].map), {name: part[1:] for name, part in vars(road_map).items()})


def test_mirroring_moves_the_whole_map_and_changes_its_sides(signalled):
    once = mirrored(signalled)
    assert_same_details(mirrored(once), signalled, atol=1e-9)
    assert linked_ids(once.map, 0, Link.RIGHT_NEIGHBOUR) == [8] and linked_ids(once.map, 0, Link.LEFT_BOUNDARY) == [9]
    assert once.map.signals.stop_xyz[0] == pytest.approx([*signalled.origin + [10, -1], 5.5])
    np.testing.assert_allclose(city_xy(once) - once.origin, (city_xy(signalled) - once.origin) * [1, -1], atol=1e-10)


@pytest.mark.parametrize("change", [mirrored, lambda scene: changed(warp, scene, 1.2, 0.003j)], ids=["mirror", "warp"])
def test_after_augmentation_the_map_still_lies_on_the_pieces_with_its_left_on_the_left(change):
    scene = change(Synthetic(1, data_ver="av2").read("1"))
    starts = scene.lanes.xy[:, 0] @ [1, 1j]
    for lane in np.flatnonzero(scene.map.elements.kind == Element.LANE):
        centre, left = ((scene.map.line(lane, part)[:, :2] - scene.origin) @ [1, 1j] for part in list(Part)[:2])
        assert np.abs(starts - centre[0]).min() < 1e-3
        assert ((left[0] - centre[0]) / (centre[1] - centre[0])).imag > 0


def test_a_warp_scales_heights_sizes_and_limits(signalled):
    scene = changed(warp, signalled, 2.0, 0)
    assert scene.tracks.size[0, 0].tolist() == [9, 4, 3] and scene.tracks.z[0, 0] == 10
    assert scene.map.elements.speed_limit_m_s[0] == 22
    assert scene.map.signals.stop_xyz[0] == pytest.approx([*scene.origin + [20, 2], 11])


def test_signals_and_the_clock_follow_a_shift_and_a_crop(signalled):
    later, short = changed(shift_time, signalled, 4), crop(signalled, 10, 30)
    assert later.map.signals.state[0, 45:47].tolist() == [Signal.STOP, Signal.GO]
    assert later.timestamps_s[0] == pytest.approx(0.4) and np.isnan(later.timestamps_s[-4:]).all()
    assert batch_of([later]).future.time_s[0, -1] == pytest.approx(6.0)
    assert short.map.signals.state.tolist() == [[Signal.STOP] * 10 + [Signal.GO] * 30]
    assert (short.tracks.xy[0] == signalled.tracks.xy[0, 40:80]).all() and short.tracks.size.shape[1] == 40


def test_a_crop_drops_the_agents_that_it_no_longer_observes():
    rows = [(name, step, float(step), 0.0) for name, steps in (("a", 50), ("gone", 12)) for step in range(steps)]
    scene = Scene.from_dataframe(pd.DataFrame(rows, columns=["track_id", "timestep", "x", "y"]), now=19)
    assert [crop(scene, steps, 5).tracks.ids.tolist() for steps in (9, 8)] == [["a", "gone"], ["a"]]


def test_resampled_lines_are_even_along_their_length(signalled):
    scenes = [Synthetic(1, data_ver="av2").read("4"), signalled]
    resampled = batch_of(scenes).map.resampled(7).numpy()
    for scene, ours in zip(scenes, resampled, strict=True):
        lines = scene.map.lines
        plain = Polylines(lines.xyz[:, :2] - scene.origin, np.diff(lines.offsets))
        expected = plain.sample(np.arange(len(lines.part)), np.linspace(0, 1, 7))
        np.testing.assert_allclose(ours[: len(expected)], expected, rtol=0, atol=1e-4)
        assert not ours[len(expected) :].any()


def test_a_data_frames_types_sizes_and_lanes_are_kept():
    frame = pd.DataFrame({"track_id": 1, "timestep": range(50), "x": 0.0, "y": 0.0, "object_type": "Tram"})
    scene = Scene.from_dataframe(frame.assign(length=30.0, width=2.5), [[(0, 0, 3), (90, 0, 4)]], data_ver="av2")
    assert scene.tracks.source_type.tolist() == ["Tram"] and scene.tracks.size[0, 0].tolist() == [30, 2.5, 0]
    assert scene.map.line(0, Part.CENTRE).tolist() == [[0, 0, 3], [90, 0, 4]]


def test_tracks_that_are_cut_without_their_details_are_refused():
    tracks = Synthetic(1).read("1").tracks
    with pytest.raises(ValueError, match="xy_remainder is .* Change it too"):
        replace(tracks, xy=tracks.xy[:, :9], valid=tracks.valid[:, :9])
