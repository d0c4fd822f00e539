"""Batch norm over all ranks. PyTorch's own refuses CPU tensors, so the CPU has a small one here."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _SumOverRanks.apply(gradient, ctx.group), None


class CpuSyncBatchNorm(_BatchNorm):
    """Not an `nn.SyncBatchNorm`, which DDP would refuse on the CPU."""

    process_group: Any

    def _check_input_dim(self, x: Tensor) -> None:
        if x.ndim < 2:
            raise ValueError(f"batch norm needs at least 2 dimensions, not {x.ndim}")

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not dist.is_initialized():
            return super().forward(x)
        values = x.movedim(1, -1).double()  # in float64, the variance survives the subtraction below
        flat = values.flatten(0, -2)
        local = torch.stack([flat.sum(0), flat.square().sum(0), flat.new_full(flat.shape[1:], len(flat))])
        total, squares, count = _SumOverRanks.apply(local, self.process_group)
        mean = total / count.clamp_min(1)
        variance = (squares / count.clamp_min(1) - mean.square()).clamp_min(0)
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            with torch.no_grad():
                self.num_batches_tracked += 1
                weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
                self.running_mean.lerp_(mean.float(), weight)
                self.running_var.lerp_((variance * count / (count - 1).clamp_min(1)).float(), weight)
        values = (values - mean) * (variance + self.eps).rsqrt()
        if self.affine:
            values = values * self.weight + self.bias
        return values.to(x.dtype).movedim(-1, 1)


def synchronise_batch_norm(model: nn.Module, device: torch.device) -> nn.Module:
    if not any(isinstance(module, _BatchNorm) for module in model.modules()):
        return model
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    if device.type == "cpu":
        group = dist.new_group()  # its own, so that its exchanges cannot interleave with DDP's
        for module in model.modules():
            if isinstance(module, nn.SyncBatchNorm):
                module.process_group, module.__class__ = group, CpuSyncBatchNorm  # type: ignore[assignment]
    return model
