"""The folder that eval.py writes: predictions, a submission, scores and a report."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data.vocabulary import Role
from evaluation.intervals import groups_of
from evaluation.predictions import write_predictions
from evaluation.report import (
    TOTALS_FILE,
    build_report,
    format_report,
    spread_of,
    variant_key,
    write_report,
    write_totals,
)
from evaluation.scores import DRAW, MAIN, ScoreAccumulator, ScoredScene
from evaluation.split import Split
from evaluation.submission import Submission, submission_type
from utils.errors import UserError, some
from utils.files import new_folder, only_writer, remove_leftovers

_PREDICTIONS = "predictions.parquet"
_SCORE_FILES = ("metrics.json", "report.json", "scenes.csv", TOTALS_FILE)


class ResultsFolder:
    """Checks eval.py's output flags before any work is done, and then writes the results. Only rank 0 has one."""

    def __init__(self, args: Namespace, split: Split, parameters: int | None = None) -> None:
        """`parameters` counts the model's, for a submission that asks."""
        self.args, self.split = args, split
        is_multi_agent = split.agents == "scored" or "focal" not in (split.agents, split.spec.agents)
        self._last_role = Role.SCORED if is_multi_agent else Role.FOCAL  # of the agents that a submission takes
        self._submission = self._check_submission(parameters)
        self.folder = args.output_dir or new_folder("eval")
        self._predictions: Path | None = self.folder / _PREDICTIONS
        inputs = [path.resolve() for path in (*args.predictions, args.baseline, args.labels) if path]
        if inputs == [self._predictions.resolve()] and args.predictions:
            self._predictions = None  # a file is being scored in its own folder
        outputs = [path.resolve() for path in (self._predictions, args.submission) if path]
        if taken := [path for path in outputs if (inputs + outputs).count(path) > 1]:
            raise UserError(f"{taken[0]} would be overwritten. Choose another --output_dir or --submission.")

    def _check_submission(self, parameters: int | None) -> Submission | None:
        split, spec, info = self.split, self.split.whole_spec, dict(self.args.submission_info)
        if not self.args.submission:
            if info:
                raise UserError("--submission_info needs --submission FILE.")
            return None
        submission = submission_type(spec)(spec, split.scene_ids)
        if self._last_role == Role.SCORED and not submission.multi_agent:
            raise UserError(f"{spec.name} has no multi-agent challenge. Write its --submission with --agents focal.")
        if submission.needs_all_scored and split.agents not in ("scored", "all"):
            raise UserError(f"a --submission for {spec.name} holds all the scored agents. Leave out --agents.")
        if split.steps != spec.pred_len:
            raise UserError(f"a --submission needs all {spec.pred_len} steps, and only {split.steps} are predicted.")
        split.notes += submission.describe(info, parameters)
        return submission

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs of eval.py out, since the predictions and the scores in a folder belong together."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with only_writer(self.folder, "eval", "--output_dir"):
            remove_leftovers(self.folder, [_PREDICTIONS, *_SCORE_FILES])
            yield

    @contextmanager
    def forecast_writer(self) -> Iterator[Callable[[ScoredScene], None]]:
        """Yield a function that writes one scene's forecast. The files take their names if the block succeeds."""
        with ExitStack() as files:
            submit = self._submission and files.enter_context(self._submission.written_to(self.args.submission))
            predict = self._predictions and files.enter_context(
                write_predictions(self._predictions, self.split.spec, self.split.seen)
            )
            bar = files.enter_context(tqdm(total=len(self.split.scene_ids), unit="scene", disable=self.args.no_pbar))

            def write(scene: ScoredScene) -> None:
                if predict:
                    predict(scene.forecast)
                if submit:
                    submit(scene.forecast.take([name for name, role in scene.asked.items() if role <= self._last_role]))
                bar.update()

            yield write

    def report(
        self, accumulated: ScoreAccumulator, facts: dict[str, Any], higher_is_better: Sequence[str] = ()
    ) -> None:
        """Write and print the scores. `facts` go into report.json, and so do the user's `higher_is_better` keys."""
        split, notes = self.split, self.split.notes + accumulated.notes()
        if accumulated.without_forecast:
            split.left_out["agents without a forecast"] = accumulated.without_forecast
        for name in _SCORE_FILES:  # they were about the predictions that these replace
            (self.folder / name).unlink(missing_ok=True)

        if split.seen:
            notes.append(f"the model has trained on {split.seen} of these scenes, so this is no score on unseen data")
        others = dict(accumulated.by_variant)
        scores, draws = others.pop(MAIN, None), [others.pop(label) for label in list(others) if label.startswith(DRAW)]
        if scores and (unlabelled := scores.unlabelled):
            notes.append(f"{len(unlabelled)} scenes have no future and are not scored: {some(unlabelled)}")
        if scores and scores.scene_ids:
            notes += scores.notes()
            rising = scores.higher_is_better
            rising += [variant_key(label, key) for label in others for key in rising] + list(higher_is_better)
            about: dict[str, Any] = {"data_set": self._describe_data(), "notes": notes, "left_out": split.left_out}
            about |= {"seen": split.seen} if split.seen else {}
            about |= {"draws": spread_of([scores, *draws])} if draws else {}
            store = split.store
            groups = groups_of(scores.scene_ids, store.variant, split.spec.steps, store.groups) if store else None
            report = build_report(scores, others, facts | about | {"higher_is_better": rising}, groups)
            totals = scores.headline()
            for label, other in others.items():
                totals |= {variant_key(label, name): total for name, total in other.headline().items()}
            write_totals(self.folder / TOTALS_FILE, scores.scene_ids, totals, accumulated.future_checksums, groups)
            del totals
            write_report(self.folder, report, scores)
            print(f"\n{format_report(report)}\n")

        if "parameters" in facts:
            flops = "FLOPs that PyTorch cannot count" if facts["flops"] is None else f"{facts['flops']:,.0f} FLOPs"
            cost = "{parameters:,} parameters; {} and {latency_ms:.2f} ms a scene in batches of {batch_size}"
            print(cost.format(flops, **facts))
        for note in notes:
            print(f"note: {note}")
        if self.args.submission:
            verdict = "validated" if split.is_whole else "NOT COMPLETE, for the reason noted above"
            print(f"submission, {verdict}: {self.args.submission}")
        print(f"results for {len(split.scene_ids)} scenes: {self.folder}")

    def _describe_data(self) -> dict[str, Any]:
        spec, store = self.split.spec, self.split.store
        steps = {"step_s": spec.step_s, "obs_len": spec.obs_len, "pred_len": spec.pred_len}
        challenge = {"interactive": True} if spec.interactive else {}
        return {"name": spec.name, "variant": store.variant if store else ""} | steps | challenge
