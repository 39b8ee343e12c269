"""Posted operations, and waiting for them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from ctypes import c_int, c_size_t, c_void_p
from typing import TYPE_CHECKING

from ._library import ANY_RANK, ANY_TAG, Envelope, Error, Status, check, library
from ._memory import Memory
from ._waiting import wait_in_slices

if TYPE_CHECKING:
    from ._handle import Handle


class Work:
    """A posted operation. Its group keeps its arrays alive until it is over.

    Once a receive is done, `source`, `tag` and `count` describe the message.
    """

    # What a recv has got, once it is done.
    source: int = ANY_RANK
    tag: int = ANY_TAG
    count: int = 0  # whole elements of its array

    def wait(self, timeout: float | None = None) -> bool:
        """Returns True once the data is good, and raises `Error` if the operation has failed.

        Returns False if `timeout` seconds pass first; the operation then goes on.
        """
        return True

    def wait_stream(self, stream: int = 0) -> None:
        """Makes a CUDA stream's later work follow the operation, without waiting for the GPU."""


class Done(Work):
    """A call that was over before Python heard of it."""

    def __init__(self, source: int, tag: int, count: int) -> None:
        self.source, self.tag, self.count = source, tag, count


DONE = Work()


class Posted(Work):
    """One that has a muster_work."""

    def __init__(self, memories: list[Memory], group: Handle) -> None:
        self._handle = c_void_p()
        self._source = c_int(ANY_RANK)
        self._envelope = Envelope(tag=ANY_TAG)
        self._scale = memories[0].scale if memories else 1
        self._memories = memories
        self._buffers: object = None  # of a call that began in native/quick.c
        self._is_collective = False
        self._group = group
        self._unpacking = threading.RLock()

    def __del__(self, release: Callable[[c_void_p], object] = library.muster_work_release) -> None:
        release(self._handle)

    def _finish(self) -> None:
        """Once it has succeeded. After a failure a kernel may still be running, so then the arrays
        stay until the group closes."""
        with self._unpacking:
            for memory in self._memories:
                memory.unpack()
            self._memories, self._buffers = [], None
        self._group.pending.pop(self, None)
        self._group.packed.pop(self, None)

    def _poll(self) -> int:
        status: int = library.muster_work_wait(self._handle, 0)
        if status == Status.OK:
            self._finish()
        return status

    def _await(self, wait: Callable[[c_void_p, int], int], timeout: float | None) -> int:
        waiters, thread = self._group.waiters, threading.get_ident()
        try:
            waiters.add(thread)
            return wait_in_slices(lambda ms: wait(self._handle, ms), timeout)
        finally:
            waiters.discard(thread)

    def wait(self, timeout: float | None = None) -> bool:
        status = self._await(library.muster_work_wait, timeout)
        if status == Status.PENDING:
            return False
        self._group.alarm.check(status)
        self._finish()
        return True

    def wait_stream(self, stream: int = 0) -> None:
        self._group.alarm.check(self._await(library.muster_work_wait_queued, None))
        self._group.alarm.check(library.muster_work_wait_stream(self._handle, stream))
        if any(memory.layout for memory in self._memories):
            self.wait()

    @property
    def source(self) -> int:  # type: ignore[override]
        return self._source.value

    @property
    def tag(self) -> int:  # type: ignore[override]
        return int(self._envelope.tag)

    @property
    def count(self) -> int:  # type: ignore[override]
        return int(self._envelope.count) // (self._scale or 1)


def wait_any(works: Sequence[Work | None], timeout: float | None = None) -> int | None:
    """Waits until one of the works is over, and returns its index. Raises if it has failed.

    Returns None if `timeout` seconds pass first. Entries that are None are skipped.
    """
    given = {}
    for index, work in enumerate(works):
        if isinstance(work, Posted):
            given[index] = work
        elif work is not None and work.wait():
            return index
    if not given:
        raise Error("the list holds no work to wait for")
    handles = (c_void_p * len(works))()
    for index, work in given.items():
        handles[index] = work._handle
    groups = {work._group for work in given.values()}
    first, thread = c_size_t(len(works)), threading.get_ident()
    try:
        for group in groups:
            group.waiters.add(thread)
        status = wait_in_slices(
            lambda ms: library.muster_work_wait_any(handles, len(works), ms, first), timeout
        )
    finally:
        for group in groups:
            group.waiters.discard(thread)
    if status == Status.PENDING:
        return None
    if first.value not in given:
        check(status)
    given[first.value].wait()
    return first.value
