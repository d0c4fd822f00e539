"""Muon (Jordan et al., 2024): momentum, orthogonalised, for hidden matrices, and AdamW for the rest.

`torch.optim.Muon` takes matrices only, one at a time and in bfloat16, which most CPUs emulate slowly. This one
stacks the matrices of a shape, and can skip a step on the device as the fused optimisers do.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from utils.devices import prefers_few_calls

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_MOMENTUM = 0.95
_SIZE_OF_ADAMW = 0.2  # the root mean square of its typical update
_SMALLEST_SIDE = 32  # thinner matrices are heads and embeddings, which AdamW suits better
_MOST_PADDED = 2**24  # numbers in one stack for all shapes. With more, its arithmetic costs more than its calls save


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of [n, rows, columns], with rows <= columns, near 1."""
    a, b, c = _NEWTON_SCHULZ
    x = matrices.mT.contiguous()  # a CPU finds the Gram matrix of tall ones twice as fast
    x = x / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for _ in range(_ITERATIONS):
        gram = x.mT @ x
        x = torch.baddbmm(x, x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), beta=a)
    return x.mT


def _directions(stacks: list[Tensor]) -> list[Tensor]:
    """Orthogonalise stacks of several shapes. A GPU takes them in one, padded with zeros, which change nothing."""
    counts, rows, columns = zip(*(stack.shape for stack in stacks), strict=True)
    if not prefers_few_calls(stacks[0]) or sum(counts) * max(rows) * max(columns) > _MOST_PADDED:
        return [orthogonalise(stack) for stack in stacks]
    padded = [F.pad(stack, (0, max(columns) - stack.shape[2], 0, max(rows) - stack.shape[1])) for stack in stacks]
    parts = orthogonalise(torch.cat(padded)).split(counts)
    return [part[:, : stack.shape[1], : stack.shape[2]] for part, stack in zip(parts, stacks, strict=True)]


def is_hidden_matrix(parameter: Tensor) -> bool:
    return parameter.ndim == 2 and min(parameter.shape) >= _SMALLEST_SIDE


class Muon(torch.optim.AdamW):
    """The Muon optimiser. Its updates are scaled to the size of AdamW's, so one learning rate serves all parameters.

    `parameters` may also be groups, as for any optimiser. Bare parameters get a weight decay only if they are hidden
    matrices. The `betas` and `eps` are AdamW's.
    """

    def __init__(
        self,
        parameters: Iterable[Any],
        lr: float,
        weight_decay: float,
        fused: bool = True,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
    ) -> None:
        groups = list(parameters)
        if not any(isinstance(group, dict) for group in groups):
            hidden = [parameter for parameter in groups if is_hidden_matrix(parameter)]
            rest = [parameter for parameter in groups if not is_hidden_matrix(parameter)]
            groups = [{"params": hidden}, {"params": rest, "weight_decay": 0.0}]
        super().__init__(groups, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, fused=fused)

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.optim.Optimizer.__setstate__(self, state)  # Adam's own expects a step count beside every momentum

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = [p for p in group["params"] if p.grad is not None and is_hidden_matrix(p)]
            if matrices:
                self._update(matrices, group["lr"], group["weight_decay"])
        super().step()  # sees only the other parameters: `_update` has used up the matrices' gradients

    def _update(self, parameters: list[Any], lr: float, weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[_wide(parameter).shape].append(parameter)
        parameters = [parameter for alike in by_shape.values() for parameter in alike]
        stacks = [torch.stack([_wide(p.grad) for p in alike]).nan_to_num_(0, 0, 0) for alike in by_shape.values()]
        gradients = [gradient for stack in stacks for gradient in stack]  # views, so they change with their stacks
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(gradient)
            parameter.grad = None

        # `go` is 0 in a step that is skipped, and else 1. It stays on the device.
        go = 1 - (self.found_inf if hasattr(self, "found_inf") else gradients[0].new_zeros(()))
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        changes = torch._foreach_sub(gradients, momenta)
        torch._foreach_mul_(changes, go * (1 - _MOMENTUM))
        torch._foreach_add_(momenta, changes)
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)  # Nesterov's look ahead

        directions = _directions(stacks)
        updates = [update for stack in directions for update in stack]
        torch._foreach_mul_(directions, [lr * _SIZE_OF_ADAMW * stack.shape[2] ** 0.5 for stack in directions])
        torch._foreach_mul_(directions, go)
        torch._foreach_mul_(parameters, 1 - go * (lr * weight_decay))
        torch._foreach_sub_([_wide(parameter) for parameter in parameters], updates)


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
