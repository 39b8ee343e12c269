"""Process groups for GPUs and CPUs. For torch.distributed, import muster.torch."""

from ._gpu_memory import resume_all, suspend_all
from ._group import Group
from ._library import Error, Status, library
from ._memory import Op
from ._metrics import Lateness, metrics
from ._operations import Message
from ._shared import alloc, empty
from ._store import Store
from ._work import Work, wait_any

__all__ = [
    "Error",
    "Group",
    "Lateness",
    "Message",
    "Op",
    "Status",
    "Store",
    "Work",
    "alloc",
    "empty",
    "metrics",
    "resume_all",
    "suspend_all",
    "wait_any",
]
__version__: str = library.muster_version().decode()
