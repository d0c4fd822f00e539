"""python -m benchmarks: each row is a ratio within this run, as its median [lowest, highest] over the repeats."""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks import data, models
from benchmarks.timing import Timer, load_corpora, name_hardware
from utils.devices import choose_device
from utils.errors import run_script
from utils.processes import keep_freed_memory

_NEEDS = {"feeding": "against", "waymo": "waymo_dir", "recordings": "sensor_dir"}  # groups, and the flag of each
GROUPS = ("data", "speed", "models", "stalls", "host", "options", "compile", "sizes", "scale", *_NEEDS)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--data_dir", nargs="+", default=[], type=Path, metavar="RAW", help="downloads; default: synthetic scenes")
    add("--map_dir", type=Path, metavar="DIR", help="Argoverse 1 maps, if they are not beside the splits")
    add("--waymo_dir", type=Path, metavar="RAW", help="one split of Waymo Open Motion, for the group waymo")
    add("--sensor_dir", type=Path, metavar="RAW", help="Argoverse 2 sensor logs, for the group recordings")
    add("--against", type=Path, metavar="DIR", help="another checkout of Lanecast, for the group feeding")
    add("--device", help="default: CUDA where there is one")
    add("--only", nargs="+", choices=GROUPS, default=GROUPS, help="groups of rows; default: all")
    add("--repeats", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args(argv)

    device, timer = choose_device(args.device), Timer(max(1, args.repeats))
    torch.set_num_threads(1)
    keep_freed_memory()  # as the scripts do; it helps the plain version too
    hardware = name_hardware(device)
    with tempfile.TemporaryDirectory() as scratch:
        corpora = load_corpora(args.data_dir, args.map_dir, Path(scratch))
        counts = ", ".join(f"{len(corpus.store)} {name}" for name, corpus in corpora.items())
        print(f"PyTorch {torch.__version__} on {hardware}; {counts} {'real' if args.data_dir else 'synthetic'} scenes")
        groups = {
            "data": lambda: data.loading(corpora, timer),
            "speed": lambda: models.speed(corpora, timer, device),
            "models": lambda: models.every_model(corpora, timer, device),
            "stalls": lambda: models.stalls(corpora, timer, device),
            "feeding": lambda: data.feeding(corpora, timer, args.against),
            "host": lambda: data.scoring(corpora, timer),
            "options": lambda: models.options(corpora, timer, device),
            "compile": lambda: models.compiling(corpora, timer, device),
            "sizes": lambda: models.sizes(timer, device),
            "scale": lambda: data.scale(corpora, str(device)),
            "waymo": lambda: data.waymo(args.waymo_dir, timer),
            "recordings": lambda: data.recordings(args.sensor_dir, timer, device),
        }
        for group in args.only:
            print()
            if group in _NEEDS and not getattr(args, _NEEDS[group]):
                print(f"the group {group} is left out: it needs --{_NEEDS[group]}")
            else:
                groups[group]()


if __name__ == "__main__":
    run_script(main)
