#!/usr/bin/env python3
"""Times a rendezvous of simulated ranks against muster's store and PyTorch's."""

import argparse
import importlib.util
import os
import resource
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

# Left to itself it listens on every IPv6 address, and asks DNS for each client's name.
TORCH_SERVER = """
import socket, sys, torch.distributed as dist
door = socket.create_server(("127.0.0.1", 0))
store = dist.TCPStore(
    *door.getsockname(), is_master=True, wait_for_workers=False, master_listen_fd=door.detach()
)
print(store.port, flush=True)
sys.stdin.read()
"""
SPARE_DESCRIPTORS = 100


class Cost(NamedTuple):
    seconds: float
    server_seconds: float
    server_bytes: float


@contextmanager
def first_line(command: list[str]) -> Iterator[tuple[int, str]]:
    """Gives a program's pid and first line, and then ends its input."""
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdin and process.stdout
        line = process.stdout.readline().strip()
        if not line:
            sys.exit(f"{command[0]} failed")
        try:
            yield process.pid, line
        finally:
            process.stdin.close()


def busy_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def measure(server: list[str], load: str, ranks: int) -> Cost:
    with first_line(server) as (pid, port):
        busy, resident = busy_seconds(pid), resident_bytes(pid)
        with first_line([load, port, str(ranks)]) as (_, seconds):
            return Cost(float(seconds), busy_seconds(pid) - busy, resident_bytes(pid) - resident)


def compare(servers: dict[str, list[str]], load: str, ranks: int, runs: int) -> None:
    rounds = [[measure(server, load, ranks) for server in servers.values()] for _ in range(runs)]
    for name, costs in zip(servers, zip(*rounds, strict=True), strict=True):
        cost = Cost(*(statistics.median(column) for column in zip(*costs, strict=True)))
        print(
            f"{ranks:>6} {name:<8}{cost.seconds * 1e3:>9.0f}{cost.seconds / ranks * 1e6:>9.1f}"
            f"{cost.server_seconds / ranks * 1e6:>20.1f}{cost.server_bytes / ranks:>19.0f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--ranks", type=int, nargs="+", default=[1000, 2500, 5000, 10000])
    parser.add_argument("--runs", type=int, default=3, help="the median is printed")
    options = parser.parse_args()
    load = options.build / "bin/bench_store"
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    if not load.exists():
        parser.error(f"{load} is missing: build the target bench_store")
    if max(options.ranks) + SPARE_DESCRIPTORS > most:
        parser.error(f"each rank takes a descriptor, and `ulimit -Hn` allows {most}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    servers = {"muster": [str(load), "serve"]}
    if importlib.util.find_spec("torch"):
        servers["PyTorch"] = [sys.executable, "-c", TORCH_SERVER]
    else:
        print("skipping PyTorch's store: this Python has no torch")
    print(" ranks server   total ms  us/rank  server CPU us/rank  server bytes/rank")
    for ranks in options.ranks:
        compare(servers, str(load), ranks, options.runs)


if __name__ == "__main__":
    main()
