"""An array's memory as the library takes it: contiguous, and of one of its types."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from ._alarms import native
from ._library import Error, Status

# The first eight are in muster_op's order.
Op = Literal["sum", "prod", "min", "max", "avg", "band", "bor", "bxor", "minloc", "maxloc"]
OPS: tuple[str, ...] = get_args(Op)

# In the order of muster_dtype.
_PLAIN = (
    "int8 uint8 int16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 "
    "float8_e4m3fn float8_e5m2 bool"
).split()
_PAIRS = [f"({value}, int32)" for value in ("int32", "int64", "float32", "float64")]
TYPE_NAMES = _PLAIN + _PAIRS
_DTYPES = {name: number for number, name in enumerate(TYPE_NAMES)}
_HALVES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}

_AXES: list[Any] = [c_int, POINTER(c_int64), POINTER(c_int64)]
_copy = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, *_AXES, c_size_t, c_int)(
    ("muster_strided_copy", native)
)


class Layout(NamedTuple):
    """Of an array that is not contiguous in C's order."""

    shape: list[int]
    strides: list[int]  # in bytes
    run: int  # bytes that lie together at each index

    def copy(self, strided: int, packed: int, *, unpacks: bool) -> None:
        numbers = c_int64 * len(self.shape)
        axes = (len(self.shape), numbers(*self.shape), numbers(*self.strides))
        _copy(strided, packed, *axes, self.run, unpacks)


@dataclass(slots=True)
class Memory:
    address: int  # of the first element
    length: int  # in the array's own elements
    type_name: str
    item_size: int
    is_read_only: bool
    owner: object  # the memory lasts as long as this does
    layout: Layout | None = None
    device: int | None = None  # None: the host
    is_written: bool = False
    packed: ctypes.Array[c_int64] | None = None  # with a layout, the copy that the library gets

    @property
    def dtype(self) -> int:
        """A type that the library lacks is moved as bytes."""
        return _DTYPES.get(_HALVES.get(self.type_name, self.type_name), _DTYPES["uint8"])

    @property
    def scale(self) -> int:
        """How many of the library's elements make one of the array's."""
        if self.type_name in _DTYPES:
            return 1
        return 2 if self.type_name in _HALVES else self.item_size

    @property
    def count(self) -> int:
        return self.length * self.scale

    def reduction(self, op: str) -> int:
        """The muster_op."""
        name = self.type_name
        if op not in OPS:
            raise Error(f"op must be one of {', '.join(OPS)}, not {op!r}")
        if op.endswith("loc") != (name in _PAIRS):
            raise Error(
                f"op {op} does not apply to {name}; minloc and maxloc go with pairs of a value and "
                'an int32, such as numpy.dtype("f8,i4", align=True)'
            )
        if name not in _DTYPES and name not in _HALVES:
            raise Error(f"muster reduces no arrays of {name}", Status.UNSUPPORTED)
        if name in _HALVES and op not in ("sum", "avg"):
            raise Error(f"op {op} does not apply to {name}")
        return OPS.index(op.removesuffix("loc"))

    def _bounds(self) -> tuple[int, int]:
        if not self.layout:
            return self.address, self.address + self.length * self.item_size
        shape, strides, run = self.layout
        spans = [(length - 1) * step for length, step in zip(shape, strides, strict=True)]
        start = self.address + sum(span for span in spans if span < 0)
        return start, start + sum(map(abs, spans)) + run

    def may_conflict(self, other: Memory) -> bool:
        """Whether a copy could hide from one operation what the other writes."""
        if not (self.layout or other.layout) or not (self.is_written or other.is_written):
            return False
        (start, end), (other_start, other_end) = self._bounds(), other._bounds()
        return start < other_end and other_start < end

    def pack(self) -> int:
        """The address for the library. An output is copied too, as a part of it may be kept."""
        if not self.layout:
            return self.address
        if self.packed is None:
            self.packed = (c_int64 * -(-self.length * self.item_size // 8))()
            self.layout.copy(self.address, ctypes.addressof(self.packed), unpacks=False)
        return ctypes.addressof(self.packed)

    def unpack(self) -> None:
        if self.layout and self.is_written and self.packed is not None:
            self.layout.copy(self.address, ctypes.addressof(self.packed), unpacks=True)
