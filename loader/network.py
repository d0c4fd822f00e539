"""What is done to any network once it is built: counting its parameters, and sharing it among processes."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# DDP's option to copy rank 0's buffers at each step, by the name that it has in this version of PyTorch.
_DDP_OPTIONS = inspect.signature(DistributedDataParallel).parameters
_SYNC_BUFFERS = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_OPTIONS else "broadcast_buffers"


def is_trainable(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def distribute(model: nn.Module, device: torch.device) -> DistributedDataParallel:
    tidy = getattr(model, "uses_every_parameter", False)
    options: dict[str, Any] = {
        "device_ids": [device] if device.type == "cuda" else None,
        "find_unused_parameters": not tidy,
        _SYNC_BUFFERS: not tidy,
    }
    return DistributedDataParallel(model, **options)


def unwrap(model: Any) -> Any:
    return model.module if isinstance(model, DistributedDataParallel) else model


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def parameter_table(model: nn.Module) -> str:
    counts = {name: count_parameters(part) for name, part in model.named_children()}
    counts |= {name: parameter.numel() for name, parameter in model.named_parameters(recurse=False)}
    rows = [*counts.items(), ("total", count_parameters(model))]
    return "\n".join([f"{type(model).__name__} parameters", *(f"  {name:<20}{count:>14,}" for name, count in rows)])
