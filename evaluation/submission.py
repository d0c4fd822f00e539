"""The official submission files. Each is read back and checked before it takes its name."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from data.vocabulary import HORIZONS
from evaluation.forecast import Forecast
from evaluation.metrics.displacement import MODES
from evaluation.path_table import H5_NAME, VERSION, VERSION_KEY
from evaluation.predictions import PredictionFile, Writer, write_parquet
from evaluation.worlds import form_worlds
from utils.errors import UserError, some
from utils.files import atomic

_SUFFIXES = {"av1": (".h5", ".hdf5"), "av2": (".parquet",)}
_TIE_BREAK = 1e-10


@contextmanager
def write_submission(path: Path, data_ver: str, scene_ids: Collection[str]) -> Iterator[Writer]:
    """Give it each scene's focal agent, and for the multi-agent challenge its scored ones too."""
    if path.suffix.lower() not in _SUFFIXES[data_ver]:
        raise UserError(f"--submission {path}: an {data_ver} submission is a {_SUFFIXES[data_ver][0]} file.")
    if data_ver == "av1" and (odd := [name for name in scene_ids if not re.fullmatch(r"0|[1-9][0-9]{0,14}", name)]):
        raise UserError(f"an av1 submission holds ids as numbers, which {some(odd)} are not. Rename those files.")
    with atomic(path) as scratch:
        with (_write_h5 if data_ver == "av1" else write_parquet)(scratch) as add:
            yield lambda forecast: add(_as_worlds(forecast))
        try:
            validate(scratch, data_ver, scene_ids)
        except UserError as error:
            raise UserError(f"{path} was not written: {str(error).removeprefix(f'{scratch}: ')}") from error


def _as_worlds(forecast: Forecast) -> Forecast:
    """The official reader sorts rows by probability, so a tie would scramble the worlds."""
    xy, prob = form_worlds(forecast.xy, forecast.prob)
    prob = prob + _TIE_BREAK * np.arange(len(prob))[::-1]
    return Forecast(forecast.scene_id, forecast.track_ids, xy, np.tile(prob / prob.sum(), (len(xy), 1)))


@contextmanager
def _write_h5(path: Path) -> Iterator[Writer]:
    import h5py

    def add(forecast: Forecast) -> None:
        rows = np.empty((*forecast.xy.shape[1:3], 4))
        rows[..., 0], rows[..., 1:3], rows[..., 3] = int(forecast.scene_id), forecast.xy[0], forecast.prob[0, :, None]
        start = len(table)
        table.resize(start + rows[..., 0].size, 0)
        table[start:] = rows.reshape(-1, 4)

    with h5py.File(path, "w") as file:
        table = file.create_dataset(H5_NAME, (0, 4), "f8", maxshape=(None, 4), chunks=(4096, 4), compression="gzip")
        table.attrs[VERSION_KEY.decode()] = VERSION
        yield add


def validate(path: Path, data_ver: str, scene_ids: Collection[str]) -> None:
    """Stricter than the official check, which accepts NaN and a seventh mode."""
    file, steps = PredictionFile(path), HORIZONS[data_ver].pred_len
    if missing := [name for name in scene_ids if name not in file.scenes]:
        raise UserError(f"it lacks scenes {some(missing)}")
    if surplus := sorted(file.scenes.keys() - set(scene_ids)):
        raise UserError(f"it has surplus scenes {some(surplus)}")
    if file.steps != steps:
        raise UserError(f"its paths have {file.steps} points, not {steps}")
    for scene_id in scene_ids:
        first, *others = (prob for _, prob in file.read(scene_id).values())
        if len(first) > MODES:
            raise UserError(f"scene {scene_id} has {len(first)} modes, over {MODES}: is it there twice?")
        if abs(first.sum() - 1) > 1e-5:
            raise UserError(f"the probabilities of scene {scene_id} sum to {first.sum():.6f}, not 1")
        if any(not np.array_equal(first, other) for other in others):
            raise UserError(f"the tracks of scene {scene_id} do not share their worlds' probabilities")
        if others and len(set(first)) < len(first):
            raise UserError(f"scene {scene_id} has tied probabilities, which the official reader would scramble")
