import shutil
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.augment import shift_time, warp
from data.dataset import SceneDataset
from data.readers.argoverse import find_splits
from data.stack import Stack, window
from data.store import Store
from data.store.writer import write_store
from data.synthetic import Synthetic
from data.vocabulary import Flag
from tests.support import assert_same_scene, changed, mirrored
from utils.errors import UserError


@given(st.integers(1, 5), st.integers(1, 4), st.sampled_from(["av1", "av2"]), st.integers(0, 99))
def test_the_store_gives_back_its_scenes(tmp_path_factory, count, shard_scenes, data_ver, seed):
    source, folder = Synthetic(count, "val", data_ver, seed), tmp_path_factory.mktemp("store")
    write_store(source, folder, shard_scenes=shard_scenes)
    store = Store(folder)
    assert len(store) == count
    for item in source.items:
        assert_same_scene(store.find(item), source.read(item))


def test_av1_scenes_share_their_citys_lanes(raw, tmp_path):
    write_store(find_splits(raw / "av1", "val", None)["val"], tmp_path)
    source = find_splits(raw / "av1", "val", None)["val"]
    assert (tmp_path / "city-PIT.arrow").exists()
    assert_same_scene(Store(tmp_path)[1], source.reader().read(source.items[1]))


@given(st.integers(0, 2**30), st.integers(1, 255))
def test_a_flipped_byte_is_noticed_or_harmless(features, tmp_path_factory, place, mask):
    clean = Store(features / "av2" / "val")
    folder = shutil.copytree(clean.folder, tmp_path_factory.mktemp("flipped") / "val")
    content = bytearray((folder / "shard-00000.arrow").read_bytes())
    content[place % len(content)] ^= mask
    (folder / "shard-00000.arrow").write_bytes(content)
    try:
        store = Store(folder)
        for i in range(len(clean)):
            assert_same_scene(store[i], clean[i])
    except UserError as error:
        assert "damaged" in str(error)


def test_a_damaged_store_is_mended_by_the_same_command(tmp_path):
    write_store(Synthetic(3), tmp_path)
    whole = (tmp_path / "shard-00000.arrow").read_bytes()
    (tmp_path / "shard-00000.arrow").write_bytes(whole[:99])
    with pytest.raises(UserError, match="damaged.*preprocess.py"):
        Store(tmp_path)
    write_store(Synthetic(3), tmp_path)
    assert (tmp_path / "shard-00000.arrow").read_bytes() == whole


def test_wrong_features_say_what_to_run(features, tmp_path):
    (tmp_path / "1.pkl").touch()
    with pytest.raises(UserError, match="SIMPL's pickles.*preprocess.py"):
        Store(tmp_path)
    with pytest.raises(UserError, match="no labels.*--mode test"):
        SceneDataset(str(features / "av1" / "test"), "val")
    (tmp_path / "manifest.json").write_text('{"format": "lanecast-features", "version": 99}')
    with pytest.raises(UserError, match="format 99"):
        Store(tmp_path)


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_mirroring_twice_gives_the_scene_back(data_ver):
    scene = Synthetic(1, data_ver=data_ver).read("1")
    once = mirrored(scene)
    assert_same_scene(mirrored(once), scene)
    np.testing.assert_array_equal(once.tracks.xy, scene.tracks.xy * [1, -1])
    np.testing.assert_array_equal(once.lanes.flags[:, Flag.TURN_LEFT], scene.lanes.flags[:, Flag.TURN_RIGHT])


@pytest.mark.parametrize("steps", [-7, -1, 0, 4])
@pytest.mark.parametrize("data_ver", ["av1", "av2", "waymo"])
def test_a_shift_in_time_moves_the_present(data_ver, steps):
    scene = Synthetic(1, data_ver=data_ver).read("1")
    shifted, expected = changed(shift_time, scene, steps), window(Stack.of([scene]), steps, scene.spec)[0]
    assert (shifted.tracks.xy[0, 10] == scene.tracks.xy[0, 10 + steps]).all()
    np.testing.assert_equal(asdict(shifted), asdict(expected))


def test_velocities_and_headings_follow_a_warp():
    tracks = changed(warp, Synthetic(1, data_ver="av2").read("1"), 1.2, 0.003j).tracks
    np.testing.assert_allclose(tracks.velocity[0, 5:-5], tracks.xy[0, 10:] - tracks.xy[0, :-10], atol=0.5)
    course = tracks.velocity[0] @ [1, 1j]
    np.testing.assert_allclose(np.exp(1j * tracks.heading[0]), course / abs(course), atol=1e-3)
