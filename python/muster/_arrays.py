"""Finds an array's memory through NumPy's array interface or DLPack, importing neither."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, Protocol

from ._library import Error, Status

# In the order of muster_dtype.
_DTYPES = (
    "int8 uint8 int16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 "
    "float8_e4m3fn float8_e5m2 bool"
).split()
_HALVES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_DLPACK_KINDS = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_DLPACK_KINDS |= {10: "float8_e4m3fn", 12: "float8_e5m2"}
_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)  # with pinned and managed memory
_DLPACK_DEFAULT_STREAM = 1


class Array(Protocol):
    """A NumPy array, or any that DLPack describes."""

    def __dlpack_device__(self) -> tuple[Any, int]: ...


@dataclass(frozen=True)
class Memory:
    address: int
    count: int  # a complex number counts twice
    type_name: str
    device: int | None  # None: the host
    owner: object

    @property
    def is_complex(self) -> bool:
        return self.type_name in _HALVES

    @property
    def dtype(self) -> int:
        return _DTYPES.index(_HALVES.get(self.type_name, self.type_name))


class _DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("kind", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]


_open_capsule = ctypes.PYFUNCTYPE(POINTER(_DLTensor), ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _count(shape: Sequence[int], strides: Sequence[int] | None, step: int, type_name: str) -> int:
    if type_name not in _DTYPES and type_name not in _HALVES:
        raise Error(f"muster takes no arrays of {type_name}", Status.UNSUPPORTED)
    count = math.prod(shape)
    if count and strides:
        for length, stride in zip(reversed(shape), reversed(strides), strict=True):
            if length > 1 and stride != step:
                raise Error("the array is not contiguous in C's order")
            step *= length
    return 2 * count if type_name in _HALVES else count


def _from_numpy(array: Any, is_written: bool) -> Memory:
    interface = array.__array_interface__
    address, is_read_only = interface["data"]
    if is_written and is_read_only:
        raise Error("the array is read-only")
    type_name = array.dtype.name if array.dtype.isnative else "the other byte order"
    count = _count(interface["shape"], interface["strides"], array.itemsize, type_name)
    return Memory(address, count, type_name, None, array)


def _from_dlpack(array: Any, stream: int) -> Memory:
    place, ordinal = array.__dlpack_device__()
    if place not in (*_DLPACK_HOST, *_DLPACK_CUDA):
        raise Error(f"DLPack's device type {place} is neither CPU nor CUDA", Status.UNSUPPORTED)
    on_gpu = place in _DLPACK_CUDA
    # The array's library orders the stream after the work that writes the array.
    capsule = array.__dlpack__(stream=(stream or _DLPACK_DEFAULT_STREAM) if on_gpu else None)
    tensor = _open_capsule(capsule, b"dltensor").contents
    type_name = _DLPACK_KINDS.get(tensor.kind, f"DLPack's type {tensor.kind}").format(tensor.bits)
    type_name += f" x {tensor.lanes}" if tensor.lanes != 1 else ""
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    count = _count(tensor.shape[: tensor.ndim], strides, 1, type_name)
    address = (tensor.data or 0) + tensor.byte_offset
    return Memory(address, count, type_name, ordinal if on_gpu else None, capsule)


def memory_of(array: Array, stream: int, *, is_written: bool) -> Memory:
    if hasattr(array, "__array_interface__") and hasattr(array, "dtype"):
        return _from_numpy(array, is_written)
    if hasattr(array, "__dlpack__"):
        return _from_dlpack(array, stream)
    raise TypeError(f"expected a NumPy or DLPack array, not {type(array).__name__}")
