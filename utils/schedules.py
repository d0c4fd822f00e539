"""The schedules that have short names. Each gives the learning rate from the `opt` section and the epoch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Config = dict[str, Any]


def _cosine(cfg: Config, epoch: float, start: float = 0.0) -> float:
    done = min(1.0, (epoch - start) / max(cfg["T_max"] - start, 1e-9))
    floor = cfg.get("eta_min", 0.0)
    return floor + (cfg["init_lr"] - floor) * (1 + math.cos(math.pi * done)) / 2


def _cosine_warmup(cfg: Config, epoch: float) -> float:
    warmup = cfg["T_warmup"]
    if epoch >= warmup:
        return _cosine(cfg, epoch, warmup)
    lead = 0.01 * warmup if cfg.get("per_step") else 1  # the first stretch must not be spent at a rate of zero
    return cfg["init_lr"] * (epoch + lead) / (warmup + lead)


def _ramp_cosine(cfg: Config, epoch: float) -> float:
    """Like `cosine_warmup`, but the warm-up's last epoch already has the full rate."""
    warmup = cfg["T_warmup"]
    return _cosine(cfg, epoch, warmup) if epoch >= warmup else cfg["init_lr"] * min(1.0, (epoch + 1) / warmup)


SCHEDULES: dict[str, Callable[[Config, float], float]] = {
    "none": lambda cfg, epoch: cfg["init_lr"],
    "cosine": _cosine,
    "cosine_warmup": _cosine_warmup,
    "ramp_cosine": _ramp_cosine,
    "step": lambda cfg, epoch: cfg["init_lr"] * cfg["gamma"] ** (epoch // cfg["step_size"]),
    "polyline": lambda cfg, epoch: np.interp(epoch, cfg["milestones"], cfg["values"]),
}
SCHEDULE_KEYS = {  # those that each schedule reads
    "none": ("init_lr",),
    "cosine": ("init_lr", "T_max", "eta_min", "per_step"),
    "cosine_warmup": ("init_lr", "T_max", "eta_min", "T_warmup", "per_step"),
    "ramp_cosine": ("init_lr", "T_max", "eta_min", "T_warmup", "per_step"),
    "step": ("init_lr", "step_size", "gamma", "per_step"),
    "polyline": ("milestones", "values", "per_step"),
}
