"""Small layers that several networks use."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

Result = TypeVar("Result")
TABLE_DEVIATION = 0.02  # of a learnt token or table, at the start


class LayerNorm(nn.LayerNorm):
    """Gives half precision for half precision, as on a CPU.

    CUDA's autocast would keep float32 copies of the input and the output for the backward pass, and so need more memory
    than plain float32. The kernel works out its sums in float32 either way.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cuda or input.dtype == self.weight.dtype:
            return super().forward(input)
        weight, bias = self.weight.to(input.dtype), self.bias.to(input.dtype)
        with torch.autocast("cuda", enabled=False):
            return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


def blocks(*widths: int, head: int | None = None) -> nn.Sequential:
    """Linear, LayerNorm and ReLU between each two widths; then, with `head`, a plain Linear."""
    layers: list[nn.Module] = []
    for narrow, wide in itertools.pairwise(widths):
        layers += [nn.Linear(narrow, wide), LayerNorm(wide), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, *([nn.Linear(widths[-1], head)] if head else []))


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return _OnRows(nn.Linear(inputs, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, outputs))


def learnt_rows(*shape: int) -> nn.Parameter:
    return nn.Parameter(TABLE_DEVIATION * torch.randn(shape))


def initialise(network: nn.Module) -> None:
    """Linears start Xavier-uniform with no bias, and tables start small."""
    for module in network.modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=TABLE_DEVIATION)


def in_float32(part: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For a part that reads or gives positions, which half precision cannot hold."""
    with torch.autocast(x.device.type, enabled=False):
        return part(x.float())


def run_part(recompute: bool, part: Callable[..., Result], *inputs: Any) -> Result:
    """With `recompute`, the part keeps only its inputs, and runs again in the backward pass.

    One of the inputs must be a tensor. Its device tells PyTorch whose precision and random state to restore.
    """
    if recompute and torch.is_grad_enabled():
        return checkpoint(part, *inputs, use_reentrant=False)
    return part(*inputs)


class _OnRows(nn.Sequential):
    """Runs its layers on [rows, channels], whatever the leading axes are.

    With more axes a Linear returns a view, and a ReLU in place on a view costs the backward pass two copies.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows = super().forward(input.reshape(-1, input.shape[-1]))
        return rows.view(*input.shape[:-1], rows.shape[-1])
