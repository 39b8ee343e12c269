"""Python's half of native/quick.c, which runs the commonest calls without ctypes."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_void_p, py_object

from ._alarms import Alarm, native
from ._memory import OPS
from ._waiting import SLICE_MS

ALL_REDUCE, BROADCAST, SEND, RECV, BARRIER, SEND_PRIVATE, RECV_PRIVATE = range(7)
OP_NUMBERS = {name: number for number, name in enumerate(OPS) if not name.endswith("loc")}

_make_function = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object)(("muster_quick_bind", native))


class _State(ctypes.Structure):
    _fields_ = [
        ("group", c_void_p),
        ("alarm", c_void_p),
        ("unfinished", py_object),
        ("wait_ms", c_int),
        ("running", c_int),
    ]


class Quick:
    """`run(kind, array, out, number, tag)` gives one of these:

    - 0: it has posted nothing.
    - Below 0: the call is done, and this is ~count.
    - Above 0: the address of its muster_work, and the key of its buffers in `unfinished`.
    """

    def __init__(self, group: c_void_p, alarm: Alarm) -> None:
        self.unfinished: dict[int, object] = {}
        self._state = _State(group, alarm._alarm, self.unfinished, SLICE_MS)
        self.run: Callable[[int, object, object, int, int], int]
        self.run = _make_function(ctypes.addressof(self._state), (self._state, alarm))

    @property
    def running(self) -> int:
        """How many threads are in `run`."""
        return int(self._state.running)

    def close(self) -> None:
        self._state.group = None
