"""The life of a muster_group, under threads, Ctrl-C and the process's end."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable
from ctypes import c_void_p
from typing import TypeVar

from . import _ending
from ._alarms import Alarm
from ._library import Error, Status, c_text, check, library
from ._quick import Quick
from ._waiting import SLICE_MS, make_group
from ._work import Posted

__all__ = ["AbortIfInterrupted", "Handle", "make_group", "note_failures_raised"]

_T = TypeVar("_T")
_GRACE_S = 1  # of a closing group, for work that it is not to wait for
_TIME_TO_ENTER_S = 0.25  # a call that takes longer is inside the library, which keeps its group


class Handle:
    """A muster_group that threads may use while another closes it."""

    def __init__(self, opened: c_void_p) -> None:
        self.alarm = Alarm(opened)
        self.pending: dict[Posted, None] = {}  # oldest first
        self.packed: dict[Posted, None] = {}  # the pending collectives that work on copies
        self.quick = Quick(opened, self.alarm)
        self.waiters: set[int] = set()  # threads
        self._opened = opened
        self._calls: set[object] = set()
        self._owner = os.getpid()
        _open[self] = None
        _ending.watch(_OWNER)

    @property
    def is_open(self) -> bool:
        return self in _open

    def call(self, name: str, *arguments: object) -> int:
        token = object()
        try:
            self._calls.add(token)
            if not self.is_open:
                raise Error("the group is closed")
            result: int = getattr(library, f"muster_{name}")(self._opened, *arguments)
            return result
        finally:
            self._calls.discard(token)

    def block(self, wait: Callable[[], _T]) -> _T:
        """For a call that waits in the group without a work."""
        try:
            self.waiters.add(threading.get_ident())
            return wait()
        except Error as error:
            if error.status >= Status.MISMATCH:
                self.alarm.note_raised()
            raise
        finally:
            self.waiters.discard(threading.get_ident())

    def make_child(self, name: str, *arguments: object) -> c_void_p:
        return self.block(lambda: make_group(lambda place: self.call(name, *arguments, place)))

    def abort(self, reason: str | None, name: str = "group_abort") -> None:
        text = c_text(reason)
        self.alarm.note_raised()
        check(self.call(name, text))

    def wind_up(self) -> None:
        """Waits for what was posted, but not for long while the program fails or another thread
        waits too."""
        started = time.monotonic()
        while self.call("group_flush_for", SLICE_MS) == Status.PENDING:
            failure = _ending.failure_in_flight()
            if time.monotonic() - started < _GRACE_S or not (failure or self.waiters):
                continue
            cause = f"after {failure}" if failure else "while another thread waited in it"
            self.abort(f"it was closed {cause}")

    def close(self) -> Error | None:
        """Gives up whatever is pending. Returns the failure that is yet to be raised, if any."""
        if _open.pop(self, False) is not None or self._owner != os.getpid():
            return None
        self.quick.close()
        end = time.monotonic() + _TIME_TO_ENTER_S
        while (self._calls or self.quick.running) and time.monotonic() < end:
            time.sleep(0.001)
        states = set()
        if self._calls or self.quick.running or self.quick.unfinished:
            states.add(library.muster_group_flush_for(self._opened, 0))
        states |= {work._poll() for work in list(self.pending)}
        if Status.PENDING in states:
            self.alarm.note_raised()
            library.muster_group_abort(self._opened, b"it was closed with work pending")
        was_intact = library.muster_group_ready(self._opened, 0) == Status.OK
        status = library.muster_group_close(self._opened)
        message = library.muster_last_error().decode(errors="replace")
        self.pending.clear()
        self.packed.clear()
        self.quick.unfinished.clear()
        lost_work = max(states, default=Status.OK) >= Status.MISMATCH
        if status == Status.OK or self.alarm.is_known() or not (was_intact or lost_work):
            return None
        return Error(message, Status(status))


class AbortIfInterrupted:
    """Goes around steps that leave the ranks out of step if they are given up halfway."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        # A refusal has posted nothing. Any other Error may be another group's, raised from outside.
        is_refusal = isinstance(error, Error) and error.status < Status.MISMATCH
        if error is None or is_refusal or isinstance(error, TypeError | ctypes.ArgumentError):
            return
        if self._handle.is_open and self._handle.call("group_ready", 0) < Status.MISMATCH:
            self._handle.abort("it was interrupted")


_open: dict[Handle, None] = {}  # oldest first


def note_failures_raised() -> None:
    """After a call on all groups has raised, which stands for every one that is broken."""
    for handle in list(_open):
        with contextlib.suppress(Error):  # another thread has closed it
            if handle.call("group_ready", 0) >= Status.MISMATCH:
                handle.alarm.note_raised()


def _abort_all(reason: str) -> None:
    for handle in list(_open):
        if handle._owner == os.getpid():
            handle.abort(reason)


def _close_all(reason: str, is_certain: bool) -> None:
    if reason:
        _abort_all(reason)
    for handle in reversed(list(_open)):
        handle.close()


_OWNER = _ending.Owner(_abort_all, _close_all)
