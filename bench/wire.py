"""Protobuf messages as dicts from field numbers to lists of values, with no schema."""

from __future__ import annotations

import io
import struct
from typing import Any

Message = dict[int, Any]


def encode(message: Message) -> bytes:
    """A value is an int, a float, a str, bytes, a message, or a list of those."""
    parts = []
    for field, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                parts += [_varint(field << 3), _varint(value % 2**64)]
            elif isinstance(value, float):
                parts += [_varint(field << 3 | 5), struct.pack("<f", value)]
            else:
                body = encode(value) if isinstance(value, dict) else value.encode() if isinstance(value, str) else value
                parts += [_varint(field << 3 | 2), _varint(len(body)), body]
    return b"".join(parts)


def decode(data: bytes) -> Message:
    """One level only: strings and inner messages stay bytes."""
    message: Message = {}
    stream = io.BytesIO(data)
    while stream.tell() < len(data):
        field, kind = divmod(_read_varint(stream), 8)
        value: Any
        if kind in (1, 5):
            [value] = struct.unpack("<f", stream.read(4)) if kind == 5 else struct.unpack("<d", stream.read(8))
        else:
            value = _read_varint(stream) if kind == 0 else stream.read(_read_varint(stream))
        message.setdefault(field, []).append(value)
    return message


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _read_varint(stream: io.BytesIO) -> int:
    [byte] = stream.read(1)
    return byte if byte < 128 else byte & 127 | _read_varint(stream) << 7
