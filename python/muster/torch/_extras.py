"""The methods of ProcessGroupNCCL that are no part of PyTorch's interface for backends."""

from collections.abc import Callable
from typing import Any, NoReturn

from ._notices import say_once

_REFUSED = {
    "_comm_ptr": "it does not hand out its communicators, which it aborts when a rank fails",
    "_start_time_estimate": "it does not estimate times",
    "_end_time_estimate": "it does not estimate times",
    "_verify_work_timeout": "a work does not tell its timeout",
}
# By a backend's uid and a pool's id: the pool, which must not free its memory, and the addresses.
_registered: dict[tuple[int, Any], tuple[Any, set[int]]] = {}


def register_mem_pool(backend: Any, pool: Any, symm: bool = False) -> None:
    """Registers what the pool holds now. Call it again for what the pool has gained since."""
    if symm and backend.rank() == 0:
        say_once("ignoring symm=True of register_mem_pool")
    _, addresses = _registered.setdefault((backend.uid, pool.id), (pool, set()))
    for segment in pool.snapshot():
        if segment["address"] not in addresses:
            backend.register_memory(segment["address"], segment["total_size"])
            addresses.add(segment["address"])


def deregister_mem_pool(backend: Any, pool: Any) -> None:
    if (backend.uid, pool.id) not in _registered:
        raise RuntimeError("the pool is not registered with this group")
    _, addresses = _registered.pop((backend.uid, pool.id))
    for address in addresses:
        backend.deregister_memory(address)


def _set_enable_nan_check(backend: Any, enable_nan_check: bool) -> None:
    if enable_nan_check != backend.settings.checks_nan:
        raise NotImplementedError(
            "muster has no _set_enable_nan_check; set MUSTER_CHECK_NAN before the group is made"
        )


def _have_nothing_to_do(backend: Any, *arguments: Any) -> None:
    """A child needs only its own ranks, and aborts need no grouping."""


def _refusal(method: str, reason: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(f"muster has no {method}: {reason}")

    return refuse


def add_to(backend_class: type) -> None:
    for function in (register_mem_pool, deregister_mem_pool, _set_enable_nan_check):
        setattr(backend_class, function.__name__, function)
    for method in ("perform_nocolor_split", "_group_start", "_group_end"):
        setattr(backend_class, method, _have_nothing_to_do)
    for method, reason in _REFUSED.items():
        setattr(backend_class, method, _refusal(method, reason))
