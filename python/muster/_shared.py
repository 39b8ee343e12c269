"""Host memory that the other ranks of the machine read in place."""

import ctypes
import importlib
import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any

from ._library import Error, c_integer, check, library


def alloc(size: int) -> memoryview:
    """Returns `size` zeroed bytes that the other ranks of the machine can read in place.

    They are freed once no view and no pending operation uses them.
    """
    if c_integer(size, 64) < 0:
        raise Error(f"cannot allocate {size} bytes")
    address = ctypes.c_void_p()
    check(library.muster_alloc(size, ctypes.byref(address)))
    block = (ctypes.c_ubyte * size).from_address(address.value or 0)
    weakref.finalize(block, library.muster_free, address).atexit = False
    return memoryview(block).cast("B")


def empty(shape: int | Sequence[int], dtype: Any = float) -> Any:
    """Like `numpy.empty`, in memory from `alloc`."""
    numpy = importlib.import_module("numpy")
    dtype = numpy.dtype(dtype)
    lengths = [operator.index(length) for length in numpy.atleast_1d(shape)]
    if dtype.hasobject:
        raise Error("shared memory cannot hold pointers to Python objects")
    if min(lengths, default=0) < 0:
        raise Error(f"the shape {shape} has a negative length")
    return numpy.ndarray(lengths, dtype, alloc(math.prod(lengths) * dtype.itemsize))
