"""The file that lists what a feature store holds, and what to tell a user whose folder has none."""

import json
from pathlib import Path
from typing import Any

from utils.errors import UserError, some

FORMAT = "lanecast-features"
VERSION = 2  # version 1 had no details, and only the two Argoverse data sets
MANIFEST = "manifest.json"
UNFINISHED = "unfinished.json"
SMALL_SCENES = 1024  # what --small keeps of a split
Entry = dict[str, Any]  # a file in the manifest: its name, its size and its checksum


def read_manifest(folder: Path) -> dict[str, Any]:
    command = command_for(folder)
    if (folder / UNFINISHED).exists():
        raise UserError(
            f"{folder} is unfinished: preprocessing was stopped, or met broken scenes. Run `{command}` again; "
            "it goes on where it stopped. Add --skip_bad to do without broken scenes."
        )
    if not (folder / MANIFEST).is_file():
        if next(folder.glob("*.pkl"), None) or next(folder.parent.glob("*.pkl"), None):
            raise UserError(f"{folder} holds SIMPL's pickles, which are not read. Run `{command}` on the raw data.")
        if (folder.parent / MANIFEST).is_file():
            raise UserError(f"{folder.parent} is one split. Give the folder above it as --features_dir.")
        if folds := sorted(path.parents[1].name for path in folder.parent.glob(f"*/{folder.name}/{MANIFEST}")):
            raise UserError(
                f"no features in {folder}, but {folder.parent} holds {some(folds)}. Give one of those as "
                "--features_dir."
            )
        raise UserError(f"no features in {folder}. Write them with `{command}`.")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        known, newer = manifest["format"] == FORMAT, manifest["version"] > VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(folder, f"{MANIFEST} is unreadable") from error
    if not known:
        raise UserError(f"{folder} is not a Lanecast feature store. Write one with `{command}`.")
    if newer:
        raise UserError(f"{folder} has format {manifest['version']}, and this release reads {VERSION}. Upgrade it.")
    return manifest


def gaps_in(manifest: dict[str, Any]) -> list[str]:
    """A sentence for each way in which the store holds less than its split."""
    gaps = []
    skipped = manifest["skipped"]
    read = manifest["scenes"] + len(skipped)
    whole = manifest.get("split_scenes")  # release 0.1.0 did not record it
    if whole is None and read == SMALL_SCENES:
        gaps.append(f"this store has {read} scenes, so it may have been cut by --small. Preprocess again to be sure")
    if whole is not None and read < whole:
        gaps.append(f"this store was cut by --small: it has the first {read} of the split's {whole} scenes")
    if skipped:
        gaps.append(f"{len(skipped)} broken scenes were skipped in preprocessing: {some(skipped, 3)}")
    return gaps


def command_for(folder: Path) -> str:
    return f"python preprocess.py --data_dir RAW --save_dir {folder.parent}"


def damaged(folder: Path, cause: str) -> UserError:
    return UserError(f"{folder} is damaged: {cause}. Run the same preprocess.py command again to mend it.")
