"""Making backends, and what PyTorch has no call for."""

import functools
import math
import secrets
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, ProcessGroup, TCPStore

from .. import _alarms, _ending
from .._group import Group
from .._handle import make_group
from .._library import Error, c_integer
from . import _build, _futures, _venue

NAME = "muster"


@functools.cache
def _extension() -> ModuleType:
    module = _build.load()
    module.connect(_ending, _futures)
    _alarms.makers[_alarms.TORCH] = lambda message, _: dist.DistBackendError(message)
    return module


def _gpu_settings(options: Any) -> tuple[bool, int, int]:
    if options is None:
        return False, 0, 0
    if getattr(options, "backend", None) == NAME:
        return options.is_high_priority, options.min_ctas, options.max_ctas
    if getattr(options, "backend", None) != "nccl":
        raise TypeError(f"muster's pg_options are a ProcessGroupNCCL.Options, not {options!r}")
    config = options.config  # a bound that is not set is negative
    return options.is_high_priority_stream, max(config.min_ctas, 0), max(config.max_ctas, 0)


def create_backend(group: Any, options: Any) -> Any:
    settings = _gpu_settings(options)
    extension = _extension()
    _ending.watch(_ending.Owner(extension.abort_all, extension.close_all))
    return extension.create(
        _venue.find_address(group.store, group.group_rank),
        _venue.agree_on_name(group.store, group.group_id, group.group_size),
        group.group_rank,
        group.group_size,
        math.ceil(group.timeout.total_seconds() * 1000),
        *settings,
    )


def _backend_of(group: ProcessGroup | None) -> tuple[ProcessGroup, Any]:
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroup):
        raise ValueError("there is no process group, or this rank is not in it")
    for device in group._device_types:
        backend = group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
        if isinstance(backend, _extension().Backend):
            return group, backend
    raise ValueError(f"the group's backend is {dist.get_backend(group)}, not {NAME}")


def flush(group: ProcessGroup | None = None) -> None:
    """Waits for all that this rank has posted to the group, and raises unless its data is good."""
    _backend_of(group)[1].flush()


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
    try:
        ranks, host, port, prefix = _meet_survivors(
            backend, _venue.own_host(world.get_group_store()), min_size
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
        pg_options=None if "nccl" in config else options,
        device_id=world.bound_device_id,
    )
    return ranks
