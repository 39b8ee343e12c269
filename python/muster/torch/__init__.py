"""The torch.distributed backend. Import this, then call init_process_group("muster")."""

import torch.distributed as dist

from ._groups import NAME, create_backend, flush, shrink

__all__ = ["flush", "register", "shrink"]


def register() -> None:
    """Importing this module calls it, as does PyTorch's entry point."""
    dist.Backend.register_backend(NAME, create_backend, extended_api=True, devices=["cpu", "cuda"])


register()
