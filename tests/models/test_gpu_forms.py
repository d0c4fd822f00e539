"""What a GPU does differently from a CPU, as far as a CPU can show it."""

import re
from argparse import Namespace
from collections import deque

import pytest
import torch
from torch._dynamo.utils import counters
from torch.profiler import profile

from benchmarks import gpu
from benchmarks.models import count_operators
from data.batch import padded_to_few_sizes
from data.collate import batch_of
from data.store import Store
from data.store.writer import write_store
from data.synthetic import Synthetic
from loader import Loader
from loader.batches import Batches, RankBatch, pack, unpack
from models.hivt import Hivt
from tests.support import ONLY_DATA_SET, TINY, loader_for, needs_cuda, predictor_for
from train import Step
from utils.devices import as_on_a_gpu, deterministic
from utils.distributed import Ranks, join
from utils.errors import UserError

both_forms = pytest.mark.parametrize("model", ["routecast", "routecast_joint"])


def step_for(model, data_ver, *settings, device="cpu", precision="fp32"):
    loader = loader_for(model, data_ver, *settings, device=device)
    net = loader.get_model()
    return Step(net, loader.get_loss_fn(), loader.get_optimizer(net), Ranks(loader.device), precision, 0)


def losses_and_gradients(step, batch):
    losses = step(RankBatch([[]], [1.0], 0, 0.0), [batch], 0, update=False).losses
    return losses, [parameter.grad for parameter in step.net.parameters()]


def first_scenes(features, data_ver, count, whole_map=False):
    store = Store(features / data_ver / "val", whole_map)
    return batch_of([store[index] for index in range(count)])


@pytest.mark.parametrize("model", ["routecast", "routecast_joint", "lanecast"])
@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_the_forms_with_fewer_calls_give_the_same_step(any_features, model, data_ver):
    no_dropout = ["net.dropout=0", "net.input_dropout=0"] * (model != "lanecast")  # a CPU draws it in its own way
    step, batch = step_for(model, data_ver, *no_dropout), first_scenes(any_features, data_ver, 3)
    expected = losses_and_gradients(step, batch)
    with as_on_a_gpu():
        torch.testing.assert_close(losses_and_gradients(step, batch), expected, rtol=1e-3, atol=1e-4)


@both_forms
@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_padding_changes_no_loss_and_no_gradient(any_features, model, data_ver):
    step = step_for(model, data_ver, "net.dropout=0", "net.input_dropout=0", "net.mirror_view=false")
    batches = (first_scenes(any_features, data_ver, count) for count in range(2, 7))
    batch = next(one for one in batches if len(padded_to_few_sizes(one).targets) > len(one.targets))
    padded = padded_to_few_sizes(batch)
    assert padded.kind.shape[1] > batch.kind.shape[1] and sum(padded.target_counts) == len(padded.targets)
    expected = losses_and_gradients(step, batch)
    torch.testing.assert_close(losses_and_gradients(step, padded), expected, rtol=1e-3, atol=1e-4)


def test_padded_batches_have_few_sizes():
    def sizes(batch):
        return batch.kind.shape, batch.lane_xy.shape, batch.lane_links.shape, batch.targets.shape

    source = Synthetic(48)
    scenes = [source.read(item) for item in source.items]
    batches = [batch_of(scenes[start : start + 24]) for start in range(24)]
    padded = [padded_to_few_sizes(batch) for batch in batches]
    assert len(set(map(sizes, padded))) <= 3 < len(set(map(sizes, batches)))
    assert all(len(more.targets) < 1.25 * len(batch.targets) for more, batch in zip(padded, batches, strict=True))


@pytest.mark.slow
def test_routecast_compiles_once_into_three_graphs_that_give_the_same_step(features, monkeypatch):
    compiled = step_for("routecast", "av1", "net.n_hops=1")
    monkeypatch.setattr("models.routecast.encoder.Dropout", torch.nn.Dropout)  # which draws as a compiled graph does
    eager = step_for("routecast", "av1", "net.n_hops=1")
    torch.compiler.reset()
    counters.clear()
    traces_named_tuples = torch.__version__ >= "2.13"  # 2.6 does not, and breaks the graphs there
    compiled.compile(backend="aot_eager", fullgraph=traces_named_tuples)
    for count in (3, 5):
        batch = first_scenes(features, "av1", count)
        expected = losses_and_gradients(eager, batch)
        torch.testing.assert_close(losses_and_gradients(compiled, batch), expected, rtol=1e-3, atol=1e-4)
    with torch.no_grad(), compiled.averaged() as net:
        net.post_process(net(net.pre_process(batch)))
    assert counters["stats"]["unique_graphs"] == 3 or not traces_named_tuples


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_a_large_routecast_step_makes_few_calls(features, data_ver):
    loader = Loader(Namespace(adv_cfg_path=f"config.routecast_{data_ver}_large_cfg"), "cpu", verbose=False)
    count = count_operators(loader, first_scenes(features, data_ver, 2))
    assert 0 < count.update_calls <= 100 < count.calls <= 1350 and not count.host_waits


@pytest.mark.parametrize(("model", "data_ver"), ONLY_DATA_SET.items())
def test_a_graph_that_a_worker_builds_gives_the_same_step_and_the_host_never_waits(features, model, data_ver):
    step = step_for(model, data_ver, *["net.dropout=0"] * (model in ("qcnet", "hivt_64")))
    loader = loader_for(model, data_ver, features_dir=features / data_ver)
    data, rank_batch = Batches([loader.get_split("val")], 0), RankBatch([[0, 1]], [1.0], 0, 0.0)
    _, (plain,) = data.read(rank_batch)
    expected = losses_and_gradients(step, plain)
    with as_on_a_gpu():
        data.feed(step.net)
        _, (fed,) = unpack(pack(data.read(rank_batch), deque()), deque())
        step.net.build_inputs = None
        torch.testing.assert_close(losses_and_gradients(step, fed), expected, rtol=1e-3, atol=1e-4)
    assert not count_operators(loader, plain).host_waits


def test_a_subclass_builds_its_own_inputs_and_its_waits_are_counted(features, monkeypatch):
    class Own(Hivt): ...

    monkeypatch.setattr("models.hivt.Hivt", Own)
    count = count_operators(loader_for("hivt_64"), first_scenes(features, "av1", 2, whole_map=True))
    assert {"nonzero", "tolist", "numpy"} <= set(count.host_waits)


def test_attention_never_goes_to_cudnn_in_a_script_or_a_predictor():
    net = predictor_for("routecast", "av1")
    found = []
    net.net.register_forward_hook(lambda *_: found.append(torch.backends.cuda.cudnn_sdp_enabled()))
    net.predict(Synthetic(1).read("1"))
    with join("cpu"):
        found.append(torch.backends.cuda.cudnn_sdp_enabled())
    assert found == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


# The operators that PyTorch refuses on CUDA under `use_deterministic_algorithms`.
NOT_DETERMINISTIC = re.compile(
    r"(avg_pool3d|adaptive_\w+|fractional_\w+|upsample_\w*(linear|cubic)\w+|reflection_pad\w+|grid_sampler\w+)_backward"
    r"|max_unpool.*|nll_loss2d.*|_ctc_loss_backward|_embedding_bag.*|put_?|histc|bincount|median"
)


@pytest.mark.parametrize("model", sorted(set(TINY) - {"constant_velocity", "flow"}))
def test_no_shipped_model_needs_a_kernel_that_is_not_deterministic(features, model):
    data_ver = ONLY_DATA_SET.get(model, "av2")
    step, batch = step_for(model, data_ver), first_scenes(features, data_ver, 2, whole_map=True)
    with as_on_a_gpu():
        batch = batch.changed(inputs=build(batch)) if (build := step.net.host_builder()) else batch
        expected = losses_and_gradients(step, batch)
        with deterministic(model), profile() as record:
            found = losses_and_gradients(step, batch)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    names = {event.key.removeprefix("aten::") for event in record.key_averages()}
    assert "mm" in names and not any(map(NOT_DETERMINISTIC.fullmatch, names))


def test_a_model_that_needs_such_a_kernel_is_refused_by_name():
    with pytest.raises(UserError, match="Mine cannot be trained with --deterministic.*put_"), deterministic("Mine"):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    assert not torch.are_deterministic_algorithms_enabled()


@needs_cuda
@pytest.mark.parametrize("model", ["simpl", "lanecast", "routecast"])
def test_bf16_needs_no_more_memory_than_fp32(model):
    source = Synthetic(16, "val", "av2")
    (batch,) = gpu.batches_of([source.read(item) for item in source.items], 16, torch.device("cuda", 0))
    peaks_mb = []
    for precision in ("fp32", "bf16"):
        one = gpu.Contestant(model, "av2", torch.device("cuda", 0), precision=precision)
        one.train([batch])
        peaks_mb.append(gpu.peak_mb(lambda one=one: one.train([batch]), one.loader.device))
    assert peaks_mb[1] <= peaks_mb[0]


@pytest.mark.parametrize(
    "flags", [["--device", "cpu"], *(pytest.param(more, marks=needs_cuda) for more in ([], ["--compile"]))]
)
def test_the_check_of_a_gpu_passes_and_prints_its_speed(flags, capsys):
    gpu.main([*flags, "--models", "routecast", "--batch_size", "2", "--steps", "2", "--workers", "1"])
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("routecast"))
    assert "agrees" in row and "a second" in row


@pytest.mark.slow
def test_the_check_of_a_gpu_covers_nuscenes(tmp_path, capsys):
    write_store(Synthetic(4, "val", "nuscenes"), tmp_path / "val")
    gpu.main(["--device", "cpu", "--features_dir", str(tmp_path), "--batch_size", "1", "--steps", "1"])
    assert capsys.readouterr().out.count("agrees") == len(gpu.MODELS["nuscenes"])


@pytest.mark.parametrize("field", gpu.Outputs._fields)
def test_the_check_of_a_gpu_fails_if_a_result_is_off(field, monkeypatch):
    expected = gpu.Outputs(torch.ones(3, 6, 60, 2), torch.ones(()), torch.ones(9))
    results = [expected, expected._replace(**{field: 1.05 * getattr(expected, field)})]
    monkeypatch.setattr(gpu, "result_of", lambda *_: results.pop(0))
    monkeypatch.setattr(gpu, "speed_of", lambda *_: [""] * 4)
    with pytest.raises(UserError, match="routecast did not give the CPU's results"):
        gpu.main(["--device", "cpu", "--models", "routecast", "--batch_size", "1"])
