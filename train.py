"""Train a config, on one process or under PyTorch's launcher."""

from utils.flags import train_flags

if __name__ == "__main__":
    train_flags().parse_args()  # --help and typing mistakes answer before the slow imports

import json
import time
from argparse import Namespace
from contextlib import closing
from typing import Any

import torch
from tqdm import tqdm

from evaluation.evaluator import TrajPredictionEvaluator, has_own_evaluate
from loader import Loader
from loader.batches import Batches, seed_everything, share_cores, spec_of
from loader.construct import without_storage
from loader.network import is_trainable
from loader.sampler import Sampler
from training.monitor import Monitor
from training.run import Run
from training.step import Step
from training.validate import SceneScores, sample_figures, validate, validated_agents
from utils.devices import describe_device
from utils.distributed import StopRequest, World, join
from utils.errors import UserError, nearest, run_script
from utils.opt_settings import OptSettings
from utils.param_groups import group_parameters
from utils.scheduler_replay import RunPlan

SKIPS_IN_A_ROW = {"fp32": 10, "bf16": 10, "fp16": 30}  # fp16 skips steps while it finds its loss scale
SHOWN = ("loss", "minade_k", "minfde_k", "mr_k", "brier_fde_k", "min_ade", "miss_rate", "mean_average_precision")


class Trainer:
    def __init__(self, args: Namespace, world: World, loader: Loader, run: Run) -> None:
        self.args, self.world, self.loader, self.run = args, world, loader, run
        self.workers = share_cores(world, args.workers)
        self.epochs = loader.setting("train_epoches")
        self.bars = world.is_main and not args.no_pbar

        warnings = loader.check_config()
        loader.print(describe_device(world.device, args.device, args.use_cuda))
        seed_everything(args.seed)
        splits = ("train", "val") if args.train_on_val else ("train",)
        train_sets = {split: loader.get_split(split, training=True) for split in splits}
        self.train_data = Batches(list(train_sets.values()), args.seed)
        spec = spec_of(train_sets["train"])
        self.val_data = Batches([loader.get_split("val", agents=validated_agents(spec))], args.seed)
        batch_size = self.batch_size()
        self.sampler = Sampler(self.train_data.sizes(), args.seed, batch_size, args.accumulate, world.rank, world.size)

        seed_everything(args.seed)
        model = loader.get_model()
        if not is_trainable(model):
            raise UserError(f"{loader.network_name()} has no weights to train. Score it with eval.py.")
        self.evaluator = loader.get_evaluator()
        self.higher_is_better = self.plan_ranking()
        plan = RunPlan(self.epochs, self.sampler.total_steps(run.progress, self.epochs), self.higher_is_better)
        optimizer = loader.get_optimizer(model, plan)
        self.step = Step(model, loader.get_loss_fn(), optimizer, world, args.precision, args.seed)
        self.step.load_state_dict(run.saved)
        if args.compile:
            self.step.compile(args.accumulate)

        settings = {name: getattr(args, name) for name in ("seed", "accumulate", "precision", "compile")}
        settings |= {name: loader.setting(name) for name in ("train_epoches", "data_aug")}
        settings |= {"train_batch_size": batch_size, "processes": world.size, "threads": torch.get_num_threads()}
        data = {split: fingerprint(s) for split, s in (train_sets | {"validation": self.val_data.datasets[0]}).items()}
        run.open(data, settings | {"device": world.device.type}, spec, warnings)
        self.monitor = Monitor(run.logger, world, SKIPS_IN_A_ROW[args.precision])

    def batch_size(self) -> int:
        """A recipe's `scenes_a_step` is shared out, so that it means the same on any number of processes."""
        whole = self.loader.config.recipe.get("scenes_a_step")
        if not whole or self.args.train_batch_size:
            return self.loader.setting("train_batch_size")
        recipe = self.run.saved.get("recipe", self.loader.config.recipe)  # a resumed run keeps its own
        least = (recipe.get("least_scenes_a_gpu") or 0) * self.world.size
        if self.world.device.type == "cuda" and whole < least:
            self.loader.print(f"note: a step takes {least} scenes, not {whole}, so that each GPU has enough work")
            whole = least
        return max(1, round(whole / (self.world.size * self.args.accumulate)))

    def train(self, stop: StopRequest) -> int:
        """Returns the signal that stopped it, or 0."""
        run, step, monitor = self.run, self.step, self.monitor
        shares = self.sampler.shares(run.progress, self.epochs)
        unrehearsed = run.progress.step > 0 and self.world.size > 2
        with self.train_data.stream(shares, self.world.device, self.workers) as stream:
            while run.progress.epoch < self.epochs:
                started, title = time.perf_counter(), f"epoch {run.progress.epoch + 1}/{self.epochs}"
                monitor.start_epoch()
                for _ in (bar := tqdm(self.sampler.steps(run.progress), title, leave=False, disable=not self.bars)):
                    share, batches = monitor.wait_for(stream)
                    if unrehearsed:
                        step.rehearse(share, batches, run.progress.step)
                        unrehearsed = False
                    outcome = step(share, batches, run.progress.step)
                    run.progress = run.progress.after_step(self.sampler.scenes_a_step)
                    monitor.add(outcome, run.progress.step, step.optimizer.current_lr())
                    bar.set_postfix(loss=monitor.loss, refresh=False)
                    signal = stop.anywhere()
                    if signal or (self.args.save_every and run.progress.step % self.args.save_every == 0):
                        self.save()
                    if signal:
                        return signal
                if signal := self.end_epoch(stop, f"{title}: {time.perf_counter() - started:.1f} s"):
                    return signal
        return 0

    def end_epoch(self, stop: StopRequest, summary: str) -> int:
        run, args, done = self.run, self.args, self.run.progress.epoch + 1
        self.monitor.flush(run.progress.step, self.step.optimizer.current_lr())
        if done == self.epochs and self.monitor.skipped_in_a_row >= max(run.progress.step, 1):
            self.monitor.give_up()
        summary += f", train loss {self.monitor.loss:.3f}"
        metrics = None
        if done % self.loader.setting("val_interval") == 0 or done == self.epochs:
            self.save()  # a stop or a crash from here on costs only the validation
            metrics = self.validate(stop)
            if signal := stop.anywhere():
                return signal
            self.check_rank_metric(list(metrics))
            self.step.optimizer.scores.append(metrics[args.rank_metric])
            run.logger.scalars("val", metrics, run.progress.step)
            shown = [name for name in metrics if name in (*SHOWN, args.rank_metric)]
            summary += "; val " + ", ".join(f"{name} {metrics[name]:.3f}" for name in shown)
        run.progress = run.progress.next_epoch()
        self.step.optimizer.set_epoch(done)
        self.save(best=metrics is not None and run.record(metrics, args.rank_metric, self.higher_is_better))
        run.logger.print(summary)
        return 0

    def validate(self, stop: StopRequest) -> dict[str, float]:
        with self.step.averaged() as net:
            metrics = validate(
                *(net, self.step.loss_fn, self.evaluator, self.val_data, self.world),
                batch_size=self.loader.setting("val_batch_size"),
                workers=self.workers,
                precision=self.args.precision,
                progress=self.bars,
                interrupted=stop.here,
                report=self.run.logger.print,
            )
            if self.world.is_main and not stop.here():
                figures = sample_figures(net, self.val_data.datasets[0], self.world.device)
                self.run.logger.figures("val", figures, self.run.progress.step)
        return metrics

    def save(self, best: bool = False) -> None:
        self.monitor.flush(self.run.progress.step, self.step.optimizer.current_lr())
        self.run.save(self.step.state_dict(), best)

    def plan_ranking(self) -> bool:
        """Whether a higher --rank_metric is better. A wrong name is refused now, if all the names are known yet."""
        evaluator, name = self.evaluator, self.args.rank_metric
        known = list(getattr(evaluator, "metric_names", ()))
        rising = list(getattr(evaluator, "higher_is_better", ()))
        all_known = hasattr(evaluator, "metric_names")
        if isinstance(evaluator, TrajPredictionEvaluator):
            val_set = self.val_data.datasets[0]
            evaluator.scored(val_set.collate_fn([val_set[0]]))  # which refuses a batch that it cannot read
            scores = SceneScores(evaluator, val_set).scores  # which checks what the metrics need
            known += scores.metric_names
            rising += scores.higher_is_better
            all_known = not has_own_evaluate(evaluator)
        if all_known and not name.endswith("loss"):
            self.check_rank_metric(known)
        return name in rising

    def check_rank_metric(self, known: list[str]) -> None:
        name = self.args.rank_metric
        if name not in known:
            raise UserError(f"--rank_metric {name} is not among the evaluator's metrics. {nearest(name, known)}")


def fingerprint(dataset: Any) -> str:
    return f"{len(dataset)} scenes {getattr(getattr(dataset, 'store', None), 'fingerprint', '')}".strip()


def dry_run(args: Namespace) -> None:
    loader = Loader(args, "cpu")
    if args.model_path:
        loader.set_resume(args.model_path)
    print(json.dumps(loader.config.stored(), indent=1))
    loader.check_config()  # which also imports the network, while the constructors are real
    try:
        with without_storage():
            model = loader.build_network(torch.device("meta"))
    except (RuntimeError, NotImplementedError, TypeError) as error:
        print(f"note: the network needs real values to be built ({error}), so it is built on the CPU")
        model = loader.build_network(torch.device("cpu"))
    loader.apply_freeze(model)
    group_parameters(model, OptSettings.read(loader.config["opt"]))  # which checks the patterns
    for key in loader.config.opt_class_keys():
        loader.config.opt_class(key)
    if args.model_path and not args.partial_weights:
        print(f"{args.model_path} fits the network")


def main(argv: list[str] | None = None) -> int:
    args = train_flags().parse_args(argv)
    if args.partial_weights and not (args.model_path or args.resume):
        raise UserError("--partial_weights needs the checkpoint to start from. Name it with --model_path.")
    if args.dry_run:
        dry_run(args)
        return 0
    with join(args.device) as world:
        loader = Loader(args, world.device, world.size > 1, world.size, world.device.index or 0, world.is_main)
        with closing(Run(args, world, loader)) as run, StopRequest(world) as stop:
            if signal := Trainer(args, world, loader, run).train(stop):
                run.logger.print(
                    f"stopped at step {run.progress.step}. To go on, add --resume --output_dir {run.folder}"
                )
                return 128 + signal
            run.logger.print(f"done: the checkpoints are in {run.folder}")
    return 0


if __name__ == "__main__":
    run_script(main)
