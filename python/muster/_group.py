"""Groups for programs that do not use PyTorch."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_void_p

from . import _library
from ._handle import AbortIfInterrupted, Handle
from ._library import (
    GUARD_STREAMS,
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
from ._objects import ObjectOperations
from ._store import Store
from ._waiting import comes_within, make_group, run_aside, wait_in_slices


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


class Group(ObjectOperations):
    """A process group. By default its rank, size and rendezvous are the launcher's.

    An operation returns once it is done or, with `wait=False`, at once. For CUDA arrays `stream` is
    the cudaStream_t whose earlier work it follows. `timeout` replaces the group's deadline.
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
        store: Store | None = None,
    ) -> None:
        options = _options(rendezvous, name, device, timeout)
        connection = store and store._hold()
        options.store = connection and connection.handle
        options.rank, options.world_size = c_integer(rank), c_integer(world_size)
        handle = c_void_p()
        check(library.muster_group_open(options, byref(handle)))
        self._own(handle)

    def _own(self, opened: c_void_p) -> None:
        self.rank = library.muster_group_rank(opened)
        self.size = library.muster_group_size(opened)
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
        handle = self._handle
        return comes_within(lambda ms: handle.call("group_ready", ms), timeout, handle.alarm.check)

    def _make_child(self, name: str, *arguments: object) -> c_void_p:
        with AbortIfInterrupted(self._handle):
            return self._handle.make_child(name, *arguments)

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

    def _transition(self, name: str, timeout: float | None) -> None:
        call = Call(size=ctypes.sizeof(Call), timeout_ms=c_timeout(timeout))
        self._handle.block(lambda: run_aside(lambda: check(self._handle.call(name, call))))

    def suspend(self, timeout: float | None = None) -> None:
        """A collective. Waits for the group's operations on CUDA arrays, and gives back its GPU
        memory.

        Until `resume`, further ones raise; host arrays work, and deaths are noticed. Do not replay
        its CUDA graphs meanwhile.
        """
        self._transition("group_suspend", timeout)

    def resume(self, timeout: float | None = None) -> None:
        """A collective. Makes a suspended group take CUDA arrays again."""
        self._transition("group_resume", timeout)

    @property
    def is_suspended(self) -> bool:
        """Whether this is a GPU group between `suspend` and the end of `resume`."""
        return bool(self._handle.call("group_is_suspended"))

    def reclaim(self) -> None:
        """Returns once memory that this rank has sent from, and then freed, is back on the GPU.

        On a shared GPU the peers must unmap it first, for which they make no call. With PyTorch's
        tensors, call `torch.cuda.empty_cache` before this.
        """
        self._handle.alarm.check(
            wait_in_slices(lambda ms: self._handle.call("group_reclaim", ms), None)
        )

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
