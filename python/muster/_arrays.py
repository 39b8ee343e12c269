"""Finds an array's memory through NumPy's array interface or DLPack, importing neither."""

import contextlib
import ctypes
import math
from collections.abc import Sequence
from ctypes import (
    POINTER,
    c_char_p,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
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
_DLPACK_READ_ONLY = 1


class Array(Protocol):
    """A NumPy array, or any that DLPack describes."""

    def __dlpack_device__(self) -> tuple[Any, int]: ...


@dataclass(frozen=True)
class Memory:
    address: int
    count: int  # a complex number counts twice
    type_name: str
    device: int | None  # None: the host
    is_read_only: bool
    owner: object  # the memory lasts as long as this does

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


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = [
        ("version", c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _DLTensor),
    ]


_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_open_capsule = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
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


def _from_numpy(array: Any) -> Memory:
    interface = array.__array_interface__
    address, is_read_only = interface["data"]
    type_name = array.dtype.name if array.dtype.isnative else "the other byte order"
    count = _count(interface["shape"], interface.get("strides"), array.dtype.itemsize, type_name)
    # A scalar's interface describes a copy, which only the interface keeps alive.
    return Memory(address, count, type_name, None, is_read_only, (array, interface))


def _export(array: Any, stream: int | None) -> tuple[object, _DLTensor, bool]:
    """The capsule, its tensor, and whether that is read-only, which DLPack tells from 1.0 on."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__(stream=stream)
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return capsule, _DLTensor.from_address(_open_capsule(capsule, name)), False
    managed = _DLManagedTensorVersioned.from_address(_open_capsule(capsule, b"dltensor_versioned"))
    return capsule, managed.tensor, bool(managed.flags & _DLPACK_READ_ONLY)


def _from_dlpack(array: Any, stream: int) -> Memory:
    place, ordinal = array.__dlpack_device__()
    if place not in (*_DLPACK_HOST, *_DLPACK_CUDA):
        raise Error(f"DLPack's device type {place} is neither CPU nor CUDA", Status.UNSUPPORTED)
    # PyTorch exports such a view's memory, and drops the sign.
    if hasattr(array, "is_neg") and array.is_neg():
        raise Error("the array is a negative view; pass its resolve_neg()")
    on_gpu = place in _DLPACK_CUDA
    # The array's library orders the stream after the work that writes the array.
    capsule, tensor, is_read_only = _export(
        array, (stream or _DLPACK_DEFAULT_STREAM) if on_gpu else None
    )
    type_name = _DLPACK_KINDS.get(tensor.kind, f"DLPack's type {tensor.kind}").format(tensor.bits)
    type_name += f" x {tensor.lanes}" if tensor.lanes != 1 else ""
    strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    count = _count(tensor.shape[: tensor.ndim], strides, 1, type_name)
    address = (tensor.data or 0) + tensor.byte_offset
    device = ordinal if on_gpu else None
    return Memory(address, count, type_name, device, is_read_only, (array, capsule))


def _find(array: Array, stream: int) -> Memory:
    if hasattr(array, "__array_interface__") and hasattr(array, "dtype"):
        return _from_numpy(array)
    if hasattr(array, "__dlpack__"):
        return _from_dlpack(array, stream)
    raise TypeError(f"expected a NumPy or DLPack array, not {type(array).__name__}")


def _check_writable(array: Any, memory: Memory, stream: int) -> None:
    is_read_only = memory.is_read_only
    if type(array).__name__ != "ndarray":
        # While one copy is held, a second cannot be in the same place.
        if memory.count and _find(array, stream).address != memory.address:
            raise TypeError(
                f"a {type(array).__name__} gives out only copies of its data, so it cannot take "
                "a result; pass an array"
            )
        # JAX tells only in this way that its arrays never change.
        with contextlib.suppress(TypeError, ValueError, BufferError):
            is_read_only = is_read_only or memoryview(array).readonly
    if is_read_only:
        raise Error("the array is read-only")


def memory_of(array: Array, stream: int, *, is_written: bool) -> Memory:
    memory = _find(array, stream)
    if is_written:
        _check_writable(array, memory, stream)
    return memory
