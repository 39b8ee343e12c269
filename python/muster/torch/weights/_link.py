"""The muster group of all senders and receivers. The senders are its first ranks."""

import array
import ctypes
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p, pointer
from typing import Any

import torch

from ... import _alarms
from ..._group import _options
from ..._handle import Handle
from ..._library import HOST_BUFFERS, Call, Error, Transfer, c_integer, check, library
from ..._memory import TYPE_NAMES
from ..._waiting import comes_within
from ..._work import Posted
from ._metadata import MOST_MESSAGE_BYTES

_BYTE, _INT64 = TYPE_NAMES.index("uint8"), TYPE_NAMES.index("int64")
_SEND, _RECV = range(2)
_BROADCAST = 0
_METADATA_TAG, _NOTICE_TAG = 1, 2

Buffer = ctypes.Array[ctypes.c_char]


class _Collective(ctypes.Structure):
    _fields_ = [
        ("kind", c_int),
        ("source", c_void_p),
        ("out", c_void_p),
        ("count", c_size_t),
        ("dtype", c_int),
        ("op", c_int),
        ("root", c_int),
    ]


class Batch:
    """A list for the library that is made once, and gets only its addresses for each call."""

    def __init__(self, spans: list[tuple[int, int]], *, sends: bool, is_broadcast: bool) -> None:
        """A span is a peer and a number of bytes. A broadcast's root is rank 0."""
        self.entries: ctypes.Array[Any]
        if is_broadcast:
            calls = [_Collective(_BROADCAST, count=size, dtype=_BYTE) for _, size in spans]
            self.call, self.entries = "coalesce", (_Collective * len(spans))(*calls)
            address = _Collective.out
        else:
            direction = _SEND if sends else _RECV
            transfers = [Transfer(direction, None, size, _BYTE, peer) for peer, size in spans]
            self.call, self.entries = "batch", (Transfer * len(spans))(*transfers)
            address = Transfer.data
        words = memoryview(self.entries).cast("B").cast("Q")
        self.addresses = words[address.offset // words.itemsize :: len(words) // len(spans)]


def _ranks_text(ranks: range) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]}-{ranks[-1]}"


class Link:
    """Unlike a muster.Group, it raises its failure only from its own calls, and never breaks the
    process's other groups. That is safe as nothing reads its data before the host has seen it done.
    """

    def __init__(
        self,
        rendezvous: str,
        name: str,
        rank: int,
        sizes: tuple[int, int],
        device: torch.device,
        timeout: float | None,
    ) -> None:
        self.rank, self.size, self.device = rank, sum(sizes), device
        self.senders, self.receivers = range(sizes[0]), range(sizes[0], self.size)
        self._on_host = device.type == "cpu"
        options = _options(
            rendezvous, name, "cpu" if self._on_host else f"cuda:{device.index}", timeout
        )
        options.rank, options.world_size = c_integer(rank), c_integer(self.size)
        options.flags = 0
        options.gpu_lanes = b"group"  # one communicator, however many pairs there are
        opened = c_void_p()
        check(library.muster_group_open(options, byref(opened)))
        self._handle = Handle(opened)
        _alarms.native.muster_alarm_excuse(self._handle.alarm._alarm)
        weakref.finalize(self, self._handle.close).atexit = False
        words = f"weights from {_ranks_text(self.senders)} to {_ranks_text(self.receivers)}"
        check(self._handle.call("group_describe", words.encode(), None))

    def role_of(self, rank: int) -> str:
        return f"sender {rank}" if rank in self.senders else f"receiver {rank - len(self.senders)}"

    def close(self, reason: str | None) -> None:
        """With a reason, the peers get it as their error. Afterwards no buffer is in use."""
        if reason and self._handle.is_open:
            self._handle.call("group_abort", reason.encode(errors="replace"))
        self._handle.close()

    # ---- Posting and waiting ----

    def _post(
        self, name: str, arguments: Sequence[object], buffers: object, stream: int = -1
    ) -> Posted:
        """Without a stream, the buffers are the host's. They are kept until the work is over."""
        work = Posted([], self._handle)
        work._buffers = buffers
        call = Call(ctypes.sizeof(Call), pointer(work._handle), max(stream, 0))
        call.flags = HOST_BUFFERS if stream < 0 else 0
        self._handle.pending[work] = None  # first, as Ctrl-C may strike the moment it is posted
        try:
            check(self._handle.call(name, *arguments, byref(call)))
        finally:
            if not work._handle:
                self._handle.pending.pop(work, None)
        return work

    def wait(self, work: Posted) -> None:
        check(work._await(library.muster_work_wait, None))
        work._finish()

    def ready(self, timeout: float | None) -> bool:
        return comes_within(lambda ms: self._handle.call("group_ready", ms), timeout)

    # ---- Tensors ----

    def _stream(self) -> int:
        if self._on_host:
            return -1
        return int(torch.get_device_module(self.device).current_stream(self.device).cuda_stream)

    def synchronize(self) -> None:
        if not self._on_host:
            torch.accelerator.current_stream(self.device).synchronize()

    def post(self, batch: Batch, addresses: list[int], buffers: object) -> Posted:
        batch.addresses[:] = array.array("Q", addresses)
        arguments = (batch.entries, c_size_t(len(addresses)))
        return self._post(batch.call, arguments, buffers, self._stream())

    def commit(self) -> None:
        """Returns once every rank has called it. A sender's tensors may come from failed work of
        another group, which nobody has yet been told of; then they must not count as a version."""
        if error := _alarms._take(about_to_post=True):
            raise error
        self.wait(self._post("barrier", (), None))

    # ---- Metadata ----

    def _post_on_host(
        self, sends: Mapping[int, Buffer], recvs: Mapping[int, Buffer], tag: int
    ) -> Posted:
        transfers = [
            Transfer(direction, ctypes.addressof(buffer), len(buffer), _BYTE, peer, tag)
            for direction, buffers in ((_SEND, sends), (_RECV, recvs))
            for peer, buffer in buffers.items()
        ]
        batch = (Transfer * len(transfers))(*transfers)
        return self._post("batch", (batch, len(batch)), (sends, recvs))

    def post_notice(self) -> Posted:
        """Sender 0 tells the receivers that a version begins, which has_notice can see."""
        notice = ctypes.create_string_buffer(1)
        sends = dict.fromkeys(self.receivers, notice) if self.rank == 0 else {}
        return self._post_on_host(
            sends, {0: notice} if self.rank in self.receivers else {}, _NOTICE_TAG
        )

    def has_notice(self, timeout: float | None) -> bool:
        return comes_within(lambda ms: self._handle.call("peek", 0, _NOTICE_TAG, ms, None), timeout)

    def all_gather(self, numbers: Sequence[int]) -> list[list[int]]:
        count = len(numbers)
        own, gathered = (c_int64 * count)(*numbers), (c_int64 * (count * self.size))()
        self.wait(self._post("all_gather", (own, gathered, count, _INT64), (own, gathered)))
        return [gathered[start : start + count] for start in range(0, len(gathered), count)]

    def exchange(self, messages: Mapping[int, bytes]) -> dict[int, bytes]:
        """All ranks call it, with a message for any of their peers. It gives theirs, by rank."""
        own = (c_int64 * self.size)(*(len(messages.get(peer, b"")) for peer in range(self.size)))
        due = (c_int64 * self.size)()
        self.wait(self._post("all_to_all", (own, due, 1, _INT64), (own, due)))
        for peer, size in enumerate(due):
            if not 0 <= size <= MOST_MESSAGE_BYTES:
                author = self.role_of(peer)
                raise Error(
                    f"{author} has {size} bytes of metadata; the limit is {MOST_MESSAGE_BYTES}"
                )
        buffers = {
            data: ctypes.create_string_buffer(data, len(data)) for data in set(messages.values())
        }
        sends = {peer: buffers[data] for peer, data in messages.items() if data}
        recvs = {peer: ctypes.create_string_buffer(size) for peer, size in enumerate(due) if size}
        self.wait(self._post_on_host(sends, recvs, _METADATA_TAG))
        return {peer: buffer.raw for peer, buffer in recvs.items()}
