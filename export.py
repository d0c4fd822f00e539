"""Write a Routecast or Lanecast model to ONNX, or any checkpoint's weights without the state of its training."""

from argparse import ArgumentParser
from pathlib import Path

from utils.flags import add_trust_flags, new_parser


def build_parser() -> ArgumentParser:
    parser = new_parser(
        "Write a Routecast or Lanecast model to ONNX: tracks and lanes in, forecasts out. Or write weights alone.",
        "python export.py --model_path runs/first/best.tar --output routecast.onnx",
    )
    add = parser.add_argument_group("files").add_argument
    add("--model_path", required=True, metavar="CKPT")
    add("--output", type=Path, required=True, metavar="FILE", help=".onnx, or .tar for a checkpoint of weights alone")
    add("--masks", action="store_true", help="add the input lane_valid, for lanes that are padded to a fixed size")
    add_trust_flags(parser)
    return parser


if __name__ == "__main__":
    build_parser().parse_args()  # --help and typing mistakes answer before the slow imports

import logging
import warnings
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from data.road_map import Signal
from data.scene import Scene
from data.synthetic import Synthetic
from loader import Predictor
from models.lanecast import Lanecast
from models.lanecast.portable import PortableLanecast
from models.portable import axis_of, onnx_inputs, padded
from models.routecast.network import Routecast
from models.routecast.portable import PortableRoutecast
from utils.checkpoint import load_checkpoint, save_checkpoint
from utils.errors import UserError, run_script
from utils.files import atomic

VERSION = 1
TOLERANCE_M = 1e-3
_PADDING = 3  # rows of it in the scenes that a model with masks is traced and checked with
_MOST_ROWS = 2**24  # PyTorch 2.6 cannot trace a size that has no bound
_TRAINING_STATE = ("opt_state", "scaler", "loss_state", "live_state_dict", "history")


def export(net: Lanecast | Routecast, example: Scene, path: Path, masks: bool = False) -> None:
    from onnxscript import optimizer

    inputs = _inputs(net, example, masks)
    portable = PortableRoutecast(net) if isinstance(net, Routecast) else PortableLanecast(net)
    sizes = {axis: torch.export.Dim(axis, max=_MOST_ROWS) for axis in map(axis_of, inputs)}
    # On Routecast's large graph, optimising takes as long as all the rest. Folding the constants is enough.
    options: dict[str, Any] = {"optimize": False} if isinstance(net, Routecast) else {}
    for library in ("torch.onnx", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            portable.eval(),
            (),
            kwargs={name: torch.from_numpy(values) for name, values in inputs.items()},
            input_names=list(inputs),
            output_names=portable.outputs,
            dynamic_shapes={name: {0: sizes[axis_of(name)]} for name in inputs},
            dynamo=True,
            verbose=False,
            **options,
        )
    assert program is not None
    if isinstance(net, Routecast):
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
    about = {"lanecast_onnx_version": VERSION, "data_ver": example.data_ver, "step_s": example.spec.step_s}
    program.model.metadata_props.update({key: str(value) for key, value in about.items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path, external_data=False)


def _inputs(net: Lanecast | Routecast, scene: Scene, masks: bool) -> dict[str, np.ndarray]:
    inputs = onnx_inputs(scene, links=isinstance(net, Routecast))
    sizes = len(scene.tracks.ids), len(scene.lanes.xy), len(inputs.get("lane_links", ()))
    return padded(inputs, *(size + _PADDING for size in sizes)) if masks else inputs


def disagreement_m(path: Path, predictor: Predictor, scene: Scene, masks: bool = False) -> float:
    """Return the largest distance between ONNX Runtime's forecast of a scene and PyTorch's."""
    import onnxruntime

    inputs = _inputs(predictor.net, scene, masks)
    try:
        xy = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)[0]
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise UserError(
            f"PyTorch {torch.__version__} exported a graph that ONNX Runtime cannot run, so nothing was written. "
            f"Export the same checkpoint with PyTorch 2.13. The cause was: {error}"
        ) from error
    expected = predictor.predict(scene)
    rows = [scene.tracks.ids.tolist().index(track) for track in expected.track_ids]
    return float(np.abs(xy[rows] + scene.origin - expected.xy).max())


def _with_signals(scene: Scene) -> Scene:
    """Give a synthetic scene's lane pieces each state of a signal in turn, if its data set has signals."""
    if not scene.spec.has_signals:
        return scene
    state = np.arange(len(scene.lanes.xy)) % len(Signal)
    return replace(scene, lanes=replace(scene.lanes, signal=state[:, None].repeat(scene.spec.steps, 1)))


def export_weights(source: str, path: Path) -> None:
    """Copy a checkpoint without its optimiser and its history. Its config and its record of training data stay."""
    checkpoint = load_checkpoint(source)
    if "format" not in checkpoint:
        raise UserError(f"{source} was not written by train.py, so it has no config to keep with its weights.")
    if path.exists() and "opt_state" in load_checkpoint(path):
        raise UserError(f"{path} is the checkpoint of a run, which would be lost. Choose another --output.")
    save_checkpoint(path, {key: value for key, value in checkpoint.items() if key not in _TRAINING_STATE})
    print(f"{path}: {path.stat().st_size:,} bytes, of {Path(source).stat().st_size:,}")


def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    if args.output.suffix.lower() not in (".onnx", ".tar"):
        raise UserError(f"--output {args.output} must end in .onnx, or in .tar for the weights alone.")
    if args.output.suffix.lower() == ".tar":
        export_weights(args.model_path, args.output)
        return
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(f"exporting needs more packages: pip install {' '.join(missing)}")
    predictor = Predictor.from_checkpoint(
        args.model_path, "cpu", shipped_only=args.shipped_only, trust_code=args.trust_code
    )
    if not isinstance(predictor.net, Lanecast | Routecast):
        name = type(predictor.net).__name__
        raise UserError(f"{args.model_path} holds a {name}; only Lanecast and Routecast can be exported.")
    if isinstance(predictor.net, Routecast) and type(predictor.net).extra_features is not Routecast.extra_features:
        raise UserError(f"the network of {args.model_path} has extra_features, which an export has no inputs for.")
    uses_heading = predictor.net.settings.use_heading
    assert predictor.spec is not None
    scenes = Synthetic(2, data_ver=replace(predictor.spec, has_motion=predictor.spec.has_motion or uses_heading))
    traced, checked = (_with_signals(scenes.read(item)) for item in scenes.items)
    with atomic(args.output) as scratch:
        export(predictor.net, traced, scratch, args.masks)
        gap_m = disagreement_m(scratch, predictor, checked, args.masks)
        if not gap_m < TOLERANCE_M:
            raise UserError(f"ONNX Runtime is {gap_m:.4f} m from PyTorch, so {args.output} was not written.")
    print(f"{args.output}: within {1e3 * gap_m:.3f} mm of PyTorch on a scene that it was not traced with")


if __name__ == "__main__":
    run_script(main)
