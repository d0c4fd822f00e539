"""The part of report.json that says what made its scores."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data.store import Store
from loader.loader import Loader
from utils.checkpoint import plain
from utils.provenance import describe_file, describe_program

_ABOUT_TRAINING = ("run_id", "epoch", "step", "settings")  # the keys of a checkpoint that say where it comes from


def provenance(args: Namespace, store: Store | None, loaders: Sequence[Loader] = ()) -> dict[str, Any]:
    """`loaders` has one for each model, and none where files are scored. Only an ensemble gets the key `ensemble`."""
    made_by = describe_program(getattr(args, "command", ()))
    made_by["working_directory"] = str(Path.cwd())
    made_by["models"] = [_describe_model(loader) for loader in loaders]
    made_by["predictions"] = [describe_file(path) for path in args.predictions]
    made_by["data"] = {
        "features_dir": str(Path(args.features_dir).resolve()) if store else None,
        "split": args.mode,
        "fingerprint": store.fingerprint if store else None,
        "labels": describe_file(args.labels) if args.labels else None,
    }
    members = len(loaders) + len(args.predictions)
    return {"made_by": made_by} | ({"ensemble": members} if members > 1 else {})


def _describe_model(loader: Loader) -> dict[str, Any]:
    """The config is the one that was run, after any --set."""
    checkpoint = None
    if loader.checkpoint is not None and loader.checkpoint_path is not None:
        training = {key: loader.checkpoint[key] for key in _ABOUT_TRAINING if key in loader.checkpoint}
        checkpoint = describe_file(loader.checkpoint_path) | plain(training)
    return {"checkpoint": checkpoint} | loader.config.stored()
