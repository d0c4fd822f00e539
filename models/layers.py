"""Small layers that several networks use, and ways to index their rows."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from data.road_map import ABSENT
from utils.devices import counts_as_a_gpu, prefers_few_calls

Result = TypeVar("Result")
TABLE_DEVIATION = 0.02  # of a learnt token or table, at the start


class LayerNorm(nn.LayerNorm):
    """A layer norm that gives half precision for half precision on CUDA too, as on a CPU.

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
    """Stack Linear, LayerNorm and ReLU between each two widths; then, with `head`, a plain Linear."""
    layers: list[nn.Module] = []
    for narrow, wide in itertools.pairwise(widths):
        layers += [nn.Linear(narrow, wide), LayerNorm(wide), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, *([nn.Linear(widths[-1], head)] if head else []))


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return _OnRows(nn.Linear(inputs, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, outputs))


def learnt_rows(*shape: int) -> nn.Parameter:
    return nn.Parameter(TABLE_DEVIATION * torch.randn(shape))


def initialise(network: nn.Module) -> None:
    """Start every Linear Xavier-uniform with no bias, and every table small."""
    for module in network.modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=TABLE_DEVIATION)


def in_float32(part: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Run a part that reads or gives positions in float32, since half precision cannot hold them."""
    with torch.autocast(x.device.type, enabled=False):
        return part(x.float())


def run_part(recompute: bool, part: Callable[..., Result], *inputs: Any) -> Result:
    """Call a part. With `recompute`, it keeps only its inputs, and runs again in the backward pass.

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


# --- Dropout that is quick on a CPU, where PyTorch's own draws a whole random number for every value ---


_DROP_LEVELS = 2**16  # of an int16. The chance of a drop is rounded to one of them
_DRAWS_PER_INT64 = 4


def drop(x: Tensor, chance: float) -> Tensor:
    """Apply dropout."""
    dropped_levels = round(chance * _DROP_LEVELS)
    if counts_as_a_gpu(x) or torch.compiler.is_compiling() or dropped_levels in (0, _DROP_LEVELS):
        return F.dropout(x, chance)
    bits = torch.empty(x.numel() // _DRAWS_PER_INT64 + 1, dtype=torch.int64).random_(-(2**63), None)
    draw = bits.view(torch.int16)[: x.numel()].view_as(x)
    scale = _DROP_LEVELS / (_DROP_LEVELS - dropped_levels)
    return x * (draw >= dropped_levels - _DROP_LEVELS // 2).view(torch.uint8).to(x.dtype).mul_(scale)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return drop(input, self.p) if self.training else input


# --- A Linear from a few channels and the LayerNorm after it, without the wide rows between them ---
# With v = (x, 1), the Linear's output less its mean is C v for some matrix C. Its variance is v · (Cᵀ C v) / width,
# which takes a few numbers. So the norm's output is one matrix times the factors (v / deviation, 1).


class ThinNorms:
    """Computes some pairs of a Linear and a LayerNorm of the same sizes, from their present weights, in float32."""

    def __init__(self, linears: Sequence[Any], norms: Sequence[Any]) -> None:
        affine = torch.stack([torch.column_stack([linear.weight, linear.bias]) for linear in linears])
        centred = affine - affine.mean(1, keepdim=True)  # [pairs, width, channels + 1]
        scale = torch.stack([norm.weight for norm in norms])[..., None]
        shift = torch.stack([norm.bias for norm in norms])[..., None]
        self.matrix = torch.cat([scale * centred, shift], 2)  # [pairs, width, channels + 2]
        self._eps = norms[0].eps
        with torch.autocast(centred.device.type, enabled=False):
            self._covariance = torch.bmm(centred.mT, centred) / centred.shape[1]

    def factors(self, x: Tensor) -> Tensor:
        """Return what `matrix` multiplies: [pairs, rows, channels] -> [pairs, rows, channels + 2]."""
        ones = x.new_ones(len(x), 1, x.shape[1])
        v = torch.cat([x.mT, ones], 1)  # with the rows last, each operation below is a few long loops
        with torch.autocast(x.device.type, enabled=False):
            variance = (torch.bmm(self._covariance, v) * v).sum(1, keepdim=True)
        return torch.cat([v * (variance.clamp_min(0) + self._eps).rsqrt(), ones], 1).mT


# --- Between packed rows, which have no padding, and padded tables of their numbers ---


def rows_of(values: Tensor, rows: Tensor) -> Tensor:
    """Return `values[rows]`, but quicker, and on a CPU with its gradient summed in a fixed order.

    No row may be ABSENT.
    """
    if rows.ndim == 1:
        return values.index_select(0, rows)
    return values.index_select(0, rows.flatten()).view(*rows.shape, *values.shape[1:])


def rows_or_zeros(values: Tensor, rows: Tensor) -> Tensor:
    """Like `rows_of`, with zeros for ABSENT."""
    with_zeros = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
    return rows_of(with_zeros, rows.masked_fill(rows == ABSENT, len(values)))


def rows_where(mask: Tensor) -> Tensor:
    """Number the True entries in order, as `nonzero` lists them. The others are ABSENT."""
    return torch.where(mask, mask.flatten().cumsum(0).view_as(mask) - 1, ABSENT)


def rows_by_group(group: Tensor, groups: int) -> Tensor:
    """List each group's rows in order, and then ABSENT: [rows] -> [groups, most rows], at least one column."""
    count = torch.bincount(group, minlength=groups)
    is_filled = torch.arange(max(1, int(count.max())), device=group.device) < count[:, None]
    return torch.full_like(is_filled, ABSENT, dtype=torch.int64).masked_scatter(is_filled, group.argsort(stable=True))


# --- Two functions, written so that a CPU works them out several times quicker than in PyTorch's own way ---


LOG2_E = math.log2(math.e)
LEAST_LOGIT = -30.0
_LEAST_BITS = LEAST_LOGIT * LOG2_E


def soft_weight(bits: Tensor) -> Tensor:
    """Compute `exp`, in place, of logits up to 0 that were multiplied by LOG2_E. A clamp avoids slow denormals."""
    return bits.clamp_min_(_LEAST_BITS).exp2_()


def asinh(x: Tensor) -> Tensor:
    """Compute `asinh` by its formula. That has no slope at zero, so where a gradient is needed, use PyTorch's."""
    if x.requires_grad or prefers_few_calls(x):
        return x.asinh()
    return x.sign() * (x.abs() + (x * x + 1).sqrt()).log()
