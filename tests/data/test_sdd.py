"""Stanford Drone, from made-up files."""

import pytest

import preprocess
from data.readers.sdd import read_scales
from data.store import Store
from tests.support import evaluate, read_json, write_drone_videos
from utils.errors import UserError


def preprocessed(root, folder):
    assert preprocess.main(["--data_dir", str(root), "--save_dir", str(folder), "--workers", "1", "--no_pbar"]) == 0
    return folder


def stopping(person, first_step):
    """A metre a step, until it stops at its present."""
    return [(12 * (first_step + step), person, min(step, 7), person) for step in range(20)]


def test_each_track_is_one_sample_in_its_videos_pixels(tmp_path):
    rows = stopping(1, 0) + stopping(2, 0) + stopping(3, 5)
    features = preprocessed(write_drone_videos(tmp_path / "raw", rows), tmp_path / "features")
    assert [Store(features / split)[0].city for split in ("train", "val")] == ["bookstore_0", "gates_1"]
    flags = ["--adv_cfg_path", "config.constant_velocity_sdd_cfg", "--features_dir", features, "--mode", "test"]
    scores, pixels_per_m = evaluate(tmp_path, *flags), (1 / 0.04 + 1 / 0.05) / 2
    assert (scores["scenes"], scores["agents"], scores["minade_k"]) == (4, 6, pytest.approx(6.5))
    assert (scores["minade_px"], scores["minfde_px"]) == pytest.approx((6.5 * pixels_per_m, 12 * pixels_per_m))
    assert any("not comparable" in note for note in read_json(tmp_path / "report.json")["notes"])


def test_a_missing_scale_is_named(tmp_path):
    scales = write_drone_videos(tmp_path / "raw", stopping(1, 0)) / "H_SDD.txt"
    scales.write_text(scales.read_text().replace("quad_0", "quad_7"))
    with pytest.raises(UserError, match="no row of version A for quad_0"):
        preprocessed(tmp_path / "raw", tmp_path / "features")
    scales.unlink()
    with pytest.raises(UserError, match=r"lacks H_SDD\.txt.*SocialVAE"):
        preprocessed(tmp_path / "raw", tmp_path / "features")


def test_scales_are_found_by_their_columns_names(tmp_path):
    path = tmp_path / "H_SDD.txt"
    path.write_text("Scales\n\nRATIO;file;version;share\n0,04;Quad_0.jpg;A;0,5\n0,09;quad_0.jpg;B;0,5\n")
    assert read_scales(path) == {"quad_0": 0.04}
