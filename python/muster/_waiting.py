"""Two ways to wait in the library and still answer Ctrl-C."""

import concurrent.futures
import ctypes
import math
import threading
import time
from collections.abc import Callable
from ctypes import c_void_p
from typing import TypeVar

from ._library import Status, check, library

SLICE_MS = 50  # Python handles signals between the slices of a wait
_T = TypeVar("_T")


def wait_in_slices(wait: Callable[[int], int], timeout: float | None) -> int:
    end = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        left_ms = (end - time.monotonic()) * 1000
        status = wait(math.ceil(min(max(left_ms, 0), SLICE_MS)))
        if status != Status.PENDING or left_ms <= SLICE_MS:
            return status


def comes_within(
    wait: Callable[[int], int], timeout: float | None, raise_for: Callable[[int], object] = check
) -> bool:
    """True on success, and False if `timeout` seconds pass first."""
    status = wait_in_slices(wait, timeout)
    if status != Status.PENDING:
        raise_for(status)
    return status == Status.OK


def run_aside(call: Callable[[], _T], discard: Callable[[_T], object] = lambda _: None) -> _T:
    """For a call that blocks. The main thread has another run it, and answers Ctrl-C. A result that
    comes after that goes to `discard`."""
    if threading.current_thread() is not threading.main_thread():
        return call()
    outcome: concurrent.futures.Future[_T] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name="muster-call", daemon=True).start()
        while not concurrent.futures.wait([outcome], SLICE_MS / 1000).done:
            pass
    except BaseException:
        outcome.add_done_callback(lambda _: outcome.exception() or discard(outcome.result()))
        raise
    return outcome.result()


def make_group(make: Callable[[int], int]) -> c_void_p:
    """Calls `make`, which blocks, with the address for a new group."""

    def run() -> c_void_p:
        group = c_void_p()
        check(make(ctypes.addressof(group)))
        return group

    def discard(group: c_void_p) -> None:
        if group:
            library.muster_group_abort(group, b"it was interrupted")
            library.muster_group_close(group)

    return run_aside(run, discard)
