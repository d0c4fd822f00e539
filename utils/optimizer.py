"""An optimiser and its schedule. The learning rate is a pure function of progress, so a resume cannot forget it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from utils.errors import UserError
from utils.opt_classes import build_from_keys, find_opt_class
from utils.opt_settings import OPTIMISERS, WORLD_POWERS, OptSettings, names_a_class
from utils.param_groups import group_parameters
from utils.scheduler_replay import RunPlan, SchedulerReplay
from utils.schedules import SCHEDULES, Config

# A released name. `OptSettings` lists every key, and `--set` accepts them all.
OPTIONAL_KEYS = ("weight_decay", "momentum", "grad_clip", "ema_decay", "per_step", "eta_min")


class Optimizer:
    """`world_size` scales every learning rate, by the rule in `lr_scale_func`.

    `plan` and `find_class` matter only where the config names a "module:Class". `find_class` is given its key.
    """

    def __init__(
        self,
        model: nn.Module,
        opt_cfg: Config,
        world_size: int = 1,
        plan: RunPlan | None = None,
        find_class: Callable[[str], type] | None = None,
    ) -> None:
        settings = OptSettings.read(opt_cfg)  # which refuses a wrong type or range; a schedule takes the dict itself
        find_class = find_class or (lambda key: find_opt_class(key, opt_cfg[key]))
        self.cfg, self._settings = opt_cfg, settings
        self.epoch, self.steps = 0, 0
        self.scores: list[float] = []  # of each validation so far, for a scheduler that reads them
        self.grad_norm = torch.zeros(())  # of the last step, before clipping; not finite if the step was skipped
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._name = settings.opt or "adam"

        groups = group_parameters(model, settings)
        world_scale = world_size ** WORLD_POWERS[settings.lr_scale_func or "none"]
        self._scales = [world_scale * group.lr_scale for group in groups]
        build = find_class("opt") if names_a_class(self._name) else OPTIMISERS[self._name]
        self.opt = self._build(build, [group.for_pytorch() for group in groups])
        # The fused kernels of the optimisers that have short names can skip a step themselves.
        self._skips_on_device = self._name in OPTIMISERS and bool(self.opt.defaults["fused"])
        if self._skips_on_device and self.opt.defaults.get("momentum"):
            # Else a skipped first step would leave the fused kernel's buffers uninitialised.
            self.opt.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in self._parameters})

        self._replay = None
        if names_a_class(settings.scheduler):
            self._replay = SchedulerReplay(find_class("scheduler"), opt_cfg, self.opt, plan or RunPlan())
        try:
            self.set_epoch(0)
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise UserError(f"a key of the {opt_cfg.get('scheduler')} schedule is missing or wrong: {error}") from error

    def _build(self, build: type, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        settings = self._settings
        options: dict[str, Any] = {"lr": settings.init_lr or 1.0}  # the schedule sets the rate before any step
        if settings.weight_decay or "weight_decay" in inspect.signature(build).parameters:
            options["weight_decay"] = settings.weight_decay or 0.0
        if self._name in OPTIMISERS:
            options["fused"] = True
        if self._name == "sgd":
            options["momentum"] = settings.momentum
        return build_from_keys("opt", self.cfg, build, groups, options)

    def set_epoch(self, epoch: int, fraction: float = 0.0) -> None:
        """Move to a point of the schedule. The fraction of the epoch counts only with `per_step`."""
        self.epoch = epoch
        if self._replay:
            scheduled = self._replay.values_after(epoch, self.steps, self.scores)
        else:
            schedule = SCHEDULES[self._settings.scheduler or "none"]
            rate = schedule(self.cfg, epoch + fraction if self.cfg.get("per_step") else epoch)
            scheduled = [{"lr": rate}] * len(self._scales)
        for number, group in enumerate(self.opt.param_groups):
            own = number if number < len(self._scales) else 0  # a program may have added groups of its own
            group.update(scheduled[own], lr=float(scheduled[own]["lr"] * self._scales[own]))

    def step_scheduler(self) -> None:
        self.set_epoch(self.epoch + 1)

    def current_lr(self) -> float:
        """That of the parameters that no pattern in `param_groups` fits."""
        return self.opt.param_groups[0]["lr"]

    def zero_grad(self) -> None:
        self.opt.zero_grad()

    def step(self) -> float:
        """Clip and apply the gradients, unless one is not finite."""
        if self._replay:
            self.set_epoch(self.epoch)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        self.grad_norm = nn.utils.get_total_norm(gradients)
        if self.cfg.get("grad_clip"):
            nn.utils.clip_grads_with_norm_(self._parameters, self.cfg["grad_clip"], self.grad_norm)
        if self._skips_on_device:
            self.opt.found_inf = (~self.grad_norm.isfinite()).float()  # type: ignore[attr-defined]
            self.opt.step()
        elif self.grad_norm.isfinite():  # here the host waits for the device
            self.opt.step()
        self.steps += 1
        return self.current_lr()

    def state_dict(self) -> dict[str, Any]:
        progress = {"epoch": self.epoch, "steps": self.steps, "scores": list(self.scores)}
        return self.opt.state_dict() | progress | {"opt": self._name}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes ours, or a bare PyTorch optimiser's. The settings stay those of the config."""
        ours, saved = self.opt.state_dict()["param_groups"], state["param_groups"]
        same_sizes = [len(group["params"]) for group in ours] == [len(group["params"]) for group in saved]
        names = {self._name, state.get("opt", self._name)}
        if not same_sizes or (len(names) > 1 and any(map(names_a_class, names))):
            raise UserError("the saved optimiser is of another kind or network. Start without --resume.")
        groups = [self._resumed_group(group, saved_group) for group, saved_group in zip(ours, saved, strict=True)]
        self.opt.load_state_dict({"state": state["state"], "param_groups": groups})
        self.steps, self.scores = state.get("steps", self.steps), list(state.get("scores", self.scores))
        self.set_epoch(state.get("epoch", self.epoch))

    def _resumed_group(self, ours: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        """Some optimisers keep counters in their groups. So a class gets back all that the config does not set."""
        if self._name in OPTIMISERS:
            return ours | {"params": saved["params"]}
        arguments = {"lr", "weight_decay", *(self._settings.opt_args or {})}
        return ours | {key: value for key, value in saved.items() if key not in arguments}


class WeightAverage:
    """An exponential moving average of a model's state, which forgets its random start quickly."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self._live: dict[str, Tensor] = model.state_dict()
        self.state = {name: tensor.clone() for name, tensor in self._live.items()}
        floats = {name: tensor for name, tensor in self._live.items() if tensor.is_floating_point()}
        self._floats = [name for name, tensor in floats.items() if not tensor.isinf().any()]

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(self.decay, (1 + step) / (10 + step))
        averaged = [self.state[name] for name in self._floats]
        get_ema_multi_avg_fn(decay)(averaged, [self._live[name] for name in self._floats], None)
        for name in self._live.keys() - self._floats:  # counters, such as batch norm's, and masks of -inf
            self.state[name].copy_(self._live[name])

    def load(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(state[name])
