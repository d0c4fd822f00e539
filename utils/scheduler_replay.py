"""A PyTorch scheduler as a function of progress.

A scheduler has state, which may hold anything. None of it is saved: after a resume, the scheduler is built again and
stepped up to the present. It steps a stand-in for the optimiser, whose rates are then scaled for each group.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from utils.errors import UserError
from utils.opt_classes import build_from_keys
from utils.opt_settings import OptSettings

_ALWAYS_PER_STEP = (OneCycleLR, CyclicLR)  # PyTorch defines their cycles in steps
_ONE_CYCLE_LENGTH = {"total_steps", "epochs", "steps_per_epoch"}


class RunPlan(NamedTuple):
    """What a scheduler may need to know of the whole run. None is unknown."""

    epochs: int | None = None
    steps: int | None = None
    higher_is_better: bool = False  # of the validation's score


class _StandIn(torch.optim.Optimizer):
    """It has an optimiser's settings, and no parameters."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """A scheduler warns unless this has been called."""


class SchedulerReplay:
    def __init__(self, build: type, opt_cfg: dict[str, Any], optimiser: torch.optim.Optimizer, plan: RunPlan) -> None:
        settings = OptSettings.read(opt_cfg)
        self._build, self._cfg, self._defaults = build, opt_cfg, optimiser.defaults
        at_the_start: dict[str, Any] = {"params": [], "lr": settings.init_lr}
        self._first_groups = [group | at_the_start for group in optimiser.param_groups]
        self._moves = 0  # how often the scheduler has been stepped
        self._reads_scores = issubclass(build, ReduceLROnPlateau)
        self._per_step = settings.per_step or issubclass(build, _ALWAYS_PER_STEP)
        if self._reads_scores and self._per_step:
            raise UserError(f"opt.per_step is True, but {build.__name__} moves once a validation. Set it to False.")
        self._known_arguments = self._arguments_from(settings, plan)
        self._start()
        if isinstance(self._scheduler, OneCycleLR) and self._scheduler.total_steps < (plan.steps or 0):
            raise UserError(
                f"opt.scheduler_args is {settings.scheduler_args}: a cycle of {self._scheduler.total_steps} steps, "
                f"and the run has {plan.steps}. Leave its length out, and it will be the run's."
            )

    def values_after(self, epochs: int, steps: int, scores: Sequence[float]) -> list[dict[str, Any]]:
        """For each of the optimiser's groups, its `lr`, and whatever else the scheduler has set, such as `betas`."""
        wanted = len(scores) if self._reads_scores else steps if self._per_step else epochs
        if wanted < self._moves:
            self._start()
        for move in range(self._moves, wanted):
            self._stand_in.step()
            self._scheduler.step(*([scores[move]] if self._reads_scores else []))
        self._moves = wanted

        values = []
        for first, now in zip(self._first_groups, self._stand_in.param_groups, strict=True):
            assigned = [key for key in first if key != "params" and now[key] is not first[key]]
            values.append({key: now[key] for key in ("lr", *assigned)})
        return values

    def _start(self) -> None:
        self._stand_in = _StandIn([dict(group) for group in self._first_groups], dict(self._defaults))
        self._scheduler = build_from_keys("scheduler", self._cfg, self._build, self._stand_in, self._known_arguments)
        self._moves = 0

    def _arguments_from(self, settings: OptSettings, plan: RunPlan) -> dict[str, Any]:
        """The arguments that the run itself settles, so that `scheduler_args` may leave them out."""
        length = plan.steps if self._per_step else plan.epochs
        known: dict[str, Any] = {"T_max": length, "max_lr": settings.init_lr}
        if not _ONE_CYCLE_LENGTH & set(settings.scheduler_args or ()):
            known["total_steps"] = length
        if self._reads_scores:
            known["mode"] = "max" if plan.higher_is_better else "min"
        accepted = inspect.signature(self._build).parameters
        return {name: value for name, value in known.items() if name in accepted and value is not None}
