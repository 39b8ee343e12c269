"""Making backends, and what PyTorch has no call for."""

import copy
import functools
import sys
from collections.abc import Sequence
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ProcessGroup, Store

from .. import _alarms, _ending
from .._library import Status
from . import _build, _extras, _futures, _options, _recorder, _synchronize, _venue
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
    _synchronize.install(module.await_launches)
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
    *,
    awaits_reconfigure: bool = False,
) -> Any:
    extension = _extension()
    if rank == 0:
        _report_dropped(settings.backend, options)
    _ending.watch(_ending.Owner(extension.abort_all, extension.close_all))
    if awaits_reconfigure:
        return extension.create("", "", store, rank, size, settings)
    address = _venue.find_address(store, rank)
    name = _venue.agree_on_name(store, label, size, job_ranks)
    backend = extension.create(address, name, store, rank, size, settings)
    if len(job_ranks) == size:
        backend.set_job_ranks(job_ranks)
    return backend


def make_backend(
    store: Store,
    rank: int,
    size: int,
    *,
    timeout: timedelta = dist.constants.default_pg_timeout,
    options: Any = None,
) -> Any:
    """A backend that is no part of torch.distributed's groups, as ProcessGroupGloo's constructor
    gives. `options` is a ProcessGroupNCCL.Options."""
    if not 0 <= rank < size:
        raise ValueError(f"there is no rank {rank} in a group of {size}")
    return make(store, rank, size, settings_for(NAME, options, timeout), options, NAME)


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
        awaits_reconfigure=getattr(group, "enable_reconfigure", False),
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


def straggler(group: ProcessGroup | None = None) -> int | None:
    """The global rank that has lately kept the group's others waiting, step after step, if any."""
    group = _backend_of(group)[0]
    found = max(backend.straggler() for backend in filter(is_musters, backends_of(group)))
    return None if found < 0 else dist.get_global_rank(group, found)


def empty(*shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """A CPU tensor that the ranks of this machine read in place, where others are copied."""
    sizes = torch.empty(*shape, device="meta").shape  # type: ignore[arg-type]
    like = torch.empty(0, dtype=dtype, device="cpu")
    tensor: torch.Tensor = _extension().allocate_shared(sizes, like)
    return tensor
