"""How all ranks agree on a version, and on the plan that moves it.

Each rank numbers the different state dicts that it has seen, and each version begins with a gather
of those numbers. So all ranks know at once whether they have a plan, or must compare anew.
"""

import hashlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ..._library import Error
from . import _metadata, _planning
from ._link import Link
from ._metadata import Entry
from ._moving import Plan
from ._planning import ALIGNMENT, Limits, Mismatch, Order

_PROTOCOL = 1
# Below these sizes a transfer costs more than packing does. A shared GPU stages up to 1 MiB anyway.
_SMALL_ON_HOST, _SMALL_ON_GPU = 16 << 10, 1 << 20
_MOST_CACHED_TENSORS = 2 * _metadata.MOST_TENSORS
_LONGEST_COMPLAINT = 16 << 10


class Wish(NamedTuple):
    """What a rank brings to a version."""

    manifest: list[Entry] | None  # None: a receiver that takes whatever comes
    strict: bool = True


class _Header(NamedTuple):
    protocol: int
    senders: int
    bucket_bytes: int
    wish: int  # its number on that rank
    tensors: int
    version: int


class Agreement:
    def __init__(self, link: Link, bucket_bytes: int) -> None:
        self._link, self._bucket_bytes = link, bucket_bytes
        self._wishes: dict[Hashable, tuple[int, Wish]] = {}
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._cached_tensors = 0  # the same on all ranks, so they forget their plans together

    def prepare(self, key: Hashable, make_wish: Callable[[], Wish]) -> tuple[int, Wish]:
        """Local: it sends nothing. `key` holds all that the wish depends on."""
        if self._cached_tensors > _MOST_CACHED_TENSORS:
            self._wishes, self._plans, self._cached_tensors = {}, {}, 0
        known = self._wishes.get(key)
        return known or self._wishes.setdefault(key, (len(self._wishes), make_wish()))

    def reach(self, number: int, wish: Wish, version: int) -> tuple[Plan, int] | Mismatch:
        """The plan and the senders' version, or on all ranks the same difference."""
        link = self._link
        notice = link.post_notice()
        tensors = len(wish.manifest or ())
        own = _Header(_PROTOCOL, len(link.senders), self._bucket_bytes, number, tensors, version)
        headers = [_Header(*numbers) for numbers in link.all_gather(own)]
        self._check_settings(headers, own)
        link.wait(notice)
        try:
            self._check_versions(headers)
            key = tuple(header.wish for header in headers)
            if key not in self._plans:
                self._cached_tensors += 1 + max(header.tensors for header in headers)
                self._plans[key] = self._make_plan(wish, self._limits(headers))
        except Mismatch as mismatch:
            return mismatch
        return self._plans[key], headers[0].version

    def _check_settings(self, headers: list[_Header], own: _Header) -> None:
        for rank, header in enumerate(headers):
            for field in ("protocol", "senders"):
                if (theirs := getattr(header, field)) != (ours := getattr(own, field)):
                    raise Error(
                        f"rank {rank} has {field}={theirs}, rank {self._link.rank} has {ours}"
                    )

    def _check_versions(self, headers: list[_Header]) -> None:
        for sender in self._link.senders:
            if (version := headers[sender].version) != (first := headers[0].version):
                raise Mismatch(f"sender {sender} has version {version}, but sender 0 has {first}")

    def _limits(self, headers: list[_Header]) -> Limits:
        link = self._link
        half = min(header.bucket_bytes for header in headers) // 2
        pair = half // max(len(link.senders), len(link.receivers)) // ALIGNMENT * ALIGNMENT
        small = _SMALL_ON_HOST if link.device.type == "cpu" else _SMALL_ON_GPU
        return Limits(half, pair, min(small, pair))

    # ---- Planning. Both sides take the same steps: manifests, complaints, schedules ----

    def _make_plan(self, wish: Wish, limits: Limits) -> Plan:
        if self._link.rank in self._link.senders:
            return self._plan_sending(wish.manifest or [], limits)
        return self._plan_receiving(wish, limits)

    def _plan_sending(self, manifest: list[Entry], limits: Limits) -> Plan:
        link = self._link
        link.exchange(dict.fromkeys(link.receivers, _metadata.encode_manifest(manifest)))
        self._share_complaint("")
        asked = link.exchange({})
        is_broadcast = self._is_broadcast(b"")
        schedules = {
            rank: _metadata.parse_schedule(asked.get(rank, b""), link.role_of(rank), manifest)
            for rank in (link.receivers[:1] if is_broadcast else link.receivers)
        }
        plan = Plan(manifest, schedules, None, is_broadcast)
        if plan.half_bytes > limits.half_bytes:
            raise Error(f"the receivers ask sender {link.rank} for more than its bucket holds")
        return plan

    def _plan_receiving(self, wish: Wish, limits: Limits) -> Plan:
        link = self._link
        offered = link.exchange({})
        catalog = _planning.make_catalog(
            [_metadata.parse_manifest(offered.get(s, b""), link.role_of(s)) for s in link.senders]
        )
        in_place = wish.manifest is not None
        manifest = _planning.whole_tensors(catalog) if wish.manifest is None else wish.manifest
        senders, receiver = len(link.senders), link.rank - len(link.senders)
        complaint, order = "", Order([], [], [])
        try:
            _planning.compare(catalog, manifest, receiver, strict=wish.strict)
            ranks = (senders, receiver)
            order = _planning.make_order(catalog, manifest, ranks, limits, in_place=in_place)
        except Mismatch as mismatch:
            complaint = str(mismatch)
        self._share_complaint(complaint)
        requests = dict(enumerate(map(_metadata.encode_schedule, order.theirs)))
        link.exchange(requests)
        schedules = dict(enumerate(order.ours))
        return Plan(manifest, schedules, order.stages, self._is_broadcast(requests[0]))

    def _share_complaint(self, complaint: str) -> None:
        """Raises that of the first receiver that has one."""
        text = complaint.encode()[:_LONGEST_COMPLAINT]
        peers = [rank for rank in range(self._link.size) if rank != self._link.rank]
        heard = self._link.exchange(dict.fromkeys(peers, text)) | {self._link.rank: text}
        for rank in sorted(heard):
            if heard[rank]:
                raise Mismatch(heard[rank][:_LONGEST_COMPLAINT].decode(errors="replace"))

    def _is_broadcast(self, request: bytes) -> bool:
        """Whether several receivers ask the only sender for the same."""
        link = self._link
        if len(link.senders) > 1 or len(link.receivers) == 1:
            return False
        digest = memoryview(hashlib.sha256(request).digest()).cast("q").tolist()
        _, first, *others = link.all_gather(digest)
        return all(other == first for other in others)
