"""Waymo's files, without TensorFlow or a compiler: Protocol Buffers messages, and the TFRecord files that hold them."""

import itertools
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from data import limits
from utils.errors import UserError

# --- Message classes from a table of fields, and many messages as columns ---


_Declared = descriptor_pb2.FieldDescriptorProto


class Field(NamedTuple):
    number: int
    name: str
    type: str  # a scalar type such as "double" or "bytes", or the name of another message
    repeated: bool = False
    packed: bool = False  # how repeated numbers are written. Either way is read


def declare(messages: Mapping[str, Sequence[Field]]) -> dict[str, Any]:
    """Make a proto2 class for each message, by its name. Fields that are not declared are skipped in reading."""
    file = descriptor_pb2.FileDescriptorProto(name="messages.proto", syntax="proto2")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field in fields:
            label = _Declared.LABEL_REPEATED if field.repeated else _Declared.LABEL_OPTIONAL
            declared = message.field.add(number=field.number, name=field.name, label=label)
            if field.type in messages:
                declared.type, declared.type_name = _Declared.TYPE_MESSAGE, f".{field.type}"
            else:
                declared.type = _Declared.Type.Value(f"TYPE_{field.type.upper()}")
            if field.packed:
                declared.options.packed = True
    pool = descriptor_pool.DescriptorPool()  # of our own, so that no other package's names can clash with these
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in messages}


def as_columns(encoded: Sequence[bytes], columns_type: Any, absent: float) -> np.ndarray:
    """Read many small messages of numbers as one table, [messages, fields] in float64. A field may be `absent`.

    `columns_type` declares each of their fields as repeated. Messages that are joined end to end then read as one
    message, whose fields are the columns. That is many times quicker than a Python object for each.
    """
    names = [field.name for field in columns_type.DESCRIPTOR.fields]
    table = np.full((len(encoded), len(names)), absent)

    def read(rows: Any, contents: list[bytes]) -> bool:
        """Fill these rows. Returns False if only some of the messages have a field, so that its rows are unknown."""
        joined = columns_type.FromString(b"".join(contents))
        columns = [getattr(joined, name) for name in names]
        if len(contents) > 1 and any(len(column) not in (0, len(contents)) for column in columns):
            return False
        for place, column in enumerate(columns):
            if len(column):
                table[rows, place] = np.asarray(column)[-len(contents) :]  # of a field given twice, the last counts
        return True

    # Messages of the same length nearly always have the same fields.
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    for length in np.flatnonzero(np.bincount(lengths)):
        is_alike = lengths == length
        if not read(is_alike, list(itertools.compress(encoded, is_alike.tolist()))):
            for row in np.flatnonzero(is_alike).tolist():
                read([row], [encoded[row]])
    return table


# --- The fields that we read or write. The numbers are Waymo's, and the names are ours ---
# States and points are declared as bytes, so that `as_columns` reads them all at once. Enums are declared as numbers,
# so that a value which a later edition adds is not lost.


_SCENARIO = {
    "Scenario": [
        Field(1, "times_s", "double", repeated=True),
        Field(2, "tracks", "Track", repeated=True),
        Field(4, "ids_of_interest", "int32", repeated=True),
        Field(5, "id", "string"),
        Field(6, "ego_index", "int32"),
        Field(7, "signal_steps", "SignalStep", repeated=True),
        Field(8, "features", "Feature", repeated=True),
        Field(10, "now", "int32"),
        Field(11, "targets", "Target", repeated=True),
    ],
    "Track": [Field(1, "id", "int32"), Field(2, "type", "int32"), Field(3, "states", "bytes", repeated=True)],
    "States": [
        Field(2, "x", "double", repeated=True),
        Field(3, "y", "double", repeated=True),
        Field(4, "z", "double", repeated=True),
        Field(5, "length", "float", repeated=True),
        Field(6, "width", "float", repeated=True),
        Field(7, "height", "float", repeated=True),
        Field(8, "heading", "float", repeated=True),
        Field(9, "velocity_x", "float", repeated=True),
        Field(10, "velocity_y", "float", repeated=True),
        Field(11, "valid", "bool", repeated=True),
    ],
    "Target": [Field(1, "index", "int32"), Field(2, "difficulty", "int32")],
    "SignalStep": [Field(1, "signals", "Signal", repeated=True)],
    "Signal": [Field(1, "lane_id", "int64"), Field(2, "state", "int32"), Field(3, "stop_point", "bytes")],
}

_MAP = {
    "Feature": [
        Field(1, "id", "int64"),
        Field(3, "lane", "Lane"),
        Field(4, "road_line", "Line"),
        Field(5, "road_edge", "Line"),
        Field(7, "stop_sign", "StopSign"),
        Field(8, "crosswalk", "Area"),
        Field(9, "speed_bump", "Area"),
        Field(10, "driveway", "Area"),
    ],
    "Lane": [
        Field(1, "speed_limit_mph", "double"),
        Field(2, "type", "int32"),
        Field(3, "interpolating", "bool"),
        Field(8, "points", "bytes", repeated=True),
        Field(9, "entries", "int64", repeated=True, packed=True),
        Field(10, "exits", "int64", repeated=True, packed=True),
        Field(11, "left_neighbours", "Neighbour", repeated=True),
        Field(12, "right_neighbours", "Neighbour", repeated=True),
        Field(13, "left_boundaries", "Boundary", repeated=True),
        Field(14, "right_boundaries", "Boundary", repeated=True),
    ],
    "Neighbour": [
        Field(1, "lane_id", "int64"),
        Field(2, "first", "int32"),
        Field(3, "last", "int32"),
        Field(4, "its_first", "int32"),
        Field(5, "its_last", "int32"),
    ],
    "Boundary": [
        Field(1, "first", "int32"),
        Field(2, "last", "int32"),
        Field(3, "feature_id", "int64"),
        Field(4, "type", "int32"),
    ],
    "Line": [Field(1, "type", "int32"), Field(2, "points", "bytes", repeated=True)],
    "StopSign": [Field(1, "lane_ids", "int64", repeated=True), Field(2, "points", "bytes", repeated=True)],
    "Area": [Field(1, "points", "bytes", repeated=True)],
    "Points": [
        Field(1, "x", "double", repeated=True),
        Field(2, "y", "double", repeated=True),
        Field(3, "z", "double", repeated=True),
    ],
}

# A field that is declared single merges its repeats. So a scenario, read as this, gives all the points of each kind of
# feature as three columns.
_MERGED = {
    "MergedScenario": [Field(8, "features", "MergedFeatures")],
    "MergedFeatures": [field._replace(type=f"Merged{field.type}") for field in _MAP["Feature"][1:]],
    "MergedLane": [Field(8, "points", "Points")],
    "MergedLine": [Field(2, "points", "Points")],
    "MergedStopSign": [Field(2, "points", "Points")],
    "MergedArea": [Field(1, "points", "Points")],
}

_SUBMISSION = {
    "Submission": [
        Field(1, "scenarios", "Predictions", repeated=True),
        Field(2, "kind", "int32"),
        # These keep Waymo's names, by which users know them.
        Field(3, "account_name", "string"),
        Field(4, "unique_method_name", "string"),
        Field(5, "authors", "string", repeated=True),
        Field(6, "affiliation", "string"),
        Field(7, "description", "string"),
        Field(8, "method_link", "string"),
        Field(9, "uses_lidar_data", "bool"),
        Field(10, "uses_camera_data", "bool"),
        Field(11, "uses_public_model_pretraining", "bool"),
        Field(12, "num_model_parameters", "string"),
        Field(13, "public_model_names", "string", repeated=True),
    ],
    "Predictions": [Field(1, "id", "string"), Field(2, "marginal", "Marginal"), Field(3, "joint", "Joint")],
    "Path": [Field(2, "x", "float", repeated=True, packed=True), Field(3, "y", "float", repeated=True, packed=True)],
    "Marginal": [Field(1, "agents", "AgentModes", repeated=True)],
    "AgentModes": [Field(1, "id", "int32"), Field(2, "modes", "Mode", repeated=True)],
    "Mode": [Field(1, "path", "Path"), Field(2, "confidence", "float")],
    "Joint": [Field(1, "worlds", "World", repeated=True)],
    "World": [Field(2, "agents", "AgentPath", repeated=True), Field(3, "confidence", "float")],
    "AgentPath": [Field(1, "id", "int32"), Field(2, "path", "Path")],
}

FIELDS = _SCENARIO | _MAP | _SUBMISSION
_CLASSES = declare(FIELDS | _MERGED)
Scenario = _CLASSES["Scenario"]
MergedScenario = _CLASSES["MergedScenario"]
States = _CLASSES["States"]
Points = _CLASSES["Points"]
SubmissionMessage = _CLASSES["Submission"]
MARGINAL, JOINT = 1, 2  # the kinds of submission


# --- TFRecord files. A record is its length in 8 bytes, a check of those in 4, the content, and its check in 4 ---


_HEADER = struct.Struct("<QI")
_CHECK = struct.Struct("<I")
_LENGTH_BYTES = 8
_SEARCH_BYTES = 2**20
_MASK = 0xA282EAD8
_MAYBE_A_LENGTH = re.compile(rb"(?=(?!\0{4}).{4}\0{4})", re.DOTALL)  # above 0, and below 4 GB


def check_of(content: bytes) -> int:
    """Return TFRecord's checksum: the CRC-32C, rotated right by 15 bits, plus a constant."""
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + _MASK) % 2**32


def record_starts(path: Path) -> Iterator[int]:
    """Yield where each record starts, in bytes. A damaged stretch counts as one, which `read_record` refuses."""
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
    """Return the length of the record that starts here, or None if no sound header does."""
    file.seek(start)
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        return None
    length, check = _HEADER.unpack(header)
    return length if check == check_of(header[:_LENGTH_BYTES]) else None


def _next_header(file: BinaryIO, start: int, stop: int) -> int:
    """Return the first place from `start` on where a sound header is, or else `stop`."""
    for block_start in range(start, stop, _SEARCH_BYTES):
        file.seek(block_start)
        block = file.read(min(_SEARCH_BYTES, stop - block_start) + _LENGTH_BYTES)
        for found in _MAYBE_A_LENGTH.finditer(block):
            if _length_at(file, block_start + found.start()) is not None:
                return block_start + found.start()
    return stop
