"""nuScenes' submission: a JSON list with an object for each target, which is zipped for upload."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import IO

import msgspec
import numpy as np

from data import limits
from evaluation.forecast import Forecast
from evaluation.metrics.nuscenes import in_list_order
from evaluation.predictions import Chunk, PredictionFile, Writer
from evaluation.submission import Submission, without_ties
from utils.errors import UserError, some

_MOST_MODES = 25
_MOST_BYTES = 2**30


class _Entry(msgspec.Struct, gc=False):
    instance: str
    sample: str
    prediction: list[list[tuple[float, float]]]  # [modes, steps, 2], in the city frame
    probabilities: list[float]


class NuScenesFile(PredictionFile):
    only_targets = True
    allows_copies = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.joint = False

    def _chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        seen = set()
        for entry in self._entries():
            name, prob = f"{entry.instance}_{entry.sample}", np.array(entry.probabilities)
            if name in seen:
                raise UserError(f"the target {name} is there twice")
            seen.add(name)
            if not 1 <= len(prob) == len(entry.prediction) <= _MOST_MODES:
                raise UserError(f"the target {name} must have 1 to {_MOST_MODES} modes, and a probability for each")
            if prob.min() < 0 or not prob.any():  # only their order counts, so they may be logarithms
                prob = np.exp(prob - prob.max())
            yield Chunk([entry.sample] * len(prob), [entry.instance] * len(prob), prob, np.array(entry.prediction))

    def _entries(self) -> Iterator[_Entry]:
        try:
            for entry in msgspec.json.decode(self._content().removeprefix(b"\xef\xbb\xbf"), type=list[msgspec.Raw]):
                yield msgspec.json.decode(entry, type=_Entry)
        except (msgspec.DecodeError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"it is truncated, or not a nuScenes submission ({error})") from error

    def _content(self) -> bytes:
        if self.path.suffix.lower() != ".zip":
            return limits.read_bytes(self.path, _MOST_BYTES)
        with zipfile.ZipFile(self.path) as archive:
            found = [one for one in archive.infolist() if PurePath(one.filename.lower()).match("[!.]*.json")]
            if len(found) != 1:
                raise UserError(f"it must hold one .json file, and holds {some(archive.namelist()) or 'nothing'}")
            limits.at_most(_MOST_BYTES, found[0].file_size, f"bytes in {found[0].filename}")
            return archive.read(found[0])


class NuScenesSubmission(Submission):
    suffixes = (".json", ".zip")
    multi_agent = needs_all_scored = True

    @contextmanager
    def writer(self, path: Path) -> Iterator[Writer]:
        opening = b"["

        def add(forecast: Forecast) -> None:
            nonlocal opening
            for track, xy, prob, is_real in zip(forecast.track_ids, *in_list_order(forecast), strict=True):
                xy, prob = xy[is_real][:_MOST_MODES], prob[is_real][:_MOST_MODES]
                prob = without_ties(prob / prob.sum())
                file.write(opening + msgspec.json.encode(_Entry(track, forecast.scene_id, xy.tolist(), prob.tolist())))
                opening = b",\n"

        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("wb"))
            if path.suffix.lower() == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED))
                file = stack.enter_context(archive.open("submission.json", "w"))
            yield add
            file.write(b"]\n")

    def validate(self, path: Path) -> None:
        file = NuScenesFile(path)
        self.require_its_scenes(file)
        if file.steps != self.spec.pred_len:
            raise UserError(f"its paths have {file.steps} points, not {self.spec.pred_len}")
