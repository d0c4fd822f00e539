"""From a stream of forecasts to what eval.py writes: predictions, a submission, scores and a report."""

import itertools
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from evaluation.evaluator import TrajPredictionEvaluator
from evaluation.from_files import MAIN, Item
from evaluation.predictions import write_predictions
from evaluation.report import build_report, format_report, variant_key, write_report
from evaluation.scene_totals import TOTALS_FILE, write_totals
from evaluation.scores import Scores
from evaluation.split import Split
from evaluation.submission import Submission, submission_type
from evaluation.tally import Scored, Tally
from utils.errors import UserError, some
from utils.files import new_folder, remove_leftovers
from utils.locks import FolderLock

SCORE_FILES = ("metrics.json", "report.json", "scenes.csv")
_PREDICTIONS = "predictions.parquet"


@contextmanager
def lock_results(folder: Path) -> Iterator[None]:
    """The predictions and the scores in a folder belong together, so one eval.py writes there at a time."""
    refusal = f"another eval.py is writing {folder}. Wait for it, or choose another --output_dir."
    with FolderLock(folder / ".eval.lock", refusal):
        remove_leftovers(folder, [_PREDICTIONS, TOTALS_FILE, *SCORE_FILES])
        yield


class Evaluation:
    """Takes forecasts one scene at a time, on rank 0, and scores and writes them."""

    def __init__(
        self,
        args: Namespace,
        split: Split,
        miss_m: float,
        evaluator: TrajPredictionEvaluator | None = None,
        parameters: int | None = None,
    ) -> None:
        """`evaluator` brings the config's metrics. Without one, they are the data set's, with misses from `miss_m`.

        `parameters` counts the model's, for a submission that asks.
        """
        self.args, self.split = args, split
        evaluator = evaluator or TrajPredictionEvaluator({"miss_thres": miss_m})
        self.tally = tally = Tally(args, split, evaluator)
        self.scores, self.baseline, self.enters_scored = tally.scores, tally.baseline, tally.enters_scored
        self._submission = self._open_submission(parameters)
        self._evaluator = evaluator
        self.folder = args.output_dir or new_folder("eval")
        self.predictions: Path | None = self.folder / _PREDICTIONS
        inputs = [path.resolve() for path in (*args.predictions, args.baseline, args.labels) if path]
        if inputs == [self.predictions.resolve()] and args.predictions:
            self.predictions = None  # a file is being scored in its own folder
        outputs = [path.resolve() for path in (self.predictions, args.submission) if path]
        if taken := [path for path in outputs if (inputs + outputs).count(path) > 1]:
            raise UserError(f"{taken[0]} would be overwritten. Choose another --output_dir or --submission.")

    def _open_submission(self, parameters: int | None) -> Submission | None:
        split, spec = self.split, self.split.whole_spec
        info = dict(getattr(self.args, "submission_info", ()))
        if not self.args.submission:
            if info:
                raise UserError("--submission_info needs --submission FILE.")
            return None
        submission = submission_type(spec)(spec, split.scene_ids)
        if self.enters_scored and not submission.multi_agent:
            raise UserError(f"{spec.name} has no multi-agent challenge. Write its --submission with --agents focal.")
        if submission.needs_all_scored and split.agents not in ("scored", "all"):
            raise UserError(f"a --submission for {spec.name} holds all the scored agents. Leave out --agents.")
        if split.steps != spec.pred_len:
            raise UserError(f"a --submission needs all {spec.pred_len} steps, and only {split.steps} are predicted.")
        split.notes += submission.describe(info, parameters)
        return submission

    def run(self, items: Iterator[Item], facts: Callable[[], dict[str, Any]] = dict) -> None:
        self.write(itertools.starmap(self.tally.add, items), facts)

    def write(self, scenes: Iterator[Scored], facts: Callable[[], dict[str, Any]] = dict) -> None:
        """`scenes` come from this evaluation's `tally`, which scores them as they pass."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with lock_results(self.folder):
            self._write_forecasts(scenes)
            self._note_coverage()
            self.report(facts())

    def _write_forecasts(self, scenes: Iterator[Scored]) -> None:
        args, split = self.args, self.split
        with ExitStack() as files:
            submit = self._submission and files.enter_context(self._submission.written_to(args.submission))
            write = self.predictions and files.enter_context(write_predictions(self.predictions, split.spec))
            for forecast, entered in tqdm(scenes, total=len(split.scene_ids), unit="scene", disable=args.no_pbar):
                if write:
                    write(forecast)
                if submit:
                    submit(forecast.take(entered))

    def _note_coverage(self) -> None:
        split, coverage = self.split, self.tally.coverage
        split.notes += coverage.notes(self.scores[MAIN].rules.k if split.labelled else None)
        if coverage.without_forecast:
            split.left_out["agents without a forecast"] = coverage.without_forecast

    def report(self, facts: dict[str, Any]) -> None:
        notes, scores = self.split.notes, self.scores.pop(MAIN, None)
        for name in (*SCORE_FILES, TOTALS_FILE):  # they were about the predictions that these replace
            (self.folder / name).unlink(missing_ok=True)
        if scores and scores.unlabelled:
            notes.append(
                f"{len(scores.unlabelled)} scenes have no future and are not scored: {some(scores.unlabelled)}"
            )
        if scores and scores.scene_ids:
            notes += scores.notes()
            about: dict[str, Any] = {"data_set": self._describe_data(), "notes": notes, "left_out": self.split.left_out}
            about["higher_is_better"] = self._higher_is_better(scores)
            report = build_report(scores, self.scores, facts | about)
            self._write_totals(scores)
            write_report(self.folder, report, scores)
            print(f"\n{format_report(report)}\n")
        if "parameters" in facts:
            print("{parameters:,} parameters; {latency_ms:.2f} ms a scene in batches of {batch_size}".format(**facts))
        for note in notes:
            print(f"note: {note}")
        if self.args.submission and self.split.is_whole:
            print(f"submission, validated: {self.args.submission}")
        elif self.args.submission:
            print(f"submission, NOT COMPLETE, for the reason noted above: {self.args.submission}")
        print(f"results for {len(self.split.scene_ids)} scenes: {self.folder}")

    def _higher_is_better(self, scores: Scores) -> list[str]:
        keys = scores.higher_is_better
        of_variants = [variant_key(label, key) for label in self.scores for key in keys]
        return [*keys, *of_variants, *getattr(self._evaluator, "higher_is_better", ())]

    def _write_totals(self, scores: Scores) -> None:
        totals = scores.headline()
        for label, other in self.scores.items():
            totals |= {variant_key(label, name): total for name, total in other.headline().items()}
        write_totals(self.folder / TOTALS_FILE, scores.scene_ids, totals, self.tally.futures)

    def _describe_data(self) -> dict[str, Any]:
        spec, store = self.split.spec, self.split.store
        steps = {"step_s": spec.step_s, "obs_len": spec.obs_len, "pred_len": spec.pred_len}
        challenge = {"interactive": True} if spec.interactive else {}
        return {"name": spec.name, "variant": store.variant if store else ""} | steps | challenge
