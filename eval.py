"""Predict, score and export, on one process or under PyTorch's launcher.

Models and files both end in `score_and_write`, which runs `score_split`, the loop that validation runs too.
"""

from argparse import SUPPRESS, ArgumentParser
from pathlib import Path

from utils.flags import add_experiment_flags, add_machine_flags, at_least, key_and_value, new_parser


def build_parser() -> ArgumentParser:
    parser = new_parser(
        "Predict, score and export, alone or under PyTorch's launcher.",
        "python eval.py --mode val --features_dir features/av1 --model_path runs/first/best.tar",
    )
    add_experiment_flags(parser, ("val", "test", "train"))
    add = parser.add_argument_group("forecasts (several checkpoints or files are ensembled)").add_argument
    add("--model_path", nargs="+", action="extend", default=[], metavar="CKPT")
    add(
        "--predictions", nargs="+", action="extend", default=[], type=Path, metavar="FILE", help="ours, or a submission"
    )
    add("--agents", choices=("focal", "scored", "complete", "all"), help="default: those that the data set scores")
    add("--top_k", type=at_least(1), metavar="K", help="score the K most probable modes; default: the data set's")
    add("--draws", type=at_least(1), default=1, metavar="N", help="forecast N times, and report the scores' spread")
    add = parser.add_argument_group("scores and output").add_argument
    add("--output_dir", type=Path, metavar="DIR", help="default: a new folder under runs/")
    add("--submission", type=Path, metavar="FILE", help="also write the official .h5, .parquet, .tar.gz or .zip")
    about_info = "for Waymo's file, as in account_name=me@example.org"
    add(
        "--submission_info",
        nargs="+",
        type=key_and_value,
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help=about_info,
    )
    add("--labels", type=Path, metavar="FILE", help="the published Argoverse 2 test labels")
    add("--baseline", type=Path, metavar="FILE", help="report the paired difference from these predictions")
    add("--attack", type=at_least(0, float), metavar="METRES", help="also score under a disturbance of this size")
    add("--allow_partial", action="store_true", help="score the scenes that the files share, and name the others")
    add("--allow_seen", action="store_true", help="score a model on scenes that it trained on, and mark the result")
    add = add_machine_flags(parser)
    add("--device_ids", nargs="+", type=at_least(0), default=[], metavar="N", help="several GPUs in one process")
    for flag in ("--train_batch_size", "--train_epoches", "--val_interval", "--rank_metric"):  # SIMPL's command lines
        add(flag, help=SUPPRESS)
    for flag in ("--data_aug", "--logger_writer", "--resume"):
        add(flag, action="store_true", help=SUPPRESS)
    return parser


if __name__ == "__main__":
    build_parser().parse_args()  # --help and typing mistakes answer before the slow imports

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from data.dataset import SceneDataset
from data.spec import AV2
from data.store import Store
from evaluation.attack import Attack
from evaluation.evaluator import TrajPredictionEvaluator, has_own_evaluate
from evaluation.report import SEEN_MARK, table
from evaluation.results import ResultsFolder
from evaluation.scores import BatchForecasts, ScoreAccumulator
from evaluation.split import FilePredictor, Split, how_it_was_read, is_interactive, open_predictions, read_forecast
from loader import Loader
from loader.batches import scene_store, seed_everything, share_cores, spec_of
from loader.config import SECTIONS
from loader.loader import count_parameters
from loader.parallel import get_cuda_device_ids, wrap_attack_multi_gpu, wrap_pipeline_multi_gpu
from loader.predictor import Pipeline
from loader.score import (
    NetworkPredictor,
    ScoringPipeline,
    SplitBatches,
    Validation,
    has_density,
    score_split,
    truths_in,
)
from loader.seen import count_seen, fingerprint, trained_on
from models.base import makes_forecasts
from utils.checkpoint import plain
from utils.devices import describe_device
from utils.distributed import Ranks, join
from utils.errors import UserError, run_script
from utils.files import describe_file, describe_program, describe_users_files, new_folder, without_home, write_json


def score_and_write(
    args: Namespace,
    ranks: Ranks,
    split: Split,
    evaluator: TrajPredictionEvaluator,
    predict: Callable[[Any], BatchForecasts],
    batches: Iterable[Any],
    facts: Callable[[], dict[str, Any]],
    parameters: int | None = None,
    density: bool = False,
) -> None:
    """Run the scoring loop over `batches`, and have rank 0 write the results. `facts` gives the rest of the report."""
    baseline = open_predictions(args.baseline) if args.baseline else None
    if baseline:
        split.match(baseline)
        split.seen = max(split.seen, baseline.seen)

    def with_baseline(batch: Any) -> BatchForecasts:
        predicted = predict(batch)
        for truth, forecasts in predicted.scenes:
            if baseline:
                forecasts["baseline"] = read_forecast(baseline, truth)
        return predicted

    new_scores = partial(evaluator.new_scores, split.spec, split.agents, args.top_k, density)
    scores = ScoreAccumulator(new_scores if split.labelled else None)
    if not ranks.is_main:
        score_split(with_baseline, batches, scores, ranks)
        return
    results = ResultsFolder(args, split, parameters)
    with results.locked():
        with results.forecast_writer() as write:
            score_split(with_baseline, batches, scores, ranks, write)
        split.notes += how_it_was_read(baseline) if baseline else []
        own = scores.evaluated.values()
        standard = evaluator.new_scores(split.spec, "scored").metric_names if own else []
        own = {name: value for name, value in own.items() if name not in standard}
        results.report(
            scores, facts() | ({"evaluator": own} if own else {}), getattr(evaluator, "higher_is_better", ())
        )


def prepare_split(args: Namespace, split: Split, evaluator: TrajPredictionEvaluator) -> None:
    """Refuse a split that cannot be scored as asked, and have its store give what the metrics read."""
    split.require_unique_ids()
    if not split.labelled and (args.mode != "test" or args.baseline):
        raise UserError(f"the {args.mode} split has no labels. Give --labels, or only predict, with --mode test.")
    metrics = evaluator.new_scores(split.spec, split.agents).metrics if split.labelled else []
    if split.store and any(metric.whole_map for metric in metrics):
        split.store.read_whole_map()


def score_files(args: Namespace) -> None:
    """Score the files of --predictions, in one process."""
    if args.model_path or args.attack is not None or args.draws > 1:
        raise UserError("--predictions scores files, so it takes no --model_path, --attack or --draws.")
    store = Store(Path(args.features_dir, args.mode)) if args.features_dir else None
    files = [open_predictions(path) for path in args.predictions]
    horizon = files[0].horizon(store.spec if store else AV2)
    split = Split(store, args.labels, args.agents, args.allow_partial, horizon, is_interactive(files))
    for file in files:
        split.match(file)
        split.seen = max(split.seen, file.seen)
    loader, has_config = Loader(args, "cpu"), args.adv_cfg_path or args.set
    if has_config:
        loader.check_config(["eval"])
    if store:
        loader.admit(store.spec.class_names, loader.config.folder if has_config else None, store.folder)
    evaluator = loader.get_scoring() if has_config else TrajPredictionEvaluator({})
    prepare_split(args, split, evaluator)
    predict, origin = FilePredictor(files, split), provenance(args, store)

    def scene_ids() -> Iterator[str]:
        yield from split.scene_ids  # which --baseline may still shorten
        split.notes += predict.notes()

    score_and_write(args, Ranks(torch.device("cpu")), split, evaluator, predict, scene_ids(), lambda: origin)


def score_models(args: Namespace, ranks: Ranks) -> None:
    """Predict and score with the checkpoints of --model_path, or with a config that has no weights."""
    workers = share_cores(ranks, args.workers)
    seed_everything(args.seed)
    loaders = [open_model(args, ranks, path) for path in args.model_path or [None]]
    loaders[0].print(describe_device(ranks.device, args.device, args.use_cuda))
    dataset = shared_dataset(args, loaders)
    store, spec = scene_store(dataset) if len(dataset) else None, spec_of(dataset)
    seen = ranks.on_main(lambda: max(scenes_trained_on(args, loader, dataset) for loader in loaders))
    networks = [loader.config.named_class("net") for loader in loaders]
    if store is None or spec is None or not all(map(makes_forecasts, networks)):
        score_own_batches(args, ranks, loaders[0], dataset, workers, seen)
        return
    if args.attack is not None and not store.labelled:
        raise UserError("--attack needs the scenes' futures. Use --mode val.")
    origin = provenance(args, store, loaders) if ranks.is_main else {}  # now, before a training replaces a checkpoint
    split = Split(store.view(whole_map=False), args.labels, args.agents, args.allow_partial, spec.horizon)
    split.seen, evaluator = seen, loaders[0].get_scoring()
    if converted := getattr(dataset, "converted", None):
        if args.attack is not None and converted.step_s != spec.step_s:
            raise UserError(f"--attack needs scenes at the model's own rate, and these are {store.spec}.")
        split.notes.append(f"the model is for {loaders[0].spec.name}, so the scenes were {converted.changes()}")
    prepare_split(args, split, evaluator)

    own = own_evaluator(loaders, split) if store.labelled else None
    density = has_density(networks[0]) and len(loaders) == 1 and store.labelled > 0 and not args.labels
    reader = SplitBatches(dataset, split.store, args.seed, density or own is not None or args.attack is not None)
    predict = network_predictor(args, ranks, loaders, split, reader, own)
    parameters = sum(count_parameters(pipeline.net) for pipeline in predict.pipelines)
    batch_size = loaders[0].setting("val_batch_size") * max(1, len(args.device_ids))

    def facts() -> dict[str, Any]:
        made_by = origin["made_by"]  # which gains any file that the network imported as it ran
        made_by["files"] = without_home(describe_users_files()) | made_by["files"]
        speed = {"latency_ms": predict.latency_ms(), "batch_size": 1 if predict.draws else batch_size}
        return {"parameters": parameters, "flops": predict.flops()} | speed | origin

    with reader.of_rank(ranks, batch_size, workers) as batches:
        score_and_write(args, ranks, split, evaluator, predict, batches, facts, parameters, density)


def scenes_trained_on(args: Namespace, loader: Loader, dataset: Any) -> int:
    """Count the scenes that a checkpoint has trained on. Any is refused, without --allow_seen."""
    checkpoint = loader.checkpoint or {}
    is_same_split = checkpoint.get("data", {}).get(args.mode) == fingerprint(dataset)
    seen = len(dataset) if is_same_split else count_seen(trained_on(checkpoint, args.features_dir), dataset)
    if seen and not args.allow_seen:
        raise UserError(
            f"{loader.checkpoint_path} has trained on {seen} of the {len(dataset)} scenes in "
            f"{Path(args.features_dir, args.mode)}, so its score there would be too good. Score it on data that it has "
            "not seen, such as its own fold's. Or add --allow_seen, and the result is marked."
        )
    return seen


def network_predictor(
    args: Namespace, ranks: Ranks, loaders: list[Loader], split: Split, reader: SplitBatches, evaluator: Any
) -> NetworkPredictor:
    """Load the networks, and spread them and the attack over --device_ids. `evaluator` is the user's own, or None."""
    if args.device_ids and (ranks.size > 1 or not set(args.device_ids) <= set(get_cuda_device_ids())):
        raise UserError(f"--device_ids is for one process, and the visible GPUs are {get_cuda_device_ids()}.")
    if args.attack is not None and len(loaders) > 1:
        raise UserError("--attack takes one --model_path, not an ensemble.")
    nets, spec, attack = [load_network(loader, args.compile) for loader in loaders], loaders[0].spec, None
    if args.attack is not None:
        pipeline, batch_size = Pipeline(nets[0], precision=args.precision), loaders[0].setting("val_batch_size")
        attack = Attack(pipeline, spec.obs_len, args.attack, batch_size, args.seed, spec.step_s)
        attack = wrap_attack_multi_gpu(attack, args.device_ids)
    pipelines = [ScoringPipeline(net, args.precision, evaluator=evaluator) for net in nets]
    spread = [wrap_pipeline_multi_gpu(pipeline, args.device_ids) for pipeline in pipelines]
    return NetworkPredictor(
        spread, reader, ranks.device, partial(truths_in, split), split.spec.modes, attack, True, args.draws
    )


def open_model(args: Namespace, ranks: Ranks, path: str | None) -> Loader:
    """Open a checkpoint and check its config. One that was passed on without its loss or evaluator is still scored."""
    loader = Loader(args, ranks.device, verbose=ranks.is_main)
    if path:
        loader.set_resume(path)
    config = loader.config
    optional = ("loss", "eval") if config.stored_in or config.folder else ()
    loader.check_config([name for name in SECTIONS if name not in optional or config.class_if_found(name)])
    return loader


def load_network(loader: Loader, compiled: bool) -> Any:
    net = loader.get_model().eval().requires_grad_(False)
    if loader.checkpoint is None and count_parameters(net):
        raise UserError(f"{loader.network_name()} needs trained weights. Name a checkpoint with --model_path.")
    if compiled:
        net.compile(dynamic=True)
    return net


def own_evaluator(loaders: list[Loader], split: Split) -> Any:
    """Return the config's evaluator if it has an `evaluate` of its own, whose keys then join the report."""
    found = loaders[0].evaluator_type()
    if found is TrajPredictionEvaluator:
        return None
    if found is None or len(loaders) > 1:
        split.notes.append("the config's own evaluator was not run: it is not here, or this is an ensemble")
        return None
    evaluator = loaders[0].get_evaluator()
    return evaluator if has_own_evaluate(evaluator) else None


def shared_dataset(args: Namespace, loaders: list[Loader]) -> Any:
    """Build the data set that an ensemble's members share. Its batches hold whatever any of them reads."""

    def build(agents: str) -> list[Any]:
        return [one.get_split(args.mode, may_convert=one.checkpoint is not None, agents=agents) for one in loaders]

    datasets = build(args.agents or "focal")
    spec = spec_of(datasets[0])
    if args.agents is None and spec is not None and spec.agents != "focal":  # the data set scores others too
        datasets = build(spec.agents)
    read_as = [getattr(one, "converted", None) or spec_of(one) for one in datasets]
    if len({(one.step_s, one.horizon) for one in read_as if one}) > 1:
        raise UserError("these checkpoints observe or predict different numbers of steps, so they make no ensemble.")
    dataset = next((one for one in datasets if type(one) is not SceneDataset), datasets[0])
    if isinstance(dataset, SceneDataset) and any(loader.reads_whole_map for loader in loaders):
        dataset.store.read_whole_map()
    return dataset


def score_own_batches(args: Namespace, ranks: Ranks, loader: Loader, dataset: Any, workers: int, seen: int) -> None:
    """Write metrics.json alone: for a network that forecasts nothing, or a batch type that has no ids or city frame."""
    extras = (args.submission, args.baseline, args.labels, args.top_k, args.device_ids, args.model_path[1:])
    net, evaluator = load_network(loader, args.compile), loader.get_evaluator()
    validation = Validation(dataset, net, loader.get_loss_fn(), evaluator, ranks, args.precision, args.seed)
    if args.mode == "test" or args.attack is not None or args.draws > 1 or any(extras):
        raise UserError(
            "with a batch type of its own, or without forecasts, a config can only be scored by its evaluator and its "
            "loss, on --mode val."
        )
    metrics = validation.run(loader.setting("val_batch_size"), workers, ranks.is_main and not args.no_pbar)
    if ranks.is_main:
        counts = {"scenes": len(dataset)} | ({"seen": seen} if seen else {})
        write_json((args.output_dir or new_folder("eval")) / "metrics.json", metrics | counts)
        print(table([[name, f"{value:.3f}", SEEN_MARK if seen else ""] for name, value in metrics.items()]))


def provenance(args: Namespace, store: Store | None, loaders: Sequence[Loader] = ()) -> dict[str, Any]:
    """Return the part of report.json that says what made its scores. `loaders` has one for each model."""
    made_by = describe_program(args.command)
    made_by["working_directory"] = str(Path.cwd())
    made_by["models"] = [_describe_model(loader) for loader in loaders]
    made_by["predictions"] = [describe_file(path) for path in args.predictions]
    made_by["data"] = {
        "features_dir": str(Path(args.features_dir).resolve()) if store else None,
        "split": args.mode,
        "fingerprint": store.fingerprint if store else None,
        "labels": describe_file(args.labels) if args.labels else None,
    }
    members = len(loaders) + len(args.predictions)
    return {"made_by": without_home(made_by)} | ({"ensemble": members} if members > 1 else {})


def _describe_model(loader: Loader) -> dict[str, Any]:
    """Describe a checkpoint, and the config that was run, after any --set."""
    checkpoint = None
    if loader.checkpoint is not None and loader.checkpoint_path is not None:
        training = {
            key: loader.checkpoint[key] for key in ("run_id", "epoch", "step", "settings") if key in loader.checkpoint
        }
        checkpoint = describe_file(loader.checkpoint_path) | plain(training)
    return {"checkpoint": checkpoint} | loader.config.stored()


def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    args.command = sys.argv if argv is None else ["eval.py", *argv]
    if args.compile and len(args.device_ids) > 1:
        raise UserError(
            "--compile does not work with several --device_ids: each copy would run the first GPU's network. "
            "Leave out --device_ids, and start one process a GPU with python -m torch.distributed.run."
        )
    with join(f"cuda:{args.device_ids[0]}" if args.device_ids else args.device) as ranks:
        if not args.predictions:
            score_models(args, ranks)
        elif ranks.is_main:
            score_files(args)


if __name__ == "__main__":
    run_script(main)
