"""Replaces PyTorch's groups when the job loses or gains ranks."""

import contextlib
import functools
import os
import secrets
import sys
import threading
import time
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType, PrefixStore, Store, TCPStore
from torch.distributed import distributed_c10d as c10d

from .._group import Group
from .._handle import make_group
from .._library import Error, c_integer
from . import _venue
from ._groups import _backend_of, _extension, backends_of, is_musters
from ._roster import Card, Roster, Wish, find_running_job

_WATCH_EVERY_S = 0.05
_TIME_TO_FOLLOW_S = 1  # for the others to call shrink by themselves, where nothing has failed
_TIME_TO_CONNECT = timedelta(seconds=1)


def all_backends() -> list[Any]:
    groups = list(c10d._world.pg_map)
    return [backend for group in groups for backend in backends_of(group) if is_musters(backend)]


def has_failed() -> bool:
    return any(backend.get_error() != ErrorType.SUCCESS for backend in all_backends())


def break_all_groups(reason: str) -> None:
    """On every rank."""
    for backend in filter(is_musters, backends_of(dist.group.WORLD)):
        with contextlib.suppress(dist.DistBackendError):  # another thread has destroyed it
            backend.abort_tree(reason)


class Recipe(NamedTuple):
    """How the default group was made."""

    config: str
    options: Any
    timeout: timedelta
    device: torch.device | None

    @classmethod
    def of_default_group(cls) -> "Recipe":
        world, backend = _backend_of(None)
        nccl_options = next((b.options for b in backends_of(world) if b.name() == "nccl"), None)
        options = nccl_options or backend.options
        return cls(dist.get_backend(), options, backend.options._timeout, world.bound_device_id)

    def make(self, store: Store, rank: int, size: int) -> None:
        hook = sys.excepthook  # which PyTorch would wrap once more each time
        dist.init_process_group(
            self.config,
            store=PrefixStore("default_pg", store),  # as it does itself on a newcomer
            rank=rank,
            world_size=size,
            timeout=self.timeout,
            pg_options=self.options,
            device_id=self.device,
        )
        sys.excepthook = hook


def _destroy_all_groups() -> None:
    if dist.is_initialized():
        c10d._abort_process_group()
    c10d._world.group_count = 0  # an attempt that failed has counted too


class Job:
    """The roster of a job that takes in newcomers, and the groups that follow it."""

    current: "Job | None" = None
    has_been_open = False  # so this process is no newcomer, though the store still lists members

    def __init__(self, roster: Roster, store: Store) -> None:
        self.roster = roster
        self.recipe: Recipe | None = None
        self.can_be_joined = _venue.has_launchers_store()
        self._first_store = store  # this process may host it
        self._watcher: threading.Thread | None = None
        self._stop = threading.Event()
        Job.current, Job.has_been_open = self, True

    @classmethod
    def open(cls) -> "Job":
        """The first call is a collective, except on a newcomer."""
        if cls.current:
            return cls.current
        timeout = Recipe.of_default_group().timeout
        store, rank, size = c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
        launchers = _venue.connect_to_launcher(timeout) if _venue.has_launchers_store() else None
        name = _venue.agree_on_name(PrefixStore("roster", store), "roster", size, [])
        address = None if launchers else _venue.find_address(store, rank)
        seconds = timeout.total_seconds()
        group = Group(address, rank=rank, world_size=size, name=name, timeout=seconds)
        group.ready()
        group.describe("the job")
        number = int(os.environ.get("RANK", rank)) if launchers else rank
        job = cls(Roster(group, name, number, _venue.own_host(store), seconds), store)
        if launchers:
            job.roster.announce(launchers)
        job._start_watching()
        return job

    def close(self) -> None:
        self._stop_watching()
        self.roster.group._handle.close()
        Job.current = None

    def _watch(self) -> None:
        """A group that is still forming cannot tell that a rank has died, but the roster can."""
        while not self._stop.wait(_WATCH_EVERY_S):
            failure = self.roster.failure()
            if not self.roster.is_open:  # the process is ending
                return
            if failure:
                _extension().stop_connecting()
                break_all_groups(str(failure))

    def _start_watching(self) -> None:
        self._stop.clear()
        self._watcher = threading.Thread(target=self._watch, name="muster-roster", daemon=True)
        self._watcher.start()

    def _stop_watching(self) -> None:
        self._stop.set()
        if self._watcher:
            self._watcher.join()

    def give_up_groups(self, reason: str) -> None:
        """Every rank leaves whatever it waits in."""
        _extension().note_all_raised()
        break_all_groups(reason)
        self.roster.group.abort(reason)

    def meet(self, wish: Wish | None, note: int, quorum: int = 1) -> list[Card]:
        if dist.is_initialized():
            self.recipe = Recipe.of_default_group()
        self._stop_watching()
        return self.roster.meet(wish, note, quorum)

    def connect(self, cards: list[Card]) -> tuple[Store, int, int]:
        """In short attempts, since PyTorch's client would wait for a dead host to come back."""
        self._start_watching()
        deadline = time.monotonic() + self.roster.timeout
        while True:
            try:
                store = TCPStore(cards[0].host, cards[0].port, timeout=_TIME_TO_CONNECT)
                break
            except dist.DistError:
                if self.roster.failure() or time.monotonic() > deadline:
                    raise
        store.set_timeout(timedelta(seconds=self.roster.timeout))
        rank = self.roster.members.index(self.roster.group.rank)
        return PrefixStore(cards[0].token, store), rank, len(cards)

    def make_groups(self, cards: list[Card]) -> None:
        assert self.recipe
        _destroy_all_groups()
        self.recipe.make(*self.connect(cards))

    def regroup(self, wish: Wish, quorum: int = 1) -> list[int]:
        old_rank = dist.get_rank()
        try:
            while True:
                cards = self.meet(wish, old_rank, quorum)
                try:
                    self.make_groups(cards)
                    return [card.note for card in cards]
                except dist.DistError as error:
                    if not self.roster.await_failure():
                        raise
                    self.give_up_groups(str(error))
        except (Error, TimeoutError) as error:
            raise dist.DistBackendError(str(error)) from None


def find_place(store: Store, rank: int, size: int, timeout: timedelta) -> tuple[Store, int, int]:
    """Given what init_process_group's rendezvous found. If a job is running there that takes in
    newcomers, this process joins it, and gets that job's store, rank and size instead."""
    if Job.has_been_open or not _venue.is_launchers(store):
        return store, rank, size
    is_spare = os.environ.get("MUSTER_SPARE") == "1"
    while not (name := find_running_job(store)):
        if not is_spare:
            return store, rank, size
        time.sleep(_WATCH_EVERY_S)
    _extension()  # now, so that the job does not wait for it
    seconds = timeout.total_seconds()
    try:
        group = Group.join(name=name, timeout=seconds)
        number = None if is_spare else rank
        job = Job(Roster(group, name, number, _venue.own_host(store), seconds), store)
        job.roster.announce(store)
        while True:
            cards = job.meet(None, -1)
            try:
                return job.connect(cards)
            except dist.DistError:
                if not job.roster.failure():
                    raise
    except (Error, TimeoutError) as error:
        raise dist.DistBackendError(f"cannot join the running job: {error}") from None


def joiners() -> int:
    """Returns how many processes wait to be taken in, as far as this rank has heard.

    The first call is a collective, except on a newcomer. From then on, a replacement that calls
    `init_process_group` asks to join this job. Later calls never block.
    """
    return Job.open().roster.group.joiners()


def grow(size: int, *, wait: bool = True) -> list[int]:
    """Takes in new processes, and replaces the default group with one of `size` ranks.

    Every member calls it, and all other groups are destroyed. With `wait=False` it takes only those
    that wait already, so the group may be smaller. Ranks are in the order in which the job began.
    Returns each new rank's old number, or -1 for a newcomer, whose `init_process_group` returns at
    the same time.
    """
    _backend_of(None)
    if size < dist.get_world_size():
        raise ValueError(f"a job of {dist.get_world_size()} ranks cannot grow to {size}")
    job = Job.open()
    if has_failed():
        job.give_up_groups("the job regroups")
    else:
        for backend in all_backends():
            backend.flush()
    return job.regroup(Wish(size if wait else 1, size))


def _meet_survivors(backend: Any, host: str, min_size: int) -> tuple[list[int], str, int, str]:
    """Their old ranks; the host and port of a store that the first serves; and a prefix for it."""
    handle = make_group(functools.partial(backend.shrink_host_group, c_integer(min_size)))
    with Group._adopt(handle) as survivors:
        own = (host, _venue.serve(host), secrets.token_hex(8)) if survivors.rank == 0 else None
        host, port, prefix = survivors.broadcast_object(own, 0)
        ranks = [survivors._handle.call("group_parent_rank", n) for n in range(survivors.size)]
    return ranks, host, port, prefix


def shrink(min_size: int = 1) -> list[int]:
    """Replaces the default group with one of the ranks that survive, and returns their old ranks.

    Every survivor calls it. Those that wait in any group get an exception, so that they can. All
    other groups are destroyed. It works after the loss of any rank, and of the store, and raises if
    fewer than `min_size` ranks remain.
    """
    world, backend = _backend_of(None)
    reason = "it shrinks the job"
    if job := Job.current:
        job.give_up_groups(reason)
        return job.regroup(Wish(1, 1), min_size)
    _extension().note_all_raised()  # the program has given them all up
    old_rank, recipe = world.rank(), Recipe.of_default_group()
    call = threading.Timer(0 if has_failed() else _TIME_TO_FOLLOW_S, break_all_groups, [reason])
    call.start()
    try:
        ranks, host, port, prefix = _meet_survivors(
            backend, _venue.own_host(c10d._get_default_store()), min_size
        )
    except Error as error:
        raise dist.DistBackendError(str(error)) from None
    finally:
        call.cancel()
        call.join()
    _destroy_all_groups()
    store = PrefixStore(prefix, TCPStore(host, port, timeout=recipe.timeout))
    recipe.make(store, ranks.index(old_rank), len(ranks))
    return ranks
