"""Predict, score and export, on one process or under PyTorch's launcher."""

from utils.flags import eval_flags

if __name__ == "__main__":
    eval_flags().parse_args()  # --help and typing mistakes answer before the slow imports

from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from data.collate import collate
from data.store import Store
from data.vocabulary import Role
from evaluation.metrics.displacement import MISS_M
from evaluation.predictions import PredictionFile, write_predictions
from evaluation.report import build_report, format_report, table, write_report
from evaluation.scores import Scores
from evaluation.split import Split
from evaluation.submission import write_submission
from evaluation.worlds import are_worlds
from loader import Loader
from loader.batches import Batches, seed_everything, share_cores
from loader.forecasts import MAIN, Item, Models, from_file, from_files, load_network
from training.validate import validate
from utils.distributed import World, join
from utils.errors import UserError, run_script, some
from utils.files import new_folder, write_json

SCORE_FILES = ("metrics.json", "report.json", "scenes.csv")


class Evaluation:
    """Takes forecasts one scene at a time, on rank 0, and scores and writes them."""

    def __init__(self, args: Namespace, split: Split, miss_m: float) -> None:
        self.args, self.split = args, split
        if not split.labelled and (args.mode != "test" or args.baseline):
            raise UserError(f"the {args.mode} split has no labels. Give --labels, or only predict, with --mode test.")
        if args.submission and split.data_ver == "av1" and args.agents == "scored":
            raise UserError("av1 has no multi-agent challenge. Write its --submission with --agents focal.")
        self.baseline = PredictionFile(args.baseline) if args.baseline else None
        if self.baseline:
            split.match(self.baseline)
        self.scores: dict[str, Scores] = defaultdict(lambda: Scores(split.data_ver, args.agents != "focal", miss_m))
        self.folder = args.output_dir or new_folder("eval")
        self.predictions: Path | None = self.folder / "predictions.parquet"
        inputs = [path.resolve() for path in (*args.predictions, args.baseline, args.labels) if path]
        if inputs == [self.predictions.resolve()] and args.predictions:
            self.predictions = None  # a file is being scored in its own folder
        outputs = [path.resolve() for path in (self.predictions, args.submission) if path]
        if taken := [path for path in outputs if (inputs + outputs).count(path) > 1]:
            raise UserError(f"{taken[0]} would be overwritten. Choose another --output_dir or --submission.")

    def run(self, items: Iterator[Item], facts: Callable[[], dict[str, Any]] = dict) -> None:
        args, split = self.args, self.split
        joint_files = 0
        with ExitStack() as files:
            submit = args.submission and files.enter_context(
                write_submission(args.submission, split.data_ver, split.scene_ids)
            )
            write = self.predictions and files.enter_context(write_predictions(self.predictions))
            for truth, forecasts in tqdm(items, total=len(split.scene_ids), unit="scene", disable=args.no_pbar):
                forecast = forecasts[MAIN]
                joint_files += bool(args.predictions) and len(forecast.prob) > 1 and are_worlds(forecast.prob)
                if write:
                    write(forecast)
                if submit:
                    entered = np.flatnonzero(truth.role <= (Role.SCORED if args.agents == "scored" else Role.FOCAL))
                    submit(forecast.take([truth.track_ids[row] for row in entered]))
                if self.baseline:
                    forecasts["baseline"] = from_file(self.baseline, truth)
                for label, one in forecasts.items() if split.labelled else ():
                    self.scores[label].add(truth, one)
        if joint_files:
            split.notes.append("these are joint worlds, so the single-agent metrics are of the focal agent in them")
        self.report(facts())

    def report(self, facts: dict[str, Any]) -> None:
        notes, scores = self.split.notes, self.scores.pop(MAIN, None)
        for name in SCORE_FILES:  # they were about the predictions that these replace
            (self.folder / name).unlink(missing_ok=True)
        if scores and scores.unlabelled:
            notes.append(
                f"{len(scores.unlabelled)} scenes have no future and are not scored: {some(scores.unlabelled)}"
            )
        if scores and scores.scene_ids:
            report = build_report(scores, self.scores, facts | {"notes": notes, "left_out": self.split.left_out})
            write_report(self.folder, report, scores)
            print(f"\n{format_report(report)}\n")
        if facts:
            print("{parameters:,} parameters; {latency_ms:.2f} ms a scene in batches of {batch_size}".format(**facts))
        for note in notes:
            print(f"note: {note}")
        if self.args.submission:
            print(f"submission, validated: {self.args.submission}")
        print(f"results for {len(self.split.scene_ids)} scenes: {self.folder}")


def score_files(args: Namespace, world: World) -> None:
    if args.model_path or args.attack is not None:
        raise UserError("--predictions scores files, so it takes no --model_path or --attack.")
    if not world.is_main:
        return
    store = Store(Path(args.features_dir, args.mode)) if args.features_dir else None
    split = Split(store, args.labels, args.agents, args.allow_partial)
    files = [PredictionFile(path) for path in args.predictions]
    for file in files:
        split.match(file)
    miss_m = Loader(args, "cpu").config["eval"].get("miss_thres", MISS_M) if args.adv_cfg_path or args.set else MISS_M
    Evaluation(args, split, miss_m).run(from_files(files, split))


def score_models(args: Namespace, world: World) -> None:
    workers = share_cores(world, args.workers)
    seed_everything(args.seed)
    loaders = [Loader(args, world.device, verbose=world.is_main) for _ in args.model_path or [None]]
    for loader, path in zip(loaders, args.model_path, strict=False):
        loader.set_resume(path)
    dataset, *_ = [loader.get_split(args.mode, agents=args.agents) for loader in loaders]  # each checks that it fits
    batches = Batches([dataset], args.seed)
    if dataset.collate_fn is not collate or not isinstance(getattr(dataset, "store", None), Store):
        score_with_own_evaluator(args, world, loaders[0], batches, workers)
        return
    if args.attack is not None and not dataset.store.labelled:
        raise UserError("--attack needs the scenes' futures. Use --mode val.")
    models = Models(args, world, loaders)
    split = Split(dataset.store, args.labels if world.is_main else None, args.agents, args.allow_partial)
    items = models.run(batches, split, workers)
    if world.is_main:
        Evaluation(args, split, loaders[0].config["eval"].get("miss_thres", MISS_M)).run(items, models.facts)
    else:
        deque(items, maxlen=0)


def score_with_own_evaluator(args: Namespace, world: World, loader: Loader, batches: Batches, workers: int) -> None:
    """A batch type of the user's own has no ids or city frame that we could write, but its evaluator can score it."""
    extras = (args.submission, args.baseline, args.labels, args.device_ids, args.model_path[1:])
    if args.mode == "test" or args.attack is not None or any(extras):
        raise UserError("with a batch type of its own, a config can only be scored by its evaluator, on --mode val.")
    metrics = validate(
        *(load_network(loader), loader.get_loss_fn(), loader.get_evaluator(), batches, world),
        batch_size=loader.setting("val_batch_size"),
        workers=workers,
        precision=args.precision,
        progress=world.is_main and not args.no_pbar,
    )
    if world.is_main:
        write_json((args.output_dir or new_folder("eval")) / "metrics.json", metrics | {"scenes": len(batches)})
        print(table([[name, f"{value:.3f}"] for name, value in metrics.items()]))


def main(argv: list[str] | None = None) -> None:
    args = eval_flags().parse_args(argv)
    with join(f"cuda:{args.device_ids[0]}" if args.device_ids else args.device) as world:
        (score_files if args.predictions else score_models)(args, world)


if __name__ == "__main__":
    run_script(main)
