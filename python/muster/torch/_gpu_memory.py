"""Giving GPU memory back, for processes that take turns on a GPU."""

import torch
from torch._C._distributed_c10d import ProcessGroup

from ._groups import _backend_of, _extension, backends_of, is_musters


def suspend(group: ProcessGroup | None = None) -> None:
    """Gives back the GPU memory of `group`, or of the default group. All its ranks call.

    It waits for the group's operations on CUDA tensors first. Until `resume`, further ones raise
    ValueError; CPU tensors work, and deaths are noticed. Do not replay its CUDA graphs meanwhile.
    """
    for backend in filter(is_musters, backends_of(_backend_of(group)[0])):
        backend.suspend()


def resume(group: ProcessGroup | None = None) -> None:
    """Makes a suspended `group`, or the default group, take CUDA tensors again. All ranks call."""
    for backend in filter(is_musters, backends_of(_backend_of(group)[0])):
        backend.resume()


def suspend_all() -> None:
    """Suspends all of this process's torch.distributed groups that are muster's, side by side."""
    _extension().suspend_all()


def resume_all() -> None:
    """Resumes all of this process's torch.distributed groups that are muster's, side by side."""
    _extension().resume_all()


def reclaim() -> None:
    """Returns once the memory of the tensors that this process has freed is back on the GPU.

    It empties PyTorch's cache, and has the ranks that share the GPU unmap what they had read from.
    They make no call. Memory that was sent through a `muster.Group` needs that group's `reclaim`.
    """
    _extension().release_all_finished()
    torch.cuda.empty_cache()
    _extension().reclaim_all()
