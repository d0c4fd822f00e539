"""From arrays of different lengths, and from names, to tensors."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor


def pad(arrays: Sequence[np.ndarray], fill: int = 0) -> Tensor:
    """Stack arrays that differ in their first size. There is always a row, so that no reduction is empty."""
    longest = max(1, *(len(array) for array in arrays))
    padded = np.full((len(arrays), longest, *arrays[0].shape[1:]), fill, arrays[0].dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return torch.from_numpy(padded)


def numbered(names: Iterable[str], known: Sequence[str]) -> np.ndarray:
    """Each name's place among the known ones. Any other name gets `len(known)`."""
    place = {name: number for number, name in enumerate(known)}
    return np.array([place.get(name, len(known)) for name in names], np.int64)
