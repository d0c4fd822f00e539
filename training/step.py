"""One optimiser step, with the same gradient however its scenes are split over ranks and micro-batches."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loader.batches import seed_everything
from loader.loader import unwrap
from loader.pipeline import autocast
from loader.sampler import Share
from models.base import MeanLoss
from utils.distributed import World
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

    def __call__(self, share: Share, batches: list[Any], number: int) -> Outcome:
        self.optimizer.set_epoch(share.epoch, share.fraction)
        before = [self.net.get_buffer(name).clone() for name in self._buffers]
        losses, finite = self.backward(share, batches, number)
        self.scaler.unscale_(self.optimizer.opt)
        self.optimizer.step()
        self.scaler.update()
        for name, old in zip(self._buffers, before, strict=True):  # a skipped step must not reach batch norm either
            buffer = self.net.get_buffer(name)
            buffer.copy_(torch.where(self.optimizer.grad_norm.isfinite(), buffer, old))
        if self.average:
            self.average.update(number)
        names = [
            [str(n) for n in getattr(b, "ids", [f"#{i}" for i in hand])]
            for b, hand in zip(batches, share.hands, strict=True)
        ]
        return Outcome(losses, self.optimizer.grad_norm, finite, names)

    def backward(self, share: Share, batches: list[Any], number: int) -> tuple[dict[str, Tensor], Tensor]:
        """Leave the gradient of the whole step's loss on the parameters."""
        self.optimizer.zero_grad()
        by_terms = offers_terms(self.loss_fn)
        totals = self._count_ahead(share, batches, number) if by_terms and len(batches) > 1 else None
        losses: dict[str, Tensor] = {}
        finite = []
        for i, (batch, weight) in enumerate(zip(batches, share.weights, strict=True)):
            quiet = self.model is not self.net and i < len(batches) - 1
            with self.model.no_sync() if quiet else nullcontext():
                out = self._forward(self.model, batch, number, i)
                if by_terms:
                    parts = self._weigh_terms(self.loss_fn.terms(out, batch), weight > 0, totals)
                else:
                    with autocast(self.world.device, self.precision):
                        parts = {
                            name: value * weight * self.world.size for name, value in self.loss_fn(out, batch).items()
                        }
                loss = parts["loss"]
                poison = 1 + 0 * loss.detach()  # a loss that is not finite spoils the gradient, which all ranks share
                self.scaler.scale(loss * poison).backward()
            finite.append(loss.detach().isfinite().all())
            for name, value in parts.items():
                losses[name] = losses.get(name, 0) + torch.as_tensor(value).detach().float().mean()
        return losses, torch.stack(finite)

    def rehearse(self, share: Share, batches: list[Any], number: int) -> None:
        """DDP regroups gradients after its first pass, which changes the order of sums over three or more ranks."""
        with self._buffers_kept():
            self.backward(share, batches, number)

    def _forward(self, model: Any, batch: Any, number: int, micro: int) -> Any:
        seed_everything(self.seed, number, self.world.rank, micro, 1)
        inputs = self.net.pre_process(batch)
        with autocast(self.world.device, self.precision):
            return model(inputs)

    def _weigh_terms(self, terms: dict[str, Any], real: bool, totals: Tensor | None) -> dict[str, Tensor]:
        """DDP averages over ranks, so a local sum is scaled by their number over the global count."""
        if totals is None:
            totals = self.world.sum(_counts(terms) * real)
        scales = real * self.world.size / torch.where(totals > 0, totals, 1)
        parts = {name: total * scale for (name, (total, _)), scale in zip(terms.items(), scales, strict=True)}
        return parts | {"loss": torch.stack(list(parts.values())).sum()}

    @torch.no_grad()
    def _count_ahead(self, share: Share, batches: list[Any], number: int) -> Tensor:
        counts = []
        with self._buffers_kept():
            for i, (batch, weight) in enumerate(zip(batches, share.weights, strict=True)):
                count = self.loss_fn.counts(batch)
                if count is None:
                    count = _counts(self.loss_fn.terms(self._forward(self.net, batch, number, i), batch))
                counts.append(count * (weight > 0))
        return self.world.sum(torch.stack(counts).sum(0))

    @contextmanager
    def _buffers_kept(self) -> Iterator[None]:
        before = [self.net.get_buffer(name).clone() for name in self._buffers]
        yield
        for name, old in zip(self._buffers, before, strict=True):
            self.net.get_buffer(name).copy_(old)

    @contextmanager
    def averaged(self) -> Iterator[Any]:
        """The network in evaluation mode, with the weights that a checkpoint offers as its `state_dict`."""
        live = {name: tensor.clone() for name, tensor in self.net.state_dict().items()} if self.average else None
        if self.average:
            self.net.load_state_dict(self.average.state)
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
    return torch.stack([count.detach().float() for _, count in terms.values()])
