"""The life of a muster_group and of its works, under threads, Ctrl-C and the process's end."""

from __future__ import annotations

import concurrent.futures
import ctypes
import math
import os
import threading
import time
from collections.abc import Callable
from ctypes import c_int, c_void_p

from . import _ending
from ._alarms import Alarm
from ._arrays import Memory
from ._library import ANY_RANK, Error, Status, c_text, check, library

_SLICE_MS = 50  # Python handles signals between the slices of a wait
_GRACE_S = 1  # of a closing group, for work that it is not to wait for
_TIME_TO_ENTER_S = 0.25  # a call that takes longer is inside the library, which keeps its group


def wait_in_slices(wait: Callable[[int], int], timeout: float | None) -> int:
    end = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        left_ms = (end - time.monotonic()) * 1000
        status = wait(math.ceil(min(max(left_ms, 0), _SLICE_MS)))
        if status != Status.PENDING or left_ms <= _SLICE_MS:
            return status


def make_group(make: Callable[[int], int]) -> c_void_p:
    """Calls `make` with the address for a new group. It blocks, so the main thread has another
    run it, and answers Ctrl-C. A group that comes after that is closed."""
    made: concurrent.futures.Future[c_void_p] = concurrent.futures.Future()

    def run() -> None:
        group = c_void_p()
        try:
            check(make(ctypes.addressof(group)))
            made.set_result(group)
        except Exception as error:
            made.set_exception(error)

    def discard(_: object) -> None:
        if not made.exception() and made.result():
            library.muster_group_abort(made.result(), b"it was interrupted")
            library.muster_group_close(made.result())

    if threading.current_thread() is not threading.main_thread():
        run()
        return made.result()
    try:
        threading.Thread(target=run, name="muster-child", daemon=True).start()
        while not concurrent.futures.wait([made], _SLICE_MS / 1000).done:
            pass
    except BaseException:
        made.add_done_callback(discard)
        raise
    return made.result()


class Work:
    """A posted operation. Its group keeps its arrays alive until it is over."""

    def __init__(self, memories: list[Memory], group: Handle) -> None:
        self._handle = c_void_p()
        self._source = c_int(ANY_RANK)
        self._memories = memories
        self._group = group

    def __del__(self, release: Callable[[c_void_p], object] = library.muster_work_release) -> None:
        release(self._handle)

    def _await(self, wait: Callable[[c_void_p, int], int], timeout: float | None) -> int:
        waiters, thread = self._group.waiters, threading.get_ident()
        try:
            waiters.add(thread)
            return wait_in_slices(lambda ms: wait(self._handle, ms), timeout)
        finally:
            waiters.discard(thread)

    def wait(self, timeout: float | None = None) -> bool:
        """True once the data is good; False if `timeout` seconds pass first."""
        status = self._await(library.muster_work_wait, timeout)
        if status == Status.PENDING:
            return False
        # After a failure a kernel may still be running, so the arrays stay until the group closes.
        self._group.alarm.check(status)
        self._group.pending.pop(self, None)
        self._memories = []
        return True

    def wait_stream(self, stream: int = 0) -> None:
        """Orders a CUDA stream's later work after the operation, without waiting for the GPU."""
        self._group.alarm.check(self._await(library.muster_work_wait_queued, None))
        self._group.alarm.check(library.muster_work_wait_stream(self._handle, stream))

    @property
    def source(self) -> int:
        """The sender, once a recv is done."""
        return self._source.value


class Handle:
    """A muster_group that threads may use while another closes it."""

    def __init__(self, opened: c_void_p) -> None:
        self.alarm = Alarm(opened)
        self.pending: dict[Work, None] = {}  # oldest first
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

    def make_child(self, name: str, *arguments: object) -> c_void_p:
        try:
            self.waiters.add(threading.get_ident())
            return make_group(lambda place: self.call(name, *arguments, place))
        except Error as error:
            if error.status >= Status.MISMATCH:
                self.alarm.note_raised()
            raise
        finally:
            self.waiters.discard(threading.get_ident())

    def abort(self, reason: str | None, name: str = "group_abort") -> None:
        text = c_text(reason)
        self.alarm.note_raised()
        check(self.call(name, text))

    def wind_up(self) -> None:
        """Waits for what was posted, but not for long while the program fails or another thread
        waits too."""
        started = time.monotonic()
        while self.call("group_flush_for", _SLICE_MS) == Status.PENDING:
            failure = _ending.failure_in_flight()
            if time.monotonic() - started < _GRACE_S or not (failure or self.waiters):
                continue
            cause = f"after {failure}" if failure else "while another thread waited in it"
            self.abort(f"it was closed {cause}")

    def close(self) -> Error | None:
        """Gives up whatever is pending. Returns the failure that is yet to be raised, if any."""
        if _open.pop(self, False) is not None or self._owner != os.getpid():
            return None
        end = time.monotonic() + _TIME_TO_ENTER_S
        while self._calls and time.monotonic() < end:
            time.sleep(0.001)
        states = {library.muster_work_wait(work._handle, 0) for work in list(self.pending)}
        if Status.PENDING in states:
            self.alarm.note_raised()
            library.muster_group_abort(self._opened, b"it was closed with work pending")
        was_intact = library.muster_group_ready(self._opened, 0) == Status.OK
        status = library.muster_group_close(self._opened)
        message = library.muster_last_error().decode(errors="replace")
        self.pending.clear()
        lost_work = max(states, default=Status.OK) >= Status.MISMATCH
        if status == Status.OK or self.alarm.is_known() or not (was_intact or lost_work):
            return None
        return Error(message, Status(status))


_open: dict[Handle, None] = {}  # oldest first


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
