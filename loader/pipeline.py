"""A network as one call: a raw batch in, forecasts in the city frame out."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from data.batch import Batch
from evaluation.from_batch import Rows, target_rows
from utils.devices import without_tf32
from utils.errors import UserError
from utils.memory import naming_scenes
from utils.moved import moved_names
from utils.tensors import to_device

__getattr__ = moved_names(__name__)
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _DTYPES[precision]) if precision in _DTYPES else nullcontext()


def run_network(net: Any, batch: Any, device: torch.device, precision: str, wrapper: Any = None) -> Any:
    """Build the inputs in full precision, and run the network in the one that is asked for.

    `wrapper` stands in for the network's own `forward`, as DDP's must in training.
    """
    with naming_scenes(batch), _quickest_mode(net, device):
        with without_tf32():
            inputs = net.pre_process(batch)
        with autocast(device, precision):
            return (net if wrapper is None else wrapper)(inputs)


def _quickest_mode(net: Any, device: torch.device) -> AbstractContextManager[Any]:
    """Inference mode, for a forecast on a CPU. It has not been tried on a GPU."""
    is_allowed = getattr(net, "allows_inference_mode", False) and not net.training and device.type == "cpu"
    return torch.inference_mode() if is_allowed and not torch.is_grad_enabled() else nullcontext()


def forecast_rows(net: Any, post_out: dict[str, Any], batch: Batch) -> Rows:
    return target_rows(post_out, batch, getattr(net, "joint", None))


class Pipeline(nn.Module):
    def __init__(self, net: Any, device: torch.device | None = None, precision: str = "fp32") -> None:
        """Without a `device`, it works wherever the batch already is."""
        super().__init__()
        self.net, self.device, self.precision = net, device, precision

    def forward(self, batch: Batch) -> Rows:
        """The batch's targets, or those of them that the network offers. The focal agent leads each scene."""
        batch = to_device(batch, self.device) if self.device else batch
        with without_tf32():
            out = run_network(self.net, batch, batch.origin.device, self.precision)
            return forecast_rows(self.net, self.net.post_process(out), batch)


def require_finite(rows: Rows) -> Rows:
    sound = rows["xy"].isfinite().flatten(1).all(1) & rows["prob"].isfinite().all(1)
    if not sound.all():
        scene = rows["scene_id"][int(sound.byte().argmin())]
        raise UserError(f"the forecast for scene {scene} is not finite. Check the checkpoint, or use --precision fp32.")
    return rows
