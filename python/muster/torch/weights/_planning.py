"""A receiver compares the senders' manifests with its own, and decides who sends what, and when.

Data moves in numbered rounds. Every rank takes its rounds in rising order, and posts each as one
batch, so no ranks can wait for each other in a cycle.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ._boxes import Box
from ._metadata import MOST_PIECES, Entry, Message, Piece, Schedule

ALIGNMENT = 16  # of each piece in the bucket; no dtype needs more
_MOST_TRANSFERS = 512  # of a pair in one round
_MOST_NAMED = 8  # differences in one error


class Mismatch(ValueError):
    """The two sides' tensors differ. Nothing has moved, and the connection can be used again."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Limits(NamedTuple):
    half_bytes: int  # of the bucket: one half is in flight while the other is packed or unpacked
    pair_bytes: int  # one pair's share of a half
    small_bytes: int  # a piece of up to this size is packed, even if it could go as it is


class Holder(NamedTuple):
    sender: int
    position: int  # in that sender's manifest
    entry: Entry


Catalog = dict[str, list[Holder]]


class Take(NamedTuple):
    """A box that goes from one sender into one of the receiver's tensors."""

    holder: Holder
    tensor: int
    box: Box


class Stage(NamedTuple):
    """Tensors that share no round with others."""

    tensors: range
    rounds_needed: int  # from the very first, for them to be whole


class Order(NamedTuple):
    """What a receiver asks for. Both lists have a schedule for each sender."""

    theirs: list[Schedule]  # with the indices of that sender's manifest
    ours: list[Schedule]  # the same with the receiver's
    stages: list[Stage]


def make_catalog(manifests: list[list[Entry]]) -> Catalog:
    catalog: Catalog = {}
    for sender, manifest in enumerate(manifests):
        for position, entry in enumerate(manifest):
            catalog.setdefault(entry.name, []).append(Holder(sender, position, entry))
    return catalog


def whole_tensors(catalog: Catalog) -> list[Entry]:
    """The manifest of a receiver that makes a new tensor for each name."""
    manifest = []
    for index, (first, *_) in enumerate(catalog.values()):
        whole = Box.whole(first.entry.shape)
        box = whole if whole.numel else None
        manifest.append(first.entry._replace(box=box, is_direct=True, memory=index))
    return manifest


# ---- Comparing ----


def _kind(entry: Entry) -> str:
    return f"{str(entry.dtype).removeprefix('torch.')} {list(entry.shape)}"


def _differing(holders: list[Holder], entry: Entry, owner: str) -> Iterator[str]:
    for sender, _, other in holders:
        if (other.dtype, other.shape) != (entry.dtype, entry.shape):
            theirs = f"{_kind(other)} on sender {sender}"
            yield f"{entry.name!r} is {theirs}, but {_kind(entry)} on {owner}"
            return


def _are_tied(catalog: Catalog, first: Entry, second: Entry) -> bool:
    """Whether the senders too have one tensor for both names."""
    firsts, seconds = (
        {(sender, entry.memory, entry.box) for sender, _, entry in catalog[name] if entry.box}
        for name in (first.name, second.name)
    )
    return firsts == seconds and first.box == second.box


def _differences(catalog: Catalog, manifest: list[Entry], own: str, strict: bool) -> Iterator[str]:
    among_senders = {
        name: list(_differing(holders, holders[0].entry, f"sender {holders[0].sender}"))
        for name, holders in catalog.items()
    }
    yield from itertools.chain(*among_senders.values())
    for entry in manifest:
        first = manifest[entry.memory]
        if entry.name not in catalog:
            yield f"{own} has {entry.name!r}, but no sender does"
        elif not among_senders[entry.name]:
            yield from _differing(catalog[entry.name], entry, own)
        is_alias = first is not entry and first.name in catalog and entry.name in catalog
        if is_alias and not _are_tied(catalog, first, entry):
            yield f"{first.name!r} and {entry.name!r} are tied on {own}, but not on the senders"
    names = {entry.name for entry in manifest}
    for name, holders in catalog.items():
        if strict and name not in names:
            yield f"sender {holders[0].sender} has {name!r}, but {own} does not"


def compare(catalog: Catalog, manifest: list[Entry], receiver: int, *, strict: bool) -> None:
    found = list(_differences(catalog, manifest, f"receiver {receiver}", strict))
    if found:
        more = [f"and {len(found) - _MOST_NAMED} more"] * (len(found) > _MOST_NAMED)
        raise Mismatch("; ".join(found[:_MOST_NAMED] + more))


# ---- Scheduling ----


class _Queue:
    """Deals what comes from one sender into rounds."""

    def __init__(self, pair_bytes: int) -> None:
        self.theirs: Schedule = {}
        self.ours: Schedule = {}
        self._pair_bytes = pair_bytes
        self._number = self._bytes_used = 0
        self._alone: list[Take] = []
        self._packed: list[Take] = []

    def add(self, take: Take, staged_bytes: int, *, is_packed: bool) -> None:
        """`staged_bytes` is what it takes of either side's bucket."""
        is_full = self._bytes_used + staged_bytes > self._pair_bytes
        if is_full or len(self._alone) == _MOST_TRANSFERS:
            self.end_round()
        (self._packed if is_packed else self._alone).append(take)
        self._bytes_used += staged_bytes

    def end_round(self) -> int:
        """Returns the number of the next."""
        transfers = [self._packed] * bool(self._packed) + [[take] for take in self._alone]
        if transfers:
            self.theirs[self._number] = [_message(takes, of_sender=True) for takes in transfers]
            self.ours[self._number] = [_message(takes, of_sender=False) for takes in transfers]
            self._number += 1
        self._alone, self._packed, self._bytes_used = [], [], 0
        return self._number

    def skip_to(self, number: int) -> None:
        self._number = number


def _message(takes: list[Take], *, of_sender: bool) -> Message:
    return tuple(Piece(t.holder.position if of_sender else t.tensor, t.box) for t in takes)


class _Planner:
    def __init__(self, catalog: Catalog, senders: int, receiver: int, limits: Limits) -> None:
        self.queues = [_Queue(limits.pair_bytes) for _ in range(senders)]
        self._catalog, self._receiver, self._limits = catalog, receiver, limits
        self._loads = [0] * senders
        self._pieces = 0

    def _choose(self, replicas: list[Holder]) -> Holder:
        """The least busy. Receivers break ties differently, so as not to crowd one sender."""
        start = self._receiver % len(replicas)
        return min(replicas[start:] + replicas[:start], key=lambda h: self._loads[h.sender])

    def add_tensor(self, index: int, entry: Entry) -> None:
        replicas: dict[Box, list[Holder]] = {}
        for holder in self._catalog[entry.name]:
            if holder.entry.box:
                replicas.setdefault(holder.entry.box, []).append(holder)
        missing = [entry.box] if entry.box else []
        for held, holders in replicas.items():
            wanted, missing = missing, []
            for box in wanted:
                common = box.overlap(held)
                missing += box.without(common) if common else [box]
                if common:
                    self._add_take(Take(self._choose(holders), index, common), entry)
        if missing:
            own = f"receiver {self._receiver}"
            raise Mismatch(f"{own} needs {missing[0]} of {entry.name!r}, but no sender has that")

    def _add_take(self, take: Take, entry: Entry) -> None:
        queue, limits = self.queues[take.holder.sender], self._limits
        item_bytes = entry.dtype.itemsize
        self._loads[take.holder.sender] += take.box.numel * item_bytes
        is_direct = all(
            end.direct_start(take.box) is not None for end in (entry, take.holder.entry)
        )
        if is_direct and take.box.numel * item_bytes > limits.small_bytes:
            self._count_piece(entry)
            queue.add(take, 0, is_packed=False)
            return
        for chunk in take.box.chunks(limits.pair_bytes // item_bytes):
            self._count_piece(entry)
            size = chunk.numel * item_bytes
            queue.add(take._replace(box=chunk), aligned(size), is_packed=size <= limits.small_bytes)

    def _count_piece(self, entry: Entry) -> None:
        self._pieces += 1
        if self._pieces > MOST_PIECES:
            raise Mismatch(
                f"at {entry.name!r}, receiver {self._receiver} needs over {MOST_PIECES} pieces; "
                "use a larger bucket"
            )


def runs_of(sizes: list[int], most_bytes: int) -> Iterator[range]:
    """Consecutive tensors of up to `most_bytes` together, or a larger one by itself."""
    start = used = 0
    for index, size in enumerate(sizes):
        if used + size > most_bytes and index > start:
            yield range(start, index)
            start, used = index, 0
        used += size
    yield range(start, len(sizes))


def make_order(
    catalog: Catalog,
    manifest: list[Entry],
    ranks: tuple[int, int],
    limits: Limits,
    *,
    in_place: bool,
) -> Order:
    """`ranks` is the number of senders, and this receiver's rank. Tensors that are not in place
    take memory, so they come in stages."""
    planner = _Planner(catalog, *ranks, limits)
    stages = []
    new_bytes = [0 if in_place or not e.box else e.box.numel * e.dtype.itemsize for e in manifest]
    for tensors in runs_of(new_bytes, limits.half_bytes):
        for index in tensors:
            if manifest[index].memory == index:
                planner.add_tensor(index, manifest[index])
        end = max(queue.end_round() for queue in planner.queues)
        for queue in planner.queues:
            queue.skip_to(end)
        stages.append(Stage(tensors, end))
    queues = planner.queues
    return Order([queue.theirs for queue in queues], [queue.ours for queue in queues], stages)
