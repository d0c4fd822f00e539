"""Masks of valid steps, as arrays or as tensors. Preprocessing uses this, so it does not load PyTorch."""

from typing import Any

import numpy as np


def last_seen(valid: Any) -> Any:
    """The index of the last True along the last axis, or 0 without one: [..., steps] -> [...]."""
    if isinstance(valid, np.ndarray):
        return (valid * np.arange(valid.shape[-1])).max(-1)
    import torch

    return (valid * torch.arange(valid.shape[-1], device=valid.device)).amax(-1)
