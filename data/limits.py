"""Limits on input, far above real data, so that a wrong file is refused before it fills the memory."""

from pathlib import Path

from utils.errors import UserError

SCENE_BYTES = 16 * 2**20  # one file of a scene
UNPACKED_BYTES = 128 * 2**20  # a Parquet file's columns, decompressed
CITY_BYTES = 128 * 2**20  # an Argoverse 1 map
ROWS = 250_000
TRACKS = 2_000
SCENE_LANES = 10_000
CITY_LANES = 200_000
LANE_LENGTH_M = 5_000
COORDINATE_M = 1e8
XML_DEPTH = 16
FOLDER_DEPTH = 32


def at_most(limit: float, found: float, what: str) -> None:
    if found > limit:
        raise UserError(f"{found:,.0f} {what}, over the limit of {limit:,.0f}")


def read_bytes(path: Path, limit: int) -> bytes:
    size = path.stat().st_size
    if not size:
        raise UserError("the file is empty")
    at_most(limit, size, "bytes")
    return path.read_bytes()
