"""Train and score every config, seed and fold, and write their table. It runs alone or under PyTorch's launcher."""

from argparse import ArgumentParser
from pathlib import Path

from utils.flags import FirstAndMixed, at_least, new_parser


def build_parser() -> ArgumentParser:
    parser = new_parser(
        "Train and score every config, seed and fold, and write their table. Any other flag goes to train.py.\n"
        "If it is stopped, the same command goes on.",
        "python sweep.py --adv_cfg_path config.routecast_eth_ucy_cfg --features_dir features/eth --output_dir runs/eth",
    )
    add = parser.add_argument_group("sweep").add_argument
    add("--adv_cfg_path", nargs="+", action="extend", required=True, metavar="CFG", help="a row of the table each")
    about_features = "what preprocess.py wrote, with any folds. Further folders are mixed into training"
    add("--features_dir", nargs="+", action=FirstAndMixed, type=Path, required=True, metavar="DIR", help=about_features)
    add("--mode", choices=("val", "test"), default="val", help="the split to score; default: %(default)s")
    add("--seeds", "--seed", nargs="+", type=at_least(0), default=[0, 1, 2], metavar="N", help="default: 0 1 2")
    add("--output_dir", type=Path, required=True, metavar="DIR", help="for the runs, their results and the table")
    return parser


if __name__ == "__main__":
    build_parser().parse_known_args()  # --help and typing mistakes answer before the slow imports

import json
import time
from argparse import Namespace
from dataclasses import dataclass

from compare import SUFFIXES, write_table
from data.store import Store
from eval import build_parser as eval_parser
from eval import score_models
from evaluation.comparison import Runs, read_result
from loader import Loader
from loader.loader import is_trainable
from train import build_parser as train_parser
from train import run_training
from utils.checkpoint import plain
from utils.distributed import Ranks, join
from utils.errors import UserError, run_script, some
from utils.files import describe_file, write_json

# A finished run is reused only if these flags of train.py are as they were. It checks the config and the data itself.
RECIPE_FLAGS = ("train_epoches", "train_batch_size", "accumulate", "data_aug", "precision", "model_path", "freeze")
SCORING_FLAGS = ("device", "workers", "val_batch_size", "no_pbar", "trust_code", "shipped_only")  # eval.py's too


@dataclass(frozen=True)
class Job:
    """One config, trained with one seed on one fold."""

    name: str  # of its row in the table
    config: str
    seed: int
    fold: str
    features: Path
    run: Path | None  # train.py's folder, or None if the network has no weights
    results: Path  # eval.py's


def find_folds(features: Path, mode: str) -> dict[str, Path]:
    """Return each fold's features, by its name. A data set without folds has one, named ""."""
    inner = {path.name: path for path in sorted(features.glob("*")) if (path / "train").is_dir()}
    folds = inner if inner and not (features / mode).is_dir() else {"": features}
    for folder in folds.values():
        if not Store(folder / mode).labelled:
            raise UserError(f"{folder / mode} has no futures to score against. Use --mode val.")
    return folds


def row_name(config: str) -> str:
    """Shorten `config.my_model_cfg` or `ideas/my_model_cfg.py` to `my_model`."""
    return Path(config.removesuffix(".py")).name.rpartition(".")[2].removesuffix("_cfg")


def plan(args: Namespace, training: Namespace) -> list[Job]:
    """List the jobs. Every config is checked here, so that a mistake in the last does not wait for the others."""
    folds, jobs = find_folds(args.features_dir, args.mode), []
    names = [row_name(config) for config in args.adv_cfg_path]
    if len(set(names)) < len(names) or len(set(args.seeds)) < len(args.seeds):
        raise UserError(f"each config's name and each seed may stand only once: {some(names)}; {some(args.seeds)}.")
    for name, config in zip(names, args.adv_cfg_path, strict=True):
        flags = {"adv_cfg_path": config, "features_dir": str(next(iter(folds.values())))}
        loader, folder = Loader(Namespace(**vars(training) | flags), "cpu", verbose=False), args.output_dir / name
        loader.check_config()
        loader.get_split(args.mode, may_convert=bool(training.mix_weights or training.mixed_dirs))
        trains = is_trainable(loader.build_network(loader.device))
        if trains:
            recipe = {flag: getattr(training, flag) for flag in RECIPE_FLAGS} | {"recipe": loader.config.recipe}
            require_same_recipe(folder, plain(recipe))
        for seed in args.seeds if trains else args.seeds[:1]:
            for fold, features in folds.items():
                run, results = (folder / part / f"seed-{seed}" / fold for part in ("runs", args.mode))
                jobs.append(Job(name, config, seed, fold, features, run if trains else None, results))
    return jobs


def require_same_recipe(folder: Path, recipe: dict[str, object]) -> None:
    """Record how a config's runs are trained, and refuse to mix them with runs that were trained in another way."""
    path = folder / "recipe.json"
    before = json.loads(path.read_bytes()) if path.exists() and any(folder.rglob("last.tar")) else recipe
    changes = [f"{key} was {before.get(key)} and is {now}" for key, now in recipe.items() if before.get(key) != now]
    if changes:
        raise UserError(f"{folder} holds runs of another recipe: {'; '.join(changes)}. Choose another --output_dir.")
    write_json(path, recipe)


def train_job(job: Job, run: Path, training: Namespace, ranks: Ranks) -> int:
    """Train, or go on from the run's last checkpoint. Returns train.py's exit status."""
    ranks.on_main(lambda: ranks.remember("run", ""))  # or the launcher's last run would count as restarted
    flags = {"adv_cfg_path": job.config, "features_dir": str(job.features), "seed": job.seed, "output_dir": run}
    flags["resume"] = ranks.on_main((run / "last.tar").exists)
    return run_training(Namespace(**vars(training) | flags), ranks)


def score_job(job: Job, mode: str, training: Namespace, ranks: Ranks) -> None:
    """Score the run's last checkpoint, unless that very file has been scored on these very scenes."""

    def is_scored() -> bool:
        if job.run is None or not (job.results / "scenes.csv").exists():  # which eval.py writes last
            return False
        made_by = json.loads((job.results / "report.json").read_bytes())["made_by"]
        is_same_model = made_by["models"][0]["checkpoint"]["sha256"] == describe_file(job.run / "last.tar")["sha256"]
        return is_same_model and made_by["data"]["fingerprint"] == Store(job.features / mode).fingerprint

    if ranks.on_main(is_scored):
        return
    model = ["--model_path", job.run / "last.tar"] if job.run else ["--adv_cfg_path", job.config]
    model += ["--set", *training.set] if training.set and not job.run else []
    words = [*map(str, [*model, "--features_dir", job.features, "--mode", mode, "--output_dir", job.results])]
    flags = {flag: getattr(training, flag) for flag in SCORING_FLAGS} | {"command": ["eval.py", *words]}
    score_models(Namespace(**vars(eval_parser().parse_args(words)) | flags), ranks)


def main(argv: list[str] | None = None) -> int:
    args, others = build_parser().parse_known_args(argv)
    training = train_parser().parse_args(others)
    training.mixed_dirs = args.mixed_dirs
    if training.dry_run or (training.train_on_val and args.mode == "val"):
        raise UserError("a sweep takes no --dry_run, and takes --train_on_val only with --mode test.")
    with join(training.device) as ranks:
        jobs, started = ranks.on_main(lambda: plan(args, training)), time.perf_counter()
        for number, job in enumerate(jobs, 1):
            if ranks.is_main:
                minutes = (time.perf_counter() - started) / 60
                print(f"\n=== {number} of {len(jobs)}, after {minutes:.1f} min: {job.results} ===", flush=True)
            if job.run and (status := train_job(job, job.run, training, ranks)):
                if ranks.is_main:
                    print("The sweep has stopped. The same sweep.py command goes on from here.")
                return status
            score_job(job, args.mode, training, ranks)
        if ranks.is_main:
            groups: dict[str, Runs] = {job.name: {} for job in jobs}
            for job in jobs:
                groups[job.name].setdefault(job.fold, []).append(read_result(job.results))
            write_table(groups, [args.output_dir / f"table{suffix}" for suffix in SUFFIXES])
    return 0


if __name__ == "__main__":
    run_script(main)
