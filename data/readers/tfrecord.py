"""TFRecord files, one record at a time.

A record is its length in 8 bytes, a check of those in 4, the content, and a check of the content in 4.
"""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import google_crc32c

from data import limits
from utils.errors import UserError

_HEADER = struct.Struct("<QI")
_CHECK = struct.Struct("<I")
_LENGTH_BYTES = 8
_SEARCH_BYTES = 2**20
_MASK = 0xA282EAD8
_MAYBE_A_LENGTH = re.compile(rb"(?=(?!\0{4}).{4}\0{4})", re.DOTALL)  # above 0, and below 4 GB


def check_of(content: bytes) -> int:
    """The CRC-32C, rotated right by 15 bits, plus a constant."""
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + _MASK) % 2**32


def record_starts(path: Path) -> Iterator[int]:
    """Where each record starts, in bytes. A damaged stretch counts as one record, which `read_record` refuses."""
    size, start = path.stat().st_size, 0
    if not size:
        yield 0
    with path.open("rb", buffering=0) as file:
        while start < size:
            yield start
            length = _length_at(file, start)
            end = size + 1 if length is None else start + _HEADER.size + length + _CHECK.size
            leads_on = end == size or (end < size and _length_at(file, end) is not None)
            # A record that has lost bytes states an end which lies inside a later one, so the search starts here.
            start = end if leads_on else _next_header(file, start + 1, min(end, size))


def read_record(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        length = _length_at(file, start)
        if length is None:
            raise UserError("it has no sound header. The file is empty, damaged, compressed, or not a TFRecord file")
        limits.at_most(limits.UNPACKED_BYTES, length, "bytes")
        content, check = file.read(length), file.read(_CHECK.size)
    if len(check) < _CHECK.size:
        raise UserError("the file ends inside it. Download the file again")
    if _CHECK.unpack(check)[0] != check_of(content):
        raise UserError("it fails its checksum. Download the file again")
    return content


def _length_at(file: BinaryIO, start: int) -> int | None:
    """None if no sound header starts there."""
    file.seek(start)
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        return None
    length, check = _HEADER.unpack(header)
    return length if check == check_of(header[:_LENGTH_BYTES]) else None


def _next_header(file: BinaryIO, start: int, stop: int) -> int:
    """The first place from `start` on where a sound header is, or else `stop`."""
    for block_start in range(start, stop, _SEARCH_BYTES):
        file.seek(block_start)
        block = file.read(min(_SEARCH_BYTES, stop - block_start) + _LENGTH_BYTES)
        for found in _MAYBE_A_LENGTH.finditer(block):
            if _length_at(file, block_start + found.start()) is not None:
                return block_start + found.start()
    return stop
