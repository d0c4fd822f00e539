"""Draw scenes and their forecasts."""

from utils.flags import visualize_flags

if __name__ == "__main__":
    visualize_flags().parse_args()  # --help and typing mistakes answer before the slow imports

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from data.scene import Scene
from data.store import Store
from data.tracks import with_pair_as_targets
from data.window import crop
from evaluation.from_files import is_interactive, open_predictions
from evaluation.metrics.displacement import Displacement
from evaluation.plot import Panel, draw
from evaluation.predictions import PredictionFile
from evaluation.scores import Scores
from evaluation.split import Split
from utils.errors import UserError, run_script
from utils.files import atomic, file_name

SUFFIXES = (".png", ".svg", ".pdf", ".gif")
GIF_FRAMES = 25
LAST_FRAME_MS = 1500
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
            _save_animation(scene, panels, scratch, options)
        else:
            draw(scene, panels, **options).savefig(scratch)


def _save_animation(scene: Scene, panels: Sequence[Panel], path: Path, options: dict[str, Any]) -> None:
    steps = scene.tracks.valid.shape[1] if scene.labelled else scene.obs_len
    stride = steps // GIF_FRAMES or 1
    shown = range((steps - 1) % stride, steps, stride)
    figures = [draw(scene, panels, step, **options) for step in shown]
    size_in = np.max([figure.get_size_inches() for figure in figures], axis=0)  # a legend may grow as agents come
    frames = []
    for figure in figures:
        figure.set_size_inches(size_in)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    durations_ms = [round(1e3 * scene.spec.step_s * stride)] * (len(frames) - 1) + [LAST_FRAME_MS]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=durations_ms, loop=0)


def with_its_map(store: Store, scene_id: str) -> Scene:
    """The whole map holds the lanes' boundaries and marks. A store that lacks it can still be drawn."""
    scene = store.find(scene_id)
    try:
        return store.view(whole_map=True).find(scene_id)
    except UserError as error:
        print(f"note: lane boundaries and marks are not drawn: {error}")
        return scene


def main(argv: list[str] | None = None) -> None:
    args = visualize_flags().parse_args(argv)
    if args.output.suffix.lower() not in SUFFIXES:
        raise UserError(f"--output {args.output} must end in one of {', '.join(SUFFIXES)}.")
    store = Store(args.features_dir / args.mode)
    files = [open_predictions(path) for path in args.predictions]
    horizon = files[0].horizon(store.spec) if files else store.spec.horizon
    titles = args.titles or ["/".join(path.parts[-2:]) for path in args.predictions]
    if len(titles) != len(files):
        raise UserError(f"--titles has {len(titles)} titles for {len(files)} files of --predictions. Give one each.")
    options = {name: getattr(args, name) for name in _OPTIONS}
    for rank, scene_id in enumerate(worst_scenes(store, files, args.worst) if args.worst else [args.scene], 1):
        scene = crop(with_its_map(store, scene_id), *horizon)
        if is_interactive(files):
            scene = with_pair_as_targets(scene)
        forecasts = [file.forecast(scene_id, scene.tracks.ids[0], horizon.pred_len) for file in files]
        path = args.output
        if args.worst:
            short_id = file_name(scene_id).encode()[:ID_BYTES].decode(errors="ignore")
            path = path.with_stem(f"{path.stem}-{rank:02d}-{short_id}")
        save(scene, list(zip(titles, forecasts, strict=True)), path, **options)
        print(path)


if __name__ == "__main__":
    run_script(main)
