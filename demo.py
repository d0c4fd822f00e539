"""The whole job on synthetic scenes. Each step is printed as the command that runs it."""

import json
import shlex
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path

from utils.errors import UserError, run_script
from utils.files import new_folder
from utils.flags import at_least, new_parser

SHOWN = ("minade_k", "minfde_k", "mr_k", "brier_fde_k")
LAUNCHER = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc_per_node", "2")
BRIEF_RECIPE = ("--adv_cfg_path", "config.routecast_av1_cfg", "--train_epochs", "4", "--val_interval", "2")


def build_parser() -> ArgumentParser:
    parser = new_parser("Generate scenes, train on two processes, score, and draw a forecast.", "python demo.py")
    add = parser.add_argument_group("demo").add_argument
    add("--output_dir", type=Path, metavar="DIR", help="default: a new folder under runs/")
    add("--scenes", type=at_least(1), default=1600, metavar="N", help="to train on; default: %(default)s")
    return parser


def run(script: str, *flags: object, launcher: tuple[str, ...] = (), quiet: bool = False) -> None:
    target = ["-m", f"{__package__}.{script}"] if __package__ else [str(Path(__file__).with_name(f"{script}.py"))]
    command = [*launcher, *target, *map(str, flags)]
    print(f"\n$ python {shlex.join(command)}", flush=True)
    if subprocess.run([sys.executable, *command], stdout=subprocess.DEVNULL if quiet else None, check=False).returncode:
        raise UserError(f"the demo's {script} step failed; its message is above.")


def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    folder = args.output_dir or new_folder("demo")
    features, baseline, scores = folder / "features", folder / "constant_velocity", folder / "lanecast"
    common = ("--features_dir", features, "--device", "cpu", "--no_pbar")
    run("preprocess", "--synthetic", args.scenes, "--save_dir", features, "--no_pbar")
    run("train", *BRIEF_RECIPE, *common, "--output_dir", folder / "run", launcher=LAUNCHER)
    run("eval", "--adv_cfg_path", "config.constant_velocity_av1_cfg", *common, "--output_dir", baseline, quiet=True)
    run("eval", "--model_path", folder / "run" / "last.tar", *common, "--output_dir", scores, quiet=True)

    scene = next(iter(json.loads((baseline / "report.json").read_bytes())["worst"]))
    files = [part / "predictions.parquet" for part in (baseline, scores)]
    panels = ("--predictions", *files, "--titles", "Constant velocity", "Routecast")
    run("visualize", *common[:2], "--scene", scene, *panels, "--output", folder / "demo.png")

    theirs, ours = (json.loads((part / "metrics.json").read_bytes()) for part in (baseline, scores))
    print(f"\n{ours['scenes']} scenes that the model has not seen\n{'':<14}{'Routecast':>10}{'constant velocity':>20}")
    for name in SHOWN:
        print(f"{name:<14}{ours[name]:>10.3f}{theirs[name]:>20.3f}")
    print(f"\nBoth, where constant velocity does worst: {folder / 'demo.png'}")


if __name__ == "__main__":
    run_script(main)
