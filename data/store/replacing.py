"""What a folder already holds, and whether a new store may take its place."""

import json
import re
from pathlib import Path
from typing import Any

import pyarrow as pa

from data.readers.source import Source, whole_count
from data.store.manifest import FORMAT, MANIFEST, UNFINISHED, VERSION
from data.store.shard import map_table
from data.vocabulary import SYNTHETIC_CITY
from utils.errors import UserError, some

JOURNAL = ".journal.json"
_OURS = re.compile(r"(details-|raster-)?(shard-\d{5}|city-.+)\.arrow|manifest\.json|unfinished\.json")


def read_json(path: Path) -> dict[str, Any]:
    """Empty for a file that is missing, or holds no JSON object."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def refuse_other_files(folder: Path, header: dict[str, Any]) -> None:
    """Somebody else's files are never replaced, and nor are the features of another data set."""
    held = read_json(folder / JOURNAL) or read_json(folder / MANIFEST)
    if held.get("format") != FORMAT:
        was_stopped = "broken" in read_json(folder / UNFINISHED) and not held  # and then copied without its journal
        taken = [path.name for path in folder.glob("*") if _OURS.fullmatch(path.name)]
        if taken and not was_stopped:
            raise UserError(f"{folder} holds {some(taken)}, not written by preprocess.py. Choose another --save_dir.")
        return
    data_ver, variant, version = held.get("data_ver"), held.get("variant", ""), held.get("version")
    if (data_ver, variant) != (header["data_ver"], header["variant"]) or version not in range(1, VERSION + 1):
        features = f"{data_ver} features ({variant})" if variant else f"{data_ver} features"
        raise UserError(
            f"{folder} holds {features} of format {version}, which these would replace. Choose another --save_dir."
        )


def refuse_loss(folder: Path, source: Source, origin: str | None) -> None:
    """Real scenes give way to fewer only if those are all that is left in `origin`, the folder that they came from."""
    count = len(source.items)
    is_synthetic = getattr(source, "is_synthetic", False)
    if is_synthetic:
        newcomers = "synthetic ones"
    elif count < whole_count(source):
        newcomers = f"the first {count} alone"
    elif origin not in (None, read_json(folder / JOURNAL).get("origin")):
        newcomers = f"the {count} in {origin}"
    else:
        return  # the usual case, in which no shard is opened
    held = _count_real_scenes(folder)
    if held > (0 if is_synthetic else count):
        raise UserError(
            f"{folder} holds {held} real scenes, which would be replaced by {newcomers}. "
            "Choose another --save_dir, or add --overwrite."
        )


def _count_real_scenes(folder: Path) -> int:
    """From the shards themselves, so that it holds for a store that is unfinished, or has lost its journal."""
    count = 0
    for path in folder.glob("shard-*.arrow"):
        try:
            cities = map_table(path)["city"].to_pylist()
        except (OSError, KeyError, ValueError, pa.ArrowException):
            continue  # a damaged shard has nothing left to lose
        count += sum(city != SYNTHETIC_CITY for city in cities)
    return count
