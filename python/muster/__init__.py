"""Process groups for GPUs and CPUs. For torch.distributed, import muster.torch."""

from ._group import Group, Op
from ._handle import Work
from ._library import Error, Status, library
from ._metrics import Lateness, metrics

__all__ = ["Error", "Group", "Lateness", "Op", "Status", "Work", "metrics"]
__version__: str = library.muster_version().decode()
