"""Suspending all of a process's groups."""

from ._handle import note_failures_raised
from ._library import Error, check, library
from ._waiting import run_aside


def _call_on_all(name: str) -> None:
    try:
        run_aside(lambda: check(getattr(library, name)()))
    except Error:
        note_failures_raised()
        raise


def suspend_all() -> None:
    """Suspends every GPU group of the process side by side, those of torch.distributed too.

    The other ranks of each group must suspend it as well. See `Group.suspend`.
    """
    _call_on_all("muster_suspend_all")


def resume_all() -> None:
    """Resumes every GPU group of the process side by side, those of torch.distributed too."""
    _call_on_all("muster_resume_all")
