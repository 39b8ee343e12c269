"""Mends the functions of torch.distributed that know only PyTorch's own backends.

Each patch is given the original first, and leaves to it the groups that are not muster's.
"""

import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as stock
from torch.distributed import distributed_c10d as c10d

from . import _recorder, _regroup
from ._build import RELEASE
from ._groups import backends_of, is_musters
from ._options import NAME
from ._replace import replaced

Function = Callable[..., Any]
_may_split = contextvars.ContextVar("may_split", default=True)


def _introduce(group: Any, job_ranks: list[int]) -> None:
    """The default group has no `job_ranks`. All backends descend from its first."""
    root = next(filter(is_musters, backends_of(dist.group.WORLD if job_ranks else group)), None)
    for backend in filter(is_musters, backends_of(group)):
        if job_ranks:
            backend.set_job_ranks(job_ranks)
        if root and root is not backend:
            backend.descend_from(root)
        backend.adopt_names()


def _new_process_group_helper(original: Function, *arguments: Any, **keywords: Any) -> Any:
    """Tells muster's backends their names, and keeps stock NCCL from splitting for them."""
    given = inspect.signature(original).bind(*arguments, **keywords).arguments
    names = set(c10d.BackendConfig(given["backend"]).get_device_backend_map().values())
    ours = names & {NAME, *replaced}
    earlier = _may_split.set(not ours or "nccl" in names - ours)
    try:
        group, store = original(*arguments, **keywords)
    finally:
        _may_split.reset(earlier)
    if ours:
        _introduce(group, given["global_ranks_in_group"])
    return group, store


def _rendezvous(original: Function, *arguments: Any, timeout: timedelta) -> Iterator[Any]:
    """Only init_process_group's, so that a replacement joins the job that is running."""
    store, rank, size = next(original(*arguments, timeout=timeout))
    yield _regroup.find_place(store, rank, size, timeout)


def _get_split_source(original: Function, *arguments: Any) -> Any:
    """Only ProcessGroupNCCL can be split from, and only by all of its ranks."""
    source = original(*arguments) if _may_split.get() else None
    return None if is_musters(source) else source


def _create_process_group_wrapper(
    original: Function, wrapped_pg: Any, store_prefix: str, store: Any, **keywords: Any
) -> Any:
    """muster compares calls by itself, and the wrapper passes on only some of its methods."""
    if is_musters(wrapped_pg):
        return wrapped_pg
    if "gloo" not in replaced:
        return original(wrapped_pg, store_prefix, store, **keywords)
    store = stock.PrefixStore(f"{c10d.PG_WRAPPER_STORE_PREFIX}:{store_prefix}", store)
    checker = stock.ProcessGroupGloo(
        store, keywords["rank"], keywords["world_size"], keywords["timeout"]
    )
    return stock._ProcessGroupWrapper(wrapped_pg, checker)


def _maybe_attach_flight_recorder(original: Function, group: Any, *arguments: Any) -> None:
    if not all(map(is_musters, backends_of(group))):
        original(group, *arguments)


def _set_pg_timeout(original: Function, timeout: timedelta, group: Any = None) -> None:
    backends = backends_of(dist.group.WORLD if group is None else group)
    for backend in filter(is_musters, backends):
        backend._set_default_timeout(timeout)
    if not backends or not all(map(is_musters, backends)):
        original(timeout, group)


def _add_ephemeral_timeout_for_all_pgs(original: Function, timeout: timedelta) -> None:
    original(timeout)
    for group in c10d._world.pg_map:
        for backend in backends_of(group):
            if backend.name() == NAME:
                backend._add_ephemeral_timeout(timeout)


def monitored_barrier(
    original: Function, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> Any:
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, dist.ProcessGroup) or torch.device("cpu") not in chosen._device_types:
        return original(group, timeout, wait_all_ranks)
    backend: Any = chosen._get_backend(torch.device("cpu"))
    if backend.name() != NAME:
        return original(group, timeout, wait_all_ranks)
    timeout = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
    timeout = backend.options._timeout if timeout is None else timeout
    return backend.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)


def _keep_musters_out_of_split_from() -> None:
    """PyTorch 2.8's split_group puts any parent there, though only NCCL's fits."""
    options: Any = stock.ProcessGroupNCCL.Options
    field = options.split_from
    options.split_from = field.setter(
        lambda self, parent: field.__set__(self, None if is_musters(parent) else parent)
    )


def _install(patch: Function, name: str, *modules: Any) -> None:
    if original := getattr(modules[0], name, None):

        @functools.wraps(original)
        def patched(*arguments: Any, **keywords: Any) -> Any:
            return patch(original, *arguments, **keywords)

        for module in modules:
            if getattr(module, name, None) is original:
                setattr(module, name, patched)


@functools.cache
def apply() -> None:
    patches: list[Function] = [_new_process_group_helper, _get_split_source]
    patches += [_create_process_group_wrapper, _maybe_attach_flight_recorder]
    if RELEASE < (2, 14):
        patches += [_set_pg_timeout, _add_ephemeral_timeout_for_all_pgs, monitored_barrier]
    for patch in patches:
        _install(patch, patch.__name__, c10d, dist)
    _install(_rendezvous, "rendezvous", c10d)
    for name, patch in _recorder.PATCHES.items():
        _install(patch, name, stock)
    if RELEASE < (2, 9) and dist.is_nccl_available():
        _keep_musters_out_of_split_from()
