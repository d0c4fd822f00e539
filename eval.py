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

from data.dataset import SceneDataset
from data.spec import AV2
from data.store import Store
from data.vocabulary import Role
from evaluation.evaluator import TrajPredictionEvaluator, has_own_evaluate
from evaluation.predictions import PredictionFile, write_predictions
from evaluation.report import build_report, format_report, table, write_report
from evaluation.scores import Scores
from evaluation.split import Split
from evaluation.submission import submission_type, write_submission
from loader import Loader
from loader.batches import Batches, scene_store, seed_everything, share_cores, spec_of
from loader.forecasts import MAIN, Item, Models, from_file, from_files, load_network
from training.validate import validate
from utils.distributed import World, join
from utils.errors import UserError, run_script, some
from utils.files import new_folder, write_json

SCORE_FILES = ("metrics.json", "report.json", "scenes.csv")


class Evaluation:
    """Takes forecasts one scene at a time, on rank 0, and scores and writes them."""

    def __init__(
        self, args: Namespace, split: Split, miss_m: float, evaluator: TrajPredictionEvaluator | None = None
    ) -> None:
        """`evaluator` brings the config's metrics. Without one, they are the data set's, with misses from `miss_m`."""
        self.args, self.split = args, split
        if not split.labelled and (args.mode != "test" or args.baseline):
            raise UserError(f"the {args.mode} split has no labels. Give --labels, or only predict, with --mode test.")
        self.enters_scored = split.agents == "scored" or "focal" not in (split.agents, split.spec.agents)
        if args.submission:
            self.check_submission()
        self.baseline = PredictionFile(args.baseline) if args.baseline else None
        if self.baseline:
            split.match(self.baseline)
        evaluator = evaluator or TrajPredictionEvaluator({"miss_thres": miss_m})
        top_k = getattr(args, "top_k", None)
        self.scores: dict[str, Scores] = defaultdict(lambda: evaluator.new_scores(split.spec, split.agents, top_k))
        if split.store and split.labelled and any(metric.whole_map for metric in self.scores[MAIN].metrics):
            split.store.read_whole_map()
        self.folder = args.output_dir or new_folder("eval")
        self.predictions: Path | None = self.folder / "predictions.parquet"
        inputs = [path.resolve() for path in (*args.predictions, args.baseline, args.labels) if path]
        if inputs == [self.predictions.resolve()] and args.predictions:
            self.predictions = None  # a file is being scored in its own folder
        outputs = [path.resolve() for path in (self.predictions, args.submission) if path]
        if taken := [path for path in outputs if (inputs + outputs).count(path) > 1]:
            raise UserError(f"{taken[0]} would be overwritten. Choose another --output_dir or --submission.")

    def check_submission(self) -> None:
        spec = self.split.whole_spec
        if self.enters_scored and not submission_type(spec).multi_agent:
            raise UserError(f"{spec.name} has no multi-agent challenge. Write its --submission with --agents focal.")
        if self.split.steps != spec.pred_len:
            raise UserError(
                f"a --submission needs all {spec.pred_len} steps, and only {self.split.steps} are predicted."
            )

    def run(self, items: Iterator[Item], facts: Callable[[], dict[str, Any]] = dict) -> None:
        args, split = self.args, self.split
        any_joint = False
        with ExitStack() as files:
            submit = args.submission and files.enter_context(
                write_submission(args.submission, split.whole_spec, split.scene_ids)
            )
            write = self.predictions and files.enter_context(write_predictions(self.predictions, split.spec))
            for truth, forecasts in tqdm(items, total=len(split.scene_ids), unit="scene", disable=args.no_pbar):
                forecast = forecasts[MAIN]
                any_joint |= bool(forecast.joint) and len(forecast.track_ids) > 1
                if write:
                    write(forecast)
                if submit:
                    entered = np.flatnonzero(truth.role <= (Role.SCORED if self.enters_scored else Role.FOCAL))
                    submit(forecast.take([truth.track_ids[row] for row in entered]))
                if self.baseline:
                    forecasts["baseline"] = from_file(self.baseline, truth)
                for label, one in forecasts.items() if split.labelled else ():
                    self.scores[label].add(truth, one)
        if any_joint:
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
            about = {"data_set": self.describe_data(), "notes": notes, "left_out": self.split.left_out}
            report = build_report(scores, self.scores, facts | about)
            write_report(self.folder, report, scores)
            print(f"\n{format_report(report)}\n")
        if facts:
            print("{parameters:,} parameters; {latency_ms:.2f} ms a scene in batches of {batch_size}".format(**facts))
        for note in notes:
            print(f"note: {note}")
        if self.args.submission:
            print(f"submission, validated: {self.args.submission}")
        print(f"results for {len(self.split.scene_ids)} scenes: {self.folder}")

    def describe_data(self) -> dict[str, Any]:
        spec, store = self.split.spec, self.split.store
        steps = {"step_s": spec.step_s, "obs_len": spec.obs_len, "pred_len": spec.pred_len}
        return {"name": spec.name, "variant": store.variant if store else ""} | steps


def score_files(args: Namespace, world: World) -> None:
    if args.model_path or args.attack is not None:
        raise UserError("--predictions scores files, so it takes no --model_path or --attack.")
    if not world.is_main:
        return
    store = Store(Path(args.features_dir, args.mode)) if args.features_dir else None
    files = [PredictionFile(path) for path in args.predictions]
    horizon = files[0].horizon(store.spec if store else AV2)
    split = Split(store, args.labels, args.agents, args.allow_partial, horizon)
    for file in files:
        split.match(file)
    evaluator = Loader(args, "cpu").get_scoring() if args.adv_cfg_path or args.set else TrajPredictionEvaluator({})
    Evaluation(args, split, evaluator.miss_thres, evaluator).run(from_files(files, split))


def score_models(args: Namespace, world: World) -> None:
    workers = share_cores(world, args.workers)
    seed_everything(args.seed)
    loaders = [Loader(args, world.device, verbose=world.is_main) for _ in args.model_path or [None]]
    for loader, path in zip(loaders, args.model_path, strict=False):
        loader.set_resume(path)
    dataset = dataset_for_all(args, loaders)
    batches, store, spec = Batches([dataset], args.seed), scene_store(dataset), spec_of(dataset)
    if store is None or spec is None:
        score_with_own_evaluator(args, world, loaders[0], batches, workers)
        return
    if args.attack is not None and not store.labelled:
        raise UserError("--attack needs the scenes' futures. Use --mode val.")
    models = Models(args, world, loaders)
    labels = args.labels if world.is_main else None
    split = Split(Store(store.folder), labels, args.agents, args.allow_partial, spec.horizon)
    evaluator = loaders[0].get_scoring()
    own_values = {}
    if store.labelled:
        own_values = own_evaluators_values(args, world, loaders, batches, workers, split.notes)
    items = models.run(batches, split, workers)
    if not world.is_main:
        deque(items, maxlen=0)
        return
    evaluation = Evaluation(args, split, evaluator.miss_thres, evaluator)
    standard = evaluator.new_scores(spec, "scored").metric_names
    added = {name: value for name, value in own_values.items() if name not in standard}
    evaluation.run(items, lambda: models.facts() | ({"evaluator": added} if added else {}))


def dataset_for_all(args: Namespace, loaders: list[Loader]) -> Any:
    """The members of an ensemble share their batches, so these hold whatever any of them reads."""
    datasets = [loader.get_split(args.mode, agents=args.agents) for loader in loaders]  # each checks that it fits
    if len({spec.horizon for spec in map(spec_of, datasets) if spec}) > 1:
        raise UserError("these checkpoints observe or predict different numbers of steps, so they make no ensemble.")
    dataset = next((one for one in datasets if type(one) is not SceneDataset), datasets[0])
    if isinstance(dataset, SceneDataset) and any(loader.reads_whole_map for loader in loaders):
        dataset.store.read_whole_map()
    return dataset


def own_evaluators_values(
    args: Namespace, world: World, loaders: list[Loader], batches: Batches, workers: int, notes: list[str]
) -> dict[str, float]:
    """What an `evaluate` of the user's own gives. It reads the network's outputs, so it takes a pass of its own."""
    if loaders[0].evaluator_type() is TrajPredictionEvaluator:
        return {}
    if loaders[0].evaluator_type() is None or len(loaders) > 1:
        notes.append("the config's own evaluator was not run: it is not here, or this is an ensemble")
        return {}
    evaluator = loaders[0].get_evaluator()
    return validate_with(args, world, loaders[0], None, batches, workers) if has_own_evaluate(evaluator) else {}


def validate_with(
    args: Namespace, world: World, loader: Loader, loss_fn: Any, batches: Batches, workers: int
) -> dict[str, float]:
    return validate(
        *(load_network(loader), loss_fn, loader.get_evaluator(), batches, world),
        batch_size=loader.setting("val_batch_size"),
        workers=workers,
        precision=args.precision,
        progress=world.is_main and not args.no_pbar,
    )


def score_with_own_evaluator(args: Namespace, world: World, loader: Loader, batches: Batches, workers: int) -> None:
    """A batch that is no `Batch` has no ids or city frame that we could write, but its evaluator can score it."""
    extras = (
        args.submission,
        args.baseline,
        args.labels,
        getattr(args, "top_k", None),
        args.device_ids,
        args.model_path[1:],
    )
    if args.mode == "test" or args.attack is not None or any(extras):
        raise UserError("with a batch type of its own, a config can only be scored by its evaluator, on --mode val.")
    metrics = validate_with(args, world, loader, loader.get_loss_fn(), batches, workers)
    if world.is_main:
        write_json((args.output_dir or new_folder("eval")) / "metrics.json", metrics | {"scenes": len(batches)})
        print(table([[name, f"{value:.3f}"] for name, value in metrics.items()]))


def main(argv: list[str] | None = None) -> None:
    args = eval_flags().parse_args(argv)
    with join(f"cuda:{args.device_ids[0]}" if args.device_ids else args.device) as world:
        (score_files if args.predictions else score_models)(args, world)


if __name__ == "__main__":
    run_script(main)
