"""python -m benchmarks.gpu: checks each model on a GPU against the CPU, and prints its speed and memory there."""

import argparse
import itertools
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.models import Contestant, batches_of, peak_mb
from benchmarks.timing import name_hardware
from data.scene import Scene
from data.stack import crop
from data.store import Store
from data.store.writer import write_store
from data.synthetic import Synthetic
from evaluation.report import table
from loader.batches import RankBatch, share_cores
from utils.devices import choose_device, chosen_kernels
from utils.distributed import Ranks
from utils.errors import UserError, run_script, some
from utils.flags import at_least

MODELS = {
    "av1": ["routecast", "routecast_joint", "routecast_large", "lanecast", "lanecast_large", "simpl", "hivt_64"],
    "av2": ["routecast", "routecast_joint", "routecast_large", "lanecast", "lanecast_large", "simpl", "emp_m", "qcnet"],
    "nuscenes": ["routecast", "lanecast", "hivt_64"],
}
_CHECKED_SCENES = 4
_FORECAST_BATCHES = 4
_WARM_UP_STEPS = 3  # a CUDA graph is warmed up, recorded, and only then replayed
_AGENTS_THAT_MUST_AGREE = 0.9  # where two choices all but tie, rounding can pick the other one


class Outputs(NamedTuple):
    xy: Tensor  # [targets, modes, steps, 2]
    loss: Tensor
    gradient: Tensor  # [parameters]


class Gaps(NamedTuple):
    forecast_m: float
    loss: float  # this and the gradient are shares of the CPU's
    gradient: float


_ALLOWED = Gaps(forecast_m=0.01, loss=1e-3, gradient=0.02)
_HEADER = ["model", "", "forecast", "loss", "gradient", "precision", "training", "waiting", "memory", "inference"]


def result_of(one: Contestant, scenes: list[Scene], compiled: bool = False) -> Outputs:
    """Forecast and take a gradient, in evaluation mode, since the devices draw differently for dropout."""
    scenes = [crop(scene, *one.loader.spec.horizon) for scene in scenes]
    (batch,) = batches_of(scenes, len(scenes), one.loader.device)
    (xy,) = one.infer([batch])
    if compiled:
        one.step.compile()
    with torch.backends.cudnn.flags(enabled=not _has_recurrent_layer(one), allow_tf32=False):
        for _ in range(_WARM_UP_STEPS if compiled else 1):
            losses = one.step(RankBatch([[]], [1.0], 0, 0.0), [batch], 0, update=False).losses
    gradient = torch.cat([p.grad.flatten() for p in one.net.parameters() if p.grad is not None])
    return Outputs(xy.cpu(), losses["loss"].cpu(), gradient.cpu())


def _has_recurrent_layer(one: Contestant) -> bool:
    """Whether the network has a recurrent layer, whose gradient cuDNN refuses in evaluation mode."""
    return any(isinstance(module, torch.nn.RNNBase) for module in one.net.modules())


def gaps_between(found: Outputs, expected: Outputs) -> Gaps:
    by_agent_m = (found.xy - expected.xy).norm(dim=-1).amax((1, 2))
    return Gaps(
        forecast_m=by_agent_m.quantile(_AGENTS_THAT_MUST_AGREE).item(),
        loss=((found.loss - expected.loss).abs() / expected.loss.abs()).item(),
        gradient=((found.gradient - expected.gradient).norm() / expected.gradient.norm()).item(),
    )


def speed_of(one: Contestant, store: Store, args: argparse.Namespace, workers: int) -> list[str]:
    """Return the speed of training, its wait for data and its memory, and the speed of inference.

    No batch is timed twice, so whatever a new shape costs is counted. Only training is compiled.
    """
    try:
        with one.fed(store, args.batch_size, workers) as batches:
            first, *others = (batch.changed(inputs=None) for batch in itertools.islice(batches, 1 + _FORECAST_BATCHES))
            one.infer([first])[0].cpu()
            started = time.perf_counter()
            one.infer(others)[-1].cpu()
            inference = sum(map(len, others)) / (time.perf_counter() - started)
            if args.compile:
                one.step.compile()
            memory_mb = peak_mb(partial(one.train, [next(batches)]), one.loader.device)
            one.train_on(batches, args.steps)  # which also uses up the batches that were read ahead
            training, waiting = one.train_on(batches, args.steps)
    except torch.OutOfMemoryError:
        return ["", "", "too little: lower --batch_size", ""]
    return [f"{training:,.0f} a second", f"{waiting:.0%}", f"{memory_mb:,.0f} MB", f"{inference:,.0f} a second"]


def open_store(features_dir: Path | None, scratch: Path, count: int) -> Store:
    """Open the val split, or write one of synthetic scenes."""
    if features_dir is None:
        write_store(Synthetic(count, "val", "av2"), scratch / "val")
    store = Store((features_dir or scratch) / "val", whole_map=True)
    if store.data_ver not in MODELS:
        raise UserError(f"{store.folder} holds {store.data_ver} features. Give those of {some(MODELS)}.")
    return store


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="default: %(default)s")
    add("--features_dir", type=Path, metavar="DIR", help="of Argoverse or nuScenes; default: synthetic scenes")
    add("--models", nargs="+", metavar="NAME", help="default: all that read this data set")
    add("--batch_size", type=at_least(1), default=32, help="of the timings; default: %(default)s")
    add("--steps", type=at_least(1), default=30, help="that are timed, after as many others; default: %(default)s")
    add("--workers", type=at_least(0), help="data workers; default: as in train.py")
    add("--compile", action="store_true", help="train as with train.py --compile, which takes minutes a model")
    return parser


@chosen_kernels()
def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        device = choose_device(args.device)
        check_models(args, device, open_store(args.features_dir, Path(scratch), 4 * args.batch_size))


def check_models(args: argparse.Namespace, device: torch.device, store: Store) -> None:
    workers = share_cores(Ranks(device), args.workers)
    data_ver, checked = store.data_ver, [store[index % len(store)] for index in range(_CHECKED_SCENES)]
    if unknown := set(args.models or ()) - set(MODELS[data_ver]):
        raise UserError(
            f"--models has {some(sorted(unknown))}. For {data_ver}, choose from {' '.join(MODELS[data_ver])}."
        )
    print(f"PyTorch {torch.__version__} on {name_hardware(device)}; {args.batch_size} {data_ver} scenes a step")

    rows, differing = [_HEADER], []
    for model in args.models or MODELS[data_ver]:
        print(f"checking {model}", flush=True)
        torch.compiler.reset()
        expected = result_of(Contestant(model, data_ver, torch.device("cpu")), checked)
        gaps = gaps_between(result_of(Contestant(model, data_ver, device), checked, args.compile), expected)
        agrees = all(gap <= allowed for gap, allowed in zip(gaps, _ALLOWED, strict=True))
        if not agrees:
            differing.append(model)
        check = [model, "agrees" if agrees else "DIFFERS", f"{1e3 * gaps.forecast_m:.2f} mm"]
        check += [f"{gaps.loss:.0e}", f"{gaps.gradient:.0e}"]
        for precision in ("fp32", "bf16"):
            speed = speed_of(Contestant(model, data_ver, device, precision=precision), store, args, workers)
            rows.append([*check, precision, *speed])
            check = [""] * len(check)
    print(f"\n{table(rows)}")
    if differing:
        raise UserError(f"on {device}, {some(differing)} did not give the CPU's results. Please report this table.")


if __name__ == "__main__":
    run_script(main)
