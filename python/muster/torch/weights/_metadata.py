"""What senders and receivers tell each other. It travels as JSON, and is checked as it is read."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from ._boxes import Box, Lengths

MOST_MESSAGE_BYTES = 64 << 20
MOST_TENSORS = MOST_PIECES = 1 << 19
MOST_DIMENSIONS = 16
MOST_ELEMENTS = 1 << 40
LONGEST_NAME = 1024

# The quantized types are left out: their scales are no part of their bytes.
DTYPES = {
    str(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}
_T = TypeVar("_T")


class Entry(NamedTuple):
    """One rank's part of one tensor. A rank's list of them is its manifest."""

    name: str
    dtype: torch.dtype  # as it travels
    shape: Lengths  # of the whole tensor
    box: Box | None  # None: the rank holds no element of it
    is_direct: bool  # its memory can be moved as it is
    memory: int  # the index of the first entry with this memory, which tied tensors share

    def direct_start(self, box: Box) -> int | None:
        """Where `box` starts in this rank's memory, in bytes; None if it has to be copied."""
        start = box.start_in(self.box) if self.is_direct and self.box else None
        return None if start is None else start * self.dtype.itemsize


class Piece(NamedTuple):
    tensor: int  # an index into the manifest of the rank that has this object
    box: Box


Message = tuple[Piece, ...]  # one transfer
Schedule = dict[int, list[Message]]  # what one pair of ranks moves, by the number of the round


def encode_manifest(manifest: list[Entry]) -> bytes:
    return _encode([(entry.name, str(entry.dtype), *entry[2:]) for entry in manifest])


def encode_schedule(schedule: Schedule) -> bytes:
    return _encode([(number, message) for number in schedule for message in schedule[number]])


def _encode(rows: list[Any]) -> bytes:
    return json.dumps(rows, separators=(",", ":")).encode()


def _require(is_met: object, complaint: str) -> None:
    if not is_met:
        raise ValueError(complaint)


def _number(value: object, limit: int) -> int:
    if type(value) is not int or not 0 <= value < limit:
        raise ValueError(f"expected a whole number below {limit}, not {value!r:.40}")
    return value


def _list(value: object, most: int) -> list[Any]:
    if not isinstance(value, list) or len(value) > most:
        raise ValueError(f"expected a list of at most {most} items, not {value!r:.40}")
    return value


def _lengths(value: object) -> Lengths:
    return tuple(_number(length, MOST_ELEMENTS + 1) for length in _list(value, MOST_DIMENSIONS))


def _box_within(outer: Box | None, value: object) -> Box:
    offset, size = _list(value, 2)
    box = Box(_lengths(offset), _lengths(size))
    _require(outer and box.numel and outer.contains(box), "a part is empty or outside its tensor")
    return box


def _read_entry(index: int, row: object) -> Entry:
    name, dtype, shape, box, is_direct, memory = _list(row, len(Entry._fields))
    _require(isinstance(name, str) and len(name) <= LONGEST_NAME, "a name is no short string")
    _require(isinstance(dtype, str) and dtype in DTYPES, f"{name!r} has the dtype {dtype!r:.40}")
    shape = _lengths(shape)
    _require(math.prod(filter(None, shape)) <= MOST_ELEMENTS, f"{name!r} is too large")
    box = None if box is None else _box_within(Box.whole(shape), box)
    return Entry(name, DTYPES[dtype], shape, box, bool(is_direct), _number(memory, index + 1))


def _read_manifest(rows: object) -> list[Entry]:
    manifest = [_read_entry(*item) for item in enumerate(_list(rows, MOST_TENSORS))]
    _require(len({entry.name for entry in manifest}) == len(manifest), "a name comes twice")
    return manifest


def _read_piece(row: object, manifest: list[Entry]) -> Piece:
    index, box = _list(row, 2)
    return Piece(index, _box_within(manifest[_number(index, len(manifest))].box, box))


def _read_schedule(rows: object, manifest: list[Entry]) -> Schedule:
    schedule: Schedule = {}
    for row in _list(rows, MOST_PIECES):
        number, pieces = _list(row, 2)
        message = tuple(_read_piece(piece, manifest) for piece in _list(pieces, MOST_PIECES))
        _require(message, "a transfer is empty")
        schedule.setdefault(_number(number, MOST_PIECES + MOST_TENSORS), []).append(message)
    return schedule


def _parse(data: bytes, author: str, read: Callable[[object], _T]) -> _T:
    try:
        return read(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the metadata of {author} is malformed: {error}") from None


def parse_manifest(data: bytes, author: str) -> list[Entry]:
    return _parse(data, author, _read_manifest)


def parse_schedule(data: bytes, author: str, manifest: list[Entry]) -> Schedule:
    """Every piece of the result lies within what `manifest` holds."""
    return _parse(data, author, lambda rows: _read_schedule(rows, manifest))
