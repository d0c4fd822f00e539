"""Checkpoints: plain values and tensors, written whole or not at all, and opened without running any code."""

import io
import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from utils.errors import UserError, some
from utils.files import atomic

FORMAT = "lanecast-checkpoint"
VERSION = 1
Checkpoint = dict[str, Any]

# SIMPL's optimiser state holds its learning rate as a NumPy number, under either of NumPy's module names.
_SCALAR = np.float64(0).__reduce__()[0]
_NUMPY_NUMBERS: list[Any] = [(_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
_NUMPY_NUMBERS += [np.dtype, *(type(np.dtype(name)) for name in ("float32", "float64", "int64"))]

# Before 1.5, Lightning keyed a checkpoint's callbacks by their class. An empty class stands in for it.
_LIGHTNING_CALLBACK = (type("Callback", (), {}), "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint")


class _Header(msgspec.Struct):
    """The types of those values in a checkpoint that steer the program."""

    version: int
    config: dict[str, dict[Any, Any]] = {}
    recipe: dict[Any, Any] = {}
    config_folder: str | None = None
    spec: str | dict[str, Any] | None = None
    run_id: str = ""
    step: int = 0
    history: list[dict[str, Any]] = []
    data: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    freeze: list[str] = []
    started_from: str | None = None


def plain(value: Any) -> Any:
    """Convert a value to what JSON and `weights_only=True` both accept. Any other object becomes its type's name."""
    if isinstance(value, np.generic | np.ndarray | Tensor):
        return value.tolist()
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, str | PurePath | torch.device):
        return f"{value}"
    return value if isinstance(value, int | float | None) else getattr(value, "__name__", type(value).__name__)


def save_checkpoint(path: Path, content: Checkpoint) -> None:
    buffer = io.BytesIO()  # torch.save would report a full disk as an internal error
    torch.save({"format": FORMAT, "version": VERSION} | content, buffer)
    with atomic(path) as scratch:
        scratch.write_bytes(buffer.getbuffer())


def load_checkpoint(path: str | Path) -> Checkpoint:
    """Read a checkpoint of ours, another program's with a `state_dict`, or a bare `state_dict`."""
    if not Path(path).is_file():
        raise UserError(f"the checkpoint {path} is not a file. Name a .tar, such as a run's last.tar.")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise ValueError("a checksum fails")
        with torch.serialization.safe_globals([*_NUMPY_NUMBERS, _LIGHTNING_CALLBACK]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(
                f"{path} holds pickled objects, and opening it could run their code. If you trust it, load it "
                "yourself and save its epoch and state_dict alone."
            ) from error
        raise UserError(f"{path} is truncated, damaged or not a checkpoint. Use another copy of it.") from error
    if isinstance(content, dict) and content and all(isinstance(value, Tensor) for value in content.values()):
        content = {"state_dict": content}
    weights = content.get("state_dict") if isinstance(content, dict) else None
    if not isinstance(weights, dict) or content.get("format", FORMAT) != FORMAT:
        raise UserError(f"{path} is not a Lanecast or SIMPL checkpoint, nor one of Lightning's: it has no state_dict.")
    if "format" in content:
        _check_header(content, path)
    else:
        stated = content.get("hyper_parameters")
        content = {key: content[key] for key in ("epoch", "opt_state") if key in content}
        content |= {"hyper_parameters": stated} if isinstance(stated, dict) else {}
    if all(str(key).startswith("module.") for key in weights):
        weights = {key.removeprefix("module."): value for key, value in weights.items()}
    return content | {"state_dict": {str(key).replace("_orig_mod.", ""): value for key, value in weights.items()}}


def _check_header(content: Checkpoint, path: str | Path) -> None:
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise UserError(f"{path} has format {version}, and this release reads {VERSION}. Upgrade it.")
    try:
        msgspec.convert(content, _Header)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is damaged, or was edited: {error}. Use another copy of it.") from error


class Fit(NamedTuple):
    """How a checkpoint's tensors compare with a network's, by their names."""

    fitting: list[str]
    lacking: list[str]  # in the checkpoint
    extra: list[str]
    other_shape: list[str]  # each with both shapes


def fit_of(model: nn.Module, weights: Mapping[str, Any]) -> Fit:
    wanted = {key: tuple(getattr(value, "shape", ())) for key, value in model.state_dict().items()}
    found = {key: tuple(getattr(value, "shape", ())) for key, value in weights.items()}
    shared = [key for key in wanted if key in found]
    return Fit(
        fitting=[key for key in shared if found[key] == wanted[key]],
        lacking=[key for key in wanted if key not in found],
        extra=[key for key in found if key not in wanted],
        other_shape=[f"{key} ({found[key]}, not {wanted[key]})" for key in shared if found[key] != wanted[key]],
    )


def check_weights(model: nn.Module, weights: Mapping[str, Any], name: object) -> None:
    """Refuse weights whose names or shapes differ from the network's. `name` is their file's."""
    fit = fit_of(model, weights)
    faults = {"it lacks": fit.lacking, "it has extra": fit.extra, "shapes differ in": fit.other_shape}
    if listed := [f"{fault} {some(keys, 3)}" for fault, keys in faults.items() if keys]:
        raise UserError(
            f"{name} does not fit {type(model).__name__}: {'; '.join(listed)}. Use the config that it was trained "
            "with, or fine-tune from what does fit, with train.py --partial_weights."
        )
