"""The scripts' command lines. Nothing here loads PyTorch, so that `--help` and a typing mistake answer at once."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

SPLITS = ("train", "val", "test")
RECIPE_DEFAULTS = {
    "train_epoches": 10,
    "train_batch_size": 4,
    "val_batch_size": 16,
    "val_interval": 1,
    "data_aug": False,
}
_SHIPPED_ONLY = "for downloaded files: refuse one that names any class but Lanecast's"


def _at_least(least: int, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be a number from {least} up")
        return kind(text)

    return number


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be a number above 0")
    return float(text)


def _share(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError("must be a number between 0 and 1")
    return float(text)


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text} must be KEY=VALUE")
    return key, value


def _parser(description: str, *examples: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        usage="%(prog)s [flags]",
        description=description,
        epilog="example:\n  " + "\n  ".join(examples),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def _add_experiment(parser: argparse.ArgumentParser, modes: tuple[str, ...]) -> None:
    add = parser.add_argument_group("experiment").add_argument
    add("--adv_cfg_path", metavar="CFG", help="a config module, or a .py file; most checkpoints need none")
    add("--features_dir", metavar="DIR", help="what preprocess.py wrote")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="as in net.d_embed=64")
    add("--mode", choices=modes, default=modes[0], help="default: %(default)s")
    add("--seed", type=_at_least(0), default=42, help="default: %(default)s")
    add("--shipped_only", action="store_true", help=_SHIPPED_ONLY)


def _add_machine(parser: argparse.ArgumentParser) -> Callable[..., Any]:
    add = parser.add_argument_group("machine").add_argument
    add("--device", help="cpu, cuda or cuda:N; default: CUDA where there is one")
    add("--use_cuda", action="store_true", help="use CUDA where there is one, as is the default")
    add("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="default: %(default)s")
    add("--compile", action="store_true", help="use torch.compile")
    add("--workers", type=_at_least(0), metavar="N", help="data workers a process; default: by the free cores")
    add("--val_batch_size", type=_at_least(1), metavar="N", help="scenes a process")
    add("--no_pbar", action="store_true", help="no progress bars")
    return add


def _add_recording(parser: argparse.ArgumentParser, about_stride: str) -> Callable[..., Any]:
    add = parser.add_argument_group("recordings").add_argument
    add("--stride", type=_at_least(1), metavar="N", help=about_stride)
    add("--lanes", type=Path, metavar="FILE", help="the centrelines for a table of tracks, as GeoJSON or CSV")
    add("--clock_hz", type=_positive, metavar="N", help="how much its clock counts in a second; default: by its unit")
    return add


def preprocess_flags() -> argparse.ArgumentParser:
    parser = _parser(
        "Read Argoverse, Waymo, ETH/UCY, recordings or your own data into a feature store. If stopped, it can go on.",
        "python preprocess.py --data_dir ~/argoverse2 --save_dir features/av2",
        "python preprocess.py --tracks drive.csv --lanes roads.geojson --data_ver av2 --mode val --save_dir own",
    )
    group = parser.add_argument_group("input")
    source = group.add_mutually_exclusive_group(required=True).add_argument
    source("--data_dir", type=Path, metavar="RAW", help="the download's root, or with --mode one split's folder")
    source("--tracks", nargs="+", default=[], type=Path, metavar="FILE", help="your own recordings, as CSV or Parquet")
    source("--synthetic", type=_at_least(1), metavar="N", help="generate N train scenes, and N/4 for val and test")
    add = group.add_argument
    add("--data_ver", metavar="NAME", help="av1, av2, eth_ucy, waymo or your own file.py:SPEC; default: by the files")
    add("--convention", metavar="NAME", help="ETH/UCY: A (the default) or B; Waymo: marginal or interactive")
    add("--mode", choices=SPLITS, help="only this split; default: every one found")
    add("--map_dir", type=Path, metavar="DIR", help="Argoverse 1 maps; default: map_files beside the splits")
    add("--small", action="store_true", help="only the first 1,024 scenes of each split")
    add("--set_aside", type=_share, metavar="SHARE", help="read train alone, and write so much of its streets as val")
    add("--skip_bad", action="store_true", help="accept a store without the broken scenes")
    _add_recording(parser, "cut a scene every N steps; default: one a second")
    add = parser.add_argument_group("synthetic scenes").add_argument
    add("--seed", type=_at_least(0), default=0, help="default: %(default)s")
    add("--raw", action="store_true", help="write them as raw Argoverse files, not as features")
    add = parser.add_argument_group("output").add_argument
    add("--save_dir", type=Path, required=True, metavar="DIR", help="gets a folder for each split")
    add("--overwrite", action="store_true", help="replace real scenes there by fewer, or by synthetic ones")
    add("--workers", type=_at_least(0), metavar="N", help="processes; default: one a core")
    add("--no_pbar", action="store_true", help="no progress bars")
    return parser


def train_flags() -> argparse.ArgumentParser:
    parser = _parser(
        "Train on one process, or on many under PyTorch's launcher.",
        "python train.py --adv_cfg_path config.routecast_av1_cfg --features_dir features/av1",
        "python -m torch.distributed.run --nproc_per_node 8 train.py --adv_cfg_path ... --features_dir ...",
    )
    _add_experiment(parser, ("train", "val"))
    add = parser.add_argument_group("recipe (the defaults are the config's)").add_argument
    add("--train_epoches", "--train_epochs", type=_at_least(1), metavar="N")
    add("--train_batch_size", type=_at_least(1), metavar="N", help="scenes a process and micro-batch")
    add("--accumulate", type=_at_least(1), default=1, metavar="N", help="micro-batches a step")
    add("--val_interval", type=_at_least(1), metavar="EPOCHS", help="the last epoch is always validated")
    add("--data_aug", action="store_true", default=None, help="augment the training scenes")
    add("--no_data_aug", action="store_false", default=None, dest="data_aug", help="do not")
    add("--train_on_val", action="store_true", help="train on the train and val splits together")
    add = parser.add_argument_group("run").add_argument
    add("--output_dir", type=Path, metavar="DIR", help="default: a new folder under runs/")
    add("--resume", action="store_true", help="from --model_path, else last.tar in --output_dir, else the start")
    add("--model_path", metavar="CKPT", help="without --resume: start from these weights")
    add("--partial_weights", action="store_true", help="load the tensors of --model_path that fit, and list the others")
    add("--freeze", nargs="+", action="extend", default=[], metavar="PATTERN", help="keep these, as in 'encoder.*'")
    add("--allow_changes", action="store_true", help="resume although the config or the data differ")
    add("--save_every", type=_at_least(0), default=2000, metavar="STEPS", help="default: %(default)s")
    add("--rank_metric", default="brier_fde_k", metavar="KEY", help="chooses best.tar; default: %(default)s")
    add("--logger_writer", action="store_true", help="write TensorBoard events, as is the default")
    add("--dry_run", action="store_true", help="print the config and the parameters, check --model_path, and stop")
    _add_machine(parser)
    return parser


def eval_flags() -> argparse.ArgumentParser:
    parser = _parser(
        "Predict, score and export, alone or under PyTorch's launcher.",
        "python eval.py --mode val --features_dir features/av1 --model_path runs/first/best.tar",
    )
    _add_experiment(parser, ("val", "test", "train"))
    add = parser.add_argument_group("forecasts (several checkpoints or files are ensembled)").add_argument
    add("--model_path", nargs="+", action="extend", default=[], metavar="CKPT")
    add(
        "--predictions", nargs="+", action="extend", default=[], type=Path, metavar="FILE", help="ours, or a submission"
    )
    add("--agents", choices=("focal", "scored", "complete", "all"), help="default: those that the data set scores")
    add("--top_k", type=_at_least(1), metavar="K", help="score the K most probable modes; default: the data set's")
    add = parser.add_argument_group("scores and output").add_argument
    add("--output_dir", type=Path, metavar="DIR", help="default: a new folder under runs/")
    add("--submission", type=Path, metavar="FILE", help="also write the official .h5, .parquet or .tar.gz")
    about_info = "for Waymo's file, as in account_name=me@example.org"
    add("--submission_info", nargs="+", type=_pair, action="extend", default=[], metavar="KEY=VALUE", help=about_info)
    add("--labels", type=Path, metavar="FILE", help="the published Argoverse 2 test labels")
    add("--baseline", type=Path, metavar="FILE", help="report the paired difference from these predictions")
    add("--attack", type=_at_least(0, float), metavar="METRES", help="also score under a disturbance of this size")
    add("--allow_partial", action="store_true", help="score the scenes that the files share, and name the others")
    add = _add_machine(parser)
    add("--device_ids", nargs="+", type=_at_least(0), default=[], metavar="N", help="several GPUs in one process")
    for flag in ("--train_batch_size", "--train_epoches", "--val_interval", "--rank_metric"):  # SIMPL's command lines
        add(flag, help=argparse.SUPPRESS)
    for flag in ("--data_aug", "--logger_writer", "--resume"):
        add(flag, action="store_true", help=argparse.SUPPRESS)
    return parser


def compare_flags() -> argparse.ArgumentParser:
    parser = _parser(
        "Set the results of eval.py side by side: a row a group, with the mean and the spread over its runs.",
        "python compare.py --group Base results/base-* --group Ours results/ours-* --output table.tex",
    )
    add = parser.add_argument_group("table").add_argument
    about_group = "a name, then an eval.py folder for each run; differences are from the first group"
    add("--group", nargs="+", action="append", required=True, metavar=("NAME DIR", "DIR"), help=about_group)
    about_metrics = "as in minfde_k or minfde_k=minFDE; default: the usual ones, and in a .csv all"
    add("--metrics", nargs="+", action="extend", default=[], metavar="KEY[=HEADING]", help=about_metrics)
    add("--digits", type=_at_least(0), default=3, metavar="N", help="decimals in .md and .tex; default: %(default)s")
    add("--output", type=Path, required=True, metavar="FILE", help=".md, .tex or .csv")
    return parser


def visualize_flags() -> argparse.ArgumentParser:
    parser = _parser(
        "Draw a scene and its forecasts. No display is needed.",
        "python visualize.py --features_dir features/av1 --worst 3 --predictions ours.parquet --output worst.png",
        "python visualize.py --recording drive.csv --lanes roads.geojson --model_path best.tar --output drive.gif",
    )
    group = parser.add_argument_group("scene")
    group.add_argument("--features_dir", type=Path, metavar="DIR", help="what preprocess.py wrote")
    group.add_argument("--mode", choices=SPLITS, default="val", help="default: %(default)s")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add("--scene", metavar="ID")
    add("--worst", type=_at_least(1), metavar="N", help="the scenes with the first file's highest minfde_k")
    add("--recording", metavar="ID", help="animate one of the features' recordings; or a log's folder, or a table")
    add = _add_recording(parser, "show every Nth scene; default: 100 at the most")
    add("--model_path", metavar="CKPT", help="forecast every agent with this, in place of --predictions")
    add("--shipped_only", action="store_true", help=_SHIPPED_ONLY)
    add = parser.add_argument_group("figure").add_argument
    add("--predictions", nargs="+", default=[], type=Path, metavar="FILE", help="one panel each")
    add("--output", type=Path, required=True, metavar="FILE", help=".png, .svg, .pdf or .gif; --worst adds each id")
    add("--titles", nargs="+", default=[], metavar="TEXT", help="one for each file; default: its path")
    add("--title", metavar="TEXT", help="above all panels, or '' for none; default: the scene's id")
    add("--no_errors", action="store_false", dest="errors", help="do not say how far off each forecast is")
    add("--inches", type=_positive, default=6, metavar="WIDTH", help="of a panel; default: %(default)s")
    add("--zoom", type=_positive, default=1, metavar="TIMES", help="2 is closer and 0.5 wider; default: %(default)s")
    add("--heading_up", action="store_true", help="turn the scene so that the focal agent heads up")
    add("--other_modes", type=_at_least(0), default=3, metavar="N", help="of each other agent; default: %(default)s")
    add("--world_panels", type=_at_least(1), default=0, metavar="N", help="a panel each for a joint file's N worlds")
    return parser


def export_flags() -> argparse.ArgumentParser:
    parser = _parser(
        "Write a Routecast or Lanecast model to ONNX: tracks and lanes in, forecasts out.",
        "python export.py --model_path runs/first/best.tar --output routecast.onnx",
    )
    add = parser.add_argument_group("files").add_argument
    add("--model_path", required=True, metavar="CKPT")
    add("--shipped_only", action="store_true", help=_SHIPPED_ONLY)
    add("--output", type=Path, required=True, metavar="FILE")
    add("--masks", action="store_true", help="add the input lane_valid, for lanes that are padded to a fixed size")
    return parser


def demo_flags() -> argparse.ArgumentParser:
    parser = _parser("Generate scenes, train on two processes, score, and draw a forecast.", "python demo.py")
    add = parser.add_argument_group("demo").add_argument
    add("--output_dir", type=Path, metavar="DIR", help="default: a new folder under runs/")
    add("--scenes", type=_at_least(1), default=1600, metavar="N", help="to train on; default: %(default)s")
    return parser
