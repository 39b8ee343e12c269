"""Puts muster in the place of ProcessGroupNCCL and ProcessGroupGloo.

PyTorch, and frameworks that make groups by hand, look those classes up in torch.distributed. They
find a subclass there that has the original's attributes, and whose constructor gives a backend of
muster's. The originals stay in torch._C._distributed_c10d.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as stock
from torch.distributed import constants, distributed_c10d

from . import _groups
from ._notices import say_once

_CLASSES = {"nccl": ["ProcessGroupNCCL", "ProcessGroupNCCL2"], "gloo": ["ProcessGroupGloo"]}
replaced: set[str] = set()


def _announce(rank: int) -> None:
    if (dist.get_rank() if dist.is_initialized() else rank) == 0:
        say_once(f"in use in place of {' and '.join(sorted(replaced, reverse=True))}")


def _constructor(name: str) -> Callable[..., Any]:
    def construct(
        store: stock.Store,
        rank: int,
        size: int,
        options: Any = None,
        device_id: Any = None,  # ProcessGroupNCCL2's guess; muster goes by the tensors
        *,
        timeout: timedelta = constants.default_pg_timeout,
        enable_reconfigure: bool = False,
    ) -> Any:
        if isinstance(options, timedelta):
            options, timeout = None, options
        _announce(rank)
        settings = _groups.settings_for(name, options, options._timeout if options else timeout)
        job_ranks = getattr(options, "global_ranks_in_group", [])
        awaits = enable_reconfigure or getattr(options, "enable_reconfigure", False)
        return _groups.make(
            store, rank, size, settings, options, name, job_ranks, awaits_reconfigure=awaits
        )

    return construct


def _substitute_for(original: Any, name: str) -> type:
    construct = _constructor(name)

    class Substitute(type(original)):  # type: ignore[misc]
        """The program's own subclasses remain the original's."""

        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            return (construct if cls is substitute else super().__call__)(*arguments, **keywords)

        def __instancecheck__(cls, instance: Any) -> bool:
            if cls is not substitute:
                return bool(super().__instancecheck__(instance))
            if _groups.is_musters(instance):
                return bool(instance.name() == name)
            return isinstance(instance, original)

    substitute: type = Substitute(
        original.__name__, (original,), {"__module__": original.__module__}
    )
    return substitute


def replace(names: str = "nccl,gloo") -> None:
    """Makes later groups that ask for one of the named backends run on muster.

    `names` is "nccl", "gloo" or "nccl,gloo", as in the variable MUSTER_TORCH_REPLACE.
    """
    chosen = {name.strip().lower() for name in names.split(",")}
    if not chosen <= _CLASSES.keys():
        raise ValueError(f'muster can replace "nccl", "gloo" or "nccl,gloo", not {names!r}')
    for name in chosen - replaced:
        # A build of PyTorch for the CPU has no NCCL to replace.
        for class_name in filter(vars(distributed_c10d).__contains__, _CLASSES[name]):
            substitute = _substitute_for(getattr(stock, class_name), name)
            setattr(distributed_c10d, class_name, substitute)
            setattr(dist, class_name, substitute)
            replaced.add(name)
