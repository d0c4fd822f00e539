"""Muon (Jordan et al., 2024): momentum, orthogonalised, for hidden matrices, and AdamW for the rest.

`torch.optim.Muon` takes matrices only, one at a time and in bfloat16, which most CPUs emulate slowly. This one
stacks the matrices of a shape, and can skip a step on the device as the fused optimisers do.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_MOMENTUM = 0.95
_SMALLEST_SIDE = 32  # thinner matrices are heads and embeddings, which AdamW suits better


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of [n, rows, columns], with rows <= columns, near 1."""
    a, b, c = _NEWTON_SCHULZ
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def is_hidden_matrix(parameter: Tensor) -> bool:
    return parameter.ndim == 2 and min(parameter.shape) >= _SMALLEST_SIDE


class Muon(torch.optim.AdamW):
    """Updates are scaled to the size of AdamW's, so that one learning rate serves both kinds of parameter.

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
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None and is_hidden_matrix(parameter):
                    by_shape[tuple(sorted(parameter.shape))].append(parameter)
            for parameters in by_shape.values():
                self._update(parameters, group["lr"], group["weight_decay"])
        super().step()  # sees only the other parameters: `_update` has used up the matrices' gradients

    def _update(self, parameters: list[Any], lr: float, weight_decay: float) -> None:
        def wide(matrix: Tensor) -> Tensor:
            return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix

        go = 1 - getattr(self, "found_inf", parameters[0].new_zeros(()))
        gradients = torch.stack([wide(p.grad) for p in parameters]).nan_to_num_(0, 0, 0)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(gradient)
            self.state[parameter]["momentum"].lerp_(gradient, go * (1 - _MOMENTUM))
            parameter.grad = None
        momenta = torch.stack([self.state[p]["momentum"] for p in parameters])
        updates = orthogonalise(gradients.lerp_(momenta, go * _MOMENTUM).mul_(go))
        updates *= lr * 0.2 * updates.shape[2] ** 0.5
        shrink = 1 - go * lr * weight_decay
        for parameter, update in zip(parameters, updates, strict=True):
            wide(parameter).mul_(shrink).sub_(update)
