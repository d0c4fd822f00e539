"""Benchmarks of the networks: their speed, memory and operator calls, against plain all-pairs SIMPL or against ours."""

import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timing import Corpus, Timer, crowded, seconds, show, spread
from data.batch import Batch
from data.collate import batch_of
from data.scene import Scene
from loader import Loader
from loader.batches import Batches, Progress, RankBatch, Sampler
from loader.predictor import run_network
from train import Step
from utils.devices import as_on_a_gpu
from utils.distributed import Ranks
from utils.tensors import to_device

SCENES, TRAINING_BATCH = 6, 3
PLAIN = "net.network=benchmarks.plain_simpl:PlainSimpl"
_COUNTED = {
    "routecast large": [],
    "lanecast large": [],
    "simpl": ["net.chunk_pairs=0", "net.d_embed=16", "net.d_rpe=16"],  # as on a GPU; its width changes no count
}


class Contestant:
    """A shipped model with seeded weights, ready to forecast or to take training steps."""

    def __init__(
        self, model: str, data_ver: str, device: torch.device, *settings: str, precision: str = "fp32"
    ) -> None:
        torch.manual_seed(0)
        self.loader = Loader(
            Namespace(adv_cfg_path=f"config.{model}_{data_ver}_cfg", set=settings), device, verbose=False
        )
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

    def train(self, batches: list[Batch]) -> None:
        self.net.train()
        for batch in batches:
            self.step(RankBatch([[]], [1.0], 0, 0.0), [batch], 0)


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
        for label, settings in _COUNTED.items():
            model, _, size = label.partition(" ")
            loader = Contestant(model, f"{name}_{size}" if size else name, device, *settings).loader
            few, many = (count_operators(loader, batches_of(some_scenes(corpus, n), n, device)[0]) for n in (4, 32))
            detail = f"{few.calls} at batch 4; {many.update_calls} in the update; {len(many.host_waits)} host waits"
            show(f"{name} {label} operator calls a step", f"{many.calls} at batch 32", detail)
        contestant = Contestant("lanecast", name, device)
        vars(contestant.loader.args).update(features_dir=corpus.store.folder.parent, data_aug=True)
        data = Batches([contestant.loader.get_split("val", training=True)] * -(-32 // len(corpus.store)), 0)
        with data.stream(Sampler(data.sizes(), 0, 32).rank_batches(Progress(), 10**6), device, workers=1) as stream:
            waited, worked = np.zeros((2, timer.repeats + 1))
            for number in range(10 * len(waited)):
                asked, (rank_batch, batches), given = time.perf_counter(), next(stream), time.perf_counter()
                float(contestant.step(rank_batch, batches, number).grad_norm)
                waited[number // 10] += given - asked
                worked[number // 10] += time.perf_counter() - given
        share = 100 * (waited / worked)[1:]
        show(f"{name} lanecast wait for data", f"{spread(share)} % of the step")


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
    vars(compiled.loader.args).update(features_dir=corpus.store.folder.parent, data_aug=True)
    copies = -(-_TIMED_STEPS * size // len(corpus.store))
    data = Batches([compiled.loader.get_split("val", training=True)] * copies, 0)
    with data.stream(Sampler(data.sizes(), 0, size).rank_batches(Progress(), 1), device, workers=0) as stream:
        epoch = [batch for _, (batch,) in stream]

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


_WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "is_nonzero", "equal")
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


def count_operators(loader: Loader, batch: Batch) -> OperatorCount:
    """Count the operators of one training step, on the path that a GPU takes."""
    model, batch = loader.get_model(), to_device(batch, loader.device)
    step = Step(model, loader.get_loss_fn(), loader.get_optimizer(model), Ranks(loader.device), "fp32", 0)
    rank_batch = RankBatch([list(range(len(batch)))], [1.0], 0, 0.0)
    with as_on_a_gpu():
        step(rank_batch, [batch], 0)  # the first step also creates the optimiser's state
        with OperatorCount() as backward:
            step(rank_batch, [batch], 1, update=False)
        with OperatorCount() as count:
            step(rank_batch, [batch], 1)
    count.update_calls = count.calls - backward.calls
    return count
