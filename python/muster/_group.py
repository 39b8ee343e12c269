"""Groups for programs that do not use PyTorch."""

from __future__ import annotations

import ctypes
import itertools
import math
import time
import weakref
from collections.abc import Callable
from ctypes import byref, c_int, c_void_p, pointer
from typing import Literal, get_args

from ._arrays import Array, Memory, memory_of
from ._library import (
    ANY_RANK,
    HOST_BUFFERS,
    NO_COLOR,
    Call,
    Error,
    Options,
    Status,
    c_integer,
    c_text,
    check,
    library,
)

Op = Literal["sum", "prod", "min", "max", "avg", "band", "bor", "bxor"]  # in muster_op's order
_SLICE_MS = 50  # Python handles signals between the slices of a wait


def _await(wait: Callable[[int], int], timeout: float | None) -> int:
    end = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        left_ms = (end - time.monotonic()) * 1000
        status = wait(math.ceil(min(max(left_ms, 0), _SLICE_MS)))
        if status != Status.PENDING or left_ms <= _SLICE_MS:
            return status


def _op_of(op: Op, memory: Memory) -> int:
    if op not in get_args(Op):
        raise Error(f"op must be one of {', '.join(get_args(Op))}, not {op!r}")
    if memory.is_complex and op not in ("sum", "avg"):
        raise Error(f"op {op} does not apply to {memory.type_name}")
    return get_args(Op).index(op)


class Work:
    """A posted operation. Its group keeps its arrays alive until it is over."""

    def __init__(self, memories: list[Memory], pending: dict[Work, None]) -> None:
        self._handle = c_void_p()
        self._source = c_int(ANY_RANK)
        self._memories = memories
        self._pending = pending
        self._has_raised = False

    def __del__(self, release: Callable[[c_void_p], object] = library.muster_work_release) -> None:
        release(self._handle)

    def wait(self, timeout: float | None = None) -> bool:
        """True once the data is good; False if `timeout` seconds pass first."""
        status = _await(lambda ms: library.muster_work_wait(self._handle, ms), timeout)
        if status == Status.PENDING:
            return False
        # After a failure a kernel may still be running, so the arrays stay until the group closes.
        self._has_raised = status != Status.OK
        check(status)
        self._pending.pop(self, None)
        self._memories = []
        return True

    def wait_stream(self, stream: int = 0) -> None:
        """Orders a CUDA stream's later work after the operation, without waiting for the GPU."""
        check(library.muster_work_wait_stream(self._handle, stream))

    @property
    def source(self) -> int:
        """The sender, once a recv is done."""
        return self._source.value


def _close(handle: c_void_p, pending: dict[Work, None]) -> int:
    """Whatever is pending here has been given up, and closing would wait for it."""
    if any(library.muster_work_wait(work._handle, 0) == Status.PENDING for work in list(pending)):
        library.muster_group_abort(handle, b"it was closed with work pending")
    status: int = library.muster_group_close(handle)
    pending.clear()
    return status


class Group:
    """A process group. By default its rank, size and rendezvous are the launcher's.

    An operation returns once it is done or, with `wait=False`, at once. For CUDA arrays `stream` is
    the cudaStream_t whose earlier work it follows.
    """

    def __init__(
        self,
        rendezvous: str | None = None,
        *,
        rank: int = 0,
        world_size: int = 0,
        name: str | None = None,
        device: str = "cpu",
        timeout: float | None = None,
    ) -> None:
        if timeout is not None and not 0 < timeout < 1e15:
            raise Error(f"timeout must be a number of seconds above 0, not {timeout}")
        options = Options(
            size=ctypes.sizeof(Options),
            rendezvous=c_text(rendezvous),
            name=c_text(name),
            rank=c_integer(rank),
            world_size=c_integer(world_size),
            device=c_text(device),
            timeout_ms=math.ceil((timeout or 0) * 1000),
        )
        handle = c_void_p()
        check(library.muster_group_open(options, byref(handle)))
        self._own(handle)

    def _own(self, handle: c_void_p) -> None:
        self._opened = handle
        self._pending: dict[Work, None] = {}  # oldest first
        self._closer = weakref.finalize(self, _close, handle, self._pending)
        self.rank: int = library.muster_group_rank(handle)
        self.size: int = library.muster_group_size(handle)

    @classmethod
    def _adopt(cls, handle: c_void_p) -> Group:
        group = cls.__new__(cls)
        group._own(handle)
        return group

    @property
    def _handle(self) -> c_void_p:
        if not self._closer.alive:
            raise Error("the group is closed")
        return self._opened

    def __enter__(self) -> Group:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, _: object) -> None:
        if kind is None:
            self.close()
        elif self._closer.alive:
            self.abort(f"{kind.__name__}: {error}".replace("\0", ""))
            self._closer()

    # ---- The group ----

    @property
    def device(self) -> int | None:
        """The CUDA device's ordinal."""
        ordinal: int = library.muster_group_device(self._handle)
        return None if ordinal < 0 else ordinal

    def ready(self, timeout: float | None = None) -> bool:
        """True once the group has formed; raises if it is broken."""
        status = _await(lambda ms: library.muster_group_ready(self._handle, ms), timeout)
        if status != Status.PENDING:
            check(status)
        return status == Status.OK

    def split(self, color: int | None, key: int = 0) -> Group | None:
        """A collective. Ranks of one color form a child, ordered by key; None gives no child."""
        arguments = (NO_COLOR if color is None else c_integer(color), c_integer(key))
        child = c_void_p()
        self.barrier()  # this wait can be interrupted, and the split's cannot
        check(library.muster_group_split(self._handle, *arguments, byref(child)))
        return self._adopt(child) if child else None

    def lost(self) -> list[int]:
        """The ranks that are known to be gone."""
        ranks = (c_int * self.size)()
        return list(ranks[: library.muster_group_lost(self._handle, ranks, self.size)])

    def shrink(self, min_size: int = 1) -> Group:
        """The survivors, in their old order."""
        child = c_void_p()
        check(library.muster_group_shrink(self._handle, c_integer(min_size), byref(child)))
        return self._adopt(child)

    def parent_rank(self, rank: int) -> int | None:
        """What `rank` was called in the group that this one came from."""
        old: int = library.muster_group_parent_rank(self._handle, c_integer(rank))
        return None if old < 0 else old

    def abort(self, reason: str | None = None) -> None:
        """Breaks the group on every rank."""
        check(library.muster_group_abort(self._handle, c_text(reason)))

    def close(self) -> None:
        """Waits for what was posted, and frees the group. Raises a failure that no wait has."""
        if not self._closer.alive:
            return
        try:
            _await(lambda ms: library.muster_group_ready(self._handle, ms), None)
            for work in list(self._pending):
                if not work._has_raised:
                    work.wait()
        except KeyboardInterrupt:
            self.abort("it was interrupted")
            raise
        finally:
            is_intact = library.muster_group_ready(self._handle, 0) == Status.OK
            status = self._closer()
        if is_intact:
            check(status or Status.OK)

    # ---- Posting ----

    def _reap(self) -> None:
        """The oldest take turns, so that one that stays pending hides no others."""
        for work in list(itertools.islice(self._pending, 2)):
            self._pending.pop(work, None)
            if library.muster_work_wait(work._handle, 0) != Status.OK:
                self._pending[work] = None

    def _post(
        self,
        name: str,
        memories: list[Memory],
        arguments: tuple[int | None, ...],
        stream: int,
        wait: bool,
        tag: int = 0,
    ) -> Work:
        device, own = memories[0].device if memories else None, self.device
        if device not in (None, own):
            place = "the CPU" if own is None else f"cuda:{own}"
            raise Error(f"the array is on cuda:{device}, but the group is on {place}")
        self._reap()
        work = Work(memories, self._pending)
        call = Call(ctypes.sizeof(Call), pointer(work._handle), stream, tag=c_integer(tag))
        call.flags = HOST_BUFFERS if device is None else 0
        call.source = pointer(work._source) if name == "recv" else None
        self._pending[work] = None  # first, as Ctrl-C may strike the moment that it is posted
        status = getattr(library, f"muster_{name}")(self._handle, *arguments, call)
        if status != Status.OK:
            del self._pending[work]
        check(status)
        if wait:
            work.wait()
        return work

    def _post_pair(
        self,
        name: str,
        sides: tuple[Array | None, Array | None],
        blocks: tuple[int, int],
        stream: int,
        wait: bool,
        op: Op | None = None,
        root: int | None = None,
    ) -> Work:
        """`sides` are the input and output, and `blocks` says how many blocks each has."""
        source, out = (
            None if array is None else memory_of(array, stream, is_written=is_written)
            for array, is_written in zip(sides, (False, True), strict=True)
        )
        given = [(side, n) for side, n in zip((source, out), blocks, strict=True) if side]
        first, count = given[0][0], given[0][0].count // given[0][1]
        for side, n in given:
            if (side.type_name, side.device) != (first.type_name, first.device):
                raise Error(f"{name}: the input and output differ in their type or device")
            if side.count != n * count or (side.is_complex and count % 2):
                sizes = " and ".join(str(m.count // (1 + m.is_complex)) for m, _ in given)
                shape = " and ".join(str(n) for _, n in given)
                raise Error(f"{name}: {sizes} elements do not make {shape} equal blocks")
        arguments = [side.address if side else None for side in (source, out)]
        arguments += [count, first.dtype]
        arguments += [] if op is None else [_op_of(op, first)]
        arguments += [] if root is None else [c_integer(root)]
        return self._post(name, [side for side, _ in given], tuple(arguments), stream, wait)

    def _post_one(
        self, name: str, memory: Memory, rank: int, stream: int, wait: bool, tag: int = 0
    ) -> Work:
        arguments = (memory.address, memory.count, memory.dtype, c_integer(rank))
        return self._post(name, [memory], arguments, stream, wait, tag)

    # ---- Operations ----

    def send(
        self, array: Array, peer: int, *, tag: int = 0, stream: int = 0, wait: bool = True
    ) -> Work:
        memory = memory_of(array, stream, is_written=False)
        return self._post_one("send", memory, peer, stream, wait, tag)

    def recv(
        self, array: Array, peer: int | None, *, tag: int = 0, stream: int = 0, wait: bool = True
    ) -> Work:
        """With `peer` None, from any rank; the work's `source` tells which."""
        memory = memory_of(array, stream, is_written=True)
        return self._post_one("recv", memory, ANY_RANK if peer is None else peer, stream, wait, tag)

    def barrier(self, *, wait: bool = True) -> Work:
        return self._post("barrier", [], (), 0, wait)

    def broadcast(self, array: Array, root: int, *, stream: int = 0, wait: bool = True) -> Work:
        memory = memory_of(array, stream, is_written=root != self.rank)
        return self._post_one("broadcast", memory, root, stream, wait)

    def all_reduce(
        self,
        array: Array,
        out: Array | None = None,
        *,
        op: Op = "sum",
        stream: int = 0,
        wait: bool = True,
    ) -> Work:
        """In place, unless `out` is given."""
        sides = (array, array if out is None else out)
        return self._post_pair("all_reduce", sides, (1, 1), stream, wait, op)

    def reduce(
        self, array: Array, root: int, *, op: Op = "sum", stream: int = 0, wait: bool = True
    ) -> Work:
        """In place on the root."""
        sides = (array, array if root == self.rank else None)
        return self._post_pair("reduce", sides, (1, 1), stream, wait, op, root)

    def reduce_scatter(
        self, array: Array, out: Array, *, op: Op = "sum", stream: int = 0, wait: bool = True
    ) -> Work:
        return self._post_pair("reduce_scatter", (array, out), (self.size, 1), stream, wait, op)

    def all_gather(self, array: Array, out: Array, *, stream: int = 0, wait: bool = True) -> Work:
        return self._post_pair("all_gather", (array, out), (1, self.size), stream, wait)

    def gather(
        self, array: Array, out: Array | None, root: int, *, stream: int = 0, wait: bool = True
    ) -> Work:
        """Only the root needs `out`."""
        return self._post_pair("gather", (array, out), (1, self.size), stream, wait, root=root)

    def scatter(
        self, array: Array | None, out: Array, root: int, *, stream: int = 0, wait: bool = True
    ) -> Work:
        """Only the root needs `array`."""
        return self._post_pair("scatter", (array, out), (self.size, 1), stream, wait, root=root)

    def all_to_all(self, array: Array, out: Array, *, stream: int = 0, wait: bool = True) -> Work:
        return self._post_pair("all_to_all", (array, out), (self.size, self.size), stream, wait)
