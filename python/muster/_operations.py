"""A group's operations on arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ._arrays import Array, memory_of
from ._handle import AbortIfInterrupted, Handle
from ._library import ACCEPT_FEWER, ANY_RANK, ANY_TAG, Envelope, Status, Transfer, c_integer, check
from ._memory import TYPE_NAMES, Memory, Op
from ._posting import Manner, Sides, block_count, c_counts, check_lengths, post, sides_of
from ._quick import ALL_REDUCE, BARRIER, BROADCAST, OP_NUMBERS, RECV, SEND
from ._waiting import SLICE_MS, run_aside, wait_in_slices
from ._work import DONE, Done, Posted, Work

# An array, its peer, and perhaps a tag.
Entry = tuple[Array, int] | tuple[Array, int, int]


@dataclass(frozen=True)
class Message:
    """A message that has been sent and not yet received, as `Group.peek` describes it."""

    source: int
    tag: int
    count: int
    dtype: str


class Operations:
    rank: int
    size: int
    _handle: Handle

    # ---- Posting ----

    def _post_one(self, name: str, memory: Memory, rank: int, manner: Manner) -> Work:
        rest = (memory.count, memory.dtype, c_integer(rank))
        return post(self._handle, name, [memory], lambda: (memory.pack(), *rest), manner)

    def _post_sides(
        self,
        name: str,
        sides: Sides,
        count: object,
        manner: Manner,
        op: Op | None,
        root: int | None,
    ) -> Work:
        first = sides.given[0]
        rest = [count, first.dtype]
        rest += [] if op is None else [first.reduction(op)]
        rest += [] if root is None else [c_integer(root)]
        return post(self._handle, name, sides.given, lambda: [*sides.addresses(), *rest], manner)

    def _post_even(
        self,
        name: str,
        arrays: tuple[Array | None, Array | None],
        blocks: tuple[int, int],
        manner: Manner,
        op: Op | None = None,
        root: int | None = None,
    ) -> Work:
        """`arrays` are the input and output, and `blocks` says how many blocks each has."""
        sides = sides_of(name, *arrays, manner.stream)
        return self._post_sides(name, sides, block_count(name, sides, blocks), manner, op, root)

    def _post_uneven(
        self,
        name: str,
        arrays: tuple[Array | None, Array | None],
        counts: Sequence[int],
        manner: Manner,
        op: Op | None = None,
        root: int | None = None,
    ) -> Work:
        sides = sides_of(name, *arrays, manner.stream)
        scaled = c_counts(name, counts, self.size, sides.given[0].scale)
        own, total = counts[self.rank], sum(map(int, counts))
        check_lengths(name, sides, (own, total) if "gather" in name else (total, own))
        return self._post_sides(name, sides, scaled, manner, op, root)

    def _post_batch(self, sends: Sequence[Entry], recvs: Sequence[Entry], manner: Manner) -> Work:
        memories, transfers = [], (Transfer * (len(sends) + len(recvs)))()
        for index, (array, peer, *tag) in enumerate([*sends, *recvs]):
            receives = index >= len(sends)
            memories.append(memory := memory_of(array, manner.stream, is_written=receives))
            rest = (memory.count, memory.dtype, *map(c_integer, (peer, *tag)))
            transfers[index] = Transfer(receives, memory.pack(), *rest)
        return post(self._handle, "batch", memories, lambda: (transfers, len(transfers)), manner)

    def _take_over(self, key: int) -> Work:
        """Waits for a call that native/quick.c has begun."""
        handle = self._handle
        work = Posted([], handle)
        work._buffers = handle.quick.unfinished.get(key)
        work._handle.value = key
        handle.pending[work] = None
        handle.quick.unfinished.pop(key, None)
        work.wait()
        return work

    # ---- Transfers ----

    def send(
        self,
        array: Array,
        peer: int,
        *,
        tag: int = 0,
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Sends the array to `peer`, whose receive must name the same tag, count and type."""
        if wait and not stream and timeout is None:
            begun = self._handle.quick.run(SEND, array, None, peer, tag)
            if begun:
                return DONE if begun < 0 else self._take_over(begun)
        memory = memory_of(array, stream, is_written=False)
        return self._post_one("send", memory, peer, Manner(stream, wait, timeout, tag))

    def recv(
        self,
        array: Array,
        peer: int | None,
        *,
        tag: int | None = 0,
        accept_fewer: bool = False,
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Receives into the array. None as `peer` or `tag` matches any.

        With `accept_fewer` the message may be shorter than the array. The returned work has the
        message's `source`, `tag` and `count`.
        """
        is_exact = not accept_fewer and not stream and timeout is None
        if wait and is_exact and peer is not None and tag is not None:
            begun = self._handle.quick.run(RECV, array, None, peer, tag)
            if begun > 0:
                self._take_over(begun)
                begun = ~memory_of(array, 0, is_written=False).length
            if begun:
                return Done(peer, tag, ~begun)
        memory = memory_of(array, stream, is_written=True)
        flags = ACCEPT_FEWER if accept_fewer else 0
        manner = Manner(stream, wait, timeout, ANY_TAG if tag is None else tag, flags)
        return self._post_one("recv", memory, ANY_RANK if peer is None else peer, manner)

    def batch(
        self,
        sends: Sequence[Entry] = (),
        recvs: Sequence[Entry] = (),
        *,
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Posts transfers that progress together, so that ranks can send to each other safely.

        Each entry is `(array, peer)` or `(array, peer, tag)`.
        """
        return self._post_batch(sends, recvs, Manner(stream, wait, timeout))

    def peek(
        self, peer: int | None = None, *, tag: int | None = 0, timeout: float | None = None
    ) -> Message | None:
        """Describes the message that `recv` would get, without receiving it.

        Returns None if nothing has come within `timeout` seconds.
        """
        handle, found = self._handle, Envelope()
        wanted = (
            c_integer(ANY_RANK if peer is None else peer),
            c_integer(ANY_TAG if tag is None else tag),
        )

        def look(wait_ms: int) -> int:
            status = handle.call("peek", *wanted, wait_ms, found)
            if status != Status.PENDING:
                check(status)
            return status

        if timeout is None:
            # Only an unbounded peek is an operation, with a deadline and a diagnosis.
            with AbortIfInterrupted(handle):
                handle.block(lambda: look(SLICE_MS) == Status.OK or run_aside(lambda: look(-1)))
        elif handle.block(lambda: wait_in_slices(look, timeout)) == Status.PENDING:
            return None
        return Message(found.source, found.tag, found.count, TYPE_NAMES[found.dtype])

    # ---- Collectives ----

    def barrier(self, *, wait: bool = True, timeout: float | None = None) -> Work:
        """Waits until every rank has called it. It runs on the host, even in a GPU group."""
        if wait and timeout is None:
            begun = self._handle.quick.run(BARRIER, None, None, 0, 0)
            if begun:
                return DONE if begun < 0 else self._take_over(begun)
        return post(self._handle, "barrier", [], tuple, Manner(0, wait, timeout))

    def broadcast(
        self,
        array: Array,
        root: int,
        *,
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Copies the root's array to every other rank's."""
        if wait and not stream and timeout is None and not self._handle.packed:
            begun = self._handle.quick.run(BROADCAST, array, None, root, 0)
            if begun:
                return DONE if begun < 0 else self._take_over(begun)
        memory = memory_of(array, stream, is_written=root != self.rank)
        return self._post_one("broadcast", memory, root, Manner(stream, wait, timeout))

    def all_reduce(
        self,
        array: Array,
        out: Array | None = None,
        *,
        op: Op = "sum",
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Combines all ranks' arrays element by element. In place, unless `out` is given.

        `op` is "sum", "prod", "min", "max", "avg", "band", "bor", "bxor", "minloc" or "maxloc".
        """
        if wait and not stream and timeout is None and not self._handle.packed:
            begun = self._handle.quick.run(
                ALL_REDUCE, array, array if out is None else out, OP_NUMBERS.get(op, -1), 0
            )
            if begun:
                return DONE if begun < 0 else self._take_over(begun)
        arrays = (array, array if out is None else out)
        return self._post_even("all_reduce", arrays, (1, 1), Manner(stream, wait, timeout), op)

    def reduce(
        self,
        array: Array,
        root: int,
        *,
        op: Op = "sum",
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Like `all_reduce`, but only the root gets the result, in its own array."""
        arrays = (array, array if root == self.rank else None)
        return self._post_even("reduce", arrays, (1, 1), Manner(stream, wait, timeout), op, root)

    def scan(
        self,
        array: Array,
        out: Array | None = None,
        *,
        op: Op = "sum",
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Gives rank r the reduction over ranks 0 to r. In place, unless `out` is given."""
        arrays = (array, array if out is None else out)
        return self._post_even("scan", arrays, (1, 1), Manner(stream, wait, timeout), op)

    def exclusive_scan(
        self,
        array: Array,
        out: Array | None = None,
        *,
        op: Op = "sum",
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Like `scan`, over ranks 0 to r - 1. Rank 0's output is left as it is."""
        arrays = (array, array if out is None else out)
        return self._post_even("exclusive_scan", arrays, (1, 1), Manner(stream, wait, timeout), op)

    def reduce_scatter(
        self,
        array: Array,
        out: Array,
        *,
        op: Op = "sum",
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Reduces `array`, which has an equal block for each rank. Rank r gets block r."""
        manner = Manner(stream, wait, timeout)
        return self._post_even("reduce_scatter", (array, out), (self.size, 1), manner, op)

    def all_gather(
        self,
        array: Array,
        out: Array,
        *,
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Copies rank r's array to block r of every rank's `out`."""
        manner = Manner(stream, wait, timeout)
        return self._post_even("all_gather", (array, out), (1, self.size), manner)

    def gather(
        self,
        array: Array,
        out: Array | None,
        root: int,
        *,
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Copies rank r's array to block r of the root's `out`. The others may pass None."""
        manner = Manner(stream, wait, timeout)
        return self._post_even("gather", (array, out), (1, self.size), manner, root=root)

    def scatter(
        self,
        array: Array | None,
        out: Array,
        root: int,
        *,
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Copies block r of the root's array to rank r's `out`. The others may pass None."""
        manner = Manner(stream, wait, timeout)
        return self._post_even("scatter", (array, out), (self.size, 1), manner, root=root)

    def all_to_all(
        self,
        array: Array,
        out: Array,
        *,
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Copies block r of rank s's array to block s of rank r's `out`, for all r and s."""
        manner = Manner(stream, wait, timeout)
        return self._post_even("all_to_all", (array, out), (self.size, self.size), manner)

    # ---- With a count of elements for each rank, the same list on all ----

    def reduce_scatter_v(
        self,
        array: Array,
        out: Array,
        counts: Sequence[int],
        *,
        op: Op = "sum",
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Like `reduce_scatter`, with blocks of `counts` elements. All pass the same list."""
        manner = Manner(stream, wait, timeout)
        return self._post_uneven("reduce_scatter_v", (array, out), counts, manner, op)

    def all_gather_v(
        self,
        array: Array,
        out: Array,
        counts: Sequence[int],
        *,
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Like `all_gather`, with blocks of `counts` elements. All ranks pass the same list."""
        manner = Manner(stream, wait, timeout)
        return self._post_uneven("all_gather_v", (array, out), counts, manner)

    def gather_v(
        self,
        array: Array,
        out: Array | None,
        counts: Sequence[int],
        root: int,
        *,
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Like `gather`, with blocks of `counts` elements. All ranks pass the same list."""
        manner = Manner(stream, wait, timeout)
        return self._post_uneven("gather_v", (array, out), counts, manner, root=root)

    def scatter_v(
        self,
        array: Array | None,
        out: Array,
        counts: Sequence[int],
        root: int,
        *,
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Like `scatter`, with blocks of `counts` elements. All ranks pass the same list."""
        manner = Manner(stream, wait, timeout)
        return self._post_uneven("scatter_v", (array, out), counts, manner, root=root)

    def all_to_all_v(
        self,
        array: Array,
        out: Array,
        in_counts: Sequence[int],
        out_counts: Sequence[int],
        *,
        stream: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Sends `in_counts[r]` elements to rank r, and receives `out_counts[r]` from it."""
        name = "all_to_all_v"
        sides = sides_of(name, array, out, stream)
        first = sides.given[0]
        sent, due = (c_counts(name, n, self.size, first.scale) for n in (in_counts, out_counts))
        check_lengths(name, sides, (sum(map(int, in_counts)), sum(map(int, out_counts))))

        def arguments() -> Sequence[object]:
            source, target = sides.addresses()
            return source, sent, target, due, first.dtype

        return post(self._handle, name, sides.given, arguments, Manner(stream, wait, timeout))
