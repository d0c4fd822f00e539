"""Sorting a network's trainable parameters into the optimiser's groups."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from utils.errors import UserError
from utils.muon import is_hidden_matrix
from utils.opt_settings import OptSettings
from utils.patterns import matching_parameters


class Group(NamedTuple):
    parameters: list[nn.Parameter]
    lr_scale: float = 1.0
    weight_decay: float | None = None  # None means `opt.weight_decay`

    def for_pytorch(self) -> dict[str, Any]:
        own_decay = {} if self.weight_decay is None else {"weight_decay": self.weight_decay}
        return {"params": self.parameters} | own_decay


def group_parameters(model: nn.Module, settings: OptSettings) -> list[Group]:
    """First those that no pattern fits, and then a group for each pattern.

    Where only matrices decay, each of these is cut in two: its matrices, and the rest.
    """
    unclaimed = dict.fromkeys(model.parameters())
    patterned = []
    for entry in settings.param_groups or ():
        fitting = matching_parameters(model, entry.pattern, "a pattern of opt.param_groups")
        claimed = [parameter for parameter in fitting if parameter in unclaimed]
        if not claimed:
            raise UserError(f"in opt.param_groups, earlier patterns leave {entry.pattern!r} nothing. Put it first.")
        for parameter in claimed:
            del unclaimed[parameter]
        patterned.append(Group(_trainable(claimed), settings.lr_scale_of(entry), entry.weight_decay))
    groups = [Group(_trainable(list(unclaimed))), *patterned]

    if settings.opt == "muon":
        return [half for group in groups for half in _halves(group, is_hidden_matrix)]
    if settings.decay_matrices_only:
        matrices = _weight_matrices(model)
        return [half for group in groups for half in _halves(group, matrices.__contains__)]
    return groups


def _trainable(parameters: list[nn.Parameter]) -> list[nn.Parameter]:
    return [parameter for parameter in parameters if parameter.requires_grad]


def _halves(group: Group, is_matrix: Callable[[nn.Parameter], bool]) -> tuple[Group, Group]:
    """A group's own decay holds for all of it. Without one, only its matrices decay."""
    matrices = [parameter for parameter in group.parameters if is_matrix(parameter)]
    rest = [parameter for parameter in group.parameters if not is_matrix(parameter)]
    return group._replace(parameters=matrices), Group(rest, group.lr_scale, group.weight_decay or 0.0)


def _weight_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Those of linear, convolutional, recurrent and attention layers."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    weights = {parameter for name, parameter in model.named_parameters() if "weight" in name.rpartition(".")[2]}
    return {parameter for parameter in weights - tables if parameter.ndim >= 2}
