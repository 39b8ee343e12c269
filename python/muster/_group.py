"""Groups for programs that do not use PyTorch."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_void_p, pointer
from typing import Literal, get_args

from . import _library
from ._arrays import Array, Memory, memory_of
from ._handle import Handle, Work, make_group, wait_in_slices
from ._library import (
    ANY_RANK,
    GUARD_STREAMS,
    HOST_BUFFERS,
    NO_COLOR,
    Call,
    Error,
    Options,
    Status,
    c_integer,
    c_text,
    c_timeout,
    check,
    library,
)
from ._metrics import Lateness

Op = Literal["sum", "prod", "min", "max", "avg", "band", "bor", "bxor"]  # in muster_op's order


def _op_of(op: Op, memory: Memory) -> int:
    if op not in get_args(Op):
        raise Error(f"op must be one of {', '.join(get_args(Op))}, not {op!r}")
    if memory.is_complex and op not in ("sum", "avg"):
        raise Error(f"op {op} does not apply to {memory.type_name}")
    return get_args(Op).index(op)


def _c_ranks(ranks: Sequence[int]) -> ctypes.Array[c_int]:
    return (c_int * len(ranks))(*map(c_integer, ranks))


def _options(
    rendezvous: str | None, name: str | None, device: str, timeout: float | None
) -> Options:
    return Options(
        size=ctypes.sizeof(Options),
        rendezvous=c_text(rendezvous),
        name=c_text(name),
        device=c_text(device),
        timeout_ms=c_timeout(timeout),
        flags=GUARD_STREAMS,
    )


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
        options = _options(rendezvous, name, device, timeout)
        options.rank, options.world_size = c_integer(rank), c_integer(world_size)
        handle = c_void_p()
        check(library.muster_group_open(options, byref(handle)))
        self._own(handle)

    def _own(self, opened: c_void_p) -> None:
        self.rank: int = library.muster_group_rank(opened)
        self.size: int = library.muster_group_size(opened)
        self._handle = Handle(opened)
        weakref.finalize(self, self._handle.close).atexit = False

    @classmethod
    def _adopt(cls, handle: c_void_p) -> Group:
        group = cls.__new__(cls)
        group._own(handle)
        return group

    @classmethod
    def join(
        cls,
        rendezvous: str | None = None,
        *,
        name: str | None = None,
        device: str = "cpu",
        timeout: float | None = None,
    ) -> Group:
        """Waits until the running group of this rendezvous and name grows or admits."""
        options = _options(rendezvous, name, device, timeout)
        return cls._adopt(make_group(lambda place: library.muster_group_join(options, place)))

    def __enter__(self) -> Group:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, _: object) -> None:
        if kind is None:
            self.close()
        elif self._handle.is_open:
            self.abort(f"{kind.__name__}: {error}".replace("\0", ""))
            self._handle.close()

    # ---- The group ----

    @property
    def device(self) -> int | None:
        """The CUDA device's ordinal."""
        ordinal = self._handle.call("group_device")
        return None if ordinal < 0 else ordinal

    def ready(self, timeout: float | None = None) -> bool:
        """True once the group has formed; raises if it is broken."""
        status = wait_in_slices(lambda ms: self._handle.call("group_ready", ms), timeout)
        if status != Status.PENDING:
            self._handle.alarm.check(status)
        return status == Status.OK

    def _make_child(self, name: str, *arguments: object) -> c_void_p:
        """A collective that is given up leaves the ranks out of step."""
        try:
            return self._handle.make_child(name, *arguments)
        except KeyboardInterrupt:
            self.abort("it was interrupted")
            raise

    def split(self, color: int | None, key: int = 0) -> Group | None:
        """A collective. Ranks of one color form a child, ordered by key; None gives no child."""
        color = NO_COLOR if color is None else c_integer(color)
        child = self._make_child("group_split", color, c_integer(key))
        return self._adopt(child) if child else None

    def subgroup(self, ranks: Sequence[int]) -> Group:
        """A child of these ranks, in this order. Only they call, all with the same list."""
        child = c_void_p()
        arguments = (_c_ranks(ranks), len(ranks), byref(child))
        self._handle.alarm.check(self._handle.call("group_subgroup", *arguments))
        return self._adopt(child)

    def grow(self, size: int) -> Group:
        """A collective. A group of `size`: these ranks, and then processes that call join."""
        return self._adopt(self._make_child("group_grow", c_integer(size)))

    def admit(self, most: int) -> Group | None:
        """A collective. Grows by those that wait already, up to a size of `most`; None if none."""
        child = self._make_child("group_admit", c_integer(most))
        return self._adopt(child) if child else None

    def joiners(self) -> int:
        """How many processes wait to join, as far as this rank has heard. It never blocks."""
        return self._handle.call("group_joiners")

    def describe(
        self, description: str | None = None, job_ranks: Sequence[int] | None = None
    ) -> None:
        """Sets what errors and `muster status` call the group and each of its ranks."""
        if job_ranks is not None and len(job_ranks) != self.size:
            raise Error(f"job_ranks has {len(job_ranks)} numbers for {self.size} ranks")
        numbers = None if job_ranks is None else _c_ranks(job_ranks)
        check(self._handle.call("group_describe", c_text(description), numbers))

    def straggler(self) -> int | None:
        """The rank that has lately kept the others waiting, step after step. It never blocks."""
        rank = self._handle.call("group_straggler")
        return None if rank < 0 else rank

    def lateness(self, rank: int) -> Lateness:
        found = _library.Lateness()
        check(self._handle.call("group_lateness", c_integer(rank), found))
        return Lateness(found.compared, found.times_last, found.cost_ns / 1e9, found.share)

    def lost(self) -> list[int]:
        """The ranks that are known to be gone."""
        ranks = (c_int * self.size)()
        return list(ranks[: self._handle.call("group_lost", ranks, self.size)])

    def shrink(self, min_size: int = 1) -> Group:
        """The survivors, in their old order."""
        if self._handle.call("group_ready", 0) >= Status.MISMATCH:
            self._handle.alarm.note_raised()
        return self._adopt(self._handle.make_child("group_shrink", c_integer(min_size)))

    def parent_rank(self, rank: int) -> int | None:
        """What `rank` was called in the group that this one came from."""
        old = self._handle.call("group_parent_rank", c_integer(rank))
        return None if old < 0 else old

    def abort(self, reason: str | None = None) -> None:
        """Breaks the group on every rank."""
        self._handle.abort(reason)

    def abort_tree(self, reason: str | None = None) -> None:
        """Breaks the group and all that descend from it, so that every rank can recover."""
        self._handle.abort(reason, "group_abort_tree")

    def close(self) -> None:
        """Waits for what was posted, and frees the group. Raises a failure that no wait has.

        An operation that another thread waits for gets one second; then the group is aborted.
        """
        if not self._handle.is_open:
            return
        try:
            self._handle.wind_up()
        except KeyboardInterrupt:
            self.abort("it was interrupted")
            raise
        finally:
            error = self._handle.close()
        if error:
            self._handle.alarm.note_raised()
            raise error

    # ---- Posting ----

    def _reap(self) -> None:
        """The oldest take turns, so that one that stays pending hides no others."""
        pending = self._handle.pending
        for work in list(itertools.islice(pending, 2)):
            if work._handle and library.muster_work_wait(work._handle, 0) == Status.OK:
                pending.pop(work, None)
            elif pending.pop(work, False) is None:
                pending[work] = None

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
        handle = self._handle
        self._reap()
        work = Work(memories, handle)
        call = Call(ctypes.sizeof(Call), pointer(work._handle), stream, tag=c_integer(tag))
        call.flags = HOST_BUFFERS if device is None else 0
        call.source = pointer(work._source) if name == "recv" else None
        handle.alarm.before_post(on_device=device is not None)
        handle.pending[work] = None  # first, as Ctrl-C may strike the moment that it is posted
        status = handle.call(name, *arguments, call)
        if status != Status.OK:
            handle.pending.pop(work, None)
        handle.alarm.check(status)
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
