"""A process group for torchft's Manager, in place of its ProcessGroupGloo or ProcessGroupNCCL."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torchft.process_group import ProcessGroupWrapper  # type: ignore[import-not-found]

from ._groups import make_backend

__all__ = ["ProcessGroupMuster"]


class ProcessGroupMuster(ProcessGroupWrapper):  # type: ignore[misc]
    """Takes CPU and CUDA tensors. Each new quorum gets a new backend."""

    def _create_pg(self, store: Store, rank: int, world_size: int) -> dist.ProcessGroup:
        kind = dist.ProcessGroup.BackendType.CUSTOM
        backend = make_backend(store, rank, world_size, timeout=self._timeout)
        group = dist.ProcessGroup(store, rank, world_size)
        group._set_default_backend(kind)
        for device in ("cpu", "cuda"):
            group._register_backend(torch.device(device), kind, backend)
        return group

    def getBackendName(self) -> str:
        return "torchft-muster"
