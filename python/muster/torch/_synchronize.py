"""Makes a synchronize of the device cover collectives on a shared GPU, as it does over NCCL.

There a collective reaches its stream only once the peers have called, so CUDA cannot wait for it.
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from ._notices import say_once

# The peers may be waiting for this rank to go on, so the wait for their calls has to end.
LONGEST_WAIT = timedelta(seconds=10)


def _cover(name: str, await_launches: Callable[[timedelta], bool]) -> None:
    original = getattr(torch._C, name)

    @functools.wraps(original)
    def synchronize(*arguments: Any) -> Any:
        if not await_launches(LONGEST_WAIT):
            say_once(
                f"a synchronize waited {LONGEST_WAIT.total_seconds():g} s for the peers of a "
                "collective on a shared GPU, and does not cover it; call wait() on its work"
            )
        return original(*arguments)

    setattr(torch._C, name, synchronize)


def install(await_launches: Callable[[timedelta], bool]) -> None:
    """The public functions look these up at each call, however they were imported."""
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        if hasattr(torch._C, name):
            _cover(name, await_launches)
