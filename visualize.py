"""Draw scenes and their forecasts."""

from utils.flags import visualize_flags

if __name__ == "__main__":
    visualize_flags().parse_args()  # --help and typing mistakes answer before the slow imports

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from data.scene import Scene
from data.store import Store
from data.window import crop
from evaluation.metrics.displacement import Displacement
from evaluation.plot import Panel, draw
from evaluation.predictions import PredictionFile
from evaluation.scores import Scores
from evaluation.split import Split
from utils.errors import UserError, run_script
from utils.files import atomic, file_name

SUFFIXES = (".png", ".svg", ".pdf", ".gif")
GIF_FRAMES = 25
ID_BYTES = 150  # of a scene's id in a file's name, which may have 255 in all


def worst_scenes(store: Store, files: Sequence[PredictionFile], count: int) -> list[str]:
    if not files or not store.labelled:
        raise UserError("--worst needs --predictions, and a split with labels.")
    split = Split(store, None, None, allow_partial=True, horizon=files[0].horizon(store.spec))
    scores = Scores(split.spec, joint=False, metric_types=[Displacement])
    split.match(files[0])
    for note in split.notes:
        print(f"note: {note}")
    for truth in map(split.truth, split.scene_ids):
        forecast = files[0].forecast(truth.scene_id, truth.track_ids[0])
        scores.add(truth, forecast)
    return list(scores.worst(count))


def save(scene: Scene, panels: Sequence[Panel], path: Path) -> None:
    with atomic(path) as scratch, rc_context({"svg.fonttype": "none"}):
        if path.suffix.lower() != ".gif":
            draw(scene, panels).savefig(scratch)
            return
        steps = scene.tracks.valid.shape[1] if scene.labelled else scene.obs_len
        stride, frames = steps // GIF_FRAMES or 1, []
        for step in range((steps - 1) % stride, steps, stride):
            canvas = FigureCanvasAgg(draw(scene, panels, step))
            canvas.draw()
            frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
        durations_ms = [round(1e3 * scene.spec.step_s * stride)] * (len(frames) - 1) + [1500]
        frames[0].save(scratch, save_all=True, append_images=frames[1:], duration=durations_ms, loop=0)


def main(argv: list[str] | None = None) -> None:
    args = visualize_flags().parse_args(argv)
    if args.output.suffix.lower() not in SUFFIXES:
        raise UserError(f"--output {args.output} must end in one of {', '.join(SUFFIXES)}.")
    store = Store(args.features_dir / args.mode)
    files = [PredictionFile(path) for path in args.predictions]
    horizon = files[0].horizon(store.spec) if files else store.spec.horizon
    titles = ["/".join(path.parts[-2:]) for path in args.predictions]
    for rank, scene_id in enumerate(worst_scenes(store, files, args.worst) if args.worst else [args.scene], 1):
        scene = crop(store.find(scene_id), *horizon)
        forecasts = [file.forecast(scene_id, scene.tracks.ids[0], horizon.pred_len) for file in files]
        path = args.output
        if args.worst:
            short_id = file_name(scene_id).encode()[:ID_BYTES].decode(errors="ignore")
            path = path.with_stem(f"{path.stem}-{rank:02d}-{short_id}")
        save(scene, list(zip(titles, forecasts, strict=True)), path)
        print(path)


if __name__ == "__main__":
    run_script(main)
