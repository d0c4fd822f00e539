"""Train a config, on one process or under PyTorch's launcher.

`Step` is one optimiser step, `Trainer.train` the loop over epochs, and `Monitor` what is logged on the way.
"""

from argparse import ArgumentParser
from pathlib import Path

from utils.flags import add_experiment_flags, add_machine_flags, at_least, new_parser


def build_parser() -> ArgumentParser:
    parser = new_parser(
        "Train on one process, or on many under PyTorch's launcher.",
        "python train.py --adv_cfg_path config.routecast_av1_cfg --features_dir features/av1",
        "python -m torch.distributed.run --nproc_per_node 8 train.py --adv_cfg_path ... --features_dir ...",
    )
    add_experiment_flags(parser, ("train", "val"))
    add = parser.add_argument_group("recipe (the defaults are the config's)").add_argument
    add("--train_epoches", "--train_epochs", type=at_least(1), metavar="N")
    add("--train_batch_size", type=at_least(1), metavar="N", help="scenes a process and micro-batch")
    add("--accumulate", type=at_least(1), default=1, metavar="N", help="micro-batches a step")
    add("--val_interval", type=at_least(1), metavar="EPOCHS", help="the last epoch is always validated")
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
    add("--deterministic", action="store_true", help="make a resumed run bit-identical on CUDA too, at some speed")
    add("--save_every", type=at_least(0), default=2000, metavar="STEPS", help="default: %(default)s")
    add("--rank_metric", metavar="KEY", help="chooses best.tar; default: brier_fde_k, or without forecasts, loss")
    add("--logger_writer", action="store_true", help="write TensorBoard events, as is the default")
    add("--dry_run", action="store_true", help="print the config and the parameters, check --model_path, and stop")
    add_machine_flags(parser)
    return parser


if __name__ == "__main__":
    build_parser().parse_args()  # --help and typing mistakes answer before the slow imports

import json
import math
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from data.batch import Batch, padded_to_few_sizes
from data.stack import crop
from evaluation.forecast import split_scenes
from evaluation.report import SEEN_MARK
from loader import Loader
from loader.batches import Batches, RankBatch, Sampler, seed_everything, share_cores, spec_of
from loader.construct import without_storage
from loader.loader import is_trainable, unwrap
from loader.mix import Mix, Part
from loader.predictor import autocast, forecast_rows, run_network
from loader.run import Logger, Run
from loader.score import Validation
from loader.seen import count_seen, trained_on
from models.base import RunProgress, makes_forecasts, offers_terms, with_future
from utils.devices import describe_device, deterministic, tuned_for
from utils.distributed import Ranks, StopRequest, join
from utils.errors import UserError, nearest, run_script, some
from utils.optimizer import Optimizer, OptSettings, RunPlan, WeightAverage, group_parameters
from utils.processes import peak_memory_mb
from utils.tensors import build_log_buffer, to_device

SKIPS_IN_A_ROW = {"fp32": 10, "bf16": 10, "fp16": 30}  # fp16 skips steps while it finds its loss scale
SHOWN = {"loss", "minade_k", "minfde_k", "mr_k", "brier_fde_k"}
SHOWN |= {"minade_5", "minade_px", "minfde_px", "min_ade", "miss_rate", "mean_average_precision"}  # of some data sets

LOG_STEPS = 20
FIGURES = 3
T = TypeVar("T")


# --- One step ---


class StepResult(NamedTuple):
    """What a step reports. It stays on the device, and nothing waits for it until it is logged."""

    losses: dict[str, Tensor]  # this rank's part; the mean over ranks is the step's
    grad_norm: Tensor  # not finite, on every rank, if the step was skipped
    finite: Tensor  # [micro-batches]; whether each one's loss was
    scenes: list[list[str]]


class Step:
    """One optimiser step, with the same gradient however its scenes are split over ranks and micro-batches."""

    def __init__(self, model: Any, loss_fn: Any, optimizer: Optimizer, ranks: Ranks, precision: str, seed: int) -> None:
        self.model, self.net, self.loss_fn, self.optimizer = model, unwrap(model), loss_fn, optimizer
        self.ranks, self.precision, self.seed = ranks, precision, seed
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=precision == "fp16")
        decay = optimizer.settings.ema_decay
        self.average = WeightAverage(self.net, decay) if decay else None
        saved = self.net.state_dict()
        self._buffers = [name for name, _ in self.net.named_buffers() if name in saved]
        self._is_compiled_whole = False
        self._uses_cuda_graphs = False

    def __call__(self, rank_batch: RankBatch, batches: list[Any], number: int, update: bool = True) -> StepResult:
        """Take step `number` on this rank's micro-batches. Without `update`, it only leaves the gradient."""
        optimizer, device = self.optimizer, self.ranks.device
        optimizer.set_epoch(rank_batch.epoch, rank_batch.fraction)  # the learning rate
        optimizer.zero_grad()
        buffers = self._copy_buffers()
        if self._uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
            batches = [padded_to_few_sizes(batch) for batch in batches]
        step_counts = self._count_ahead(rank_batch, batches, number)

        totals: dict[str, Tensor] = {}
        finite = []
        for micro, (batch, weight) in enumerate(zip(batches, rank_batch.weights, strict=True)):
            seed_everything(self.seed, number, self.ranks.rank, micro, 1)
            exchanges = self.model is self.net or micro == len(batches) - 1  # DDP's gradients, once a step
            with nullcontext() if exchanges else self.model.no_sync():
                inputs = self.net.pre_process(batch)  # in float32
                with autocast(device, self.precision):
                    out = self.model(inputs, *with_future(self.net, batch))
                del inputs  # which would else add to the step's peak memory
                losses = self._weighted_losses(out, batch, weight, step_counts)
                loss = losses["loss"]
                one_or_nan = 1 + 0 * loss.detach()  # so a loss that is not finite spoils every rank's gradient
                self.scaler.scale(loss * one_or_nan).backward()
            finite.append(loss.detach().isfinite().all())
            for name, value in losses.items():
                totals[name] = totals.get(name, 0) + torch.as_tensor(value).detach().float().mean()

        if update:
            self.scaler.unscale_(optimizer.opt)
            optimizer.step()  # clips the gradient and applies it, unless it is not finite
            self.scaler.update()
        self._restore_buffers(buffers, ~optimizer.grad_norm.isfinite() if update else None)  # such as batch norm's
        if update and self.average:
            self.average.update(number)
        names = [_scene_names(batch, scenes) for batch, scenes in zip(batches, rank_batch.micro_batches, strict=True)]
        return StepResult(totals, optimizer.grad_norm, torch.stack(finite), names)

    def warm_up_ddp(self, rank_batch: RankBatch, batches: list[Any], number: int) -> None:
        """Run a step without its update, so that a resumed run sums gradients in the order of an undisturbed one.

        DDP regroups them after its first pass, which changes the order of sums over three or more ranks.
        """
        self(rank_batch, batches, number, update=False)

    def _weighted_losses(self, out: Any, batch: Any, weight: float, step_counts: Tensor | None) -> dict[str, Tensor]:
        """Return a micro-batch's part of the step's losses, times the number of ranks, since DDP averages."""
        if not offers_terms(self.loss_fn):  # it gives the batch's means, which are weighted by scenes
            with autocast(self.ranks.device, self.precision):
                return {name: mean * weight * self.ranks.size for name, mean in self.loss_fn(out, batch).items()}
        terms = self.loss_fn.terms(out, batch)
        is_real = weight > 0  # and not a filler
        if step_counts is None:
            step_counts = self.ranks.sum(_counts(terms) * is_real)
        scales = is_real * self.ranks.size / torch.where(step_counts > 0, step_counts, 1)
        of_terms = scales.split([count.numel() for _, count in terms.values()])
        losses = {
            name: (total * scale).sum() for (name, (total, _)), scale in zip(terms.items(), of_terms, strict=True)
        }
        return losses | {"loss": torch.stack(self.loss_fn.summed(losses)).sum()}

    @torch.no_grad()
    def _count_ahead(self, rank_batch: RankBatch, batches: list[Any], number: int) -> Tensor | None:
        """Return the counts of the loss's terms over all ranks and micro-batches, in one vector.

        Each micro-batch's loss is divided by them, so they are needed first. With one micro-batch, this gives None.
        """
        if len(batches) == 1 or not offers_terms(self.loss_fn):
            return None
        buffers = self._copy_buffers()
        counts = []
        for micro, (batch, weight) in enumerate(zip(batches, rank_batch.weights, strict=True)):
            count = self.loss_fn.counts(batch)
            if count is None:  # the data alone do not settle it
                seed_everything(self.seed, number, self.ranks.rank, micro, 1)
                out = run_network(self.net, batch, self.ranks.device, self.precision, for_loss=True)
                count = _counts(self.loss_fn.terms(out, batch))
            counts.append(count * (weight > 0))
        self._restore_buffers(buffers)
        return self.ranks.sum(torch.stack(counts).sum(0))

    def _copy_buffers(self) -> dict[str, Tensor]:
        return {name: self.net.get_buffer(name).clone() for name in self._buffers}

    def _restore_buffers(self, copies: dict[str, Tensor], only_if: Tensor | None = None) -> None:
        """Put the copies back. `only_if` is decided on the device, so the host does not wait for it."""
        for name, old in copies.items():
            buffer = self.net.get_buffer(name)
            buffer.copy_(old if only_if is None else torch.where(only_if, old, buffer))

    def compile(self, micro_batches: int = 1, **options: Any) -> None:
        """Compile the network, and if it `compiles_whole` the loss too. `options` are those of `torch.compile`.

        A CUDA graph writes its gradients to the same memory in every run, so they could not add up over micro-batches.
        """
        self._is_compiled_whole = getattr(self.net, "compiles_whole", False) and offers_terms(self.loss_fn)
        self._uses_cuda_graphs = self._is_compiled_whole and self.ranks.device.type == "cuda" and micro_batches == 1
        if self._uses_cuda_graphs:
            options = {"mode": "reduce-overhead"} | options
        self.net.compile(dynamic=True, **options)
        if self._is_compiled_whole:
            self.loss_fn.terms = torch.compile(self.loss_fn.terms, **tuned_for(self.ranks.device, options))

    @contextmanager
    def averaged(self) -> Iterator[Any]:
        """Yield the network in evaluation mode, with the weights that a checkpoint offers as its `state_dict`."""
        live = {name: tensor.clone() for name, tensor in self.net.state_dict().items()} if self.average else None
        if self.average:
            self.net.load_state_dict(self.average.state)
        # Validation is too short to repay more compiling.
        with torch.compiler.set_stance("force_eager") if self._is_compiled_whole else nullcontext():
            yield self.net.eval()
        self.net.train()
        if live is not None:
            self.net.load_state_dict(live)

    def state_dict(self) -> dict[str, Any]:
        state = {
            "state_dict": self.net.state_dict(),
            "opt_state": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
        }
        if isinstance(self.loss_fn, torch.nn.Module):
            state["loss_state"] = self.loss_fn.state_dict()
        return state | (
            {"state_dict": self.average.state, "live_state_dict": state["state_dict"]} if self.average else {}
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what the `Loader` has not. The average starts from the `state_dict` that it loaded."""
        if "live_state_dict" in state:
            self.net.load_state_dict(state["live_state_dict"])
        if state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])
        if state.get("loss_state") and isinstance(self.loss_fn, torch.nn.Module):
            self.loss_fn.load_state_dict(state["loss_state"], strict=False)


def _counts(terms: dict[str, Any]) -> Tensor:
    return torch.cat([count.detach().float().flatten() for _, count in terms.values()])


def _scene_names(batch: Any, indices: list[int]) -> list[str]:
    """Return the batch's ids, or for a batch type without them, the scenes' places in the data set."""
    return [str(name) for name in getattr(batch, "ids", [f"#{index}" for index in indices])]


# --- The run ---


class Trainer:
    """Builds the parts of a run, and loops over its epochs."""

    def __init__(self, args: Namespace, ranks: Ranks, loader: Loader, run: Run) -> None:
        self.args, self.ranks, self.loader, self.run = args, ranks, loader, run
        self.workers = share_cores(ranks, args.workers)
        self.epochs = loader.setting("train_epoches")
        self.bars = ranks.is_main and not args.no_pbar

        warnings = loader.check_config()
        loader.print(describe_device(ranks.device, args.device, args.use_cuda))
        seed_everything(args.seed)
        mix, batch_size = Mix(loader, args), self.batch_size()
        self.train_data = Batches(mix.datasets, args.seed)
        self.sampler = Sampler(
            mix.sizes(), args.seed, batch_size, args.accumulate, ranks.rank, ranks.size, mix.scenes_of
        )

        seed_everything(args.seed)
        model = loader.get_model()
        if not is_trainable(model):
            raise UserError(f"{loader.network_name()} has no weights to train. Score it with eval.py.")
        self.train_data.feed(unwrap(model))
        loss_fn = loader.get_loss_fn()

        def validation_of(part: Part) -> Validation:
            evaluator = loader.get_evaluator()
            return Validation(part.val, unwrap(model), loss_fn, evaluator, ranks, args.precision, args.seed)

        self.validation = validation_of(mix.parts[0])
        args.rank_metric = args.rank_metric or ("brier_fde_k" if makes_forecasts(unwrap(model)) else "loss")
        self.higher_is_better = args.rank_metric in self.validation.higher_is_better
        plan = RunPlan(self.epochs, self.sampler.total_steps(run.progress, self.epochs), self.higher_is_better)
        optimizer = loader.get_optimizer(model, plan)
        self.step = Step(model, loss_fn, optimizer, ranks, args.precision, args.seed)
        self.step.load_state_dict(run.saved)
        if args.compile:
            self.step.compile(args.accumulate)

        settings = {name: getattr(args, name) for name in ("seed", "accumulate", "precision", "compile")}
        settings |= {name: loader.setting(name) for name in ("train_epoches", "data_aug")}
        settings |= {"train_batch_size": batch_size, "processes": ranks.size, "threads": torch.get_num_threads()}
        settings |= {"deterministic": True} if torch.are_deterministic_algorithms_enabled() else {}
        train_sets = [one for part in mix.parts for one in part.train.values()]
        keys = ranks.on_main(lambda: trained_on(run.checkpoint, args.features_dir, train_sets))
        is_seen = ranks.on_main(lambda: [args.train_on_val or count_seen(keys, part.val) > 0 for part in mix.parts])
        self.is_val_seen, run.trained_on = is_seen[0], torch.from_numpy(keys)
        others = zip(mix.parts[1:], is_seen[1:], strict=True)
        self.other_validations = {part.name: validation_of(part) for part, seen in others if part.val and not seen}
        if self.validation.knows_all_names and args.rank_metric not in self.validation.metric_names:
            with self.step.averaged():
                names = [*self.validation.metric_names, *self.validation.loss_names()]
            self.check_rank_metric(names + [f"{part}/{name}" for part in self.other_validations for name in names])
        run.open(loader, mix.fingerprints(), settings | {"device": ranks.device.type}, mix.spec, warnings)
        for line in mix.describe():
            run.logger.print(line)
        self.monitor = Monitor(run.logger, ranks, SKIPS_IN_A_ROW[args.precision])

    def batch_size(self) -> int:
        """Return the scenes of a micro-batch. A recipe's `scenes_a_step` is shared among all of them."""
        whole = self.loader.config.recipe.get("scenes_a_step")
        if not whole or self.args.train_batch_size:
            return self.loader.setting("train_batch_size")
        recipe = self.run.saved.get("recipe", self.loader.config.recipe)  # a resumed run keeps its own
        least = (recipe.get("least_scenes_a_gpu") or 0) * self.ranks.size
        if self.ranks.device.type == "cuda" and whole < least:
            self.loader.print(f"note: a step takes {least} scenes, not {whole}, so that each GPU has enough work")
            whole = least
        return max(1, round(whole / (self.ranks.size * self.args.accumulate)))

    def train(self, stop: StopRequest) -> int:
        """Train until the last epoch or a signal. Returns that signal, or 0."""
        run, step, monitor = self.run, self.step, self.monitor
        rank_batches = self.sampler.rank_batches(run.progress, self.epochs)
        needs_warm_up = run.progress.step > 0 and self.ranks.size > 2
        with self.train_data.stream(rank_batches, self.ranks.device, self.workers) as stream:
            while run.progress.epoch < self.epochs:
                started, title = time.perf_counter(), f"epoch {run.progress.epoch + 1}/{self.epochs}"
                monitor.start_epoch()
                for _ in (bar := tqdm(self.sampler.steps(run.progress), title, leave=False, disable=not self.bars)):
                    rank_batch, batches = monitor.wait_for(stream)
                    self.tell_progress(rank_batch.epoch + rank_batch.fraction)
                    if needs_warm_up:
                        step.warm_up_ddp(rank_batch, batches, run.progress.step)
                        needs_warm_up = False
                    result = step(rank_batch, batches, run.progress.step)
                    run.progress = run.progress.after_step(self.sampler.scenes_per_step)
                    monitor.add(result, run.progress.step, step.optimizer.current_lr())
                    bar.set_postfix(loss=monitor.loss, refresh=False)
                    signal = stop.anywhere()
                    if signal or (self.args.save_every and run.progress.step % self.args.save_every == 0):
                        self.save()
                    if signal:
                        return signal
                if signal := self.end_epoch(stop, f"{title}: {time.perf_counter() - started:.1f} s"):
                    return signal
        return 0

    def tell_progress(self, epoch: float) -> None:
        for part in (self.step.net, self.step.loss_fn):
            if isinstance(getattr(part, "run_progress", None), RunProgress):
                part.run_progress = RunProgress(self.run.progress.step, epoch, epoch / self.epochs)

    def end_epoch(self, stop: StopRequest, summary: str) -> int:
        """Validate if it is due, and save. Returns the signal that stopped the validation, or 0."""
        run, args, done = self.run, self.args, self.run.progress.epoch + 1
        self.monitor.flush(run.progress.step, self.step.optimizer.current_lr())
        if done == self.epochs and self.monitor.skipped_in_a_row >= max(run.progress.step, 1):
            self.monitor.give_up()
        summary += f", train loss {self.monitor.loss:.3f}"
        metrics = None
        if done % self.loader.setting("val_interval") == 0 or done == self.epochs:
            self.save()  # a stop or a crash from here on costs only the validation
            self.tell_progress(done)
            metrics = self.validate(stop)
            if signal := stop.anywhere():
                return signal
            self.check_rank_metric(list(metrics))
            self.step.optimizer.scores.append(metrics[args.rank_metric])
            run.logger.scalars("val_seen" if self.is_val_seen else "val", metrics, run.progress.step)
            shown = [name for name in metrics if name.rpartition("/")[2] in (*SHOWN, args.rank_metric)]
            summary += f"; val {SEEN_MARK} " if self.is_val_seen else "; val "
            summary += ", ".join(f"{name} {metrics[name]:.3f}" for name in shown)
        run.progress = run.progress.next_epoch()
        self.step.optimizer.set_epoch(done)
        self.save(
            best=metrics is not None and run.record(metrics, args.rank_metric, self.higher_is_better, self.is_val_seen)
        )
        run.logger.print(summary)
        return 0

    def validate(self, stop: StopRequest) -> dict[str, float]:
        with self.step.averaged() as net:
            batch_size, report = self.loader.setting("val_batch_size"), self.run.logger.print
            metrics = self.validation.run(batch_size, self.workers, self.bars, stop.anywhere, report)
            for part, validation in self.other_validations.items():
                of_part = validation.run(batch_size, self.workers, self.bars, stop.anywhere, report)
                metrics |= {f"{part}/{name}": value for name, value in of_part.items()}
            if self.ranks.is_main and not stop.here():
                figures = sample_figures(net, self.validation, self.ranks.device)
                self.run.logger.figures("val", figures, self.run.progress.step)
        return metrics

    def save(self, best: bool = False) -> None:
        self.monitor.flush(self.run.progress.step, self.step.optimizer.current_lr())
        self.run.save(self.step.state_dict(), best)

    def check_rank_metric(self, known: list[str]) -> None:
        name = self.args.rank_metric
        if name not in known:
            raise UserError(f"--rank_metric {name} is not among the metrics or the losses. {nearest(name, known)}")


# --- What training reports as it goes ---


class Monitor:
    """Logs the steps' results, and stops a run whose steps are all skipped. The host waits only in `flush`."""

    def __init__(self, logger: Logger, ranks: Ranks, patience: int) -> None:
        self.logger, self.ranks, self.patience = logger, ranks, patience
        self.skipped_in_a_row = 0
        self._pending: list[StepResult] = []
        self.start_epoch()

    @property
    def loss(self) -> float:
        """The mean over this epoch's flushed steps."""
        return self._loss_sum / self._loss_steps if self._loss_steps else math.nan

    def start_epoch(self) -> None:
        self._loss_sum, self._loss_steps = 0.0, 0
        self._restart_clock()

    def _restart_clock(self) -> None:
        self._started, self._waited_s = time.perf_counter(), 0.0

    def wait_for(self, batches: Iterator[T]) -> T:
        asked = time.perf_counter()
        item = next(batches)
        self._waited_s += time.perf_counter() - asked
        return item

    def add(self, result: StepResult, step: int, learning_rate: float) -> None:
        self._pending.append(result)
        if len(self._pending) >= LOG_STEPS:
            self.flush(step, learning_rate)

    def flush(self, step: int, learning_rate: float) -> None:
        """Read the waiting results from the device, and log their means. All ranks call this together."""
        results, self._pending = self._pending, []
        if not results:
            return
        norms = torch.stack([result.grad_norm for result in results]).tolist()
        taken = []
        for number, (result, norm) in enumerate(zip(results, norms, strict=True), step - len(results) + 1):
            if math.isfinite(norm):
                self.skipped_in_a_row = 0
                taken.append(result.losses | {"grad_norm": result.grad_norm})
            else:
                self._report_skip(result, number)

        elapsed_s = time.perf_counter() - self._started
        row = build_log_buffer()
        for name in dict.fromkeys(name for values in taken for name in values):
            row[name] = torch.stack([values[name] for values in taken if name in values]).mean()
        cuda = self.ranks.device.type == "cuda"
        row["peak_memory_mb"] = torch.cuda.max_memory_allocated() / 2**20 if cuda else peak_memory_mb()
        scenes = sum(len(micro_batch) for result in results for micro_batch in result.scenes)
        row["scenes_per_s"] = self.ranks.size * scenes / elapsed_s
        row["data_wait_share"] = self._waited_s / elapsed_s
        rows = self.ranks.gather(dict(row))
        means = {name: sum(other.get(name, 0) for other in rows) / len(rows) for name in row}
        self._loss_sum += means.get("loss", 0) * len(taken)
        self._loss_steps += len(taken)
        self.logger.scalars("train", means | {"lr": learning_rate}, step)
        self._restart_clock()

    def _report_skip(self, result: StepResult, number: int) -> None:
        own = list(zip(result.scenes, result.finite.tolist(), strict=True))
        micro_batches = [micro_batch for rank in self.ranks.gather(own) for micro_batch in rank]
        guilty = [name for names, finite in micro_batches if not finite for name in names]
        scenes = some(guilty or [name for names, _ in micro_batches for name in names], 64)
        self.logger.print(
            f"step {number} skipped: the {'loss' if guilty else 'gradient'} is not finite in scenes {scenes}"
        )
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row >= self.patience:
            self.give_up()

    def give_up(self) -> None:
        raise UserError(
            f"the loss or gradient was not finite for {self.skipped_in_a_row} steps in a row; none of them changed the "
            "weights. Check the scenes named above, lower opt.init_lr, or use --precision fp32."
        )


@torch.no_grad()
def sample_figures(net: Any, validation: Validation, device: torch.device) -> dict[str, Any]:
    """Draw a few scenes with their forecasts, if they can be drawn, and the network's own `figures` of them."""
    from evaluation.plot import draw  # Matplotlib is slow to load, and only rank 0 draws

    store, batches = validation.store, validation.batches
    taken = to_device(batches.take(list(range(0, len(batches), math.ceil(len(batches) / FIGURES)))), device)
    figures = dict(net.figures(taken.labelled)) if callable(getattr(net, "figures", None)) else {}
    if store is None or not makes_forecasts(net):
        return figures
    post_out = net.post_process(run_network(net, taken.past, device, "fp32"))
    can_be_drawn = isinstance(taken.past, Batch) and {"traj_pred", "agent_traj"} & set(post_out)
    for number, forecast in enumerate(split_scenes(forecast_rows(net, post_out, taken.past)) if can_be_drawn else ()):
        if forecast.scene_id in store.positions and forecast.is_finite:
            scene = crop(store.find(forecast.scene_id), *(spec_of(batches.datasets[0]) or store.spec).horizon)
            figures[f"scene_{number}"] = draw(scene, [("", forecast)], inches=5)
    return figures


def dry_run(args: Namespace) -> None:
    """Print the config and the parameter counts, and check the checkpoint, without allocating the network."""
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


def run_training(args: Namespace, ranks: Ranks) -> int:
    """Start or resume the run that the flags describe. Returns the exit status."""
    with closing(Run(args, ranks)) as run, StopRequest(ranks) as stop, ExitStack() as modes:
        loader = Loader(run.flags(), ranks.device, ranks.size > 1, ranks.size, ranks.device.index or 0, ranks.is_main)
        loader.set_checkpoint(run.checkpoint, run.checkpoint_path)
        if args.deterministic or run.saved.get("settings", {}).get("deterministic"):  # a resumed run stays so
            if args.compile:
                raise UserError("a --deterministic run takes no --compile, whose kernels depend on its first batch.")
            modes.enter_context(deterministic(loader.network_name()))
        trainer = Trainer(args, ranks, loader, run)
        if run.progress.epoch >= trainer.epochs:
            if run.checkpoint_path != run.folder / "last.tar":
                trainer.save()
            run.logger.print(
                f"nothing was left to train: {run.checkpoint_path} has done {run.progress.epoch} epochs, of "
                f"{trainer.epochs}. Its weights are in {run.folder / 'last.tar'}. To train on, raise --train_epochs"
            )
        elif signal := trainer.train(stop):
            run.logger.print(f"stopped at step {run.progress.step}. To go on, add --resume --output_dir {run.folder}")
            return 128 + signal
        else:
            run.logger.print(f"done: the checkpoints are in {run.folder}")
    return 0


def main(argv: list[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if args.partial_weights and not (args.model_path or args.resume):
        raise UserError("--partial_weights needs the checkpoint to start from. Name it with --model_path.")
    if args.dry_run:
        dry_run(args)
        return 0
    with join(args.device) as ranks:
        return run_training(args, ranks)


if __name__ == "__main__":
    run_script(main)
