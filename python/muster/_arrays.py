"""Finds an array's memory through NumPy's array interface, DLPack or the buffer protocol."""

import contextlib
import ctypes
import functools
import math
import re
import sys
from collections.abc import Sequence
from ctypes import (
    POINTER,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_ssize_t,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any, Protocol

from ._library import Error, Status
from ._memory import Layout, Memory

_DLPACK_KINDS = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_DLPACK_KINDS |= {10: "float8_e4m3fn", 12: "float8_e5m2"}
_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)  # with pinned and managed memory
_DLPACK_DEFAULT_STREAM = 1
_DLPACK_READ_ONLY = 1
_FORMAT_KINDS = {"bhilqn": "int{}", "BHILQNc": "uint{}", "efd": "float{}", "?": "bool"}
_FORMAT_NAMES = {code: name for codes, name in _FORMAT_KINDS.items() for code in codes}
_FORMAT_NAMES |= {"Zf": "complex{}", "Zd": "complex{}"}
_BUFFER_WITH_STRIDES = 0x18


class _HasDLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...


class _HasBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


Array = _HasDLPack | _HasBuffer


class _PyBuffer(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("exporter", c_void_p),
        ("sizes", c_ssize_t * 2),
        ("flags", c_int * 2),
        ("pointers", c_void_p * 5),
    ]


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
_get_buffer = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, POINTER(_PyBuffer), c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, POINTER(_PyBuffer))(
    ("PyBuffer_Release", ctypes.pythonapi)
)
_HOLDS_OBJECTS = "the array holds pointers to Python objects; use the calls for objects"


def _layout(shape: Sequence[int], strides: Sequence[int] | None, item_size: int) -> Layout | None:
    """None if it is contiguous in C's order."""
    if not strides or 0 in shape:
        return None
    axes = [axis for axis in zip(shape, strides, strict=True) if axis[0] > 1]
    run = item_size
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    return Layout([length for length, _ in axes], [step for _, step in axes], run) if axes else None


@functools.lru_cache(256)
def _name_numpy_type(dtype: Any) -> str:
    if dtype.hasobject:
        raise Error(_HOLDS_OBJECTS, Status.UNSUPPORTED)
    if not dtype.isnative:
        return f"{dtype}, in the other byte order"
    if len(dtype.names or ()) == 2:
        (value, start), (location, offset) = (dtype.fields[name][:2] for name in dtype.names)
        if (start, offset, dtype.itemsize) == (0, value.itemsize, 2 * value.itemsize):
            return f"({value}, {location})"
    return str(dtype)


def _from_numpy(array: Any) -> Memory:
    interface, item_size = array.__array_interface__, array.dtype.itemsize
    (address, is_read_only), shape = interface["data"], interface["shape"]
    type_name = _name_numpy_type(array.dtype)
    layout = _layout(shape, interface.get("strides"), item_size)
    # A scalar's interface describes a copy, which only the interface keeps alive.
    owner = (array, interface)
    return Memory(address, math.prod(shape), type_name, item_size, is_read_only, owner, layout)


def _from_buffer(array: Any) -> Memory:
    try:
        view = memoryview(array)  # while it lasts, the array cannot be resized or closed
    except TypeError:
        raise TypeError(
            f"expected a NumPy or DLPack array, or a buffer, not {type(array).__name__}"
        ) from None
    if "O" in re.sub(":[^:]*:", "", view.format):  # fields' names stand between colons
        raise Error(_HOLDS_OBJECTS, Status.UNSUPPORTED)
    buffer = _PyBuffer()
    _get_buffer(view, buffer, _BUFFER_WITH_STRIDES)
    address = buffer.data or 0
    _release_buffer(buffer)
    kind = _FORMAT_NAMES.get(view.format.lstrip("@=<" if sys.byteorder == "little" else "@=>"))
    type_name = kind.format(8 * view.itemsize) if kind else f"format {view.format}"
    shape = view.shape or ()
    layout = _layout(shape, view.strides, view.itemsize)
    return Memory(address, math.prod(shape), type_name, view.itemsize, view.readonly, view, layout)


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
    item_size, spare_bits = divmod(tensor.bits * tensor.lanes, 8)
    if spare_bits:
        raise Error(f"the elements of {type_name} are not whole bytes", Status.UNSUPPORTED)
    shape = tensor.shape[: tensor.ndim]
    steps = tensor.strides[: tensor.ndim] if tensor.strides else []
    layout = _layout(shape, [step * item_size for step in steps], item_size)
    if layout and on_gpu:
        raise Error("the CUDA array is not contiguous in C's order")
    address, length = (tensor.data or 0) + tensor.byte_offset, math.prod(shape)
    owner, device = (array, capsule), ordinal if on_gpu else None
    return Memory(address, length, type_name, item_size, is_read_only, owner, layout, device)


def _find(array: Array, stream: int) -> Memory:
    if hasattr(array, "dtype") and hasattr(array, "__array_interface__"):
        return _from_numpy(array)
    if hasattr(array, "__dlpack__"):
        return _from_dlpack(array, stream)
    return _from_buffer(array)


def _check_writable(array: Any, memory: Memory, stream: int) -> None:
    is_read_only = memory.is_read_only
    if type(array).__name__ not in ("ndarray", "bytearray", "memoryview"):
        # While one copy is held, a second cannot be in the same place.
        if memory.length and _find(array, stream).address != memory.address:
            raise TypeError(
                f"a {type(array).__name__} gives out only copies of its data, so it cannot take "
                "a result; pass an array"
            )
        # JAX tells only in this way that its arrays never change.
        with contextlib.suppress(TypeError, ValueError, BufferError):
            is_read_only = is_read_only or memoryview(array).readonly
    if is_read_only:
        raise Error("the array is read-only")
    if memory.layout and 0 in memory.layout.strides:
        raise Error("the array's elements share their memory, so it cannot take a result")


def memory_of(array: Array, stream: int, *, is_written: bool) -> Memory:
    memory = _find(array, stream)
    if is_written:
        _check_writable(array, memory, stream)
    memory.is_written = is_written
    return memory
