import itertools
import threading

import pytest
import torch
from torch import nn

from data.collate import batch_of
from data.synthetic import Synthetic
from evaluation.attack import Attack
from loader import parallel
from loader.construct import _LEGACY_TENSOR_CONSTRUCTOR, ConstructorManager, without_storage
from loader.predictor import Pipeline
from loader.prefetch import CudaFetcher
from tests.support import loader_for, needs_cuda, needs_two_gpus


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_the_fetcher_gives_every_batch_without_polling_and_then_ends(device):
    threads = threading.active_count()
    with CudaFetcher(({"x": torch.tensor(i)} for i in range(500)), device, queue_size=1, sleep=3600) as fetcher:
        batches = list(fetcher)
        assert next(fetcher, None) is None
    assert [batch["x"].item() for batch in batches] == list(range(500)) and batches[0]["x"].device.type == device
    assert threading.active_count() == threads


def test_the_fetcher_raises_the_sources_error_in_turn():
    with CudaFetcher((1 / i for i in (1, 0)), "cpu") as fetcher:
        assert fetcher.next() == 1
        with pytest.raises(ZeroDivisionError):
            fetcher.next()


def test_the_fetcher_closes_with_a_full_queue():
    threads, full, source = threading.active_count(), threading.Event(), itertools.count()
    fetcher = CudaFetcher((i == 2 and full.set() for i in source), "cpu", queue_size=3)
    fetcher.run()
    assert full.wait(30)
    fetcher.close()
    assert next(source) == 3 and threading.active_count() == threads


def test_a_wrapper_stands_in_for_its_module_alone_and_in_a_parent():
    wrapper = parallel.DataParallelWrapper(nn.Linear(2, 3))
    assert wrapper.out_features == 3 and list(wrapper.state_dict()) == ["weight", "bias"]
    assert wrapper.load_state_dict({"bias": torch.ones(3)}, strict=False).missing_keys == ["weight"]
    parent, plain = nn.Sequential(wrapper, nn.Linear(3, 1)), nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    parent.load_state_dict(plain.state_dict())
    torch.testing.assert_close(parent.cpu().state_dict(), plain.state_dict())


@pytest.mark.parametrize("model", ["simpl", "lanecast"])
def test_split_run_and_gather_equals_one_run(model):
    batch = batch_of([Synthetic(5).read(item) for item in Synthetic(5).items])
    pipeline = Pipeline(loader_for(model).get_model().eval())
    whole, wrapper = pipeline(batch), parallel.DataParallelWrapper(pipeline).cpu()
    parts, _ = wrapper.scatter((batch,), {}, ["cpu"] * 3)
    merged = wrapper.gather([pipeline(*part) for part in parts], -1)
    assert len(parts) == 3 and all(merged.pop(key) == whole.pop(key) for key in ("scene_id", "track_id"))
    torch.testing.assert_close(merged, whole, rtol=0, atol=1e-3)


@needs_two_gpus
@pytest.mark.parametrize("model", ["simpl", "lanecast"])
def test_two_gpus_equal_one(model):
    batch = batch_of([Synthetic(5).read(item) for item in Synthetic(5).items])
    pipeline = Pipeline(loader_for(model).get_model().eval())
    whole = pipeline(batch)["xy"]
    torch.testing.assert_close(
        parallel.wrap_pipeline_multi_gpu(pipeline, [0, 1])(batch)["xy"].cpu(), whole, rtol=0, atol=0.02
    )


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="names two GPUs, or pretends to without any")
def test_an_attack_is_wrapped_once_and_unwrapped_exactly():
    pipeline = nn.Linear(1, 1)
    attack = Attack(pipeline, 20, 1.0, batch_size=3)
    assert parallel.wrap_attack_multi_gpu(attack, []).pipeline is pipeline
    assert parallel.unwrap_attack_multi_gpu(attack, "cpu").batch_size == 3
    for _ in range(2):
        parallel.wrap_attack_multi_gpu(attack, [0, 1])
    assert attack.batch_size == 6 and attack.pipeline.module is pipeline and attack.perturbation.module.bound_m == 1
    for _ in range(2):
        parallel.unwrap_attack_multi_gpu(attack, "cpu")
    assert attack.batch_size == 3 and attack.pipeline is pipeline


def test_constructors_are_swapped_and_always_come_back():
    ones, zeros = torch.ones, torch.zeros
    try:
        ConstructorManager.apply({"ones": (print, ones)})
        with pytest.raises(KeyError), ConstructorManager.disable():
            assert torch.ones is ones
            raise KeyError
        assert torch.ones is print and ConstructorManager.changed
        with pytest.raises(RuntimeError):
            ConstructorManager.redo()
        ConstructorManager.apply({"zeros": (print, zeros)})
        assert torch.ones is ones and list(ConstructorManager.overwrites) == ["zeros"]
        ConstructorManager.apply({"zeros": (repr, torch.zeros)})
    finally:
        ConstructorManager.clear()
    assert torch.zeros is zeros
    with pytest.raises(RuntimeError):
        ConstructorManager.undo()


def test_nothing_is_allocated_without_storage():
    with without_storage():
        made = [torch.eye(10**6), torch.zeros(10**12, device="cpu"), torch.LongTensor([4, 5, 6])]
        legacy = {name: getattr(torch, name)(10**6, 10**6) for name in _LEGACY_TENSOR_CONSTRUCTOR}
    assert all(tensor.is_meta for tensor in [*made, *legacy.values()]) and made[2].shape == (3,)
    assert {name: tensor.dtype for name, tensor in legacy.items()} == {n: getattr(torch, n)(1).dtype for n in legacy}
