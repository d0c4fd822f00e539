"""Finding files in a download, however it was unpacked."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from data import limits
from utils.errors import UserError, some

SPLIT_FOLDERS = {"train": ("train",), "val": ("val",), "test": ("test", "test_obs")}
_HIDDEN = (".", "~$", "__MACOSX")
_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst", ".zip", ".7z")


def split_folders(root: Path, mode: str | None) -> dict[str, Path]:
    """The splits under a data set's root; with `mode`, that split alone, which may be `root` itself."""
    require_folder(root)
    children = {child.name.lower(): child for child in root.iterdir() if child.is_dir()}
    folders = {}
    for split, names in SPLIT_FOLDERS.items():
        found = {children[name].resolve(): children[name] for name in names if name in children}
        if len(found) > 1 and mode in (None, split):
            raise UserError(f"{root} has both test and test_obs. Give one of them as --data_dir, with --mode test.")
        if found:
            folders[split] = next(iter(found.values()))
    if mode and folders and mode not in folders:
        refuse_archives(root, f"no {mode} split")
        raise UserError(f"{root} has no {mode} split, only {' and '.join(folders)}.")
    if mode:
        return {mode: folders.get(mode, root)}
    if not folders:
        refuse_archives(root, "no train, val or test folder")
        raise UserError(f"{root} has no train, val or test folder. If it is one split, say which with --mode.")
    return folders


def refuse_archives(folder: Path, lack: str, pattern: str = "*") -> None:
    """For a folder that lacks what a reader needs. Often the download is there, and has not been unpacked."""
    nearby = [*folder.glob(pattern), *folder.glob(f"*/{pattern}")]
    if archives := sorted(path.relative_to(folder) for path in nearby if path.name.lower().endswith(_ARCHIVES)):
        raise UserError(f"{folder} has {lack}, but it has the archives {some(archives)}. Unpack them first.")


def require_folder(root: Path) -> None:
    if not root.is_dir():
        raise UserError(f"--data_dir {root} is not a folder. Give the folder that the download was unpacked in.")


def walk(folder: Path) -> Iterator[str]:
    """The files at any depth, as paths from `folder`: through links but not in circles, and without hidden ones."""
    visited = set()

    def files(path: str, prefix: str) -> Iterator[str]:
        status = os.stat(path)
        if (status.st_dev, status.st_ino) in visited:
            return
        visited.add((status.st_dev, status.st_ino))
        limits.at_most(limits.FOLDER_DEPTH, prefix.count("/"), f"levels of folders at {path}")
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if entry.name.startswith(_HIDDEN):
                continue
            if entry.is_dir():
                yield from files(entry.path, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name

    return files(str(folder), "")


def stamp(path: Path) -> tuple[int, int] | None:
    """What changes when a file does: its size and its time. None for a file that is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def fingerprint_of(files: Iterable[Path]) -> str:
    return hashlib.sha256(repr([(file.name, stamp(file)) for file in files]).encode()).hexdigest()
