"""Draw scenes and their forecasts."""

from utils.flags import visualize_flags

if __name__ == "__main__":
    visualize_flags().parse_args()  # --help and typing mistakes answer before the slow imports

import math
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data.recordings.recording import read_recording
from data.recordings.source import RECORDINGS
from data.scene import Scene
from data.store import Store
from data.tracks import with_pair_as_targets
from data.window import crop
from evaluation.animation import GIF_FRAMES as GIF_FRAMES  # released names
from evaluation.animation import LAST_FRAME_MS as LAST_FRAME_MS
from evaluation.animation import save_recording, save_scene
from evaluation.from_files import is_interactive, open_predictions
from evaluation.metrics.displacement import Displacement
from evaluation.plot import Panel, draw
from evaluation.predictions import PredictionFile
from evaluation.scores import Scores
from evaluation.split import Split
from loader import Predictor
from utils.errors import UserError, nearest, run_script
from utils.files import atomic, file_name

SUFFIXES = (".png", ".svg", ".pdf", ".gif")
RECORDING_FRAMES = 100  # the most, unless --stride says otherwise
_OPTIONS = ("inches", "title", "zoom", "heading_up", "other_modes", "world_panels", "errors")  # flags that `draw` takes
ID_BYTES = 150  # of a scene's id in a file's name, which may have 255 in all


def worst_scenes(store: Store, files: Sequence[PredictionFile], count: int) -> list[str]:
    if not files or not store.labelled:
        raise UserError("--worst needs --predictions, and a split with labels.")
    split = Split(store, None, None, True, files[0].horizon(store.spec), files[0].interactive)
    scores = Scores(split.spec, joint=False, metric_types=[Displacement])
    split.match(files[0])
    for note in split.notes:
        print(f"note: {note}")
    for truth in map(split.truth, split.scene_ids):
        forecast = files[0].forecast(truth.scene_id, truth.track_ids[0])
        scores.add(truth, forecast)
    return list(scores.worst(count))


def save(scene: Scene, panels: Sequence[Panel], path: Path, **options: Any) -> None:
    """The options are those of `draw`."""
    with atomic(path) as scratch:
        if path.suffix.lower() == ".gif":
            save_scene(scene, panels, scratch, options)
        else:
            draw(scene, panels, **options).savefig(scratch)


def with_its_map(store: Store, scene_id: str) -> Scene:
    """The whole map holds the lanes' boundaries and marks. A store that lacks it can still be drawn."""
    scene = store.find(scene_id)
    try:
        return store.view(whole_map=True).find(scene_id)
    except UserError as error:
        print(f"note: lane boundaries and marks are not drawn: {error}")
        return scene


class Forecasts:
    """Those of the prediction files, or of the model, with a title each."""

    def __init__(self, args: Namespace) -> None:
        if args.model_path and args.predictions:
            raise UserError("give --predictions or --model_path, not both.")
        self.files = [open_predictions(path) for path in args.predictions]
        self.predictor = None
        if args.model_path:
            self.predictor = Predictor.from_checkpoint(args.model_path, shipped_only=args.shipped_only)
        paths = [Path(args.model_path)] if args.model_path else args.predictions
        self._titles = args.titles or ["/".join(path.parts[-2:]) for path in paths]
        if len(self._titles) != len(paths):
            raise UserError(
                f"--titles has {len(self._titles)} titles for {len(paths)} files of --predictions. Give one each."
            )

    def with_panels(self, scene: Scene) -> tuple[Scene, list[Panel]]:
        """The scene is cropped to what the forecasts saw."""
        if self.predictor:
            forecasts = [self.predictor.predict(scene)]
            scene = crop(scene, *self.predictor.horizon)
        else:
            scene = crop(scene, *(self.files[0].horizon(scene.spec) if self.files else scene.spec.horizon))
            scene = with_pair_as_targets(scene) if is_interactive(self.files) else scene
            forecasts = [file.forecast(scene.id, scene.tracks.ids[0], scene.spec.pred_len) for file in self.files]
        return scene, list(zip(self._titles, forecasts, strict=True))


def scenes_in_store(args: Namespace) -> dict[int, Scene]:
    """Those of the recording that are shown, by the step of their present."""
    store = Store(args.features_dir / args.mode)
    if store.variant != RECORDINGS:
        raise UserError(f"{store.folder} was not cut from recordings. Name one of its scenes with --scene.")
    cities = store.column("city")
    scene_ids = store.column("id")[cities == args.recording]
    if not len(scene_ids):
        raise UserError(f"{store.folder} has no recording {args.recording}. {nearest(args.recording, set(cities))}")
    return {int(name.rpartition("-")[2]): with_its_map(store, name) for name in _shown(scene_ids, args.stride)}


def scenes_in_file(args: Namespace, predictor: Predictor | None) -> dict[int, Scene]:
    """Likewise, from the recording's start to its end."""
    if predictor is None or predictor.spec is None or not Path(args.recording).exists():
        raise UserError("--recording takes an id with --features_dir; or a log's folder or a table, with --model_path.")
    recording = read_recording(Path(args.recording), args.lanes or (), args.clock_hz, predictor.spec.step_s)
    for note in recording.notes:
        print(f"note: {note}")
    windows = recording.windows(predictor.spec)
    return {now: windows.scene(now) for now in _shown(range(len(windows)), args.stride) if windows.has_agents(now)}


def _shown(frames: Any, stride: int | None) -> Any:
    if stride is None and len(frames) > RECORDING_FRAMES:
        stride = math.ceil(len(frames) / RECORDING_FRAMES)
        print(f"note: one scene in {stride} is shown. --stride 1 shows all {len(frames)}")
    return frames[::stride]


def animate_recording(args: Namespace, forecasts: Forecasts, options: dict[str, Any]) -> None:
    scenes = scenes_in_store(args) if args.features_dir else scenes_in_file(args, forecasts.predictor)
    frames = [(now, *forecasts.with_panels(scene)) for now, scene in scenes.items()]
    with atomic(args.output) as scratch:
        save_recording(frames, scratch, options)
    print(args.output)


def draw_scenes(args: Namespace, forecasts: Forecasts, options: dict[str, Any]) -> None:
    store = Store(args.features_dir / args.mode)
    scene_ids = worst_scenes(store, forecasts.files, args.worst) if args.worst else [args.scene]
    for rank, scene_id in enumerate(scene_ids, 1):
        path = args.output
        if args.worst:
            short_id = file_name(scene_id).encode()[:ID_BYTES].decode(errors="ignore")
            path = path.with_stem(f"{path.stem}-{rank:02d}-{short_id}")
        save(*forecasts.with_panels(with_its_map(store, scene_id)), path, **options)
        print(path)


def check_flags(args: Namespace) -> None:
    suffixes = (".gif",) if args.recording else SUFFIXES
    if args.output.suffix.lower() not in suffixes:
        raise UserError(f"--output {args.output} must end in one of {', '.join(suffixes)}.")
    if not (args.features_dir or args.recording):
        raise UserError("name the folder that preprocess.py wrote with --features_dir.")
    if args.stride and not args.recording:
        raise UserError("--stride is for --recording.")
    if (args.lanes or args.clock_hz) and args.features_dir:
        raise UserError("--lanes and --clock_hz are for a --recording that is a table, without --features_dir.")


def main(argv: list[str] | None = None) -> None:
    args = visualize_flags().parse_args(argv)
    check_flags(args)
    options = {name: getattr(args, name) for name in _OPTIONS}
    (animate_recording if args.recording else draw_scenes)(args, Forecasts(args), options)


if __name__ == "__main__":
    run_script(main)
