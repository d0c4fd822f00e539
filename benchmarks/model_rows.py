"""Our models against plain all-pairs SIMPL, for all agents, from a batch to forecasts or to updated weights."""

import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.operators import count_operators
from benchmarks.scenes import Corpus, crowded
from benchmarks.timing import Timer, seconds, show, spread
from data.batch import Batch
from data.collate import batch_of
from data.scene import Scene
from loader import Loader
from loader.batches import Batches, Progress, RankBatch, Sampler
from loader.predictor import run_network
from train import Step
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
    """Evenly spread over the sizes in the corpus."""
    by_size = np.argsort(corpus.store.column("tokens"), kind="stable")
    return [corpus.store[by_size[int((i + 0.5) * len(by_size) / count)]] for i in range(count)]


def peak_mb(work: Callable[[], object], device: torch.device) -> float:
    """The most that the tensors made by `work` hold at once."""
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
    """bf16 and `--compile` against the same model without them, on the last corpus."""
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
    """Operator calls on the path that a GPU takes, and the time that training waits for data."""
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


def sizes(corpora: dict[str, Corpus], timer: Timer, device: torch.device) -> None:
    for model in ("routecast", "lanecast", "simpl"):
        contestant, first_s = Contestant(model, "av1", device), 0.0
        for tokens in (50, 100, 200, 500, 1000, 2000):
            work = partial(contestant.infer, batches_of([crowded(tokens)], 1, device))
            times = [seconds(work) for _ in range(timer.repeats if tokens < 1000 else 2)]
            first_s = first_s or min(times)
            detail = f"{1e3 * min(times):.1f} to {1e3 * max(times):.1f} ms"
            show(f"{model} inference at {tokens} tokens", f"{min(times) / first_s:.1f} x the time at 50", detail)
