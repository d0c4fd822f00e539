"""Merging the outputs of several devices into one."""

import copy
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Device = int | str | torch.device
_LAYOUTS = ("concat", "pad", "stack", "skip")


def dict_gather_v1(outputs: Sequence[Any], target_device: Device, dim: int = 0) -> Any:
    """Merge nested outputs, part by part. Tensors are concatenated (scalars stacked), with their gradients.

    Strings and numbers are collected in a list, and lists of them, such as ids, are joined. Device -1 is the CPU.
    """
    return dict_gather_v2(outputs, target_device, None, dim)


def dict_gather_v2(
    outputs: Sequence[Any], target_device: Device, layout: Mapping[Any, str] | None = None, dim: int = 0
) -> Any:
    """Merge like `dict_gather_v1`, with a `layout` that says how to merge a key whose values differ in size.

    `concat` joins them and adds `<key>_length`, each one's size along `dim`. `pad` fills their other axes with zeros
    first, and its `<key>_length` is each row's own size along the next axis. `stack` adds an axis. `skip` lists them.
    """
    device = torch.device("cpu") if target_device == -1 else torch.device(target_device)
    layout = layout or {}
    if unknown := set(layout.values()) - set(_LAYOUTS):
        raise ValueError(f"unknown layout {unknown}; choose from {_LAYOUTS}")

    def merge(parts: list[Any]) -> Any:
        first = parts[0]
        if any(part is None for part in parts):
            if any(part is not None for part in parts):
                raise ValueError("a value is None in some outputs only")
            return None
        if isinstance(first, Tensor):
            moved = [part.to(device) for part in parts]
            return torch.cat(moved, dim) if first.ndim else torch.stack(moved)
        if isinstance(first, np.ndarray):
            return np.concatenate(parts, dim) if first.ndim else np.stack(parts)
        if isinstance(first, Mapping):
            return merge_mappings(parts)
        if dataclasses.is_dataclass(first):
            record = copy.copy(first)
            for field in dataclasses.fields(first):
                object.__setattr__(record, field.name, merge([getattr(part, field.name) for part in parts]))
            return record
        if not isinstance(first, list | tuple):
            return parts
        if hasattr(first, "_fields"):
            return type(first)(*(merge(list(values)) for values in zip(*parts, strict=True)))
        if _is_plain(parts):
            return type(first)(itertools.chain(*parts))
        if len({len(part) for part in parts}) > 1:
            raise ValueError("lists of tensors differ in length; give their key the layout 'skip'")
        return type(first)(merge(list(values)) for values in zip(*parts, strict=True))

    def merge_mappings(parts: list[Any]) -> Any:
        if uneven := {key for part in parts for key in part if not all(key in other for other in parts)}:
            raise ValueError(f"keys {sorted(map(str, uneven))} are in some outputs only")
        merged = copy.copy(parts[0])
        for key in parts[0]:
            values, how = [part[key] for part in parts], layout.get(key)
            if how in ("concat", "pad"):
                if f"{key}_length" in parts[0]:
                    raise ValueError(f"the layout of {key} would overwrite {key}_length")
                values, lengths = _pad(values, dim) if how == "pad" else (values, [_size(v, dim) for v in values])
                merged[f"{key}_length"] = torch.tensor(lengths, device=device)
            if how == "stack":
                values = [value.unsqueeze(dim) for value in values]
            merged[key] = values if how == "skip" else merge(values)
        return merged

    return merge(list(outputs))


def _is_plain(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return all(_is_plain(part) for part in item)
    return isinstance(item, str | bytes | int | float | np.generic | None)


def _size(value: Any, dim: int) -> int:
    return value.shape[dim] if isinstance(value, Tensor | np.ndarray) else len(value)


def _pad(tensors: list[Tensor], dim: int) -> tuple[list[Tensor], list[int]]:
    rows = [torch.atleast_2d(tensor).movedim(dim, 0) for tensor in tensors]  # a vector is one row
    widest = np.max([row.shape[1:] for row in rows], 0)
    padded = [nn.functional.pad(r, [n for gap in (widest - r.shape[1:])[::-1] for n in (0, int(gap))]) for r in rows]
    return [row.movedim(0, dim) for row in padded], [row.shape[1] for row in rows for _ in range(len(row))]


def data_parallel_dict_gather(
    data_parallel: nn.DataParallel,
    outputs: Sequence[Any],
    output_device: Device,
    layout: Mapping[Any, str] | None = None,
) -> Any:
    return dict_gather_v2(outputs, output_device, layout, getattr(data_parallel, "dim", 0))


class DictGatherDataParallel(nn.DataParallel):
    def __init__(self, *args: Any, layout: Mapping[Any, str] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.gather_layout = layout

    def gather(self, outputs: Any, output_device: Device) -> Any:
        return data_parallel_dict_gather(self, outputs, output_device, self.gather_layout)


def patch_dict_gathering(data_parallel: nn.DataParallel) -> nn.DataParallel:
    """Give an existing `nn.DataParallel` this gather."""
    if not isinstance(data_parallel, nn.DataParallel):
        raise TypeError(f"expected an nn.DataParallel, not {type(data_parallel).__name__}")
    data_parallel.gather = data_parallel_dict_gather.__get__(data_parallel)  # type: ignore[method-assign]
    return data_parallel
