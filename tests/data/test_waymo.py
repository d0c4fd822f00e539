import gzip
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import preprocess
from data.readers.waymo import read_scenario
from data.readers.waymo_format import Points, as_columns, check_of
from data.road_map import Element, Link, Part, Signal
from data.spec import WAYMO
from data.store import Store
from data.store.writer import write_store
from data.vocabulary import Flag, Kind, Role
from tests.made_up_waymo import CORNER, NOW, double, nested, record, scenario, whole, write_waymo
from tests.support import assert_pieces_lie_on_their_elements, assert_same_scene, evaluate, read_json
from utils.errors import UserError

SHARD = "validation.tfrecord-00000-of-00001"


def run(folder, *flags):
    places = ["--data_dir", folder / "raw", "--save_dir", folder, "--workers", 1, "--no_pbar"]
    return preprocess.main([str(flag) for flag in (*places, *flags)])


def write_shard(folder, records, name=SHARD):
    (folder / "raw").mkdir(exist_ok=True)
    (folder / "raw" / name).write_bytes(b"".join(records))


def test_the_check_is_a_masked_crc32c():
    crc = 0xE3069283  # the published CRC-32C of these digits
    assert check_of(b"123456789") == (((crc >> 15) + (crc << 17)) + 0xA282EAD8) % 2**32


def test_tracks_are_read_by_index_named_by_id_and_exact():
    scene = read_scenario(scenario("a"), WAYMO)
    tracks = scene.tracks
    assert tracks.ids.tolist() == ["20", "30", "40", "7"]
    assert tracks.role.tolist() == [Role.FOCAL, Role.SCORED, Role.SCORED, Role.UNSCORED]
    assert tracks.kind.tolist() == [Kind.VEHICLE, Kind.PEDESTRIAN, Kind.CYCLIST, Kind.VEHICLE]
    assert tracks.ego.tolist() == [False, False, False, True]
    assert tracks.of_interest.tolist() == [True, False, True, False] and tracks.difficulty.tolist() == [2, 2, 2, 0]
    assert np.flatnonzero(~tracks.valid[1]).tolist() == [50, 51] and not tracks.xy[1, 50:52].any()
    np.testing.assert_allclose(scene.origin + tracks.xy[0, 90] + tracks.xy_remainder[0, 90], CORNER + [50, 0], 0, 1e-9)
    assert tracks.size[0, 0].tolist() == [4.5, 2, 1.5] and tracks.velocity[0, 0].tolist() == [5, 0]
    assert_same_scene(read_scenario(scenario("a", packed_times=True), WAYMO), scene)


def test_the_whole_map_and_its_signals_come_back_from_the_store(tmp_path):
    write_shard(tmp_path, [record(scenario("a"))])
    assert run(tmp_path) == 0
    scene = Store(tmp_path / "val", whole_map=True)[0]
    assert_pieces_lie_on_their_elements(scene)
    elements, links = scene.map.elements, scene.map.links
    others = [Element.ROAD_LINE, Element.ROAD_EDGE, Element.STOP_SIGN, Element.CROSSING, Element.SPEED_BUMP]
    assert elements.kind.tolist() == [*[Element.LANE] * 4, *others, Element.DRIVEWAY]
    assert elements.speed_limit_m_s[0] == pytest.approx(11.176) and elements.interpolated[:2].tolist() == [False, True]
    assert elements.flags[:3, Flag.TRAFFIC_CONTROL].tolist() == [False, False, True]
    assert scene.map.line(0, Part.CENTRE).tolist() == [[CORNER[0] + x / 2, CORNER[1], 9] for x in range(61)]
    found = set(zip(links.element.tolist(), links.kind.tolist(), links.other.tolist(), strict=True))
    assert found == {
        (0, Link.SUCCESSOR, 1),
        (1, Link.PREDECESSOR, 0),
        (0, Link.LEFT_NEIGHBOUR, 2),
        (0, Link.LEFT_BOUNDARY, 4),
        (6, Link.CONTROLLED_LANE, 2),
    }
    assert scene.map.signals.state[0, NOW : NOW + 2].tolist() == [Signal.STOP, Signal.GO]

    plain = Store(tmp_path / "val")[0]
    (piece,) = np.flatnonzero(plain.lanes.signals_by(plain.obs_len - 1))
    assert plain.lanes.signals_by(plain.obs_len - 1)[piece] == Signal.STOP
    np.testing.assert_allclose(plain.lanes.xy[piece, 0] + plain.origin, CORNER + [30, 0], rtol=0, atol=1e-3)


def test_a_point_may_leave_out_a_coordinate_that_is_zero():
    edge = nested(8, whole(1, 99), nested(5, nested(2, double(2, 5)), nested(2, double(1, 6), double(3, 7))))
    road_map = read_scenario(scenario("a") + edge, WAYMO).map
    assert road_map.line(10, Part.SHAPE).tolist() == [[0, 5, 0], [6, 0, 7]]
    assert road_map.line(5, Part.SHAPE)[0].tolist() == [CORNER[0], CORNER[1] - 2, 9]


def test_a_download_gives_its_three_splits_and_the_interactive_one_on_request(tmp_path, capsys):
    write_waymo(tmp_path / "raw")
    assert run(tmp_path) == 0 and "validation_interactive files" in capsys.readouterr().out
    assert [Store(tmp_path / split).labelled for split in ("train", "val", "test")] == [4, 4, 0]
    assert run(tmp_path, "--convention", "interactive", "--mode", "val", "--save_dir", tmp_path / "pairs") == 0
    scene = Store(tmp_path / "pairs" / "val")[0]
    assert scene.spec.interactive and scene.tracks.ids[scene.tracks.role <= Role.SCORED].tolist() == ["20", "40"]


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda sound: flipped(sound, 500), "fails its checksum"),
        (lambda sound: flipped(sound, 1), "no sound header"),
        (lambda sound: sound[:500] + sound[900:], "fails its checksum"),
        (lambda _: record(b"\xff\xff"), "not a Scenario"),
        (lambda _: record(scenario("b", targets=(9,))), "its target is 9"),
        (lambda _: record(scenario("b", targets=(4,))), "target 50 of scenario b is never observed"),
        (lambda _: record(scenario("b", speed=np.nan)), "not finite"),
        (lambda _: record(scenario("b", steps=199)), "199 steps"),
    ],
)
def test_a_bad_record_is_named_and_those_around_it_are_kept(tmp_path, capsys, damage, cause):
    first, second, third = (record(scenario(name)) for name in "abc")
    write_shard(tmp_path, [first, damage(second), third])
    assert run(tmp_path) == 2
    errors = capsys.readouterr().err
    assert f"{SHARD}, record 1 at byte {len(first)}" in errors and cause in errors
    assert run(tmp_path, "--skip_bad") == 0 and Store(tmp_path / "val").column("id").tolist() == ["a", "c"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda sound: sound[:-9], "ends inside"), (lambda _: b"", "empty"), (gzip.compress, "compressed")],
)
def test_a_file_that_is_cut_short_or_packed_is_named(tmp_path, capsys, damage, cause):
    write_shard(tmp_path, [damage(record(scenario("a")))])
    assert run(tmp_path) == 2 and cause in capsys.readouterr().err


def test_a_mended_file_is_read_again_and_the_others_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(preprocess, "write_store", partial(write_store, shard_scenes=10))  # in two batches
    write_shard(tmp_path, [record(scenario(f"a{number}", steps=12)) for number in range(10)])
    write_shard(tmp_path, [record(scenario("b"))[:-1]], "validation.tfrecord-00001")
    assert run(tmp_path) == 2
    written = (tmp_path / "val" / "shard-00000.arrow").stat().st_mtime_ns
    read = []
    monkeypatch.setattr("data.readers.waymo.read_scenario", lambda *a: read.append(a) or read_scenario(*a))
    write_shard(tmp_path, [record(scenario("b"))], "validation.tfrecord-00001")
    assert run(tmp_path) == 0 and len(read) == 1
    assert (tmp_path / "val" / "shard-00000.arrow").stat().st_mtime_ns == written
    store = Store(tmp_path / "val", whole_map=True)
    assert [store[place].id for place in (9, 0, 10, 8)] == ["a9", "a0", "b", "a8"]


def test_the_interactive_challenge_needs_a_pair():
    with pytest.raises(UserError, match="names no pair"):
        read_scenario(scenario("a") + whole(4, 30), replace(WAYMO, interactive=True))


def test_messages_of_one_length_may_have_different_fields():
    encoded = [double(1, 1) + double(2, 2), double(2, 3) + double(3, 4), b"", double(3, 5) + double(1, 6)]
    assert as_columns(encoded, Points, absent=-1).tolist() == [[1, 2, -1], [-1, 3, 4], [-1, -1, -1], [6, -1, 5]]


def as_a_browser_names_it(split, download="scenario"):
    return f"uncompressed_{download}_{split}_{split}.tfrecord-00000-of-00001"


def test_shards_as_a_browser_names_them_go_to_their_own_splits(tmp_path):
    write_shard(tmp_path, [record(scenario(name)) for name in "ab"], as_a_browser_names_it("training"))
    write_shard(tmp_path, [record(scenario("c"))], as_a_browser_names_it("validation"))
    write_shard(tmp_path, [record(b"other")], as_a_browser_names_it("validation", "tf_example"))
    for flags in ([], ["--mode", "train"], ["--mode", "val"]):
        assert run(tmp_path, *flags) == 0
        assert [list(Store(tmp_path / split).positions) for split in ("train", "val")] == [["a", "b"], ["c"]]
    with pytest.raises(UserError, match="has no test split"):
        run(tmp_path, "--mode", "test")


def test_mode_never_takes_shards_whose_names_show_another_split(tmp_path):
    write_shard(tmp_path, [record(scenario("a"))], as_a_browser_names_it("validation_interactive"))
    with pytest.raises(UserError, match="has no train split, only validation_interactive files"):
        run(tmp_path, "--mode", "train")
    assert run(tmp_path) == 0 and Store(tmp_path / "val").spec.interactive
    (tmp_path / "raw" / "training").mkdir()
    write_shard(tmp_path, [record(scenario("b"))], f"training/{SHARD}")
    with pytest.raises(UserError, match="lies among the training files, but its name says validation"):
        run(tmp_path)


def test_of_the_whole_bucket_only_the_scenarios_are_read(tmp_path):
    write_waymo(tmp_path / "raw")
    for download in ("lidar_and_camera", "tf_example", "occupancy_flow_challenge"):
        (tmp_path / "raw" / download / "training").mkdir(parents=True)
        write_shard(tmp_path, [record(b"other")], f"{download}/training/1a2b3c.tfrecord")
    assert run(tmp_path) == 0 and len(Store(tmp_path / "train")) == 4


def test_a_split_that_lacks_shards_names_them_and_its_submission_is_not_complete(tmp_path, capsys):
    for number in (0, 2):
        write_shard(tmp_path, [record(scenario(str(number)))], f"validation.tfrecord-{number:05d}-of-00004")
    run(tmp_path)
    flags = ["--adv_cfg_path", "config.constant_velocity_waymo_cfg", "--features_dir", tmp_path]
    evaluate(tmp_path, *flags, "--submission", tmp_path / "entry.tar.gz")
    assert "submission, NOT COMPLETE" in capsys.readouterr().out
    assert "2 of this split's 4 shards are missing: 00001, 00003" in read_json(tmp_path / "report.json")["notes"]
