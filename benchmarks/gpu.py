"""python -m benchmarks.gpu: checks each model on a GPU against the CPU, and prints its speed and memory there."""

import argparse
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.models import Contestant, batches_of, peak_mb
from benchmarks.timing import name_hardware, seconds
from data.scene import Scene
from data.store import Store
from data.synthetic import Synthetic
from evaluation.report import table
from loader.batches import RankBatch
from utils.devices import choose_device, without_tf32
from utils.errors import UserError, run_script, some

MODELS = {
    "av1": ["routecast", "routecast_joint", "routecast_large", "lanecast", "lanecast_large", "simpl", "hivt_64"],
    "av2": ["routecast", "routecast_joint", "routecast_large", "lanecast", "lanecast_large", "simpl", "emp_m", "qcnet"],
}
_FORMS = ("_joint", "_large")  # in a config's name, these follow the data set's
_CHECKED_SCENES = 4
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
_HEADER = ["model", "", "forecast", "loss", "gradient", "precision", "training", "inference", "memory"]


def contestant(model: str, data_ver: str, device: torch.device, precision: str = "fp32") -> Contestant:
    """Build a model, with the same weights on every device."""
    form = next((form for form in _FORMS if model.endswith(form)), "")
    return Contestant(model.removesuffix(form), data_ver + form, device, precision=precision)


def result_of(one: Contestant, scenes: list[Scene], compiled: bool = False) -> Outputs:
    """Forecast and take a gradient, in evaluation mode, since the devices draw differently for dropout."""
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


def speed_of(one: Contestant, scenes: list[Scene], compiled: bool) -> list[str]:
    """Return the scenes a second of training and inference, and a step's memory. Only training is compiled."""
    device = one.loader.device
    batches = batches_of(scenes, len(scenes), device)
    train, infer = partial(one.train, batches), partial(one.infer, batches)
    try:
        seconds(infer)
        inference_s = seconds(infer)
        if compiled:
            one.step.compile()
        memory_mb = peak_mb(train, device)
        for _ in range(_WARM_UP_STEPS):
            seconds(train)
        training_s = seconds(train)
    except torch.OutOfMemoryError:
        return ["", "", "too little: lower --batch_size"]
    rates = [f"{len(scenes) / step_s:,.0f} a second" for step_s in (training_s, inference_s)]
    return [*rates, f"{memory_mb:,.0f} MB"]


def load_scenes(features_dir: Path | None, count: int) -> list[Scene]:
    if features_dir is None:
        source = Synthetic(count, "val", "av2")
        return [source.read(item) for item in source.items]
    store = Store(features_dir / "val", whole_map=True)
    if store.data_ver not in MODELS:
        raise UserError(f"{store.folder} holds {store.data_ver} features. Give those of {' or '.join(MODELS)}.")
    return [store[index % len(store)] for index in range(count)]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="default: %(default)s")
    add("--features_dir", type=Path, metavar="DIR", help="of Argoverse 1 or 2; default: synthetic scenes")
    add("--models", nargs="+", metavar="NAME", help="default: all that read this data set")
    add("--batch_size", type=int, default=32, help="of the timings; default: %(default)s")
    add("--compile", action="store_true", help="train as with train.py --compile, which takes minutes a model")
    return parser


@without_tf32()
def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    if args.batch_size < 1:
        raise UserError(f"--batch_size is {args.batch_size}. It must be at least 1.")
    device = choose_device(args.device)
    scenes = load_scenes(args.features_dir, args.batch_size)
    data_ver, checked = scenes[0].data_ver, scenes[:_CHECKED_SCENES]
    if unknown := set(args.models or ()) - set(MODELS[data_ver]):
        raise UserError(
            f"--models has {some(sorted(unknown))}. For {data_ver}, choose from {' '.join(MODELS[data_ver])}."
        )
    print(f"PyTorch {torch.__version__} on {name_hardware(device)}; batches of {len(scenes)} {data_ver} scenes")

    rows, differing = [_HEADER], []
    for model in args.models or MODELS[data_ver]:
        print(f"checking {model}", flush=True)
        torch.compiler.reset()
        expected = result_of(contestant(model, data_ver, torch.device("cpu")), checked)
        gaps = gaps_between(result_of(contestant(model, data_ver, device), checked, args.compile), expected)
        agrees = all(gap <= allowed for gap, allowed in zip(gaps, _ALLOWED, strict=True))
        if not agrees:
            differing.append(model)
        check = [model, "agrees" if agrees else "DIFFERS", f"{1e3 * gaps.forecast_m:.2f} mm"]
        check += [f"{gaps.loss:.0e}", f"{gaps.gradient:.0e}"]
        for precision in ("fp32", "bf16"):
            speed = speed_of(contestant(model, data_ver, device, precision), scenes, args.compile)
            rows.append([*check, precision, *speed])
            check = [""] * len(check)
    print(f"\n{table(rows)}")
    if differing:
        raise UserError(f"on {device}, {some(differing)} did not give the CPU's results. Please report this table.")


if __name__ == "__main__":
    run_script(main)
