"""Times small blocking calls of muster.Group beside mpi4py's, in the same processes.

    mpirun -n 2 python bench/small_calls.py

The libraries take turns, batch by batch, so that both meet the same noise. A figure is the median
over the batches of the slowest rank's mean time for a call. It needs NumPy and mpi4py.
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import muster

np = importlib.import_module("numpy")
MPI = importlib.import_module("mpi4py.MPI")
WORLD = MPI.COMM_WORLD
Pair = tuple[Callable[[], object], Callable[[], object]]  # muster's call, and mpi4py's


def open_group() -> muster.Group:
    store = muster.Store.serve("tcp://127.0.0.1:0") if WORLD.rank == 0 else None
    port = WORLD.bcast(store and store.port)
    with store or muster.Store(f"tcp://127.0.0.1:{port}") as own:
        return muster.Group(store=own, rank=WORLD.rank, world_size=WORLD.size)


def all_reduce(group: muster.Group, size: int) -> Pair:
    data = np.full(size // 8, 1.0 + group.rank)
    ours, theirs = np.zeros_like(data), np.zeros_like(data)
    calls = (lambda: group.all_reduce(data, ours), lambda: WORLD.Allreduce(data, theirs))
    for call in calls:
        call()
    if not (ours[0] and np.array_equal(ours, theirs)):
        raise SystemExit(f"the sums of {size} bytes differ")
    return calls


def ping_pong(rank: int, send: Any, recv: Any, data: object) -> Callable[[], object]:
    first, second = (send, recv) if rank == 0 else (recv, send)
    return lambda: rank < 2 and (first(data, 1 - rank), second(data, 1 - rank))


def cases(group: muster.Group) -> dict[str, Pair]:
    one, rank = np.zeros(1), group.rank
    return {f"all-reduce, {size} B": all_reduce(group, size) for size in (8, 512, 4096, 65536)} | {
        "broadcast, 8 B": (lambda: group.broadcast(one, 0), lambda: WORLD.Bcast(one, 0)),
        "barrier": (lambda: group.barrier(), lambda: WORLD.Barrier()),
        "round trip, 8 B": (
            ping_pong(rank, group.send, group.recv, one),
            ping_pong(rank, WORLD.Send, WORLD.Recv, one),
        ),
        "round trip of an object": (
            ping_pong(rank, group.send_object, lambda _, peer: group.recv_object(peer), 1),
            ping_pong(rank, WORLD.send, lambda _, peer: WORLD.recv(None, peer), 1),
        ),
        "broadcast of an object": (
            lambda: group.broadcast_object({"step": 1}, 0),
            lambda: WORLD.bcast({"step": 1}, 0),
        ),
    }


def time_batch(call: Callable[[], object], calls: int) -> float:
    WORLD.Barrier()
    started = time.perf_counter()
    for _ in range(calls):
        call()
    return float(WORLD.allreduce((time.perf_counter() - started) / calls, MPI.MAX))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=41)
    parser.add_argument("--calls", type=int, default=300, help="in each batch")
    options = parser.parse_args()
    with open_group() as group:
        if group.rank == 0:
            print(f"{group.size} ranks; {' '.join(MPI.Get_library_version().split()[:3])}")
            print(f"{'microseconds':24}{'muster':>8}{'mpi4py':>8}")
        for name, pair in cases(group).items():
            times = [[time_batch(c, options.calls) for c in pair] for _ in range(options.batches)]
            ours, theirs = (1e6 * statistics.median(side) for side in zip(*times, strict=True))
            if group.rank == 0:
                print(f"{name:24}{ours:8.2f}{theirs:8.2f}", flush=True)


if __name__ == "__main__":
    main()
