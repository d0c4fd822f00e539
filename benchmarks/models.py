"""Benchmarks of the networks: their speed, memory and operator calls, against plain all-pairs SIMPL or against ours."""

import itertools
import math
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timing import Corpus, Timer, crowded, seconds, show, spread
from data.batch import Batch
from data.collate import batch_of
from data.scene import Scene
from data.store import Store
from loader import Loader
from loader.batches import Batches, Progress, RankBatch, Sampler
from loader.predictor import run_network
from train import Step
from utils.devices import as_on_a_gpu
from utils.distributed import Ranks
from utils.tensors import to_device

SCENES, TRAINING_BATCH = 6, 3
PLAIN = "net.network=benchmarks.plain_simpl:PlainSimpl"
_NARROW_SIMPL = "simpl net.chunk_pairs=0 net.d_embed=16 net.d_rpe=16"  # as on a GPU; its width changes no count
_COUNTED = {
    "av1": ["routecast_large", "lanecast_large", _NARROW_SIMPL, "hivt_64"],
    "av2": ["routecast_large", "lanecast_large", _NARROW_SIMPL, "emp_m", "qcnet"],
}


class Contestant:
    """A shipped model with seeded weights, ready to forecast or to take training steps."""

    def __init__(
        self, model: str, data_ver: str, device: torch.device, *settings: str, precision: str = "fp32"
    ) -> None:
        torch.manual_seed(0)
        form = next((form for form in ("_joint", "_large") if model.endswith(form)), "")  # these follow the data set
        config = f"config.{model.removesuffix(form)}_{data_ver}{form}_cfg"
        self.loader = Loader(Namespace(adv_cfg_path=config, set=settings), device, verbose=False)
        self.net = self.loader.get_model()
        optimizer = self.loader.get_optimizer(self.net)
        self.step = Step(self.net, self.loader.get_loss_fn(), optimizer, Ranks(device), precision, 0)

    @torch.no_grad()
    def infer(self, batches: list[Batch]) -> list[torch.Tensor]:
        forecasts = []
        for batch in batches:
            out = run_network(self.net.eval(), batch, self.loader.device, self.step.precision)
            forecasts.append(self.net.post_process(out)["agent_traj"])
        return forecasts

    def train(self, batches: Iterable[Batch]) -> None:
        self.net.train()
        for batch in batches:
            self.step(RankBatch([[]], [1.0], 0, 0.0), [batch], 0)

    @contextmanager
    def fed(self, store: Store, size: int, workers: int) -> Iterator[Iterator[Batch]]:
        """Yield endless batches of a store as train.py gets them: shuffled, augmented and on the device."""
        vars(self.loader.args).update(features_dir=store.folder.parent, data_aug=True)
        data = Batches([self.loader.get_split(store.folder.name, training=True)] * math.ceil(2 * size / len(store)), 0)
        data.feed(self.net)
        endless = Sampler(data.sizes(), 0, size).rank_batches(Progress(), 10**6)
        with data.stream(endless, self.loader.device, workers) as stream:
            yield (batch for _, (batch,) in stream)

    def train_on(self, batches: Iterator[Batch], steps: int) -> tuple[float, float]:
        """Take some steps. Returns the scenes a second, and the share of the time that went to waiting for them."""
        started, waited_s, scenes = time.perf_counter(), 0.0, 0
        for _ in range(steps):
            asked, batch, given = time.perf_counter(), next(batches), time.perf_counter()
            waited_s, scenes = waited_s + given - asked, scenes + len(batch)
            self.train([batch])
        float(self.step.optimizer.grad_norm)  # which waits for the device
        return scenes / (time.perf_counter() - started), waited_s / (time.perf_counter() - started)


def batches_of(scenes: list[Scene], size: int, device: torch.device, agents: str = "all") -> list[Batch]:
    return [to_device(batch_of(scenes[i : i + size], agents), device) for i in range(0, len(scenes), size)]


def some_scenes(corpus: Corpus, count: int = SCENES) -> list[Scene]:
    """Pick scenes that are evenly spread over the sizes in the corpus."""
    by_size = np.argsort(corpus.store.column("tokens"), kind="stable")
    return [corpus.store[by_size[int((i + 0.5) * len(by_size) / count)]] for i in range(count)]


def peak_mb(work: Callable[[], object], device: torch.device) -> float:
    """Return the most memory that the tensors made by `work` hold at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        work()
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in record.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    return np.cumsum([size for _, size in events]).max() / 2**20


def speed(corpora: dict[str, Corpus], timer: Timer, device: torch.device) -> None:
    """Compare our models with plain SIMPL, from a batch to all agents' forecasts or to updated weights."""
    for name, corpus in corpora.items():
        scenes = some_scenes(corpus, min(SCENES, len(corpus.store)))
        single, batched = batches_of(scenes, 1, device), batches_of(scenes, TRAINING_BATCH, device)
        plain = Contestant("simpl", name, device, PLAIN)
        ours = {label: Contestant(label.lower(), name, device) for label in ("SIMPL", "Lanecast", "Routecast")}
        works: dict[str, Callable[[], object]] = {label: partial(one.infer, single) for label, one in ours.items()}
        timer.compare(f"{name} inference:", partial(plain.infer, single), works, len(scenes))
        ours["SIMPL, recompute"] = Contestant("simpl", name, device, "net.recompute=True")
        works = {label: partial(one.train, batched) for label, one in ours.items()}
        timer.compare(f"{name} training step:", partial(plain.train, batched), works, len(scenes))
        theirs = peak_mb(partial(plain.train, batched), device)
        for label, work in works.items():
            own = peak_mb(work, device)
            show(f"{name} peak training memory: {label}", f"{own / theirs:.3f} x", f"{own:.0f} against {theirs:.0f} MB")


def options(corpora: dict[str, Corpus], timer: Timer, device: torch.device) -> None:
    """Compare bf16 and `--compile` with the same model without them, on the last corpus."""
    name, corpus = list(corpora.items())[-1]
    for model, size in (("simpl", TRAINING_BATCH), ("lanecast", 32)):
        batches = batches_of(some_scenes(corpus, size), size, device)
        usual = Contestant(model, name, device)
        ours = {"bf16": Contestant(model, name, device, precision="bf16"), "compiled": Contestant(model, name, device)}
        ours["compiled"].net.compile(dynamic=True)
        for label, one in ours.items():
            gap = 1e3 * (one.infer(batches)[0] - usual.infer(batches)[0]).norm(dim=-1)
            show(f"{name} {model} forecasts: {label}", f"{gap.mean():.3f} mm from fp32", f"at most {gap.max():.3f} mm")
        for job in ("infer", "train"):
            works: dict[str, Callable[[], object]] = {
                label: partial(getattr(one, job), batches) for label, one in ours.items()
            }
            timer.compare(f"{name} {model} {job}:", partial(getattr(usual, job), batches), works, size)


def stalls(corpora: dict[str, Corpus], timer: Timer, device: torch.device) -> None:
    """Count operator calls on the path that a GPU takes, and time how long training waits for data."""
    for name, corpus in corpora.items():
        batch = batch_of(some_scenes(replace(corpus, store=corpus.store.view(whole_map=True)), 2))
        for model, *settings in map(str.split, _COUNTED[name]):
            count = count_operators(Contestant(model, name, device, *settings).loader, batch)
            detail = f"{count.update_calls} in the update; {len(count.host_waits)} host waits"
            show(f"{name} {model}, a training step", f"{count.calls} operator calls", detail)
        contestant = Contestant("lanecast", name, device)
        with contestant.fed(corpus.store, 32, workers=1) as batches:
            _, *shares = [contestant.train_on(batches, 10)[1] for _ in range(1 + timer.repeats)]
        show(f"{name} lanecast wait for data", f"{spread(100 * np.array(shares))} % of the step")


def sizes(timer: Timer, device: torch.device) -> None:
    """Show how the time of inference grows with the number of agents and lane pieces."""
    for model in ("routecast", "lanecast", "simpl"):
        contestant, first_s = Contestant(model, "av1", device), 0.0
        for tokens in (50, 100, 200, 500, 1000, 2000):
            work = partial(contestant.infer, batches_of([crowded(tokens)], 1, device))
            times = [seconds(work) for _ in range(timer.repeats if tokens < 1000 else 2)]
            first_s = first_s or min(times)
            detail = f"{1e3 * min(times):.1f} to {1e3 * max(times):.1f} ms"
            show(f"{model} inference at {tokens} tokens", f"{min(times) / first_s:.1f} x the time at 50", detail)


# --- Every shipped model ---


# Each is a config, and any changes to it.
_MODELS = {
    "av1": ["routecast", "lanecast", "hivt_64", "hivt_128"],
    "av2": ["routecast", "lanecast", "emp_m", "emp_d", "qcnet", "qcnet net.recompute=true"],
}


def every_model(corpora: dict[str, Corpus], timer: Timer, device: torch.device) -> None:
    """Compare every shipped model with our SIMPL, on the same scenes."""
    for data_ver in (name for name in corpora if name in _MODELS):
        corpus = replace(corpora[data_ver], store=corpora[data_ver].store.view(whole_map=True))
        scenes = some_scenes(corpus, min(SCENES, len(corpus.store)))
        contestants = {}
        for label in ("simpl", *_MODELS[data_ver]):
            model, *settings = label.split()
            contestants[label] = Contestant(model, data_ver, device, *settings)

        for agents in ("focal", "all"):
            batches = batches_of(scenes, 1, device, agents)
            works: dict[str, Callable[[], object]] = {
                label: partial(one.infer, batches) for label, one in contestants.items() if "recompute" not in label
            }
            timer.compare(f"{data_ver} inference, {agents}:", works.pop("simpl"), works, len(scenes), cost=True)

        batches = batches_of(scenes, TRAINING_BATCH, device)
        works = {label: partial(one.train, batches) for label, one in contestants.items()}
        simpl = works.pop("simpl")
        timer.compare(f"{data_ver} training step:", simpl, works, len(scenes), cost=True)
        simpl_mb = peak_mb(simpl, device)
        for label, work in works.items():
            own_mb = peak_mb(work, device)
            detail = f"{own_mb:.0f} against {simpl_mb:.0f} MB"
            show(f"{data_ver} peak training memory: {label}", f"{own_mb / simpl_mb:.3f} x", detail)


# --- Routecast under --compile ---


_TIMED_STEPS = 2


def compiling(corpora: dict[str, Corpus], timer: Timer, device: torch.device) -> None:
    """Show how often Routecast compiles in an epoch, and what compiling gains."""
    for name, corpus in corpora.items():
        torch.compiler.reset()
        _compiled_training(name, corpus, timer, device)
        _compiled_inference(name, corpus, timer, device)


def _compiled_training(name: str, corpus: Corpus, timer: Timer, device: torch.device) -> None:
    """Train on the corpus, with the recipe's augmentation and batch size."""
    eager, compiled = Contestant("routecast", name, device), Contestant("routecast", name, device)
    compiled.step.compile()
    size = compiled.loader.config.recipe["scenes_a_step"]
    with compiled.fed(corpus.store, size, workers=0) as batches:
        epoch = list(itertools.islice(batches, max(_TIMED_STEPS, len(corpus.store) // size)))

    counters.clear()
    started = time.perf_counter()
    compiled.train(epoch)
    figure = f"{counters['graph_break'].total()} graph breaks, {counters['stats']['unique_graphs']} compilations"
    show(f"{name} routecast, compiled epoch", figure, f"{len(epoch)} steps in {time.perf_counter() - started:.0f} s")

    timed = epoch[:_TIMED_STEPS]
    works = {"compiled": partial(compiled.train, timed)}
    timer.compare(f"{name} routecast training step:", partial(eager.train, timed), works, sum(map(len, timed)))


def _compiled_inference(name: str, corpus: Corpus, timer: Timer, device: torch.device) -> None:
    batches = batches_of(some_scenes(corpus, min(SCENES, len(corpus.store))), 1, device)
    ours = {label: Contestant("routecast", name, device) for label in ("Routecast", "Routecast, compiled")}
    ours["Routecast, compiled"].net.compile()
    plain = Contestant("simpl", name, device, PLAIN)
    works = {label: partial(one.infer, batches) for label, one in ours.items()}
    timer.compare(f"{name} inference:", partial(plain.infer, batches), works, len(batches))


# --- Operator calls, whose count shows a loop over scenes, or a wait, without a GPU ---


_WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "is_nonzero", "equal", "bincount")
_NO_WORK = ("empty", "new_empty", "_unsafe_view")


class OperatorCount(TorchDispatchMode):
    """Counts the PyTorch operators that are called within it.

    `calls` leaves out views and bare allocations, which give the device nothing to do. `host_waits` lists the calls
    whose result, or its size, the host must fetch from the device.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls = 0
        self.update_calls = 0  # those of the optimiser, clipping and the moving average
        self.host_waits: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.calls += not (func.is_view or name.startswith(_NO_WORK) or func.namespace == "profiler")
        by_mask = name in ("index", "index_put_") and any(i is not None and i.dtype == torch.bool for i in args[1])
        if by_mask or name in _WAITING:
            self.host_waits.append(name)
        return func(*args, **kwargs or {})


class _HostReads(TorchFunctionMode):
    """Adds to `waits` the two ways of reading a tensor that call no operator on a CPU."""

    def __init__(self, waits: list[str]) -> None:
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.waits += [func.__name__] * (func in (torch.Tensor.tolist, torch.Tensor.numpy))
        return func(*args, **kwargs or {})


def count_operators(loader: Loader, batch: Batch) -> OperatorCount:
    """Count the operators of one training step, on the path that a GPU takes."""
    model = loader.get_model()
    step = Step(model, loader.get_loss_fn(), loader.get_optimizer(model), Ranks(loader.device), "fp32", 0)
    rank_batch = RankBatch([list(range(len(batch)))], [1.0], 0, 0.0)
    with as_on_a_gpu():
        if build := model.host_builder():  # as a data worker does
            batch = batch.changed(inputs=build(to_device(batch, "cpu")))
        batch = to_device(batch, loader.device)
        step(rank_batch, [batch], 0)  # the first step also creates the optimiser's state
        with OperatorCount() as backward:
            step(rank_batch, [batch], 1, update=False)
        with OperatorCount() as count, _HostReads(count.host_waits):
            step(rank_batch, [batch], 1)
    count.update_calls = count.calls - backward.calls
    return count
