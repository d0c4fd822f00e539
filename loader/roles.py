"""What each class in a config must offer. A class that a checkpoint names is called only if it does."""

import inspect
from dataclasses import dataclass

from torch import nn

from utils.errors import UserError, some
from utils.moved import PREFIX

_ENGINE = (f"{PREFIX}loader.", f"{PREFIX}training.", f"{PREFIX}utils.gather")  # it runs the parts, and is none of them


@dataclass(frozen=True)
class Role:
    key: str  # in its section of the config
    noun: str
    methods: tuple[str, ...]

    def require(self, candidate: type) -> None:
        if lacking := [name for name in self.methods if not _offers(candidate, name)]:
            raise UserError(f"it is not {self.noun}, since it has no {some(lacking)}.")
        if candidate.__module__.startswith(_ENGINE) or not self.suits(candidate):
            raise UserError(f"it is not {self.noun}.")

    def suits(self, candidate: type) -> bool:
        return True


class _Network(Role):
    def suits(self, candidate: type) -> bool:
        return issubclass(candidate, nn.Module)


class _Loss(Role):
    def suits(self, candidate: type) -> bool:
        """Many things can be called. A loss is built from `(cfg, device)`, and called with `(out, data)`."""
        is_plain_module = candidate.__call__ is nn.Module.__call__
        return _takes_two(candidate, "__init__") and _takes_two(candidate, "forward" if is_plain_module else "__call__")


ROLES = {
    "dataset": Role("dataset", "a data set", ("__len__", "__getitem__", "collate_fn")),
    "net": _Network("network", "a network", ("pre_process", "post_process")),
    "loss": _Loss("loss_fn", "a loss", ("__call__",)),
    "eval": Role("evaluator", "an evaluator", ("evaluate",)),
}


def _offers(candidate: type, name: str) -> bool:
    """As a method, or as an attribute that a constructor sets, as in `self.collate_fn = collate`."""
    for ancestor in candidate.__mro__:
        members = vars(ancestor)
        constructor = getattr(members.get("__init__"), "__code__", None)
        if name in members or (constructor is not None and name in constructor.co_names):
            return True
    return False


def _takes_two(candidate: type, method: str) -> bool:
    function = getattr(candidate, method)
    takes_self = inspect.isfunction(inspect.getattr_static(candidate, method))
    try:
        inspect.signature(function).bind(*[None] * (2 + takes_self))
    except (TypeError, ValueError):
        return False
    return True
