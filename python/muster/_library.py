"""The part of muster.h that this package calls, for ctypes."""

import ctypes
import enum
import math
import operator
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parent
LIBRARY_PATH = PACKAGE / "lib" / "libmuster.so.0"
ANY_RANK = ANY_TAG = NO_COLOR = -1
NO_DEADLINE = 2**63 - 1
HOST_BUFFERS = 1
ACCEPT_FEWER = 4
PRIVATE_TAG = 8
GUARD_STREAMS = 16


class Status(enum.IntEnum):
    OK = 0
    PENDING = 1
    INVALID = 2
    UNSUPPORTED = 3
    MISMATCH = 4
    TIMEOUT = 5
    PEER_LOST = 6
    ABORTED = 7
    RENDEZVOUS = 8
    DEVICE = 9
    SYSTEM = 10


class Error(RuntimeError):
    """A failure in muster's words. Any status from MISMATCH on has broken the group."""

    def __init__(self, message: str, status: Status = Status.INVALID) -> None:
        super().__init__(message)
        self.status = status


class Options(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("rendezvous", c_char_p),
        ("store", c_void_p),
        ("name", c_char_p),
        ("rank", c_int),
        ("world_size", c_int),
        ("device", c_char_p),
        ("timeout_ms", c_int64),
        ("flags", c_uint32),
        ("min_ctas", c_int),
        ("max_ctas", c_int),
        ("gpu_lanes", c_char_p),
    ]


class Envelope(ctypes.Structure):
    _fields_ = [("count", c_size_t), ("dtype", c_int), ("source", c_int), ("tag", c_int)]


class Call(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("work", POINTER(c_void_p)),
        ("stream", c_void_p),
        ("timeout_ms", c_int64),
        ("tag", c_int),
        ("source", POINTER(c_int)),
        ("flags", c_uint32),
        ("envelope", POINTER(Envelope)),
        ("factor", c_void_p),
    ]


class Transfer(ctypes.Structure):
    _fields_ = [
        ("direction", c_int),
        ("data", c_void_p),
        ("count", c_size_t),
        ("dtype", c_int),
        ("peer", c_int),
        ("tag", c_int),
    ]


class Lateness(ctypes.Structure):
    _fields_ = [
        ("compared", c_uint64),
        ("times_last", c_uint64),
        ("cost_ns", c_int64),
        ("share", ctypes.c_double),
    ]


WriteText = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_void_p)
_SIZES = POINTER(c_size_t)
_UNEVEN = [c_void_p, c_void_p, c_void_p, _SIZES, c_int]
_RESULT, _CALL = POINTER(c_void_p), POINTER(Call)
_ONE_BUFFER = [c_void_p, c_void_p, c_size_t, c_int]
_TWO_BUFFERS = [c_void_p, c_void_p, c_void_p, c_size_t, c_int]
_PARAMETERS: dict[str, list[Any]] = {
    "group_open": [POINTER(Options), _RESULT],
    "group_ready": [c_void_p, c_int64],
    "group_rank": [c_void_p],
    "group_size": [c_void_p],
    "group_device": [c_void_p],
    "group_parent_rank": [c_void_p, c_int],
    "group_flush_for": [c_void_p, c_int64],
    "group_split": [c_void_p, c_int, c_int, c_void_p],
    "group_abort": [c_void_p, c_char_p],
    "group_close": [c_void_p],
    "group_lost": [c_void_p, POINTER(c_int), c_int],
    "group_shrink": [c_void_p, c_int, c_void_p],
    "group_subgroup": [c_void_p, POINTER(c_int), c_int, c_void_p],
    "group_describe": [c_void_p, c_char_p, POINTER(c_int)],
    "group_abort_tree": [c_void_p, c_char_p],
    "group_adopt": [c_void_p, c_void_p],
    "group_grow": [c_void_p, c_int, c_void_p],
    "group_admit": [c_void_p, c_int, c_void_p],
    "group_joiners": [c_void_p],
    "group_join": [POINTER(Options), c_void_p],
    "group_suspend": [c_void_p, _CALL],
    "group_resume": [c_void_p, _CALL],
    "group_is_suspended": [c_void_p],
    "group_reclaim": [c_void_p, c_int64],
    "group_straggler": [c_void_p],
    "group_lateness": [c_void_p, c_int, POINTER(Lateness)],
    "metrics": [c_int, WriteText, c_void_p],
    "alloc": [c_size_t, _RESULT],
    "free": [c_void_p],
    "peek": [c_void_p, c_int, c_int, c_int64, POINTER(Envelope)],
    "batch": [c_void_p, POINTER(Transfer), c_size_t, _CALL],
    "send": [*_ONE_BUFFER, c_int, _CALL],
    "recv": [*_ONE_BUFFER, c_int, _CALL],
    "barrier": [c_void_p, _CALL],
    "broadcast": [*_ONE_BUFFER, c_int, _CALL],
    "all_reduce": [*_TWO_BUFFERS, c_int, _CALL],
    "reduce": [*_TWO_BUFFERS, c_int, c_int, _CALL],
    "reduce_scatter": [*_TWO_BUFFERS, c_int, _CALL],
    "all_gather": [*_TWO_BUFFERS, _CALL],
    "gather": [*_TWO_BUFFERS, c_int, _CALL],
    "scatter": [*_TWO_BUFFERS, c_int, _CALL],
    "all_to_all": [*_TWO_BUFFERS, _CALL],
    "scan": [*_TWO_BUFFERS, c_int, _CALL],
    "exclusive_scan": [*_TWO_BUFFERS, c_int, _CALL],
    "reduce_scatter_v": [*_UNEVEN, c_int, _CALL],
    "all_gather_v": [*_UNEVEN, _CALL],
    "gather_v": [*_UNEVEN, c_int, _CALL],
    "scatter_v": [*_UNEVEN, c_int, _CALL],
    "all_to_all_v": [c_void_p, c_void_p, _SIZES, c_void_p, _SIZES, c_int, _CALL],
    "work_wait_any": [POINTER(c_void_p), c_size_t, c_int64, _SIZES],
    "work_set_timeout": [c_void_p, c_int64],
    "work_wait": [c_void_p, c_int64],
    "work_wait_stream": [c_void_p, c_void_p],
    "work_wait_queued": [c_void_p, c_int64],
    "work_release": [c_void_p],
    "probe": [c_char_p, c_char_p, c_size_t],
    "store_serve": [c_char_p, _RESULT],
    "store_connect": [c_char_p, c_int64, c_void_p],
    "store_port": [c_void_p],
    "store_set": [c_void_p, c_char_p, c_char_p, c_size_t],
    "store_get": [c_void_p, c_char_p, c_int64, _RESULT, _SIZES],
    "store_wait": [c_void_p, POINTER(c_char_p), c_size_t, c_int64],
    "store_add": [c_void_p, c_char_p, c_int64, POINTER(c_int64)],
    "store_compare_set": [c_void_p, c_char_p, *[c_char_p, c_size_t] * 2, _RESULT, _SIZES],
    "store_remove": [c_void_p, c_char_p],
    "store_free": [c_void_p],
    "store_close": [c_void_p],
}

library = ctypes.CDLL(str(LIBRARY_PATH))
for _name, _parameters in _PARAMETERS.items():
    getattr(library, f"muster_{_name}").argtypes = _parameters
for _name in ("version", "last_error", "dtype_name", "op_name"):
    getattr(library, f"muster_{_name}").restype = c_char_p


def check(status: int) -> None:
    if status != Status.OK:
        raise Error(library.muster_last_error().decode(errors="replace"), Status(status))


def c_integer(value: int, bits: int = 32) -> int:
    """ctypes would cut a larger one down without a word."""
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise Error(f"{value} is out of range")
    return operator.index(value)


def c_text(text: str | None) -> bytes | None:
    if text is not None and "\0" in text:
        raise Error(f"{text!r} holds a NUL character")
    return None if text is None else text.encode()


def c_timeout(seconds: float | None) -> int:
    """In milliseconds, where 0 is the default."""
    if seconds is not None and not 0 < seconds < 1e15:
        raise Error(f"timeout must be a number of seconds above 0, not {seconds}")
    return math.ceil((seconds or 0) * 1000)
