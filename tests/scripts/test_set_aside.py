from dataclasses import dataclass, replace

import numpy as np
import pytest

import preprocess
from data.readers.source import BLOCK_M, set_aside
from data.store import Store
from data.synthetic import Synthetic
from utils.errors import UserError


@dataclass(frozen=True)
class FourBlocks(Synthetic):
    """The scenes take turns in four blocks of a city."""

    def read(self, item):
        return replace(super().read(item), origin=np.array([BLOCK_M * (int(item) % 4) + int(item), 10.0]))


def run(*flags):
    return preprocess.main([*map(str, flags), "--no_pbar", "--workers", "1"])


def test_whole_blocks_are_set_aside_until_they_hold_the_share():
    parts = set_aside(FourBlocks(12), 0.3, workers=1)
    train, val = ({int(item) % 4 for item in parts[split].items} for split in ("train", "val"))
    assert len(train) == len(val) == 2 and not train & val
    with pytest.raises(UserError, match="leaves nothing to train on: the scenes lie in only 4 blocks"):
        set_aside(FourBlocks(12), 0.9, workers=1)


def test_the_train_split_alone_is_divided_and_the_same_way_each_time(raw, tmp_path):
    run("--data_dir", raw / "av1", "--save_dir", tmp_path / "whole", "--mode", "train")
    ids = []
    for name in ("first", "second"):
        assert run("--data_dir", raw / "av1", "--save_dir", tmp_path / name, "--set_aside", 0.25) == 0
        ids.append([Store(tmp_path / name / split).column("id").tolist() for split in ("train", "val")])
    train, val = ids[0]
    assert ids[0] == ids[1] and len(val) == 3 and not (tmp_path / "first" / "test").exists()
    assert sorted(train + val) == sorted(Store(tmp_path / "whole" / "train").column("id"))


def test_a_real_val_split_is_not_replaced_by_one_that_is_set_aside(raw, tmp_path):
    flags = ["--data_dir", raw / "av1", "--save_dir", tmp_path]
    run(*flags)
    before = Store(tmp_path / "val").column("id").tolist()
    with pytest.raises(UserError, match="Choose another --save_dir"):
        run(*flags, "--set_aside", 0.25)
    assert Store(tmp_path / "val").column("id").tolist() == before


def test_it_needs_a_train_split(raw, tmp_path):
    with pytest.raises(UserError, match="divides a split named train"):
        run("--data_dir", raw / "av1", "--save_dir", tmp_path, "--mode", "val", "--set_aside", 0.25)
