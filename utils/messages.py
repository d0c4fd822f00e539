"""Protocol Buffers without a compiler: message classes from a table of fields, and many messages as columns."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Declared = descriptor_pb2.FieldDescriptorProto


class Field(NamedTuple):
    number: int
    name: str
    type: str  # a scalar type such as "double" or "bytes", or the name of another message
    repeated: bool = False
    packed: bool = False  # how repeated numbers are written. Either way is read


def declare(messages: Mapping[str, Sequence[Field]]) -> dict[str, Any]:
    """A proto2 class for each message, by its name. Fields that are not declared are skipped in reading."""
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
    """Many small messages of numbers as one table, [messages, fields] in float64. A field may be `absent`.

    `columns_type` declares each of their fields as repeated. Messages that are joined end to end then read as one
    message, whose fields are the columns. That is many times quicker than a Python object for each.
    """
    names = [field.name for field in columns_type.DESCRIPTOR.fields]
    table = np.full((len(encoded), len(names)), absent)

    def read(rows: Any, contents: list[bytes]) -> bool:
        """False if only some of the messages have a field, so that its values cannot be given their rows."""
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
