"""The optimiser, its parameter groups and its schedule, from the `opt` section of a config.

The learning rate is a function of the run's progress, so a resumed run cannot forget it.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler, swa_utils
from torch.optim.swa_utils import get_ema_multi_avg_fn

from utils.classes import class_in, resolve_class, split_reference
from utils.errors import UserError, nearest
from utils.muon import Muon, is_hidden_matrix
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


def moves_per_step(scheduler: object) -> bool:
    """Return what `per_step="auto"` stands for. A class counts its arguments in moves, and most of them mean epochs."""
    return not names_a_class(scheduler) or str(scheduler).endswith((":OneCycleLR", ":CyclicLR"))


class GroupSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One entry of `param_groups`. Its rate follows the schedule, in a fixed ratio to the other parameters'."""

    pattern: str
    lr_scale: NotNegative | None = None  # that ratio
    init_lr: NotNegative | None = None  # or the group's rate where the others have `opt.init_lr`
    weight_decay: NotNegative | None = None


@dataclass(frozen=True)
class OptSettings(Settings):
    """The keys of a config's `opt` section. Schedules are counted in epochs, and each reads only its own keys."""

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
    per_step: bool = False  # move along the schedule at every step, not once an epoch. A config may say "auto"
    T_max: NotNegative | None = None  # the run's number of epochs, if None
    T_warmup: NotNegative | None = 1
    eta_min: NotNegative | None = 0.0
    step_size: NotNegative | None = 10
    gamma: NotNegative | None = 0.1
    milestones: tuple[NotNegative, ...] | None = ()
    values: tuple[NotNegative, ...] | None = ()

    @classmethod
    def read(cls, cfg: Mapping[str, Any], section: str = "") -> "OptSettings":
        """Check the section. A class's arguments may be any objects, such as functions, and are kept as they are."""
        arguments = {key: cfg[key] for key in ("opt_args", "scheduler_args") if key in cfg}
        if cfg.get("per_step") == "auto":
            cfg = {**cfg, "per_step": moves_per_step(cfg.get("scheduler"))}
        return replace(super().read(cfg, section), **arguments)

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
        for key in self.schedule_keys():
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

    def schedule_keys(self) -> tuple[str, ...]:
        """Return the keys that this schedule reads."""
        if names_a_class(self.scheduler):
            return "init_lr", "per_step"
        return SCHEDULE_KEYS[self.scheduler or "none"]

    def idle_keys(self) -> dict[str, str]:
        idle = {} if self.opt == "sgd" else {"momentum": f"opt.opt is {self.opt!r}"}
        if self.opt == "muon":
            idle["decay_matrices_only"] = "muon always decays its matrices alone"
        others = [key for keys in SCHEDULE_KEYS.values() for key in keys if key not in self.schedule_keys()]
        return idle | dict.fromkeys(others, f"opt.scheduler is {self.scheduler!r}")


class RunPlan(NamedTuple):
    """What a schedule may need to know of the whole run. None is unknown."""

    epochs: int | None = None
    steps: int | None = None
    higher_is_better: bool = False  # of the validation's score


class Optimizer:
    """A PyTorch optimiser with its schedule and clipping. `world_size` scales its rates, as `lr_scale_func` says.

    `plan` and `find_class` matter only where the config names a "module:Class". `find_class` is given its key.
    """

    def __init__(
        self,
        model: nn.Module,
        opt_cfg: dict[str, Any],
        world_size: int = 1,
        plan: RunPlan | None = None,
        find_class: Callable[[str], type] | None = None,
    ) -> None:
        plan, settings = plan or RunPlan(), OptSettings.read(opt_cfg)
        find_class = find_class or (lambda key: find_opt_class(key, opt_cfg[key]))
        self.settings = settings = replace(settings, T_max=settings.T_max or plan.epochs)
        if settings.T_max is None and "T_max" in settings.schedule_keys():
            raise UserError(f"opt.T_max is None, and the {settings.scheduler} schedule needs it.")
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

        self._schedule = None
        if names_a_class(settings.scheduler):
            self._schedule = _ClassSchedule(find_class("scheduler"), settings, self.opt, plan)
        self.set_epoch(0)

    def _build(self, build: type, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        settings = self.settings
        options: dict[str, Any] = {"lr": settings.init_lr or 1.0}  # the schedule sets the rate before any step
        if settings.weight_decay or "weight_decay" in inspect.signature(build).parameters:
            options["weight_decay"] = settings.weight_decay or 0.0
        if self._name in OPTIMISERS:
            options["fused"] = True
        if self._name == "sgd":
            options["momentum"] = settings.momentum
        return _build_from_keys("opt", settings, build, groups, options)

    def set_epoch(self, epoch: int, fraction: float = 0.0) -> None:
        """Set the learning rates for a point of the schedule. The fraction of the epoch counts only with `per_step`."""
        self.epoch, settings = epoch, self.settings
        if self._schedule:
            rates = self._schedule.rates_after(epoch, self.steps, self.scores)
        else:
            rate = SCHEDULES[settings.scheduler or "none"](settings, epoch + fraction if settings.per_step else epoch)
            rates = [rate] * len(self._scales)
        for group, rate, scale in zip(self.opt.param_groups, rates, self._scales, strict=True):
            group["lr"] = float(rate * scale)

    def step_scheduler(self) -> None:
        self.set_epoch(self.epoch + 1)

    def current_lr(self) -> float:
        """Return the learning rate of the parameters that no pattern in `param_groups` fits."""
        return self.opt.param_groups[0]["lr"]

    def zero_grad(self) -> None:
        self.opt.zero_grad()

    def step(self) -> float:
        """Clip and apply the gradients, unless one is not finite. Returns the learning rate."""
        if self._schedule:
            self.set_epoch(self.epoch)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        self.grad_norm = nn.utils.get_total_norm(gradients)
        if self.settings.grad_clip:
            nn.utils.clip_grads_with_norm_(self._parameters, self.settings.grad_clip, self.grad_norm)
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
        """Load our state, or a bare PyTorch optimiser's. The settings stay those of the config."""
        ours, saved = self.opt.state_dict()["param_groups"], state["param_groups"]
        same_sizes = [len(group["params"]) for group in ours] == [len(group["params"]) for group in saved]
        names = {self._name, state.get("opt", self._name)}
        if not same_sizes or (len(names) > 1 and any(map(names_a_class, names))):
            raise UserError("the saved optimiser is of another kind or network. Start without --resume.")
        groups = [self._resumed_group(group, saved_group) for group, saved_group in zip(ours, saved, strict=True)]
        self.opt.load_state_dict({"state": state["state"], "param_groups": groups})
        self.steps, self.scores = state.get("steps", self.steps), list(state.get("scores", self.scores))
        if self._schedule:
            self._schedule.restart()
        self.set_epoch(state.get("epoch", self.epoch))

    def _resumed_group(self, ours: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        """Merge a saved group into ours. A class may keep counters there, so it gets back all unset keys."""
        if self._name in OPTIMISERS:
            return ours | {"params": saved["params"]}
        arguments = {"lr", "weight_decay", *(self.settings.opt_args or {})}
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


# --- Schedules ---


def _cosine(opt: Any, epoch: float, start: float = 0.0) -> float:
    done = min(1.0, (epoch - start) / max(opt.T_max - start, 1e-9))
    return opt.eta_min + (opt.init_lr - opt.eta_min) * (1 + math.cos(math.pi * done)) / 2


def _cosine_warmup(opt: Any, epoch: float) -> float:
    if epoch >= opt.T_warmup:
        return _cosine(opt, epoch, opt.T_warmup)
    lead = 0.01 * opt.T_warmup if opt.per_step else 1  # so that the first steps have a rate above zero
    return opt.init_lr * (epoch + lead) / (opt.T_warmup + lead)


def _ramp_cosine(opt: Any, epoch: float) -> float:
    """Like `cosine_warmup`, but the warm-up's last epoch already has the full rate."""
    if epoch >= opt.T_warmup:
        return _cosine(opt, epoch, opt.T_warmup)
    return opt.init_lr * min(1.0, (epoch + 1) / opt.T_warmup)


SCHEDULES: dict[str, Callable[[Any, float], float]] = {  # from the OptSettings and the epoch to the learning rate
    "none": lambda opt, epoch: opt.init_lr,
    "cosine": _cosine,
    "cosine_warmup": _cosine_warmup,
    "ramp_cosine": _ramp_cosine,
    "step": lambda opt, epoch: opt.init_lr * opt.gamma ** (epoch // opt.step_size),
    "polyline": lambda opt, epoch: np.interp(epoch, opt.milestones, opt.values),
}
SCHEDULE_KEYS = {  # those that each schedule reads
    "none": ("init_lr",),
    "cosine": ("init_lr", "T_max", "eta_min", "per_step"),
    "cosine_warmup": ("init_lr", "T_max", "eta_min", "T_warmup", "per_step"),
    "ramp_cosine": ("init_lr", "T_max", "eta_min", "T_warmup", "per_step"),
    "step": ("init_lr", "step_size", "gamma", "per_step"),
    "polyline": ("milestones", "values", "per_step"),
}


class _ClassSchedule:
    """A PyTorch scheduler, stepped up to the run's progress.

    Its state may hold anything, so none of it is saved: after a resume it is built again, and stepped from the start.
    It sees each group at `init_lr`, and the `Optimizer` scales the rates that it gives.
    """

    def __init__(self, build: type, settings: OptSettings, optimiser: torch.optim.Optimizer, plan: RunPlan) -> None:
        self._reads_scores = issubclass(build, lr_scheduler.ReduceLROnPlateau)
        self._per_step = settings.per_step or issubclass(build, (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR))
        if self._reads_scores and self._per_step:
            raise UserError(f"opt.per_step is True, but {build.__name__} moves once a validation. Set it to False.")

        length = plan.steps if self._per_step else plan.epochs
        of_run: dict[str, Any] = {"T_max": length, "max_lr": settings.init_lr}
        if not {"total_steps", "epochs", "steps_per_epoch"} & set(settings.scheduler_args or ()):
            of_run["total_steps"] = length
        if self._reads_scores:
            of_run["mode"] = "max" if plan.higher_is_better else "min"
        accepted = inspect.signature(build).parameters
        of_run = {name: value for name, value in of_run.items() if name in accepted and value is not None}
        self._optimiser, self._init_lr = optimiser, settings.init_lr
        self._build = partial(_build_from_keys, "scheduler", settings, build, optimiser, of_run)
        self.restart()
        if isinstance(self._scheduler, lr_scheduler.OneCycleLR) and self._scheduler.total_steps < (plan.steps or 0):
            raise UserError(
                f"opt.scheduler_args is {settings.scheduler_args}: a cycle of {self._scheduler.total_steps} steps, "
                f"and the run has {plan.steps}. Leave its length out, and it will be the run's."
            )

    def restart(self) -> None:
        for group in self._optimiser.param_groups:
            group.update(lr=self._init_lr)
            group.pop("initial_lr", None)
        self._scheduler, self._moves = self._build(), 0
        self._rates = [group["lr"] for group in self._optimiser.param_groups]

    def rates_after(self, epochs: int, steps: int, scores: Sequence[float]) -> list[float]:
        """Return each group's learning rate, before it is scaled."""
        wanted = len(scores) if self._reads_scores else steps if self._per_step else epochs
        if wanted < self._moves:
            self.restart()
        for move in range(self._moves, wanted):
            for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
                group["lr"] = rate
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of")  # after a resume, the optimiser has yet to step
                self._scheduler.step(*([scores[move]] if self._reads_scores else []))
            self._rates = [group["lr"] for group in self._optimiser.param_groups]
        self._moves = wanted
        return self._rates


# --- Parameter groups ---


class ParameterGroup(NamedTuple):
    parameters: list[nn.Parameter]
    lr_scale: float = 1.0
    weight_decay: float | None = None  # None means `opt.weight_decay`

    def for_pytorch(self) -> dict[str, Any]:
        own_decay = {} if self.weight_decay is None else {"weight_decay": self.weight_decay}
        return {"params": self.parameters} | own_decay


def group_parameters(model: nn.Module, settings: OptSettings) -> list[ParameterGroup]:
    """Sort the trainable parameters into groups: first those that no pattern fits, then one a pattern.

    Where only matrices decay, each of these is cut in two: its matrices, and the rest.
    """
    unclaimed = dict.fromkeys(model.parameters())
    patterned = []
    for entry in settings.param_groups or ():
        fitting = matching_parameters(model, entry.pattern, "a pattern of opt.param_groups")
        claimed = [parameter for parameter in fitting if parameter in unclaimed]
        if not claimed:
            raise UserError(f"in opt.param_groups, earlier patterns leave {entry.pattern!r} nothing. Put it first.")
        for parameter in claimed:
            del unclaimed[parameter]
        patterned.append(ParameterGroup(_trainable(claimed), settings.lr_scale_of(entry), entry.weight_decay))
    groups = [ParameterGroup(_trainable(list(unclaimed))), *patterned]

    if settings.opt == "muon":
        return [half for group in groups for half in _halves(group, is_hidden_matrix)]
    if settings.decay_matrices_only:
        matrices = _weight_matrices(model)
        return [half for group in groups for half in _halves(group, matrices.__contains__)]
    return groups


def _trainable(parameters: list[nn.Parameter]) -> list[nn.Parameter]:
    return [parameter for parameter in parameters if parameter.requires_grad]


def _halves(group: ParameterGroup, is_matrix: Callable[[nn.Parameter], bool]) -> tuple[ParameterGroup, ParameterGroup]:
    """Split a group into its matrices and the rest, which decays only if the group has a decay of its own."""
    matrices = [parameter for parameter in group.parameters if is_matrix(parameter)]
    rest = [parameter for parameter in group.parameters if not is_matrix(parameter)]
    return group._replace(parameters=matrices), ParameterGroup(rest, group.lr_scale, group.weight_decay or 0.0)


def _weight_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Return the weight matrices of linear, convolutional, recurrent and attention layers."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    weights = {parameter for name, parameter in model.named_parameters() if "weight" in name.rpartition(".")[2]}
    return {parameter for parameter in weights - tables if parameter.ndim >= 2}


def matches(name: str, pattern: str) -> bool:
    """Whether a pattern fits a tensor's name, or a part that holds it. `*` stands for any text, dots included."""
    return any(fnmatchcase(owner, pattern) for owner in _with_owners(name))


def matching_parameters(model: nn.Module, pattern: str, given_by: str) -> list[nn.Parameter]:
    """Return the parameters that a pattern fits, by any of their names. Fitting none is an error."""
    named = dict(model.named_parameters(remove_duplicate=False))
    found = [parameter for name, parameter in named.items() if matches(name, pattern)]
    if not found:
        advice = _advice(pattern, named)
        raise UserError(f"{given_by} is {pattern!r}, which fits no parameter of {type(model).__name__}. {advice}")
    return list(dict.fromkeys(found))


def _with_owners(name: str) -> Iterator[str]:
    """Yield `a`, `a.b` and `a.b.c` for the name `a.b.c`."""
    parts = name.split(".")
    return (".".join(parts[:count]) for count in range(1, len(parts) + 1))


def _advice(pattern: str, names: Iterable[str]) -> str:
    stem = pattern.strip("*.")
    as_deep = {owner for name in names for owner in _with_owners(name) if owner.count(".") <= stem.count(".")}
    return nearest(stem, as_deep)


# --- Optimisers and schedulers that a config names as "module:Class" ---


OPT_CLASS_KEYS = ("opt", "scheduler")
_BASES: dict[str, Any] = {"opt": torch.optim.Optimizer, "scheduler": lr_scheduler.LRScheduler}
_PYTORCH_MODULES = {module.__name__: module for module in (torch.optim, lr_scheduler, swa_utils)}


def is_pytorchs(reference: object) -> bool:
    """Whether the name is of one of PyTorch's own classes. It imports nothing, so a stored config may give it."""
    return str(reference).partition(":")[0] in _PYTORCH_MODULES


def find_opt_class(key: str, reference: object, resolve: Callable[[object], type] = resolve_class) -> type:
    """Find and check the class that the `key` "opt" or "scheduler" names. `resolve` finds all but PyTorch's."""
    base = _BASES[key]
    try:
        module_name, name = split_reference(reference)
        of_pytorch = _PYTORCH_MODULES.get(module_name)
        found = class_in(of_pytorch, name, module_name) if of_pytorch else resolve(reference)
        if not issubclass(found, base):
            raise UserError(f"it does not derive from {base.__module__}.{base.__name__}.")
        if key == "opt" and _needs_closure(found):
            raise UserError("its step needs a closure that computes the loss again, and training gives none.")
    except UserError as error:
        raise type(error)(f"opt.{key} is {reference!r}: {error}") from error
    return found


def _build_from_keys(key: str, settings: OptSettings, build: type, first: Any, options: dict[str, Any]) -> Any:
    """Call `build(first, **options)`, where the config's `opt_args` or `scheduler_args` have the last word."""
    given = getattr(settings, f"{key}_args") or {}
    try:
        return build(first, **options | given)
    except (TypeError, ValueError, KeyError, IndexError, RuntimeError, AssertionError) as error:
        raise UserError(f"opt.{key}_args is {given}, and {build.__name__} cannot be built: {error}") from error


def _needs_closure(optimiser: Any) -> bool:
    closure = inspect.signature(optimiser.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
