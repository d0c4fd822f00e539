"""Draw scenes and their forecasts."""

from argparse import ArgumentParser
from pathlib import Path

from utils.flags import SPLITS, add_recording_flags, add_trust_flags, at_least, new_parser, positive


def build_parser() -> ArgumentParser:
    parser = new_parser(
        "Draw a scene and its forecasts. No display is needed.",
        "python visualize.py --features_dir features/av1 --worst 3 --predictions ours.parquet --output worst.png",
        "python visualize.py --recording drive.csv --lanes roads.geojson --model_path best.tar --output drive.gif",
    )
    group = parser.add_argument_group("scene")
    group.add_argument("--features_dir", type=Path, metavar="DIR", help="what preprocess.py wrote")
    group.add_argument("--mode", choices=SPLITS, default="val", help="default: %(default)s")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add("--scene", metavar="ID")
    add("--worst", type=at_least(1), metavar="N", help="the scenes with the first file's highest error")
    add("--differ", type=at_least(1), metavar="N", help="the scenes on which the first two files differ most")
    add("--recording", metavar="ID", help="animate one of the features' recordings; or a log's folder, or a table")
    group.add_argument("--by", metavar="COLUMN", help="of scenes.csv, for --worst and --differ; default: minfde_k")
    group.add_argument("--where", nargs="+", default=[], metavar="TEST", help="as in kind=cyclist 'speed_m_s>5'")
    add = add_recording_flags(parser, "show every Nth scene; default: 100 at the most")
    add("--model_path", metavar="CKPT", help="forecast every agent with this, in place of --predictions")
    add_trust_flags(parser)
    add = parser.add_argument_group("figure").add_argument
    add("--predictions", nargs="+", default=[], type=Path, metavar="FILE", help="one panel each")
    add("--output", type=Path, required=True, metavar="FILE", help=".png, .svg, .pdf, .gif; or one .html of many")
    add("--titles", nargs="+", default=[], metavar="TEXT", help="one for each file; default: its path")
    add("--title", metavar="TEXT", help="above all panels, or '' for none; default: the scene's id")
    add("--no_errors", action="store_false", dest="errors", help="do not say how far off each forecast is")
    add("--inches", type=positive, default=6, metavar="WIDTH", help="of a panel; default: %(default)s")
    add("--zoom", type=positive, default=1, metavar="TIMES", help="2 is closer and 0.5 wider; default: %(default)s")
    add("--heading_up", action="store_true", help="turn the scene so that the focal agent heads up")
    add("--other_modes", type=at_least(0), default=3, metavar="N", help="of each other agent; default: %(default)s")
    about_routes = "with a Routecast's --model_path, also draw an agent's routes and mixture; default: the focal one"
    add("--routes", nargs="?", const="", metavar="TRACK", help=about_routes)
    add("--world_panels", type=at_least(1), default=0, metavar="N", help="a panel each for a joint file's N worlds")
    return parser


if __name__ == "__main__":
    build_parser().parse_args()  # --help and typing mistakes answer before the slow imports

import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from data.readers.tracks import with_pair_as_targets
from data.recordings import read_recording
from data.recordings.layouts import Layout, files_with
from data.scene import Scene
from data.stack import crop
from data.store import Store
from data.vocabulary import RECORDINGS, Role
from evaluation.failures import Failure, find_failures, page
from evaluation.plot import Panel, draw, save_recording, save_scene
from evaluation.split import is_interactive, open_predictions
from loader import Predictor
from utils.errors import UserError, nearest, run_script
from utils.files import atomic, file_name
from utils.processes import keep_freed_memory

SUFFIXES = (".png", ".svg", ".pdf", ".gif")
RECORDING_FRAMES = 100  # the most, unless --stride says otherwise
_OPTIONS = ("inches", "title", "zoom", "heading_up", "other_modes", "world_panels", "errors")  # flags that `draw` takes
ID_BYTES = 150  # of a scene's id in a file's name, which may have 255 in all


def with_focal(scene: Scene, track_id: str) -> Scene:
    """Make this track the focal agent, which a figure highlights."""
    role = np.where(scene.tracks.ids == track_id, Role.FOCAL.value, scene.tracks.role.clip(Role.SCORED.value))
    return replace(scene, tracks=replace(scene.tracks, role=role.astype(scene.tracks.role.dtype)))


def save(scene: Scene, panels: Sequence[Panel], path: Path, **options: Any) -> None:
    """Draw a scene into a picture, or a GIF. The options are those of `draw`."""
    with atomic(path) as scratch:
        if path.suffix.lower() == ".gif":
            save_scene(scene, panels, scratch, options)
        else:
            draw(scene, panels, **options).savefig(scratch)
    print(path)


def with_its_map(store: Store, scene_id: str) -> Scene:
    """Read a scene with its whole map, for the lanes' boundaries and marks, if the store has that."""
    scene = store.find(scene_id)
    try:
        return store.view(whole_map=True).find(scene_id)
    except UserError as error:
        print(f"note: lane boundaries and marks are not drawn: {error}")
        return scene


class TitledForecasts:
    """The forecasts to draw, from prediction files or from a model, with a title each."""

    def __init__(self, args: Namespace) -> None:
        if args.model_path and args.predictions:
            raise UserError("give --predictions or --model_path, not both.")
        self.files = [open_predictions(path) for path in args.predictions]
        self.predictor = None
        if args.model_path:
            self.predictor = Predictor.from_checkpoint(
                args.model_path, shipped_only=args.shipped_only, trust_code=args.trust_code
            )
        paths = [Path(args.model_path)] if args.model_path else args.predictions
        self.titles = args.titles or ["/".join(path.parts[-2:]) for path in paths]
        if len(self.titles) != len(paths):
            raise UserError(
                f"--titles has {len(self.titles)} titles for {len(paths)} files of --predictions. Give one each."
            )

    def with_panels(self, scene: Scene) -> tuple[Scene, list[Panel]]:
        """Return the scene, cropped to what the forecasts saw, and a panel for each forecast."""
        if self.predictor:
            forecasts = [self.predictor.predict(scene)]
            scene = crop(scene, min(scene.obs_len, self.predictor.horizon.obs_len), forecasts[0].xy.shape[2])
        else:
            scene = crop(scene, *(self.files[0].horizon(scene.spec) if self.files else scene.spec.horizon))
            scene = with_pair_as_targets(scene) if is_interactive(self.files) else scene
            forecasts = [file.forecast(scene.id, scene.tracks.ids[0], scene.spec.pred_len) for file in self.files]
        return scene, list(zip(self.titles, forecasts, strict=True))


def scenes_in_store(args: Namespace) -> dict[int, Scene]:
    """Read the scenes that were cut from a recording, by the step of their present."""
    store = Store(args.features_dir / args.mode)
    if not store.variant.startswith(RECORDINGS):
        raise UserError(f"{store.folder} was not cut from recordings. Name one of its scenes with --scene.")
    cities = store.column("city")
    scene_ids = store.column("id")[cities == args.recording]
    if not len(scene_ids):
        raise UserError(f"{store.folder} has no recording {args.recording}. {nearest(args.recording, set(cities))}")
    return {int(name.rpartition("-")[2]): with_its_map(store, name) for name in _shown(scene_ids, args.stride)}


def scenes_in_file(args: Namespace, predictor: Predictor | None) -> dict[int, Scene]:
    """Cut scenes from a recording's file, from its start to its end, by the step of their present."""
    if predictor is None or predictor.spec is None or not Path(args.recording).exists():
        raise UserError("--recording takes an id with --features_dir; or a log's folder or a table, with --model_path.")
    given = Layout.given(args.columns, args.types, args.clock_hz)
    recording = (
        read_recording(files_with(Path(args.recording)), args.lanes or (), given).checked(predictor.spec).alone()
    )
    print(recording)
    windows = recording.windows(predictor.spec)
    return {now: windows.scene(now) for now in _shown(range(len(windows)), args.stride) if windows.has_agents(now)}


def _shown(frames: Any, stride: int | None) -> Any:
    if stride is None and len(frames) > RECORDING_FRAMES:
        stride = math.ceil(len(frames) / RECORDING_FRAMES)
        print(f"note: one scene in {stride} is shown. --stride 1 shows all {len(frames)}")
    return frames[::stride]


def animate_recording(args: Namespace, forecasts: TitledForecasts, options: dict[str, Any]) -> None:
    scenes = scenes_in_store(args) if args.features_dir else scenes_in_file(args, forecasts.predictor)
    frames = [(now, *forecasts.with_panels(scene)) for now, scene in scenes.items()]
    with atomic(args.output) as scratch:
        save_recording(frames, scratch, options)
    print(args.output)


def draw_scenes(args: Namespace, forecasts: TitledForecasts, options: dict[str, Any]) -> None:
    store = Store(args.features_dir / args.mode)
    if args.scene:
        whole = with_its_map(store, args.scene)
        scene, panels = forecasts.with_panels(whole)
        if args.routes is not None and forecasts.predictor:
            track_id = args.routes or scene.tracks.ids[scene.tracks.role.argmin()]
            options = options | {"sketch": forecasts.predictor.sketch(whole, track_id)}
            scene = with_focal(scene, track_id)
        save(scene, panels, args.output, **options)
        return

    def drawn(failure: Failure) -> tuple[Scene, list[Panel]]:
        scene, panels = forecasts.with_panels(with_its_map(store, failure.scene_id))
        return with_focal(scene, failure.track_id), panels

    by = args.by or "minfde_k"
    failures = find_failures(store, forecasts.files, args.worst or args.differ, by, args.where, bool(args.differ))
    if args.output.suffix.lower() == ".html":
        title = f"The {'largest differences in' if args.differ else 'highest'} {by}"
        title, options["title"] = args.title or title + f", where {' and '.join(args.where)}" * bool(args.where), ""
        figures = ((failure, draw(*drawn(failure), **options)) for failure in failures)
        with atomic(args.output) as scratch:
            scratch.write_text(page(title, forecasts.titles, figures), encoding="utf-8")
        print(args.output)
        return
    for rank, failure in enumerate(failures, 1):
        short_id = file_name(failure.scene_id).encode()[:ID_BYTES].decode(errors="ignore")
        save(*drawn(failure), args.output.with_stem(f"{args.output.stem}-{rank:02d}-{short_id}"), **options)


def check_flags(args: Namespace) -> None:
    suffixes = (".gif",) if args.recording else SUFFIXES if args.scene else (*SUFFIXES, ".html")
    if args.output.suffix.lower() not in suffixes:
        raise UserError(f"--output {args.output} must end in one of {', '.join(suffixes)}.")
    if not (args.features_dir or args.recording):
        raise UserError("name the folder that preprocess.py wrote with --features_dir.")
    if args.routes is not None and not (args.scene and args.model_path):
        raise UserError("--routes needs --scene and --model_path.")
    if (args.by or args.where) and not (args.worst or args.differ):
        raise UserError("--by and --where are for --worst and --differ.")
    if args.stride and not args.recording:
        raise UserError("--stride is for --recording.")
    if (args.lanes or args.columns or args.types or args.clock_hz) and args.features_dir:
        raise UserError("--lanes, --columns, --types and --clock_hz are for a --recording that is a table.")


def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    check_flags(args)
    keep_freed_memory()
    options = {name: getattr(args, name) for name in _OPTIONS}
    (animate_recording if args.recording else draw_scenes)(args, TitledForecasts(args), options)


if __name__ == "__main__":
    run_script(main)
