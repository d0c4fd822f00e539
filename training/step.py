"""One optimiser step, with the same gradient however its scenes are split over ranks and micro-batches."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from data.batch_sizes import padded_to_few_sizes
from loader.batches import seed_everything
from loader.network import unwrap
from loader.pipeline import autocast, run_network
from loader.sampler import Share
from models.base import MeanLoss
from utils.compiling import tuned_for
from utils.distributed import World
from utils.memory import naming_scenes
from utils.optimizer import Optimizer, WeightAverage


def offers_terms(loss_fn: Any) -> bool:
    return isinstance(loss_fn, MeanLoss) and type(loss_fn).forward is MeanLoss.forward


class Outcome(NamedTuple):
    """Still on the device: nothing waits for it until it is logged."""

    losses: dict[str, Tensor]  # this rank's part; the mean over ranks is the step's
    grad_norm: Tensor  # not finite, on every rank, if the step was skipped
    finite: Tensor  # [micro-batches]; whether each one's loss was
    scenes: list[list[str]]


class Step:
    def __init__(self, model: Any, loss_fn: Any, optimizer: Optimizer, world: World, precision: str, seed: int) -> None:
        self.model, self.net, self.loss_fn, self.optimizer = model, unwrap(model), loss_fn, optimizer
        self.world, self.precision, self.seed = world, precision, seed
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=precision == "fp16")
        decay = optimizer.cfg.get("ema_decay")
        self.average = WeightAverage(self.net, decay) if decay else None
        saved = self.net.state_dict()
        self._buffers = [name for name, _ in self.net.named_buffers() if name in saved]
        self._is_compiled_whole = False
        self._uses_cuda_graphs = False

    def compile(self, micro_batches: int = 1, **options: Any) -> None:
        """`options` are those of `torch.compile`.

        A CUDA graph writes its gradients to the same memory in every run, so they could not add up over micro-batches.
        """
        self._is_compiled_whole = getattr(self.net, "compiles_whole", False) and offers_terms(self.loss_fn)
        self._uses_cuda_graphs = self._is_compiled_whole and self.world.device.type == "cuda" and micro_batches == 1
        if self._uses_cuda_graphs:
            options = {"mode": "reduce-overhead"} | options
        self.net.compile(dynamic=True, **options)
        if self._is_compiled_whole:
            self.loss_fn.terms = torch.compile(self.loss_fn.terms, **tuned_for(self.world.device, options))

    def __call__(self, share: Share, batches: list[Any], number: int) -> Outcome:
        self.optimizer.set_epoch(share.epoch, share.fraction)
        buffers = self._copy_buffers()
        losses, finite = self.backward(share, batches, number)
        self.scaler.unscale_(self.optimizer.opt)
        self.optimizer.step()
        self.scaler.update()
        skipped = ~self.optimizer.grad_norm.isfinite()
        self._restore_buffers(buffers, skipped)  # a skipped step must not reach batch norm either
        if self.average:
            self.average.update(number)
        names = [_scene_names(batch, scenes) for batch, scenes in zip(batches, share.micro_batches, strict=True)]
        return Outcome(losses, self.optimizer.grad_norm, finite, names)

    def backward(self, share: Share, batches: list[Any], number: int) -> tuple[dict[str, Tensor], Tensor]:
        """Leave the gradient of the whole step's loss on the parameters.

        Returns this rank's part of each loss, and whether each micro-batch's loss was finite.
        """
        self.optimizer.zero_grad()
        if self._uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
            batches = [padded_to_few_sizes(batch) for batch in batches]
        # A micro-batch's loss is divided by the counts of the whole step, so with several they are needed first.
        needs_counts = offers_terms(self.loss_fn) and len(batches) > 1
        step_counts = self._count_ahead(share, batches, number) if needs_counts else None
        totals: dict[str, Tensor] = {}
        finite = []
        for micro, (batch, weight) in enumerate(zip(batches, share.weights, strict=True)):
            with self._exchanging_gradients(micro == len(batches) - 1), naming_scenes(batch):
                out = self._forward(self.model, batch, number, micro)
                losses = self._weighted_losses(out, batch, weight, step_counts)
                loss = losses["loss"]
                one_or_nan = 1 + 0 * loss.detach()  # so a loss that is not finite spoils every rank's gradient
                self.scaler.scale(loss * one_or_nan).backward()
            finite.append(loss.detach().isfinite().all())
            for name, value in losses.items():
                totals[name] = totals.get(name, 0) + torch.as_tensor(value).detach().float().mean()
        return totals, torch.stack(finite)

    def rehearse(self, share: Share, batches: list[Any], number: int) -> None:
        """DDP regroups gradients after its first pass, which changes the order of sums over three or more ranks."""
        buffers = self._copy_buffers()
        self.backward(share, batches, number)
        self._restore_buffers(buffers)

    def _exchanging_gradients(self, is_last: bool) -> AbstractContextManager[Any]:
        """Ranks exchange gradients once a step, with its last micro-batch."""
        is_ddp = self.model is not self.net
        return self.model.no_sync() if is_ddp and not is_last else nullcontext()

    def _forward(self, model: Any, batch: Any, number: int, micro: int) -> Any:
        seed_everything(self.seed, number, self.world.rank, micro, 1)
        return run_network(self.net, batch, self.world.device, self.precision, model)

    def _weighted_losses(self, out: Any, batch: Any, weight: float, step_counts: Tensor | None) -> dict[str, Tensor]:
        """A micro-batch's part of the step's losses, times the number of ranks, since DDP averages over them."""
        if not offers_terms(self.loss_fn):  # it gives the batch's means, which are weighted by scenes
            with autocast(self.world.device, self.precision):
                return {name: mean * weight * self.world.size for name, mean in self.loss_fn(out, batch).items()}
        terms = self.loss_fn.terms(out, batch)
        is_real = weight > 0  # and not a filler
        if step_counts is None:
            step_counts = self.world.sum(_counts(terms) * is_real)
        scales = is_real * self.world.size / torch.where(step_counts > 0, step_counts, 1)
        of_terms = scales.split([count.numel() for _, count in terms.values()])
        losses = {
            name: (total * scale).sum() for (name, (total, _)), scale in zip(terms.items(), of_terms, strict=True)
        }
        return losses | {"loss": torch.stack(list(losses.values())).sum()}

    @torch.no_grad()
    def _count_ahead(self, share: Share, batches: list[Any], number: int) -> Tensor:
        """The terms' counts over all ranks and micro-batches, in one vector."""
        buffers = self._copy_buffers()
        counts = []
        for micro, (batch, weight) in enumerate(zip(batches, share.weights, strict=True)):
            count = self.loss_fn.counts(batch)
            if count is None:  # the data alone do not settle it
                out = self._forward(self.net, batch, number, micro)
                count = _counts(self.loss_fn.terms(out, batch))
            counts.append(count * (weight > 0))
        self._restore_buffers(buffers)
        return self.world.sum(torch.stack(counts).sum(0))

    def _copy_buffers(self) -> dict[str, Tensor]:
        return {name: self.net.get_buffer(name).clone() for name in self._buffers}

    def _restore_buffers(self, copies: dict[str, Tensor], only_if: Tensor | None = None) -> None:
        """`only_if` is decided on the device, so the host does not wait for it."""
        for name, old in copies.items():
            buffer = self.net.get_buffer(name)
            buffer.copy_(old if only_if is None else torch.where(only_if, old, buffer))

    @contextmanager
    def averaged(self) -> Iterator[Any]:
        """The network in evaluation mode, with the weights that a checkpoint offers as its `state_dict`."""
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
        """What the `Loader` has not already restored. The average starts from the `state_dict` that it loaded."""
        if "live_state_dict" in state:
            self.net.load_state_dict(state["live_state_dict"])
        if state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])
        if state.get("loss_state") and isinstance(self.loss_fn, torch.nn.Module):
            self.loss_fn.load_state_dict(state["loss_state"], strict=False)


def _counts(terms: dict[str, Any]) -> Tensor:
    return torch.cat([count.detach().float().flatten() for _, count in terms.values()])


def _scene_names(batch: Any, indices: list[int]) -> list[str]:
    """The batch's ids, or for a batch type without them, the scenes' places in the data set."""
    return [str(name) for name in getattr(batch, "ids", [f"#{index}" for index in indices])]
