"""A training run's folder: claiming it, resuming from it, and writing its checkpoints and logs."""

import json
import math
import sys
import time
import uuid
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import astuple
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from data.spec import Spec
from loader.batches import Progress
from loader.config import Config
from loader.loader import Loader
from utils.checkpoint import Checkpoint, load_checkpoint, plain, save_checkpoint
from utils.distributed import Ranks
from utils.errors import UserError
from utils.files import atomic, describe_program, new_folder, only_writer, remove_leftovers, write_json

_RUN_FILES = ("last.tar", "best.tar", "metrics.jsonl", "config.json")

_BATCH_SIZES_KEY = "stretches"  # of `Progress.batch_size_history`, in a checkpoint


class Run:
    """A run's folder and progress. Rank 0 alone reads and writes, so the other nodes need not see its disk."""

    def __init__(self, args: Namespace, ranks: Ranks) -> None:
        """Decide which checkpoint to start from, if any. Nothing is written yet."""
        self.args, self.ranks = args, ranks
        self.logger = Logger(None)
        self._lock = ExitStack()
        self._require_lock: Callable[[], None] | None = None
        self._facts: dict[str, Any] = {}
        try:
            self.folder, self.resumed, self.checkpoint_path, checkpoint = ranks.on_main(self._find_start)
        except BaseException:
            self.close()
            raise
        if checkpoint is not None and not self.resumed:
            checkpoint = {key: value for key, value in checkpoint.items() if key not in ("epoch", "opt_state")}
        self.checkpoint = checkpoint
        self.saved: Checkpoint = checkpoint if checkpoint and self.resumed else {}  # the state to go on from
        self.trained_on: Tensor | None = None  # the keys of its data, as seen.py explains
        self.id: str = self.saved.get("run_id") or uuid.uuid4().hex
        self.history: list[dict[str, Any]] = self.saved.get("history", [])
        batch_sizes = tuple((size, steps) for size, steps in self.saved.get(_BATCH_SIZES_KEY, ()))
        self.progress = Progress(int(self.saved.get("epoch", 0)), self.saved.get("step", 0), batch_sizes)
        # The checkpoint whose weights the run began with.
        self.started_from = self.saved.get("started_from") if self.resumed else _whole_path(self.checkpoint_path)

    def flags(self) -> Namespace:
        """Return the flags to build the network with. A resumed run has all its tensors, and keeps what it froze."""
        if not self.resumed:
            return self.args
        frozen, asked = self.saved.get("freeze", []), self.args.freeze
        if asked and set(asked) != set(frozen):
            raise UserError(
                f"{self.checkpoint_path} froze {' '.join(frozen) or 'nothing'}, and --freeze is {' '.join(asked)}. "
                "Leave --freeze out to go on, or start from its weights: --model_path without --resume."
            )
        return Namespace(**vars(self.args) | {"freeze": frozen, "partial_weights": False})

    def _hold(self, folder: Path) -> None:
        self._require_lock = self._lock.enter_context(only_writer(folder, "train", "--output_dir"))

    def _find_start(self) -> tuple[Any, bool, Any, Checkpoint | None]:
        """Return the folder, whether the run resumes, and the path and the content of its checkpoint."""
        args, restarted = self.args, self.ranks.recall("run")
        folder = Path(restarted) if restarted else args.output_dir
        if folder and folder.is_dir():
            self._hold(folder)
        last = folder / "last.tar" if folder and (folder / "last.tar").exists() else None
        if last and (restarted or (args.resume and self._is_about(folder))):
            return folder, True, last, load_checkpoint(last)
        checkpoint = load_checkpoint(args.model_path) if args.model_path else None
        if args.partial_weights and checkpoint is None:
            raise UserError("there is no run to resume, and --partial_weights has no --model_path to start from.")
        if folder and not restarted and _holds_work(folder):
            if not args.resume:
                raise UserError(f"{folder} already holds a run. Add --resume to go on, or choose another --output_dir.")
            held = last or (folder / "best.tar" if (folder / "best.tar").exists() else None)
            if held and checkpoint and checkpoint.get("run_id") != _recorded(folder, "run_id"):
                raise UserError(
                    f"{folder} holds another run than {args.model_path}. Leave out --model_path to go on "
                    "with it, or choose another --output_dir."
                )
            if held and not checkpoint:
                raise UserError(f"{folder} has lost its last.tar. Resume with --model_path {held}.")
        # Partial weights are a start, so a job that fine-tunes may always carry --resume, as any other job does.
        is_a_start = args.partial_weights and folder and not _holds_work(folder)
        return folder, bool(args.resume and checkpoint and not is_a_start), args.model_path, checkpoint

    def _is_about(self, folder: Path) -> bool:
        """Whether the command names no checkpoint, or the one that the folder's run began with."""
        return not self.args.model_path or _whole_path(self.args.model_path) == _recorded(folder, "started_from")

    def open(
        self, loader: Loader, data: dict[str, str], settings: dict[str, Any], spec: Spec | None, warnings: list[str]
    ) -> None:
        """Compare this run with the one that it resumes, then claim the folder. `warnings` are recorded in it."""
        self._facts = plain({"run_id": self.id, "data": data, "settings": settings}) | loader.config.stored()
        self._facts |= {"freeze": list(loader.args.freeze), "started_from": self.started_from}
        if spec is not None:
            self._facts["spec"] = spec.stored()
        notes = self._compare(loader.config, data, settings) if "format" in self.saved else []
        self.folder = self.ranks.on_main(lambda: self._claim(loader.network_name().lower(), warnings))
        self.logger.print(f"run folder: {self.folder}")
        for note in loader.weight_notes:
            self.logger.print(note, show=False)
        for warning in warnings:
            self.logger.print(f"warning: {warning}", show=False)
        if self.resumed:
            self.logger.print(f"resuming {self.checkpoint_path} at {self.progress}")
            if not self.saved.get("opt_state"):
                self.logger.print("note: it has no optimiser state that Lanecast reads, so the optimiser starts afresh")
        for note in notes:
            self.logger.print(f"note: {note}, so the run is no longer bit-exact with an undisturbed one")

    def _compare(self, config: Config, data: dict[str, str], settings: dict[str, Any]) -> list[str]:
        """Refuse another experiment than the saved one, and return the changes that are allowed."""

        def changes(kind: str, now: dict[str, Any]) -> list[str]:
            then = self.saved[kind]
            return [f"{k} was {then.get(k)} and is {now.get(k)}" for k in then | now if then.get(k) != now.get(k)]

        other_data = [f"the data: {change}" for change in changes("data", data)]
        serious = config.differences(Config.of(self.saved, "")) + other_data
        if serious and not self.args.allow_changes:
            raise UserError(
                f"{self.checkpoint_path} comes from another experiment: {'; '.join(serious)}. "
                "Add --allow_changes to resume anyway, or start from its weights: --model_path without --resume."
            )
        if other_data:
            self.progress = Progress(self.progress.epoch, self.progress.step)
        return serious + changes("settings", settings)

    def _claim(self, name: str, warnings: Sequence[str]) -> Path:
        folder = self.folder or new_folder(name)
        folder.mkdir(parents=True, exist_ok=True)
        if self._require_lock is None:  # the folder was not there at the start
            self._hold(folder)
            if _holds_work(folder):
                raise UserError(f"another train.py has just written {folder}. Choose another --output_dir.")
        remove_leftovers(folder, _RUN_FILES)
        self.ranks.remember("run", str(folder))
        if not (folder / "best.tar").exists():
            self.history = [row | {"best": False} for row in self.history]
        write_json(folder / "config.json", self._facts | describe_program(sys.argv) | {"warnings": list(warnings)})
        self._write_history(folder)
        self.logger = Logger(folder, self.progress.step)
        return folder

    def record(self, metrics: dict[str, float], rank_metric: str, higher_is_better: bool, is_seen: bool) -> bool:
        """Note a validation, and whether the run trains on its scenes. Returns whether it is the best so far."""
        sign = -1 if higher_is_better else 1
        earlier = [row[rank_metric] for row in self.history if row["best"] and row.get(rank_metric) is not None]
        is_best = sign * metrics[rank_metric] < min((sign * value for value in earlier), default=math.inf)
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        row = {"epoch": self.progress.epoch, "step": self.progress.step, "best": is_best}
        self.history.append(row | ({"seen": True} if is_seen else {}) | finite)
        return is_best

    def save(self, state: dict[str, Any], best: bool = False) -> None:
        """Write `state` and the run's progress to last.tar, and with `best` to best.tar too."""

        def write() -> None:
            assert self._require_lock is not None
            self._require_lock()
            epoch, step, batch_sizes = plain(astuple(self.progress))
            progress = {"epoch": epoch, "step": step, _BATCH_SIZES_KEY: batch_sizes, "history": self.history}
            content = state | self._facts | progress | {"trained_on": self.trained_on}
            for name in ("best.tar", "last.tar") if best else ("last.tar",):
                save_checkpoint(self.folder / name, content)
            self._write_history(self.folder)

        self.ranks.on_main(write)

    def _write_history(self, folder: Path) -> None:
        rows = [{name: value for name, value in row.items() if name != "best"} for row in self.history]
        with atomic(folder / "metrics.jsonl") as scratch:
            scratch.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")

    def close(self) -> None:
        self.logger.close()
        self._lock.close()


def _holds_work(folder: Path) -> bool:
    """Whether a folder holds anything worth keeping. A run that ended before its first checkpoint left nothing."""
    has_checkpoint = (folder / "last.tar").exists() or (folder / "best.tar").exists()
    has_metrics = (folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").stat().st_size > 0
    has_foreign_config = (folder / "config.json").exists() and not _recorded(folder, "run_id")
    return has_checkpoint or has_metrics or has_foreign_config


def _recorded(folder: Path, key: str) -> str:
    """Return a value of the folder's config.json, or "" if it has none."""
    try:
        return json.loads((folder / "config.json").read_bytes())[key]
    except (OSError, ValueError, KeyError, TypeError):
        return ""


def _whole_path(path: str | Path | None) -> str | None:
    return str(Path(path).resolve()) if path else None


class Logger:
    """Writes to the screen, the text log and TensorBoard. Without a folder, as on all ranks but 0, it does nothing."""

    def __init__(self, folder: Path | None, first_step: int = 0) -> None:
        self.folder = folder
        self._board = None
        if folder is not None:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder), purge_step=first_step + 1)  # hides steps that will be redone

    def print(self, text: str, show: bool = True) -> None:
        if self.folder is not None:
            if show:
                with tqdm.external_write_mode():
                    print(text, flush=True)
            with (self.folder / "train.log").open("a", encoding="utf-8") as file:
                file.write(f"{time.strftime('%F %T')} {text}\n")

    def scalars(self, group: str, values: Mapping[str, float], step: int) -> None:
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(f"{group}/{name}", value, step)

    def figures(self, group: str, figures: Mapping[str, Any], step: int) -> None:
        if self._board:
            for name, figure in figures.items():
                self._board.add_figure(f"{group}/{name}", figure, step, close=False)

    def close(self) -> None:
        if self._board:
            self._board.close()
