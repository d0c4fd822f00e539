"""Starting from weights that fit a network only in part, and keeping some of its parameters as they are."""

from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from loader.network import count_parameters, is_trainable
from utils.checkpoint import Fit, fit_of
from utils.errors import UserError
from utils.patterns import matches, matching_parameters


def partial_fit(model: nn.Module, weights: Mapping[str, Any], path: object) -> Fit:
    fit = fit_of(model, weights)
    if not fit.fitting:
        raise UserError(
            f"no tensor of {path} has the name and the shape of one in {type(model).__name__}, so --partial_weights "
            "would load nothing. Is it a checkpoint of this model?"
        )
    return fit


def describe_fit(fit: Fit, path: object) -> str:
    """It lists every tensor that is not loaded."""
    tensors = len(fit.fitting) + len(fit.lacking) + len(fit.other_shape)
    lines = [f"{len(fit.fitting)} of the network's {tensors} tensors come from {path}"]
    lists = {
        "start afresh, since the checkpoint has another shape": fit.other_shape,
        "start afresh, since the checkpoint lacks them": fit.lacking,
        "are not used, since the network lacks them": fit.extra,
    }
    for reason, names in lists.items():
        if names:
            lines += [f"  these {reason}:", *(f"    {name}" for name in names)]
    return "\n".join(lines)


def freeze(model: nn.Module, patterns: Sequence[str]) -> str:
    """Keep the parameters that the patterns fit, and the running statistics of their batch norms. Returns a summary."""
    frozen = {parameter for pattern in patterns for parameter in matching_parameters(model, pattern, "--freeze")}
    for parameter in frozen:
        parameter.requires_grad_(False)
    if not is_trainable(model):
        raise UserError(f"--freeze {' '.join(patterns)} leaves no parameter to train.")

    for name, module in model.named_modules():
        if isinstance(module, _NormBase):
            has_frozen_weights = module.affine and frozen.issuperset(module.parameters())
            if has_frozen_weights or any(matches(f"{name}.running_mean", pattern) for pattern in patterns):
                module.train = MethodType(_stay_in_evaluation, module)  # type: ignore[method-assign]
                module.train()
    count = sum(parameter.numel() for parameter in frozen)
    return f"frozen by {' '.join(patterns)}: {count:,} of {count_parameters(model):,} parameters"


def _stay_in_evaluation(norm: nn.Module, mode: bool = True) -> nn.Module:
    """In place of a frozen norm's `train`. In training mode, each batch would move its running statistics."""
    return nn.Module.train(norm, False)
