"""The torch.distributed backend. Import this, then call init_process_group("muster").

Or call replace(), after which "nccl" and "gloo" are muster's too.
"""

import torch.distributed as dist

from . import _patches
from ._gpu_memory import reclaim, resume, resume_all, suspend, suspend_all
from ._groups import create_backend, empty, flush, make_backend, straggler
from ._options import NAME
from ._regroup import grow, joiners, shrink
from ._replace import replace

__all__ = [
    "empty",
    "flush",
    "grow",
    "joiners",
    "make_backend",
    "reclaim",
    "register",
    "replace",
    "resume",
    "resume_all",
    "shrink",
    "straggler",
    "suspend",
    "suspend_all",
]


def register() -> None:
    """Registers the backend. Importing this module calls it, as does PyTorch's entry point."""
    dist.Backend.register_backend(NAME, create_backend, extended_api=True, devices=["cpu", "cuda"])
    _patches.apply()


register()
