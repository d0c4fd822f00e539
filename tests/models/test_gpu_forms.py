"""What a GPU does differently from a CPU, as far as a CPU can show it."""

from argparse import Namespace

import pytest
import torch
from torch._dynamo.utils import counters

from benchmarks import gpu
from benchmarks.models import count_operators
from data.batch import padded_to_few_sizes
from data.collate import batch_of
from data.store import Store
from data.synthetic import Synthetic
from loader import Loader
from loader.batches import RankBatch
from tests.support import loader_for, needs_cuda
from train import Step
from utils.devices import as_on_a_gpu
from utils.distributed import Ranks
from utils.errors import UserError

both_forms = pytest.mark.parametrize("model", ["routecast", "routecast_joint"])


def step_for(model, data_ver, *settings, device="cpu", precision="fp32"):
    loader = loader_for(model, data_ver, *settings, device=device)
    net = loader.get_model()
    return Step(net, loader.get_loss_fn(), loader.get_optimizer(net), Ranks(loader.device), precision, 0)


def losses_and_gradients(step, batch):
    losses = step(RankBatch([[]], [1.0], 0, 0.0), [batch], 0, update=False).losses
    return losses, [parameter.grad for parameter in step.net.parameters()]


def first_scenes(features, data_ver, count):
    store = Store(features / data_ver / "val")
    return batch_of([store[index] for index in range(count)])


@pytest.mark.parametrize("model", ["routecast", "routecast_joint", "lanecast"])
@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_the_forms_with_fewer_calls_give_the_same_step(any_features, model, data_ver):
    step, batch = step_for(model, data_ver), first_scenes(any_features, data_ver, 3)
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
def test_routecast_compiles_once_into_three_graphs_that_give_the_same_step(features):
    compiled, eager = step_for("routecast", "av1", "net.n_hops=1"), step_for("routecast", "av1", "net.n_hops=1")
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
    assert 0 < count.update_calls <= 200 < count.calls <= 1450 and not count.host_waits


@needs_cuda
@pytest.mark.parametrize("model", ["simpl", "lanecast", "routecast"])
def test_bf16_needs_no_more_memory_than_fp32(model):
    (batch,) = gpu.batches_of(gpu.load_scenes(None, 16), 16, torch.device("cuda", 0))
    peaks_mb = []
    for precision in ("fp32", "bf16"):
        one = gpu.contestant(model, "av2", torch.device("cuda", 0), precision)
        one.train([batch])
        peaks_mb.append(gpu.peak_mb(lambda one=one: one.train([batch]), one.loader.device))
    assert peaks_mb[1] <= peaks_mb[0]


@pytest.mark.parametrize(
    "flags", [["--device", "cpu"], *(pytest.param(more, marks=needs_cuda) for more in ([], ["--compile"]))]
)
def test_the_check_of_a_gpu_passes_and_prints_its_speed(flags, capsys):
    gpu.main([*flags, "--models", "routecast", "--batch_size", "2"])
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("routecast"))
    assert "agrees" in row and "a second" in row


@pytest.mark.parametrize("field", gpu.Outputs._fields)
def test_the_check_of_a_gpu_fails_if_a_result_is_off(field, monkeypatch):
    expected = gpu.Outputs(torch.ones(3, 6, 60, 2), torch.ones(()), torch.ones(9))
    results = [expected, expected._replace(**{field: 1.05 * getattr(expected, field)})]
    monkeypatch.setattr(gpu, "result_of", lambda *_: results.pop(0))
    monkeypatch.setattr(gpu, "speed_of", lambda *_: ["", "", ""])
    with pytest.raises(UserError, match="routecast did not give the CPU's results"):
        gpu.main(["--device", "cpu", "--models", "routecast", "--batch_size", "1"])
