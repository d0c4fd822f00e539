"""A section of a config as a typed record, so that a wrong type or range is refused by the name of its key."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from utils.checkpoint import plain
from utils.errors import UserError, nearest, some

_LARGEST = 1e38  # about the most that float32 holds
Count = Annotated[int, msgspec.Meta(ge=0)]
Size = Annotated[int, msgspec.Meta(ge=1)]
Width = Annotated[int, msgspec.Meta(ge=1, le=2**20)]  # of a tensor's axis
Depth = Annotated[int, msgspec.Meta(ge=0, le=2**10)]  # a number of layers, or a curve's order
SomeDepth = Annotated[int, msgspec.Meta(ge=1, le=2**10)]
Steps = Annotated[int, msgspec.Meta(ge=-(2**20), le=2**20)]  # later, or earlier if negative
Number = Annotated[float, msgspec.Meta(ge=-_LARGEST, le=_LARGEST)]
NotNegative = Annotated[float, msgspec.Meta(ge=0, le=_LARGEST)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=_LARGEST)]
Threshold = Annotated[float, msgspec.Meta(ge=0)]  # it may be infinite
Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
SomeSettings = TypeVar("SomeSettings", bound="Settings")


@dataclass(frozen=True)
class Settings:
    """The base of a section's record. Derive a frozen dataclass with one field a key, with its type and default."""

    section: ClassVar[str] = "config"  # as `--set` names it

    @classmethod
    def read(cls: type[SomeSettings], cfg: Mapping[str, Any], section: str = "") -> SomeSettings:
        """Check a section's values and return its record. Other keys are passed over: `Loader` reports those."""
        values = {}
        for key, wanted in cls._types().items():
            if key in cfg:
                values[key] = _checked(f"{section or cls.section}.{key}", plain(cfg[key]), wanted)
        return cls(**values)

    def idle_keys(self) -> dict[str, str]:
        """Return the keys that the other values leave without effect, each with the reason."""
        return {}

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Return the defaults as a config lists them: without the `g_` keys, which all sections share."""
        return {field.name: plain(field.default) for field in fields(cls) if not field.name.startswith("g_")}

    @classmethod
    @cache
    def _types(cls) -> dict[str, Any]:
        hints = get_type_hints(cls, include_extras=True)
        return {field.name: hints[field.name] for field in fields(cls)}


def _checked(name: str, value: Any, wanted: Any) -> Any:
    if wanted is bool and value in (0, 1, None):
        return bool(value)
    try:
        return msgspec.convert(value, wanted)
    except msgspec.ValidationError as error:
        advice = f"{error}."
        if get_origin(wanted) is Literal:
            choices = [str(choice) for choice in get_args(wanted)]
            is_typo = isinstance(value, str) and value not in choices
            advice = nearest(value, choices) if is_typo else f"Choose from: {some(map(repr, get_args(wanted)))}."
        raise UserError(f"{name} is {value!r}. {advice}") from None
