"""The official submission files. Each is read back and checked before it takes its name."""

import io
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from data.spec import Spec
from evaluation.forecast import Forecast, form_worlds
from evaluation.predictions import H5_NAME, VERSION, VERSION_KEY, PredictionFile, Writer, write_parquet
from utils.errors import UserError, some
from utils.files import atomic, writing
from utils.trust import resolve_subclass

_TIE_BREAK = 1e-10


def without_ties(prob: np.ndarray) -> np.ndarray:
    """Part falling probabilities, [modes], since an official scorer sorts by them, and may order ties either way."""
    return prob + _TIE_BREAK * np.arange(len(prob))[::-1]


class Submission:
    """A data set's official file. A `Spec` names the subclass that writes it."""

    suffixes: tuple[str, ...] = ()
    multi_agent = False  # whether it takes other agents than the focal one
    needs_all_scored = False  # whether it takes nothing less than all the scored agents

    def __init__(self, spec: Spec, scene_ids: Collection[str]) -> None:
        self.spec, self.scene_ids = spec, scene_ids

    def describe(self, info: Mapping[str, str], parameters: int | None) -> list[str]:
        """Take what the file says of its authors and their model. Returns notes on what is still missing."""
        if info:
            raise UserError(f"a submission for {self.spec.name} has no place for --submission_info.")
        return []

    @contextmanager
    def writer(self, path: Path) -> Iterator[Writer]:
        """Yield a function that writes one scene's forecast."""
        raise NotImplementedError

    def validate(self, path: Path) -> None:
        """Raise a `UserError` if the file would be refused, or scored wrongly."""
        raise NotImplementedError

    def require_its_scenes(self, file: PredictionFile) -> None:
        if missing := [name for name in self.scene_ids if name not in file.scenes]:
            raise UserError(f"it lacks scenes {some(missing)}")
        if surplus := sorted(file.scenes.keys() - set(self.scene_ids)):
            raise UserError(f"it has surplus scenes {some(surplus)}")

    @contextmanager
    def written_to(self, path: Path) -> Iterator[Writer]:
        """Write like `writer`, but give the file its name only if it is valid."""
        if not path.name.lower().endswith(self.suffixes or ""):
            raise UserError(f"--submission {path}: a submission for {self.spec.name} is a {self.suffixes[0]} file.")
        with atomic(path) as scratch:
            with self.writer(scratch) as add:
                yield writing(path)(add)  # so that a full disk is not blamed on another file that is open
            try:
                self.validate(scratch)
            except UserError as error:
                raise UserError(f"{path} was not written: {str(error).removeprefix(f'{scratch}: ')}") from error


class _ArgoverseSubmission(Submission):
    whole_splits: tuple[int, int]  # the scenes of the official val and test splits

    def describe(self, info: Mapping[str, str], parameters: int | None) -> list[str]:
        notes, count = super().describe(info, parameters), len(self.scene_ids)
        if count not in self.whole_splits:
            notes.append(f"the submission has {count:,} scenes, and the official test split {self.whole_splits[1]:,}")
        return notes

    def validate(self, path: Path) -> None:
        """Check more strictly than the official code, which accepts NaN and a seventh mode."""
        file = PredictionFile(path)
        self.require_its_scenes(file)
        if file.steps != self.spec.pred_len:
            raise UserError(f"its paths have {file.steps} points, not {self.spec.pred_len}")
        for scene_id in self.scene_ids:
            first, *others = (prob for _, prob in file.read(scene_id).values())
            if len(first) > self.spec.modes:
                raise UserError(f"scene {scene_id} has {len(first)} modes, over {self.spec.modes}: is it there twice?")
            if abs(first.sum() - 1) > 1e-5:
                raise UserError(f"the probabilities of scene {scene_id} sum to {first.sum():.6f}, not 1")
            if any(not np.array_equal(first, other) for other in others):
                raise UserError(f"the tracks of scene {scene_id} do not share their worlds' probabilities")
            if others and len(set(first)) < len(first):
                raise UserError(f"scene {scene_id} has tied probabilities, which the official reader would scramble")

    def _as_worlds(self, forecast: Forecast) -> Forecast:
        """Combine the modes into worlds with no tied probabilities, by which the official reader sorts."""
        xy, prob = form_worlds(forecast.xy, forecast.prob, self.spec.modes, forecast.joint, self.spec.collision_m)
        prob = without_ties(prob)
        shared_prob = np.tile(prob / prob.sum(), (len(xy), 1))
        return Forecast(forecast.scene_id, forecast.track_ids, xy, shared_prob, joint=len(xy) > 1)


class Av1Submission(_ArgoverseSubmission):
    suffixes = (".h5", ".hdf5")
    whole_splits = (39_472, 78_143)

    def __init__(self, spec: Spec, scene_ids: Collection[str]) -> None:
        super().__init__(spec, scene_ids)
        if odd := [name for name in scene_ids if not re.fullmatch(r"0|[1-9][0-9]{0,14}", name)]:
            raise UserError(f"an av1 submission holds ids as numbers, which {some(odd)} are not. Rename those files.")

    @contextmanager
    def writer(self, path: Path) -> Iterator[Writer]:
        import h5py

        def add(forecast: Forecast) -> None:
            forecast = self._as_worlds(forecast)
            rows = np.empty((*forecast.xy.shape[1:3], 4))  # [modes, steps, 4]: the id, x, y and the probability
            rows[..., 0] = int(forecast.scene_id)
            rows[..., 1:3] = forecast.xy[0]
            rows[..., 3] = forecast.prob[0, :, None]
            start = len(table)
            table.resize(start + rows[..., 0].size, 0)
            table[start:] = rows.reshape(-1, 4)

        content = io.BytesIO()  # HDF5 crashes the process if the disk fills up under it
        with h5py.File(content, "w") as file:
            table = file.create_dataset(H5_NAME, (0, 4), "f8", maxshape=(None, 4), chunks=(4096, 4), compression="gzip")
            table.attrs[VERSION_KEY.decode()] = VERSION
            yield add
        path.write_bytes(content.getbuffer())


class Av2Submission(_ArgoverseSubmission):
    suffixes = (".parquet",)
    whole_splits = (24_988, 24_984)
    multi_agent = True

    @contextmanager
    def writer(self, path: Path) -> Iterator[Writer]:
        with write_parquet(path) as add:
            yield lambda forecast: add(self._as_worlds(forecast))


def submission_type(spec: Spec) -> type[Submission]:
    if spec.submission is None:
        raise UserError(f"{spec.name} has no submission format. Leave out --submission, and use predictions.parquet.")
    return resolve_subclass(spec.submission, Submission)
