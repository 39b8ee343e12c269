"""Who is in the job. A host group of its own outlasts PyTorch's groups, which come and go."""

import contextlib
import itertools
import secrets
import socket
import time
from typing import Any, NamedTuple

from torch._C._distributed_c10d import Store

from .._group import Group
from .._library import Error
from . import _venue

_DOOR = "muster/torch/members"  # in the launcher's store, a line for each process that came in
_KNOCK_S = 1
_LOOK_EVERY_S = 0.005


class Wish(NamedTuple):
    """The sizes between which the job goes on."""

    least: int
    most: int


class Card(NamedTuple):
    """What a rank tells the others when they meet."""

    number: int | None  # its rank when it was started; a spare has none at first
    note: int  # the caller's; -1 from a newcomer
    wish: Wish | None
    sees_joiners: bool
    is_late: bool
    host: str
    port: int  # of a store that it hosts
    token: str


def find_running_job(store: Store) -> str | None:
    """The name of a roster that has a living member. A launcher's store outlives its jobs."""
    lines = store.get(_DOOR).decode().splitlines() if store.check([_DOOR]) else []
    for name, host, port in map(str.split, reversed(lines)):
        with contextlib.suppress(OSError), socket.create_connection((host, int(port)), _KNOCK_S):
            return name
    return None


def _numbers_of(cards: list[Card]) -> list[int]:
    """Spares get the lowest that are free."""
    taken = {card.number for card in cards}
    free = (number for number in itertools.count() if number not in taken)
    return [next(free) if card.number is None else card.number for card in cards]


class Roster:
    def __init__(
        self, group: Group, name: str, number: int | None, host: str, timeout: float
    ) -> None:
        self.group, self.name, self.number, self.host = group, name, number, host
        self.timeout = timeout
        self.members = list(range(group.size))  # the rank in `group` of each of PyTorch's ranks
        self.wish: Wish | None = None
        self.losses = 0

    def announce(self, store: Store) -> None:
        line = f"{self.name} {self.host} {_venue.serve(self.host)}\n"
        store.append(_DOOR, line)  # type: ignore[attr-defined]

    @property
    def is_open(self) -> bool:
        return self.group._handle.is_open

    def failure(self) -> Error | None:
        try:
            self.group.ready(0)
        except Error as error:
            return error
        return None

    def await_failure(self) -> bool:
        """Whether it breaks soon. A dead rank's store may be missed before the rank is."""
        deadline = time.monotonic() + _KNOCK_S
        while not self.failure() and time.monotonic() < deadline:
            time.sleep(_LOOK_EVERY_S)
        return self.failure() is not None

    def tell_all(self, facts: Any) -> list[Any]:
        """Every member's facts, in the order of PyTorch's ranks."""
        told = self.group.all_gather_object(facts)
        return [told[member] for member in self.members]

    def move_to(self, group: Group) -> None:
        self.group, old = group, self.group
        old._handle.close()

    def shrink(self, min_size: int) -> None:
        size = self.group.size
        try:
            self.move_to(self.group.shrink(min_size))
        except Error:
            self.group._handle.close()
            raise
        self.losses += size - self.group.size

    def join_again(self) -> None:
        self.move_to(Group.join(name=self.name, timeout=self.timeout))
        self.losses += 1

    def _swap_cards(self, note: int, deadline: float) -> list[Card]:
        sees_joiners, is_late = self.group.joiners() > 0, time.monotonic() > deadline
        venue = (self.host, _venue.serve(self.host), secrets.token_hex(8))
        own = Card(self.number, note, self.wish, sees_joiners, is_late, *venue)
        return self.group.all_gather_object(own)

    def _take_in_joiners(self, note: int, deadline: float) -> list[Card]:
        while True:
            cards = self._swap_cards(note, deadline)
            wishes = [card.wish for card in cards if card.wish]
            if not wishes:
                raise RuntimeError("the job ended while it took this process in")
            least, most = self.wish = min(wishes)
            if len(cards) < most and any(card.sees_joiners for card in cards):
                if grown := self.group.admit(most):
                    self.move_to(grown)
                    continue
            if len(cards) >= least:
                return cards
            if any(card.is_late for card in cards):
                raise TimeoutError(
                    f"the job needs {least} ranks, and after {self.timeout:g} s it has only "
                    f"those that were started as {sorted(_numbers_of(cards))}"
                )
            time.sleep(_LOOK_EVERY_S)

    def meet(self, wish: Wish | None, note: int, quorum: int = 1) -> list[Card]:
        """Drops the lost and takes in newcomers, who have no wish. Gives the cards in the order of
        the new ranks. It raises an Error only if this rank is left out, or is short of a quorum."""
        self.wish = wish
        deadline = time.monotonic() + self.timeout
        while True:
            if self.failure():
                self.shrink(quorum)
            try:
                cards = self._take_in_joiners(note, deadline)
                break
            except Error:
                if not self.failure():
                    raise
        numbers = _numbers_of(cards)
        self.number = numbers[self.group.rank]
        self.members = sorted(range(len(cards)), key=numbers.__getitem__)
        self.group.describe("the job", sorted(range(len(cards)), key=self.members.__getitem__))
        return [cards[member] for member in self.members]
