"""What the scripts' command lines share. Nothing here loads PyTorch, so that `--help` answers at once."""

import argparse
import math
import runpy
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

SPLITS = ("train", "val", "test")
COMMANDS = {
    "demo": "generate scenes, train, score and draw",
    "preprocess": "read a data set into a feature store",
    "train": "train a config",
    "eval": "predict, score and export submissions",
    "compare": "set results side by side in a table",
    "sweep": "train and score every config, seed and fold",
    "visualize": "draw scenes and forecasts",
    "export": "write a model to ONNX",
}

RECIPE_DEFAULTS = {
    "train_epoches": 10,
    "train_batch_size": 4,
    "val_batch_size": 16,
    "val_interval": 1,
    "data_aug": False,
}


def at_least(least: int, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be a number from {least} up")
        return kind(text)

    return number


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be a number above 0")
    return float(text)


def share(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError("must be a number between 0 and 1")
    return float(text)


def key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text} must be KEY=VALUE")
    return key, value


def new_parser(description: str, *examples: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        usage="%(prog)s [flags]",
        description=description,
        epilog="example:\n  " + "\n  ".join(examples),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


class FirstAndMixed(argparse.Action):
    """Keeps the first folder of --features_dir under that name, and the others as `mixed_dirs`."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        namespace.features_dir, *namespace.mixed_dirs = values


def add_experiment_flags(parser: argparse.ArgumentParser, modes: tuple[str, ...]) -> None:
    add = parser.add_argument_group("experiment").add_argument
    add("--adv_cfg_path", metavar="CFG", help="a config module, or a .py file; most checkpoints need none")
    if modes[0] == "train":
        add("--features_dir", nargs="+", action=FirstAndMixed, metavar="DIR", help="what preprocess.py wrote")
        add("--mix_weights", nargs="+", type=positive, metavar="W", help="each one's share; default: by their sizes")
        parser.set_defaults(mixed_dirs=[])
    else:
        add("--features_dir", metavar="DIR", help="what preprocess.py wrote")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="as in net.d_embed=64")
    add("--mode", choices=modes, default=modes[0], help="default: %(default)s")
    add("--seed", type=at_least(0), default=42, help="default: %(default)s")
    add_trust_flags(parser)


def add_trust_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the code that a checkpoint or a store names (default: only what you have named)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--trust_code", action="store_true", help="let it import any module")
    add("--shipped_only", action="store_true", help="let it import none but Lanecast's")


def add_machine_flags(parser: argparse.ArgumentParser) -> Callable[..., Any]:
    add = parser.add_argument_group("machine").add_argument
    add("--device", help="cpu, cuda or cuda:N; default: CUDA where there is one")
    add("--use_cuda", action="store_true", help="use CUDA where there is one, as is the default")
    add("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="default: %(default)s")
    add("--compile", action="store_true", help="use torch.compile")
    add("--workers", type=at_least(0), metavar="N", help="data workers a process; default: by the free cores")
    add("--val_batch_size", type=at_least(1), metavar="N", help="scenes a process")
    add("--no_pbar", action="store_true", help="no progress bars")
    return add


def add_recording_flags(parser: argparse.ArgumentParser, about_stride: str) -> Callable[..., Any]:
    add = parser.add_argument_group("recordings").add_argument
    add("--stride", type=at_least(1), metavar="N", help=about_stride)
    add("--lanes", type=Path, metavar="FILE", help="the map for a table of tracks: Lanelet2, SUMO, GeoJSON or CSV")
    add("--columns", nargs="+", metavar="MEANING=COLUMN[:UNIT]", help="what it holds, as in x=Local_X:ft time=3")
    add("--types", nargs="+", metavar="THEIRS=OURS", help="what its types are, as in 0=car 1=pedestrian")
    add("--clock_hz", type=positive, metavar="N", help="how much its clock counts in a second; default: by its unit")
    return add


def run_command() -> None:
    """Run the script that the installed `lanecast` command names."""
    parser = new_parser(
        "Motion forecasting. Each command has its own --help.",
        "lanecast train --adv_cfg_path config.routecast_av1_cfg --features_dir features/av1",
    )
    parser.usage = "lanecast COMMAND [flags]"
    parser.add_argument("--version", action="version", version=version("lanecast"))
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND", prog="lanecast")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    del sys.argv[1]
    runpy.run_module(f"lanecast.{command}", run_name="__main__", alter_sys=True)
