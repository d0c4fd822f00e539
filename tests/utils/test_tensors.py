from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from utils import tensors
from utils.gather import DictGatherDataParallel, dict_gather_v1, dict_gather_v2, patch_dict_gathering

Pair = namedtuple("Pair", "a b")


@dataclass(frozen=True)
class Record:
    value: object


CONVERTERS = [
    *(tensors.to_tensor, tensors.to_ndarray, tensors.to_list, tensors.tensor_to_list, tensors.get_tensor_data),
    lambda item: tensors.to_device(item, "cpu"),
    lambda item: tensors.to_dtype(item, torch.half),
]


@pytest.mark.parametrize("convert", CONVERTERS)
def test_containers_keep_their_types_and_text_is_left_alone(convert):
    item = OrderedDict(pair=Pair("text", b"bytes"), record=Record((None, ["id"])), empty=[])
    result = convert(item)
    assert result == item and type(result) is OrderedDict and type(result["pair"]) is Pair


def test_float64_survives_both_ways():
    assert tensors.to_tensor(np.array([0.1])).dtype == tensors.to_tensor([0.1]).dtype == torch.float64
    assert tensors.to_ndarray(torch.zeros(1, dtype=torch.float64)).dtype == np.float64
    assert tensors.to_ndarray(torch.ones(2, dtype=torch.bfloat16, requires_grad=True)).tolist() == [1, 1]


def test_lone_numbers():
    assert tensors.to_tensor(True) is True and torch.is_tensor(tensors.to_tensor(2))
    assert type(tensors.to_tensor(2, transform_scalar=False)) is int and type(tensors.to_device(2, "meta")) is int


def test_ignored_keys_hold_at_any_depth():
    moved = tensors.to_device([{"in": {"stay": torch.ones(1), "go": nn.Linear(1, 1)}}], "meta", ["stay"])[0]["in"]
    assert moved["go"].weight.is_meta and not moved["stay"].is_meta
    assert tensors.to_tensor({"in": {"stay": [1]}}, ignore_keys=["stay"]) == {"in": {"stay": [1]}}


def test_copies_and_shapes():
    source = torch.ones(2, requires_grad=True)
    tensors.get_tensor_data([source])[0].zero_()
    assert source.all() and tensors.same_shape([source, np.ones(2)]) and not tensors.same_shape([source, np.ones(3)])


def test_a_log_dict_holds_no_tensor_however_it_is_filled():
    one = torch.tensor(1.0)
    log = tensors.LogDict({"a": one}, b=one)
    log["c"] = one
    log.update([("d", one)])
    log.setdefault("e", one)
    log |= {"f": one}
    assert [type(value) for value in (log | {"g": one}).values()] == [float] * 7


def test_gathering_on_the_cpu_keeps_gradients_ids_and_every_key():
    weight = torch.ones((), requires_grad=True)
    parts = [
        {"x": Pair(weight * torch.ones(n), weight), "ids": ids, "name": "n", "none": None}
        for n, ids in ((2, ["ab", "cd"]), (1, ["ef"]))
    ]
    merged = dict_gather_v1(parts, -1)
    assert (merged["ids"], merged["name"], merged["none"]) == (["ab", "cd", "ef"], ["n", "n"], None)
    assert merged["x"].b.shape == (2,) and torch.autograd.grad(merged["x"].a.sum(), weight)[0] == 3
    with pytest.raises(ValueError, match="extra"):
        dict_gather_v1([parts[0], parts[1] | {"extra": 1}], -1)


def test_layouts():
    parts = [{"c": torch.ones(n), "p": torch.ones(1, n), "s": torch.ones(3), "k": n} for n in (2, 1)]
    merged = tensors.tensor_to_list(dict_gather_v2(parts, -1, {"c": "concat", "p": "pad", "s": "stack", "k": "skip"}))
    lengths = {"c_length": [2, 1], "p_length": [2, 1]}
    assert merged == {"c": [1, 1, 1], "p": [[1, 1], [1, 0]], "s": [[1] * 3] * 2, "k": [2, 1]} | lengths


@pytest.mark.parametrize("wrap", [DictGatherDataParallel, lambda module: patch_dict_gathering(nn.DataParallel(module))])
def test_data_parallel_gathers_ids(wrap):
    assert wrap(nn.Identity()).gather([{"ids": ["a", "b"]}, {"ids": ["c"]}], -1) == {"ids": ["a", "b", "c"]}
