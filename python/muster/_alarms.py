"""Python's half of native/alarm.h: the exceptions that a failure hook makes threads raise."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from ctypes import POINTER, c_char, c_int, c_ulong, c_void_p, py_object
from typing import Any

from ._library import PACKAGE, Error, Status, library

LIBRARY_PATH = PACKAGE / "lib" / "libmuster_alarm.so"
GROUP, TORCH = range(2)


class _News(ctypes.Structure):
    _fields_ = [("kind", c_int), ("status", c_int), ("message", c_char * 2048)]


native = ctypes.CDLL(str(LIBRARY_PATH))
native.muster_alarms_start.argtypes = [c_ulong, py_object, py_object]
native.muster_alarms_take.argtypes = [POINTER(_News), c_int, c_int]
native.muster_alarm_set.argtypes = [c_void_p, c_int, c_ulong]
native.muster_alarm_set.restype = c_void_p

# For each kind of group: from a message and a status to its exception.
makers: dict[int, Callable[[str, Status], Exception]] = {GROUP: Error}
_raised: Exception | None = None  # the last one on the main thread
_swallowed: Exception | None = None


def _make(kind: int, status: int, message: bytes) -> Exception:
    return makers[kind](message.decode(errors="replace"), Status(status))


def _take(*, about_to_post: bool) -> Exception | None:
    news = _News()
    if not native.muster_alarms_take(news, about_to_post, False):
        return None
    return _make(news.kind, news.status, news.message)


def _make_class(kind: int, status: int, message: bytes) -> type[Exception]:
    """Another thread can be made to raise only a class, which is then called without arguments."""
    error = _make(kind, status, message)

    def initialise(self: Exception) -> None:
        self.args = error.args
        vars(self).update(vars(error))

    base = type(error)
    return type(base.__name__, (base,), {"__init__": initialise, "__module__": base.__module__})


def _catch_swallowed(earlier_hook: Callable[[Any], object], report: Any) -> None:
    """Python drops what a __del__ raises, so a failure that strikes in one is raised again."""
    global _swallowed
    if report.exc_value is _raised:
        _swallowed = _raised
        native.muster_alarms_ring()
    else:
        earlier_hook(report)


def _on_main_thread() -> bool:
    """Raises the failure that is due, if any. True asks to be called again."""
    global _raised, _swallowed
    interrupted = sys._getframe().f_back
    if interrupted and interrupted.f_code is _catch_swallowed.__code__:
        return True
    error, _swallowed = _swallowed or _take(about_to_post=False), None
    if error is None:
        return False
    if getattr(sys.unraisablehook, "func", None) is not _catch_swallowed:
        sys.unraisablehook = functools.partial(_catch_swallowed, sys.unraisablehook)
    _raised = error
    raise error


native.muster_alarms_start(threading.main_thread().ident, _on_main_thread, _make_class)


class Alarm:
    """A muster.Group's. The group must be closed before this goes."""

    def __init__(self, group: c_void_p) -> None:
        self._alarm = c_void_p(native.muster_alarm_set(group, GROUP, threading.get_ident()))
        if not self._alarm:
            library.muster_group_abort(group, b"it is out of memory")
            library.muster_group_close(group)
            raise MemoryError

    def __del__(self, drop: Callable[[c_void_p], object] = native.muster_alarm_drop) -> None:
        if self._alarm:
            drop(self._alarm)

    def before_post(self, *, on_device: bool) -> None:
        """Device data may come from another group's failed work, and must not be passed on."""
        if on_device and (error := _take(about_to_post=True)):
            raise error
        native.muster_alarm_note_post(self._alarm, on_device, False)

    def note_raised(self) -> None:
        native.muster_alarm_note_raised(self._alarm, False)

    def is_known(self) -> bool:
        return bool(native.muster_alarm_is_known(self._alarm))

    def check(self, status: int) -> None:
        """Raises the error of a call on the group."""
        if status == Status.OK:
            return
        error = Error(library.muster_last_error().decode(errors="replace"), Status(status))
        if status >= Status.MISMATCH:
            self.note_raised()
        raise error
