"""A group's operations on Python objects, which travel as pickles."""

from __future__ import annotations

import array
import functools
import itertools
import operator
import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any

from ._arrays import memory_of
from ._handle import AbortIfInterrupted
from ._library import ACCEPT_FEWER, ANY_RANK, PRIVATE_TAG, Error
from ._operations import Entry, Operations
from ._posting import Manner
from ._quick import RECV_PRIVATE, SEND_PRIVATE
from ._work import DONE, Work

# An object's first message starts with the pickle's length, the sender and a tag. A short pickle
# follows there. A long one comes by itself under that tag, which no other of the sender's has, so
# that receiving threads cannot swap them.
_HEADER = struct.Struct("<QII")
_LONGEST_SHORT = 4000
_TAGS = 2**30  # the program's; the long pickles' lie above them
_long_pickles = itertools.count()
_LENGTH_AND_SHORT = struct.Struct("<Q120s")  # of a broadcast, which then may need no second step


def _dump(value: object) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def _load_each(data: bytearray, lengths: Sequence[int]) -> list[Any]:
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [pickle.loads(memoryview(data)[start:end]) for start, end in bounds]


def _lengths(values: Sequence[int]) -> array.array[int]:
    return array.array("Q", values)


def _check_tag(tag: int) -> None:
    if tag is None or not 0 <= tag < _TAGS:
        raise Error(f"an object's tag must be from 0 to {_TAGS - 1}, not {tag}")


class ObjectOperations(Operations):
    """Unpickling runs whatever code the sender chooses, so these trust every rank."""

    def send_object(
        self,
        value: object,
        peer: int,
        *,
        tag: int = 0,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Work:
        """Sends a pickle of the object. Objects never match `recv` or `peek`, whatever the tag.

        The tag must be below 2**30. Unpickling runs whatever code the sender chooses, so all the
        calls on objects trust every rank. Each takes up to two steps, and `timeout` bounds each.
        """
        data = _dump(value)
        own_tag = _TAGS + next(_long_pickles) % (_TAGS - 1)
        first = _HEADER.pack(len(data), self.rank, own_tag)
        rest: list[Entry] = []
        if len(data) <= _LONGEST_SHORT:
            first += data
        else:
            rest.append((data, peer, own_tag))
        _check_tag(tag)
        if wait and timeout is None and not rest:
            begun = self._handle.quick.run(SEND_PRIVATE, first, None, peer, tag)
            if begun:
                return DONE if begun < 0 else self._take_over(begun)
        manner = Manner(0, wait, timeout, flags=PRIVATE_TAG)
        return self._post_batch([(first, peer, tag), *rest], (), manner)

    def _recv_private(self, data: bytearray, peer: int, tag: int, timeout: float | None) -> None:
        begun = timeout is None and self._handle.quick.run(RECV_PRIVATE, data, None, peer, tag)
        if begun > 0:
            self._take_over(begun)
        elif not begun:
            manner = Manner(0, True, timeout, tag, PRIVATE_TAG | ACCEPT_FEWER)
            self._post_one("recv", memory_of(data, 0, is_written=True), peer, manner)

    def _recv_object(self, peer: int, tag: int, timeout: float | None) -> tuple[int, Any]:
        _check_tag(tag)
        first = bytearray(_HEADER.size + _LONGEST_SHORT)
        with AbortIfInterrupted(self._handle):
            self._recv_private(first, peer, tag, timeout)
            length, source, own_tag = _HEADER.unpack_from(first)
            if length <= _LONGEST_SHORT:
                data = first[_HEADER.size : _HEADER.size + length]
            else:
                self._recv_private(data := bytearray(length), source, own_tag, timeout)
        return source, pickle.loads(data)

    def recv_object(self, peer: int | None, *, tag: int = 0, timeout: float | None = None) -> Any:
        """Returns the next object from `peer`, or from any rank if `peer` is None."""
        return self._recv_object(ANY_RANK if peer is None else peer, tag, timeout)[1]

    def recv_any_object(self, *, tag: int = 0, timeout: float | None = None) -> tuple[int, Any]:
        """Receives an object from any rank, and returns the sender and the object."""
        return self._recv_object(ANY_RANK, tag, timeout)

    # ---- Collectives: first the pickles' lengths, and then the pickles ----

    def _dump_each(self, values: Sequence[object] | None) -> tuple[bytes, array.array[int]]:
        if values is None or len(values) != self.size:
            given = None if values is None else len(values)
            raise Error(f"expected an object for each of {self.size} ranks, not {given}")
        pickles = [_dump(value) for value in values]
        return b"".join(pickles), _lengths([len(data) for data in pickles])

    def broadcast_object(self, value: object, root: int, *, timeout: float | None = None) -> Any:
        """Returns a copy of the root's object on every rank, the root included."""
        data: bytes | bytearray = _dump(value) if root == self.rank else b""
        first = bytearray(_LENGTH_AND_SHORT.pack(len(data), data))
        with AbortIfInterrupted(self._handle):
            self.broadcast(first, root, timeout=timeout)
            length, short = _LENGTH_AND_SHORT.unpack(first)
            if length > len(short):
                self.broadcast(data := data or bytearray(length), root, timeout=timeout)
        return pickle.loads(data or short)

    def _gather_objects(self, value: object, root: int | None, timeout: float | None) -> list[Any]:
        data, lengths = _dump(value), _lengths([0] * self.size)
        with AbortIfInterrupted(self._handle):
            self.all_gather(_lengths([len(data)]), lengths, timeout=timeout)
            whole = bytearray(sum(lengths)) if root in (None, self.rank) else None
            if whole is not None and root is None:
                self.all_gather_v(data, whole, lengths, timeout=timeout)
            elif root is not None:
                self.gather_v(data, whole, lengths, root, timeout=timeout)
        return [] if whole is None else _load_each(whole, lengths)

    def all_gather_object(self, value: object, *, timeout: float | None = None) -> list[Any]:
        """Returns every rank's object, in rank order."""
        return self._gather_objects(value, None, timeout)

    def gather_object(
        self, value: object, root: int, *, timeout: float | None = None
    ) -> list[Any] | None:
        """Returns every rank's object on the root, in rank order, and None elsewhere."""
        if not 0 <= root < self.size:
            raise Error(f"the root is rank {root}, but the group has ranks 0 to {self.size - 1}")
        return self._gather_objects(value, root, timeout) or None

    def all_reduce_object(
        self,
        value: object,
        op: Callable[[Any, Any], Any] = operator.add,
        *,
        timeout: float | None = None,
    ) -> Any:
        """Returns all ranks' objects combined with `op`, in rank order."""
        return functools.reduce(op, self.all_gather_object(value, timeout=timeout))

    def scatter_object(
        self, values: Sequence[object] | None, root: int, *, timeout: float | None = None
    ) -> Any:
        """Returns this rank's item of the root's list."""
        whole, lengths = (
            self._dump_each(values) if root == self.rank else (None, _lengths([0] * self.size))
        )
        with AbortIfInterrupted(self._handle):
            self.broadcast(lengths, root, timeout=timeout)
            data = bytearray(lengths[self.rank])
            self.scatter_v(whole, data, lengths, root, timeout=timeout)
        return pickle.loads(data)

    def all_to_all_object(
        self, values: Sequence[object], *, timeout: float | None = None
    ) -> list[Any]:
        """Sends `values[r]` to rank r. Item r of the result comes from rank r."""
        (data, sent), due = self._dump_each(values), _lengths([0] * self.size)
        with AbortIfInterrupted(self._handle):
            self.all_to_all(sent, due, timeout=timeout)
            self.all_to_all_v(data, whole := bytearray(sum(due)), sent, due, timeout=timeout)
        return _load_each(whole, due)
