#!/usr/bin/env python3
"""Runs muster and the peers that this machine has, and prints the ratios beside their targets.

Exits with 1 if a run of muster failed. A missed target, or a peer's failure, is only printed.
"""

import argparse
import json
import os
import platform
import re
import sys
from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path

from suites import crowds, faults, gpu, gpu_memory, host, pytorch, shared_gpu, weights
from suites.context import Context
from suites.jobs import Journal
from suites.machine import BENCH, PEERS, Machine

SUITES: dict[str, list[Callable[[Context], None]]] = {
    "host": [host.shared_memory],
    "tcp": [host.tcp],
    "gpu": [gpu.speed, gpu_memory.first_groups],
    "gpu-speed": [gpu.speed],
    "gpu-memory": [gpu_memory.first_groups],
    "gpu-peers": [gpu_memory.many_peers],
    "pytorch": [pytorch.on_cpu],
    "pytorch-gpu": [pytorch.on_gpu],
    "shared-gpu": [shared_gpu.speed],
    "weights": [weights.on_cpu],
    "weights-gpu": [weights.on_gpu],
    "faults": [faults.on_host],
    "gpu-faults": [faults.on_gpu],
    "startup": [crowds.startup],
    "one-core": [crowds.one_core],
}
OPERATIONS = [*host.TARGETS, "stream"]


def names_from(valid: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(filter(None, text.replace("-", "_").split(","))))
        for name in names:
            if name not in valid:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(valid)}")
        return names

    return parse


def parse_sizes(text: str) -> list[int]:
    sizes = []
    for item in text.split(","):
        match = re.fullmatch(r"([1-9][0-9]{0,12})(?:B|([KMG])(?:IB)?)?", item.upper())
        if not match:
            raise argparse.ArgumentTypeError(f"{item!r} is not a size such as 8, 4K or 64MiB")
        sizes.append(int(match[1]) << 10 * " KMG".index(match[2] or " "))
    return sizes


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suites", nargs="+", choices=SUITES, metavar="SUITE", help=", ".join(SUITES))
    add("--ranks", type=positive, help="default: 2 for timings, 3 or 4 for the other suites")
    add("--operations", type=names_from(OPERATIONS), help=", ".join(OPERATIONS))
    add("--sizes", type=parse_sizes, help="such as 8,4K,64MiB")
    add("--peers", type=names_from(PEERS), default=PEERS, help=f"{', '.join(PEERS)}; '' for none")
    add("--faults", type=names_from(faults.FAULTS), default=list(faults.FAULTS), help="kill, stop")
    add("--repeats", type=positive, help="runs of each job, as time allows")
    add("--fastest", action="store_true", help="take each timing's fastest run, not the median")
    add("--seconds", type=positive, help="time for a suite's repeats, or to watch a fault")
    add("--time-ms", type=positive, help="time for each row of a run (default 40; GPU 300)")
    add("--idle-ms", type=positive, default=10000, help="the wait in one-core (default 10000)")
    add("--rewrite", action="store_true", help="dirty inputs in tcp, and in host's loop timing")
    timings = "of host: call, use, loop (default: call,use)"
    add("--timings", type=names_from(host.TIMINGS), default=["call", "use"], help=timings)
    add("--build", type=Path, default=BENCH.parent / "build", help="CMake's build folder")
    add("--python", default=sys.executable, help="an interpreter that has PyTorch")
    add("--json", type=Path, help="where raw results go (default: bench.json in the build folder)")
    arguments = parser.parse_args()
    arguments.json = arguments.json or arguments.build / "bench.json"
    if not (arguments.build / "bin" / "bench_muster").exists():
        parser.error(f"build the programs first: cmake --build {arguments.build} -t benchmarks")
    if not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    return arguments


def processor() -> str:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} x {match[1] if match else platform.machine()}"


def save(path: Path, journal: Journal) -> None:
    runs = [{"label": label, **asdict(outcome)} for label, outcome in journal.entries]
    path.write_text(json.dumps({"processor": processor(), "runs": runs}, indent=1) + "\n")


def main() -> int:
    arguments = parse_arguments()
    journal = Journal()
    context = Context(
        machine=Machine(arguments.build, arguments.python, arguments.peers),
        journal=journal,
        ranks=arguments.ranks,
        operations=arguments.operations,
        sizes=arguments.sizes,
        repeats=arguments.repeats,
        fastest=arguments.fastest,
        seconds=arguments.seconds,
        time_ms=arguments.time_ms,
        idle_ms=arguments.idle_ms,
        rewrite=arguments.rewrite,
        timings=arguments.timings,
        faults=arguments.faults,
    )
    print(f"{processor()}, load {os.getloadavg()[0]:.1f}")
    try:
        for name in arguments.suites:
            for suite in SUITES[name]:
                suite(context)
                sys.stdout.flush()
                save(arguments.json, journal)
    except KeyboardInterrupt:
        save(arguments.json, journal)
        return 130
    print(f"\nRaw results are in {arguments.json}")
    return int(journal.muster_failed)


if __name__ == "__main__":
    sys.exit(main())
