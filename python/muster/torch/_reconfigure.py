"""The handles of c10d's `reconfigure`, and where their owners meet.

A handle names a store that its process hosts. The ranks meet in that of the first, so they need no
store in common, and the one that they were made with may be gone.
"""

import hashlib
import re
import secrets
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from . import _venue

_HANDLE = re.compile(r"muster/[0-9a-f]{16}/(?P<host>[^/\s]{1,255})/(?P<port>[0-9]{1,5})")
# The store was up when its handle was made, so one that does not answer in this time is gone.
_TIME_TO_CONNECT = timedelta(seconds=5)


def make_handle(store: Store) -> str:
    host = _venue.own_host(store)
    return f"muster/{secrets.token_hex(8)}/{host}/{_venue.serve(host)}"


def _parse(handle: str) -> tuple[str, int]:
    match = _HANDLE.fullmatch(handle)
    if not match or not 0 < int(match["port"]) < 1 << 16:
        raise ValueError(f"{handle!r:.100} is no reconfigure handle of muster's")
    return match["host"], int(match["port"])


def _connect(host: str, port: int, timeout: timedelta) -> Store:
    try:
        store = TCPStore(host, port, timeout=min(timeout, _TIME_TO_CONNECT))
    except dist.DistError as error:
        raise dist.DistBackendError(
            f"the new rank 0 does not answer at {host}, port {port}; it may have died"
        ) from error
    store.set_timeout(timeout)
    return store


def plan_meeting(
    own_handle: str, handles: list[str], uuid: int, timeout: timedelta
) -> tuple[str, str, Store, int]:
    """The address of a store, the group's name there, a client of that store, and the new rank."""
    places = list(map(_parse, handles))
    if own_handle not in handles:
        raise ValueError("the handles do not include this process group's own")
    if len(set(handles)) < len(handles):
        raise ValueError("the handles name a rank twice")
    if timeout <= timedelta(0):
        raise ValueError(f"the timeout must be positive, not {timeout}")
    # Ranks that were given different lists must not form one group.
    name = f"{uuid}@{hashlib.sha256(' '.join(handles).encode()).hexdigest()[:16]}"
    store = PrefixStore(name, _connect(*places[0], timeout))
    return _venue.tcp_address(*places[0]), name, store, handles.index(own_handle)
