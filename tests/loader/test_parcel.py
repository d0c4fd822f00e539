import io
import time
from collections import deque

import numpy as np
import pytest
import torch

from data.collate import batch_of
from data.dataset import SceneDataset
from data.synthetic import Synthetic
from loader.batches import Batches, RankBatch, from_workers, pack, unpack
from utils.tensors import map_tensors


def tensors_in(item):
    found = []
    map_tensors(found.append, item)
    return found


def sent(item):
    return unpack(pack(item, deque()), deque())


def test_a_batch_arrives_whole_with_odd_tensors_of_the_users():
    source = Synthetic(3, data_ver="av2")
    extras = {
        "half": torch.randn(3, dtype=torch.bfloat16),
        "transposed": torch.randn(3, 5).T,
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 2),
        "sparse": torch.eye(3).to_sparse(),
        "learnt": torch.ones(2, requires_grad=True),
    }
    batch = batch_of([source.read(item) for item in source.items]).changed(extras=extras)
    parcel = pack(batch, deque())
    arrived = unpack(parcel, deque())
    torch.testing.assert_close(tensors_in(arrived), tensors_in(batch), rtol=0, atol=0)
    assert (arrived.track_ids, arrived.spec) == (batch.track_ids, batch.spec) and arrived.extras["learnt"].requires_grad
    assert len(parcel.pickled) < len(parcel.block) / 10


@pytest.mark.parametrize("whole_map", [False, True])
def test_a_batch_is_padded_on_arrival_and_keeps_no_view_of_its_block(features, whole_map):
    data = Batches([SceneDataset(str(features / "av2" / "train"), aug=True, whole_map=whole_map)], 0)
    rank_batch = RankBatch([[0, 1, 2, 3]], [1.0], 0, 0.0)
    whole, parcel = data.read(rank_batch), pack([data.read(rank_batch, to_send=True), np.arange(99)], deque())
    arrived, numbers = unpack(parcel, deque())
    parcel.block.zero_()
    torch.testing.assert_close(tensors_in(arrived), tensors_in(whole), rtol=0, atol=0)
    assert numbers.tolist() == list(range(99)) and len(parcel.block) < len(pack(whole, deque()).block)


def test_the_tensors_of_a_parcel_can_be_changed_and_saved_each_by_itself():
    x, mask = sent([torch.ones(3), torch.ones(3, dtype=torch.bool)])
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * x).sum()
    mask.logical_not_()
    loss.backward()
    torch.save([x, mask], file := io.BytesIO())
    assert weight.grad.tolist() == [1, 1, 1]
    assert [one.tolist() for one in torch.load(io.BytesIO(file.getvalue()))] == [[1, 1, 1], [False] * 3]


def test_an_item_needs_no_tensor():
    with from_workers([{"id": "7"}], [0] * 6, workers=1) as arriving:
        assert list(arriving) == [{"id": "7"}] * 6


def test_items_of_any_size_from_two_workers_can_all_be_kept():
    torch.manual_seed(0)
    items = [torch.randn(size) for size in torch.randint(1, 5000, (60,)).tolist()]
    with from_workers(items, range(len(items)), workers=2) as arriving:
        torch.testing.assert_close(list(arriving), items, rtol=0, atol=0)


def test_a_worker_never_refills_a_block_that_a_slow_trainer_has_yet_to_copy(monkeypatch):
    monkeypatch.setattr("loader.batches.unpack", lambda *given, **named: time.sleep(0.02) or unpack(*given, **named))
    items = [torch.full((100,), number) for number in range(24)]
    with from_workers(items, range(len(items)), workers=2) as arriving:
        torch.testing.assert_close(list(arriving), items, rtol=0, atol=0)
