"""Turns a call on arrays into a call of the library, and its handle into a Work."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from ctypes import c_size_t, pointer
from typing import NamedTuple

from ._arrays import Array, memory_of
from ._handle import Handle
from ._library import HOST_BUFFERS, Call, Error, Status, c_integer, c_timeout
from ._memory import Memory
from ._work import Posted

_TRANSFERS = ("send", "recv", "batch")


class Manner(NamedTuple):
    """What any operation may be given besides its data."""

    stream: int = 0
    wait: bool = True
    timeout: float | None = None
    tag: int = 0
    flags: int = 0


class Sides(NamedTuple):
    """The input and output of a collective. What only the root uses is None elsewhere."""

    source: Memory | None
    out: Memory | None

    @property
    def given(self) -> list[Memory]:
        return [side for side in self if side]

    def addresses(self) -> list[int | None]:
        return [side.pack() if side else None for side in self]


def sides_of(name: str, array: Array | None, out: Array | None, stream: int) -> Sides:
    written = None if out is None else memory_of(out, stream, is_written=True)
    if array is None or array is out:
        if not written:
            raise TypeError(f"{name} needs an array, not None")
        return Sides(None if array is None else written, written)
    source = memory_of(array, stream, is_written=False)
    if written and (source.type_name, source.device) != (written.type_name, written.device):
        raise Error(f"{name}: the input and output differ in their type or device")
    return Sides(source, written)


def block_count(name: str, sides: Sides, blocks: tuple[int, int]) -> int:
    """The library's elements in one block, given how many blocks each side has."""
    given = [(side, n) for side, n in zip(sides, blocks, strict=True) if side]
    length = given[0][0].length // given[0][1]
    if any(side.length != n * length for side, n in given):
        sizes = " and ".join(str(side.length) for side, _ in given)
        shape = " and ".join(str(n) for _, n in given)
        raise Error(f"{name}: {sizes} elements do not make {shape} equal blocks")
    return length * given[0][0].scale


def c_counts(name: str, counts: Sequence[int], size: int, scale: int) -> ctypes.Array[c_size_t]:
    if len(counts) != size or min(counts) < 0:
        raise Error(f"{name}: expected {size} counts that are not negative, not {list(counts)}")
    return (c_size_t * size)(*(c_integer(c_integer(n, 64) * scale, 64) for n in counts))


def check_lengths(name: str, sides: Sides, lengths: tuple[int, int]) -> None:
    for side, length, role in zip(sides, lengths, ("input", "output"), strict=True):
        if side and side.length != length:
            raise Error(f"{name}: the {role} has {side.length} elements, but counts say {length}")


def _device_of(handle: Handle, memories: list[Memory]) -> int | None:
    devices = {memory.device for memory in memories}
    if len(devices) > 1:
        raise Error("the arrays are on different devices")
    device = devices.pop() if devices else None
    if device is not None and device != (own := handle.call("group_device")):
        place = "the CPU" if own < 0 else f"cuda:{own}"
        raise Error(f"the array is on cuda:{device}, but the group is on {place}")
    return device


def _reap(handle: Handle) -> None:
    """The oldest take turns, so that one that stays pending hides no others."""
    pending = handle.pending
    for work in list(itertools.islice(pending, 2)):
        is_done = work._handle and work._poll() == Status.OK
        if not is_done and pending.pop(work, False) is None:
            pending[work] = None


def _follow_earlier(handle: Handle, memories: list[Memory], packs: bool) -> None:
    """Collectives run in order, but the library cannot see that a copy stands for an array."""
    for work in list(handle.pending if packs else handle.packed):
        pairs = itertools.product(memories, work._memories)
        if work._is_collective and any(ours.may_conflict(theirs) for ours, theirs in pairs):
            work.wait()


def _call_for(name: str, work: Posted, manner: Manner, on_device: bool) -> Call:
    call = Call(ctypes.sizeof(Call), pointer(work._handle), manner.stream)
    call.timeout_ms, call.tag = c_timeout(manner.timeout), c_integer(manner.tag)
    call.flags = manner.flags | (0 if on_device else HOST_BUFFERS)
    if name == "recv":
        call.source = pointer(work._source)
        if on_device:
            work._envelope.count, work._envelope.tag = work._memories[0].count, manner.tag
        else:
            call.envelope = pointer(work._envelope)
    return call


def post(
    handle: Handle,
    name: str,
    memories: list[Memory],
    arguments: Callable[[], Sequence[object]],
    manner: Manner,
) -> Posted:
    """`arguments` packs the memories, so it is called only once their data is there."""
    on_device = _device_of(handle, memories) is not None
    _reap(handle)
    work = Posted(memories, handle)
    call = _call_for(name, work, manner, on_device)
    packs = any(memory.layout for memory in memories)
    work._is_collective = name not in _TRANSFERS
    if work._is_collective:
        _follow_earlier(handle, memories, packs)
    values = arguments()
    handle.alarm.before_post(on_device=on_device)
    handle.pending[work] = None  # first, as Ctrl-C may strike the moment that it is posted
    try:
        status = handle.call(name, *values, call)
    finally:
        if not work._handle:
            handle.pending.pop(work, None)
        elif packs and work._is_collective:
            handle.packed[work] = None
    handle.alarm.check(status)
    if manner.wait:
        work.wait()
    return work
