"""The keys of a config's `opt` section."""

import inspect
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from utils.errors import UserError, nearest
from utils.muon import Muon
from utils.schedules import SCHEDULE_KEYS, SCHEDULES
from utils.settings import NotNegative, Probability, Settings, Threshold

OPTIMISERS: dict[str, type[torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "muon": Muon,
}
WORLD_POWERS = {"none": 0.0, "sqrt": 0.5, "linear": 1.0}  # the rate is scaled by this power of the processes' number
_SET_BY_OTHER_KEYS = {"lr": "opt.init_lr", "weight_decay": "opt.weight_decay"}


def names_a_class(name: object) -> bool:
    """Whether it is a "module:Class", and not a short name such as "adam"."""
    return isinstance(name, str) and ":" in name


class GroupSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One entry of `param_groups`. Its rate follows the schedule, in a fixed ratio to that of the other parameters."""

    pattern: str
    lr_scale: NotNegative | None = None  # that ratio
    init_lr: NotNegative | None = None  # or the group's rate where the others have `opt.init_lr`
    weight_decay: NotNegative | None = None


@dataclass(frozen=True)
class OptSettings(Settings):
    """Schedules are counted in epochs. Each reads only its own keys."""

    section = "opt"

    opt: str | None = "adam"  # a name in OPTIMISERS, or a "module:Class"
    opt_args: dict[str, Any] | None = None  # further arguments of its constructor, such as `betas`
    init_lr: NotNegative | None = 1e-3
    weight_decay: NotNegative | None = 0.0
    decay_matrices_only: bool = False  # spare the biases, norms, tables and learnt tokens
    param_groups: tuple[GroupSettings, ...] | None = ()  # a parameter belongs to the first whose pattern fits it
    momentum: Probability | None = 0.9  # of sgd
    grad_clip: Threshold | None = None  # the largest norm of the gradient
    ema_decay: Probability | None = None  # keep a moving average of the weights
    lr_scale_func: str | None = "none"
    scheduler: str | None = "none"  # a name in SCHEDULES, or a "module:Class"
    scheduler_args: dict[str, Any] | None = None  # the arguments of that class
    per_step: bool = False  # move along the schedule at every step, not once an epoch
    T_max: NotNegative | None = None  # the run's number of epochs, if None
    T_warmup: NotNegative | None = 1
    eta_min: NotNegative | None = 0.0
    step_size: NotNegative | None = 10
    gamma: NotNegative | None = 0.1
    milestones: tuple[NotNegative, ...] | None = ()
    values: tuple[NotNegative, ...] | None = ()

    def __post_init__(self) -> None:
        self._check_names()
        self._check_optimiser()
        self._check_schedule()
        for group in self.param_groups or ():
            self._check_group(group)

    def _check_names(self) -> None:
        for key, table in (("opt", OPTIMISERS), ("scheduler", SCHEDULES)):
            name = getattr(self, key)
            if name and name not in table and not names_a_class(name):
                raise UserError(f"opt.{key} is {name!r}. {nearest(name, table)} A 'module:Class' will do too.")
        if self.lr_scale_func and self.lr_scale_func not in WORLD_POWERS:
            raise UserError(f"opt.lr_scale_func is {self.lr_scale_func!r}. {nearest(self.lr_scale_func, WORLD_POWERS)}")

    def _check_optimiser(self) -> None:
        if self.opt == "sgd" and self.momentum is None:
            raise UserError("opt.momentum is None. For sgd without momentum, give 0.")
        for argument, key in _SET_BY_OTHER_KEYS.items():
            if argument in (self.opt_args or {}):
                raise UserError(f"opt.opt_args is {self.opt_args}. Give {argument} as {key}.")
        if self.opt_args and not names_a_class(self.opt):
            accepted = list(inspect.signature(OPTIMISERS[self.opt or "adam"]).parameters)[1:]
            if unknown := [argument for argument in self.opt_args if argument not in accepted]:
                advice = nearest(unknown[0], accepted)
                raise UserError(f"opt.opt_args is {self.opt_args}, and {self.opt} takes no {unknown[0]!r}. {advice}")

    def _check_schedule(self) -> None:
        if self.scheduler_args and not names_a_class(self.scheduler):
            raise UserError(
                f"opt.scheduler_args is {self.scheduler_args}, but those are for a 'module:Class', and opt.scheduler "
                f"is {self.scheduler!r}."
            )
        for key in self._schedule_keys():
            if getattr(self, key) is None and key != "T_max":
                raise UserError(f"opt.{key} is None, and the {self.scheduler} schedule needs it.")
        if self.scheduler == "step" and not self.step_size:
            raise UserError(f"opt.step_size is {self.step_size}. Give a number of epochs above 0.")
        if self.scheduler == "polyline":
            self._check_polyline()

    def _check_polyline(self) -> None:
        milestones, values = list(self.milestones or ()), list(self.values or ())
        if not milestones or len(milestones) != len(values):
            raise UserError(f"opt.milestones is {milestones}, and opt.values is {values}. Give one rate a milestone.")
        if milestones != sorted(milestones):
            raise UserError(f"opt.milestones is {milestones}. Give them in rising order.")

    def _check_group(self, group: GroupSettings) -> None:
        if group.init_lr is None:
            return
        fault = f"opt.param_groups gives {group.pattern!r} an init_lr"
        if group.lr_scale is not None:
            raise UserError(f"{fault} and an lr_scale. Give one of them.")
        if self.scheduler == "polyline" or not self.init_lr:
            raise UserError(f"{fault}, but the schedule does not start from opt.init_lr. Give the group an lr_scale.")

    def lr_scale_of(self, group: GroupSettings) -> float:
        if group.init_lr is not None and self.init_lr:
            return group.init_lr / self.init_lr
        return 1.0 if group.lr_scale is None else group.lr_scale

    def _schedule_keys(self) -> tuple[str, ...]:
        """Those that this schedule reads. They are unknown for a function that a program has added to SCHEDULES."""
        if names_a_class(self.scheduler):
            return "init_lr", "per_step"
        return SCHEDULE_KEYS.get(self.scheduler or "none", ())

    def idle_keys(self) -> dict[str, str]:
        idle = {} if self.opt == "sgd" else {"momentum": f"opt.opt is {self.opt!r}"}
        if self.opt == "muon":
            idle["decay_matrices_only"] = "muon always decays its matrices alone"
        if keys_read := self._schedule_keys():
            others = [key for keys in SCHEDULE_KEYS.values() for key in keys if key not in keys_read]
            idle |= dict.fromkeys(others, f"opt.scheduler is {self.scheduler!r}")
        return idle
