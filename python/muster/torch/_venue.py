"""From PyTorch's store to a store and a name under which muster's ranks meet."""

import functools
import os
import secrets
import socket
from collections.abc import Sequence
from ctypes import byref, c_void_p, create_string_buffer
from datetime import timedelta

from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from .._library import c_text, check, library

_LONGEST_ID = 40


def tcp_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host and "[" not in host else f"tcp://{host}:{port}"


def _innermost(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


def own_host(store: Store) -> str:
    """An address of this machine that the other users of the store should be able to reach."""
    inner = _innermost(store)
    outward = create_string_buffer(64)
    check(library.muster_probe(b"address", outward, len(outward)))
    if os.environ.get("MUSTER_INTERFACE", "").strip():
        return outward.value.decode()
    if not isinstance(inner, TCPStore):
        return socket.gethostname()
    if inner.host.lower() in ("localhost", "0.0.0.0", "::"):  # names that no other machine can use
        return outward.value.decode()
    routes = socket.getaddrinfo(inner.host, inner.port, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = routes[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # picks the route, and sends nothing
        return str(probe.getsockname()[0])


@functools.cache
def _serve(host: str, pid: int) -> int:
    store = c_void_p()
    check(library.muster_store_serve(c_text(tcp_address(host, 0)), byref(store)))
    return int(library.muster_store_port(store))


def serve(host: str) -> int:
    """The port of a store that this process hosts from now on."""
    return _serve(host, os.getpid())


def is_launchers(store: Store) -> bool:
    names = ("TORCHELASTIC_USE_AGENT_STORE", "MASTER_ADDR", "MASTER_PORT")
    given = [os.environ.get(name) for name in names]
    return isinstance(store, TCPStore) and given == ["True", store.host, str(store.port)]


def has_launchers_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def connect_to_launcher(timeout: timedelta) -> Store:
    return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)


def find_address(store: Store, rank: int) -> str:
    """Empty for the launcher's store, in which muster tells apart the attempts of a job."""
    inner = _innermost(store)
    if isinstance(inner, TCPStore):
        return "" if is_launchers(inner) else tcp_address(inner.host, inner.port)
    if isinstance(inner, FileStore):
        return f"file://{os.path.abspath(inner.path)}"  # type: ignore[attr-defined]
    # muster cannot speak to any other kind, so it only carries the address of one of muster's.
    key = f"muster/address/{store.add(f'muster/opens/{rank}', 1)}"
    if rank == 0:
        host = own_host(store)
        store.set(key, tcp_address(host, serve(host)))
    return store.get(key).decode()


def agree_on_name(store: Store, group_id: str, size: int, job_ranks: Sequence[int]) -> str:
    """muster sees the store without its prefixes, so a token keeps apart the jobs that share it.

    PyTorch 2.8 gives all the groups of a split the same prefix, and their first ranks differ.
    """
    key = f"muster/token/{size}/{min(job_ranks, default=0)}"
    token = store.compare_set(key, "", secrets.token_hex(4)).decode()
    return f"{group_id[:_LONGEST_ID]}@{token}"
