"""Making backends, and what PyTorch has no call for."""

import copy
import functools
import secrets
import sys
from collections.abc import Sequence
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, ProcessGroup, Store, TCPStore

from .. import _alarms, _ending
from .._group import Group
from .._handle import make_group
from .._library import Error, Status, c_integer
from . import _build, _extras, _futures, _options, _recorder, _venue
from ._notices import say_once
from ._options import NAME


def _make_failure(message: str, status: Status) -> Exception:
    _recorder.dump_after_failure()
    return dist.DistBackendError(message)


@functools.cache
def _extension() -> ModuleType:
    module = _build.load()
    module.connect(_ending, _futures, sys.modules[__name__])
    _extras.add_to(module.Backend)
    _recorder.start(module)
    _alarms.makers[_alarms.TORCH] = _make_failure
    return module


def is_musters(backend: Any) -> bool:
    """Without compiling anything."""
    return (type(backend).__module__, type(backend).__name__) == (_build.MODULE, "Backend")


def backends_of(group: Any) -> list[Any]:
    """Each once; none if this rank is not in the group."""
    if not isinstance(group, ProcessGroup):
        return []
    return list(dict.fromkeys(map(group._get_backend, group._device_types)))


def settings_for(name: str, options: Any, timeout: timedelta) -> Any:
    settings = _extension().Settings(name)
    settings._timeout = timeout
    _options.take_options(settings, options)
    _options.take_variables(settings)
    return settings


def child_settings(parent: Any, options: Any) -> Any:
    """The backend calls this when it is split, shrunk or merged."""
    settings = copy.deepcopy(parent)
    settings._timeout = options._timeout if options else parent._timeout
    _options.take_options(settings, options)
    _options.take_variables(settings)
    _report_dropped(parent.backend, options)
    return settings


def _report_dropped(name: str, options: Any) -> None:
    for dropped in _options.list_dropped(name, options):
        say_once(f"ignoring {dropped}")


def make(
    store: Store,
    rank: int,
    size: int,
    settings: Any,
    options: Any = None,
    label: str = "merged",
    job_ranks: Sequence[int] = (),
) -> Any:
    extension = _extension()
    if rank == 0:
        _report_dropped(settings.backend, options)
    _ending.watch(_ending.Owner(extension.abort_all, extension.close_all))
    address = _venue.find_address(store, rank)
    name = _venue.agree_on_name(store, label, size, job_ranks)
    backend = extension.create(address, name, store, rank, size, settings)
    if len(job_ranks) == size:
        backend.set_job_ranks(job_ranks)
    return backend


def create_backend(group: Any, options: Any) -> Any:
    if options is not None and getattr(options, "backend", None) not in (NAME, "nccl"):
        raise TypeError(f"muster's pg_options are a ProcessGroupNCCL.Options, not {options!r}")
    # PyTorch 2.8's split_group passes most of the facts in the options alone.
    is_bare = not group.group_id and options is not None
    settings = settings_for(NAME, options, options._timeout if is_bare else group.timeout)
    job_ranks = (options if is_bare else group).global_ranks_in_group
    return make(
        group.store,
        group.group_rank,
        group.group_size,
        settings,
        options,
        group.group_id,
        job_ranks,
    )


def _backend_of(group: ProcessGroup | None) -> tuple[ProcessGroup, Any]:
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroup):
        raise ValueError("there is no process group, or this rank is not in it")
    for backend in filter(is_musters, backends_of(group)):
        return group, backend
    raise ValueError(f"the group's backend is {dist.get_backend(group)}, not {NAME}")


def flush(group: ProcessGroup | None = None) -> None:
    """Waits for all that this rank has posted to the group, and raises unless its data is good."""
    for backend in filter(is_musters, backends_of(_backend_of(group)[0])):
        backend.flush()


def _meet_survivors(backend: Any, host: str, min_size: int) -> tuple[list[int], str, int, str]:
    """Their old ranks; the host and port of a store that the first serves; and a prefix for it."""
    handle = make_group(functools.partial(backend.shrink_host_group, c_integer(min_size)))
    with Group._adopt(handle) as survivors:
        news = f"{host} {_venue.serve(host)} {secrets.token_hex(8)}" if survivors.rank == 0 else ""
        text = torch.frombuffer(bytearray(news.encode().ljust(512)), dtype=torch.uint8)
        survivors.broadcast(text, 0)
        ranks = [survivors._handle.call("group_parent_rank", n) for n in range(survivors.size)]
    host, port, prefix = bytes(text.tolist()).decode().split()
    return ranks, host, int(port), prefix


def shrink(min_size: int = 1) -> list[int]:
    """Replaces the default group with one of the ranks that survive, and returns their old ranks.

    Every survivor calls it. All other groups are destroyed. Any rank may be lost, and the store.
    """
    world, backend = _backend_of(None)
    _extension().note_all_raised()  # the program has given them all up
    old_rank, config, options = world.rank(), dist.get_backend(), backend.options
    nccl_options = next((b.options for b in backends_of(world) if b.name() == "nccl"), None)
    try:
        ranks, host, port, prefix = _meet_survivors(
            backend, _venue.own_host(dist.distributed_c10d._get_default_store()), min_size
        )
    except Error as error:
        raise dist.DistBackendError(str(error)) from None
    dist.distributed_c10d._abort_process_group()
    dist.init_process_group(
        config,
        store=PrefixStore(prefix, TCPStore(host, port, timeout=options._timeout)),
        rank=ranks.index(old_rank),
        world_size=len(ranks),
        timeout=options._timeout,
        pg_options=nccl_options or options,
        device_id=world.bound_device_id,
    )
    return ranks
