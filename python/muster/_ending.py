"""Ends a process's groups however it leaves, so that its peers hear of a close or of its reason."""

import atexit
import functools
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from ._alarms import native


class Owner(NamedTuple):
    """What holds groups. The text that each function gets is why the process fails, or empty."""

    abort_all: Callable[[str], None]
    # With whether it is certain that the process does not fail.
    close_all: Callable[[str, bool], None]


_owners: list[Owner] = []


def failure_in_flight() -> str:
    """What this thread is failing with, in a `finally` or `except` block; else empty."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        # A launcher's wrapper catches the program's exception, and then exits.
        error = None if error.code in (0, None) else error.__context__ or error
    return "" if error is None or isinstance(error, GeneratorExit) else repr(error)


def is_exiting() -> bool:
    """Whether this thread runs the program's exit functions."""
    main = threading.main_thread()
    return threading.get_ident() == main.ident and not main.is_alive()


def _reason() -> str:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    error = failure_in_flight() if uncaught is None else repr(uncaught)
    return error and f"it exits with {error}"


def _abort_if_failing() -> None:
    """Comes before Python waits for the other threads, which may be waiting in a group."""
    if reason := _reason():
        for owner in _owners:
            owner.abort_all(reason)


def _close_at_exit() -> None:
    """Python does not tell its exit functions the status, so sys.exit(1) looks like a success."""
    native.muster_alarms_stop()
    for owner in _owners:
        owner.close_all(_reason(), False)


def _close_and_exit(real_exit: Callable[[int], NoReturn], status: int) -> NoReturn:
    try:
        for owner in _owners:
            owner.close_all(f"it exits with status {status}" if status else "", True)
        status = native.muster_alarms_judge(status)
    except BaseException:
        status = status or 1
    real_exit(status)


def _on_return_from_child() -> None:
    """multiprocessing ends a forked child with os._exit next, which runs no exit function."""
    _abort_if_failing()
    os._exit = functools.partial(_close_and_exit, os._exit)


@functools.cache
def _watch_process(pid: int) -> None:
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _on_return_from_child, exitpriority=-1)
    if threading.main_thread().is_alive():
        threading._register_atexit(_abort_if_failing)  # type: ignore[attr-defined]
    atexit.unregister(_close_at_exit)
    atexit.register(_close_at_exit)


def watch(owner: Owner) -> None:
    """For each new group, as a forked child does not inherit all of its parent's exit functions."""
    if owner not in _owners:
        _owners.append(owner)
    _watch_process(os.getpid())
