"""What the groups have done, and who keeps them waiting."""

import ctypes
import os
from typing import NamedTuple

from ._library import WriteText, c_integer, check, library


class Lateness(NamedTuple):
    """How one rank keeps the others waiting, in the collectives that need every rank."""

    compared: int  #: Collectives whose arrivals were compared
    times_last: int  #: Those to which this rank came last
    cost: float  #: Seconds that the others waited for it in those, on average among them
    share: float  #: If it is the straggler, the part of their time that it costs; else 0


def metrics(pid: int | None = None) -> str:
    """Returns Prometheus text on every rank of this process's groups, or those of process `pid`.

    A `pid` of 0 stands for all of this user's processes on the machine.
    """
    pieces: list[bytes] = []
    write = WriteText(lambda text, length, _: pieces.append(ctypes.string_at(text, length)))
    check(library.muster_metrics(os.getpid() if pid is None else c_integer(pid), write, None))
    return b"".join(pieces).decode(errors="replace")
