"""Predict, score and export, on one process or under PyTorch's launcher."""

from utils.flags import eval_flags

if __name__ == "__main__":
    eval_flags().parse_args()  # --help and typing mistakes answer before the slow imports

import sys
from argparse import Namespace
from collections import deque
from pathlib import Path
from typing import Any

from data.dataset import SceneDataset
from data.spec import AV2
from data.store import Store
from evaluation.evaluator import TrajPredictionEvaluator, has_own_evaluate
from evaluation.from_files import from_files, is_interactive, open_predictions
from evaluation.report import table
from evaluation.results import SCORE_FILES as SCORE_FILES  # a released name
from evaluation.results import Evaluation
from evaluation.split import Split
from evaluation.tally import Tally
from loader import Loader
from loader.batches import Batches, scene_store, seed_everything, share_cores, spec_of
from loader.config import SECTIONS
from loader.forecasts import Models, load_network
from loader.provenance import provenance
from training.validate import validate
from utils.devices import describe_device
from utils.distributed import World, join
from utils.errors import UserError, run_script
from utils.files import new_folder, write_json
from utils.stored_names import require_shipped


def score_files(args: Namespace, world: World) -> None:
    if args.model_path or args.attack is not None:
        raise UserError("--predictions scores files, so it takes no --model_path or --attack.")
    if not world.is_main:
        return
    store = Store(Path(args.features_dir, args.mode)) if args.features_dir else None
    for name in store.spec.class_names if store and args.shipped_only else ():
        require_shipped(name, args.features_dir)
    files = [open_predictions(path) for path in args.predictions]
    horizon = files[0].horizon(store.spec if store else AV2)
    split = Split(store, args.labels, args.agents, args.allow_partial, horizon, is_interactive(files))
    for file in files:
        split.match(file)
    evaluator = TrajPredictionEvaluator({})
    if args.adv_cfg_path or args.set:
        loader = Loader(args, "cpu")
        loader.check_config(["eval"])
        evaluator = loader.get_scoring()
    origin = provenance(args, store)
    Evaluation(args, split, evaluator.miss_thres, evaluator).run(from_files(files, split), lambda: origin)


def score_models(args: Namespace, world: World) -> None:
    workers = share_cores(world, args.workers)
    seed_everything(args.seed)
    loaders = [Loader(args, world.device, verbose=world.is_main) for _ in args.model_path or [None]]
    for loader, path in zip(loaders, args.model_path, strict=False):
        loader.set_resume(path)
    for loader in loaders:
        check_config(loader)
    loaders[0].print(describe_device(world.device, args.device, args.use_cuda))
    dataset = dataset_for_all(args, loaders)
    batches, store, spec = Batches([dataset], args.seed), scene_store(dataset), spec_of(dataset)
    if store is None or spec is None:
        score_with_own_evaluator(args, world, loaders[0], batches, workers)
        return
    if args.attack is not None and not store.labelled:
        raise UserError("--attack needs the scenes' futures. Use --mode val.")
    origin = provenance(args, store, loaders) if world.is_main else {}  # now, before a training replaces a checkpoint
    models = Models(args, world, loaders)
    split = Split(store.view(whole_map=False), args.labels, args.agents, args.allow_partial, spec.horizon)
    evaluator = loaders[0].get_scoring()
    own_values = {}
    if store.labelled:
        own_values = own_evaluators_values(args, world, loaders, batches, workers, split.notes)
    rounds = models.rounds(batches, split, workers)
    if not world.is_main:
        deque(Tally(args, split, evaluator).over_ranks(rounds, world), maxlen=0)
        return
    evaluation = Evaluation(args, split, evaluator.miss_thres, evaluator, models.parameters)
    standard = evaluator.new_scores(spec, "scored").metric_names
    added = {name: value for name, value in own_values.items() if name not in standard}
    scenes = evaluation.tally.over_ranks(rounds, world)
    evaluation.write(scenes, lambda: models.facts() | origin | ({"evaluator": added} if added else {}))


def check_config(loader: Loader) -> None:
    """A checkpoint that was passed on without its loss or its evaluator can still be scored."""
    config = loader.config
    optional = [name for name in ("loss", "eval") if name in config.stored_classes or config.folder]
    loader.check_config([name for name in SECTIONS if name not in optional or config.class_if_found(name)])


def dataset_for_all(args: Namespace, loaders: list[Loader]) -> Any:
    """The members of an ensemble share their batches, so these hold whatever any of them reads."""
    agents = args.agents or "focal"
    datasets = [loader.get_split(args.mode, agents=agents) for loader in loaders]  # each checks that it fits
    spec = spec_of(datasets[0])
    if args.agents is None and spec is not None and spec.agents != agents:  # the data set scores others too
        datasets = [loader.get_split(args.mode, agents=spec.agents) for loader in loaders]
    if len({one.horizon for one in map(spec_of, datasets) if one}) > 1:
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
    args.command = sys.argv if argv is None else ["eval.py", *argv]
    if args.compile and len(args.device_ids) > 1:
        raise UserError(
            "--compile does not work with several --device_ids: each copy would run the first GPU's network. "
            "Leave out --device_ids, and start one process a GPU with python -m torch.distributed.run."
        )
    with join(f"cuda:{args.device_ids[0]}" if args.device_ids else args.device) as world:
        (score_files if args.predictions else score_models)(args, world)


if __name__ == "__main__":
    run_script(main)
