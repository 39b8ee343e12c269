"""Host buffers: over shared memory, and over TCP."""

import statistics
from dataclasses import dataclass, replace

from .context import Context
from .jobs import Job
from .machine import Placement, share_cpus
from .samples import Samples, collect, timing_arguments
from .tables import number, print_heading, print_table, print_target, ratio, size_text

SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 64 << 20]
SIZE_NOTE = "A size is the whole buffer's: of all blocks together, each at least one element."


@dataclass(frozen=True)
class Target:
    mean: float
    worst: float | None = None


TARGETS = {
    "ping_pong": Target(1.2, 0.8),
    "all_reduce": Target(1.5, 0.95),
    "broadcast": Target(1.2),
    "all_gather": Target(1.2),
    "reduce_scatter": Target(1.2),
    "all_to_all": Target(1.2),
}
TCP_TARGETS = {"gloo": 1.5, "openmpi": 1.0}


@dataclass(frozen=True)
class Comparison:
    samples: Samples
    operation: str
    sizes: list[int]

    def times(self, library: str, dtype: str = "f32") -> list[float | None]:
        return [self.samples.median(library, self.operation, s, dtype=dtype) for s in self.sizes]

    def speedups(self, peers: list[str]) -> list[float | None]:
        """At each size, the best peer's time over muster's."""
        columns = zip(self.times("muster"), *map(self.times, peers), strict=True)
        return [ratio(min(filter(None, theirs), default=None), ours) for ours, *theirs in columns]

    def print(self, libraries: list[str]) -> None:
        rows = [[f"{self.operation}, us", *map(size_text, self.sizes)]]
        rows += [[library, *map(number, self.times(library))] for library in libraries]
        rows += [["best peer / muster", *(number(x, "x") for x in self.speedups(libraries[1:]))]]
        print_table(rows)


def complete(ratios: list[float | None]) -> list[float]:
    """Nothing if a size is missing, since a verdict on the rest could hide the worst."""
    return [] if None in ratios else [x for x in ratios if x is not None]


def geometric_mean(ratios: list[float | None]) -> float | None:
    return statistics.geometric_mean(complete(ratios)) if complete(ratios) else None


def _jobs(
    context: Context, library: str, placement: Placement, operations: list[str], sizes: list[int]
) -> list[tuple[str, Job]]:
    arguments = timing_arguments(context, operations, sizes)
    return [(library, context.machine.job(library, placement, arguments))] if operations else []


def _gloo(context: Context) -> list[str]:
    if context.rewrite:
        print("skipping gloo: its script cannot rewrite inputs")
    return [] if context.rewrite else ["gloo"]


def _print_verdicts(comparison: Comparison, peers: list[str]) -> None:
    speedups = comparison.speedups(peers)
    target = TARGETS.get(comparison.operation)
    if target:
        print_target("geometric mean", geometric_mean(speedups), "at least", target.mean, "x")
    if target and target.worst:
        worst = min(complete(speedups), default=None)
        print_target("worst size", worst, "at least", target.worst, "x")


def _print_bf16(samples: Samples, sizes: list[int]) -> None:
    comparison = Comparison(samples, "all_reduce", sizes)
    wide, narrow = (comparison.times("muster dtypes", dtype) for dtype in ("f32", "bf16"))
    shares = list(map(ratio, wide, narrow))
    print_table(
        [
            ["muster's all_reduce, us", *map(size_text, sizes)],
            ["f32", *map(number, wide)],
            ["bf16", *map(number, narrow)],
            ["bytes a second, bf16 / f32", *(number(share, "x") for share in shares)],
        ]
    )
    print_target("worst size", min(complete(shares), default=None), "at least", 0.8, "x")


def shared_memory(context: Context) -> None:
    ranks = context.ranks or 2
    operations, sizes = context.operations or list(TARGETS), context.sizes or SIZES
    print_heading(f"Shared memory, {ranks} ranks, f32. {SIZE_NOTE}")
    libraries = context.machine.with_peers("openmpi", "mpich", *_gloo(context))
    if "openmpi" in libraries:
        libraries[2:2] = context.machine.open_mpi_variants()
    placement = Placement(ranks, share_cpus(ranks))
    jobs = [job for name in libraries for job in _jobs(context, name, placement, operations, sizes)]
    if "all_reduce" in operations:
        arguments = [*timing_arguments(context, ["all_reduce"], sizes), "--dtype", "f32,bf16"]
        jobs.insert(1, ("muster dtypes", context.machine.job("muster", placement, arguments)))
    samples = collect(context, jobs, repeats=3, seconds=60)
    for operation in operations:
        comparison = Comparison(samples, operation, sizes)
        comparison.print(libraries)
        _print_verdicts(comparison, libraries[1:])
    if "all_reduce" in operations:
        _print_bf16(samples, sizes)


def tcp(context: Context) -> None:
    ranks = context.ranks or 2
    operations = context.operations or ["all_reduce", "ping_pong"]
    sizes = context.sizes or SIZES
    print_heading(f"TCP on loopback, {ranks} ranks (ping_pong: 2), f32. {SIZE_NOTE}")
    present = context.machine.with_peers("openmpi", "ucx", *_gloo(context))
    collectives = [operation for operation in operations if operation != "ping_pong"]
    transfers = [operation for operation in operations if operation == "ping_pong"]
    collective_users = [library for library in present if library != "ucx"]
    transfer_users = [library for library in present if library != "gloo"]
    everyone = Placement(ranks, share_cpus(ranks), tcp=True)
    pair = replace(everyone, ranks=2, cpus=share_cpus(2))
    jobs = [job for name in transfer_users for job in _jobs(context, name, pair, transfers, sizes)]
    for library in collective_users:
        jobs += _jobs(context, library, everyone, collectives, sizes)
    samples = collect(context, jobs, repeats=3, seconds=60)
    for operation in operations:
        comparison = Comparison(samples, operation, sizes)
        comparison.print(transfer_users if operation in transfers else collective_users)
        for peer, target in TCP_TARGETS.items() if operation == "all_reduce" else ():
            mean = geometric_mean(comparison.speedups([peer]))
            print_target(f"geometric mean, {peer} / muster", mean, "at least", target, "x")
        if operation in transfers:
            what = f"{size_text(sizes[-1])}, ucx / muster"
            print_target(what, comparison.speedups(["ucx"])[-1], "at least", 0.9, "x")
