"""Host buffers: over shared memory, and over TCP."""

import statistics
from dataclasses import dataclass, replace

from .context import Context
from .jobs import Job
from .machine import MPIS, Placement, share_cpus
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
WORST_SIZE_TARGET = 0.95
BARE_TARGET = 1.25
# Geometric means against Intel MPI with the same kind of buffers.
INTEL_TARGETS = {
    ("muster", "intelmpi"): {"all_reduce": 1.7, "broadcast": 1.25, "ping_pong": 1.15},
    ("muster heap", "intelmpi heap"): {
        "all_reduce": 2.2,
        "broadcast": 1.2,
        "all_to_all": 1.8,
        "ping_pong": 1.15,
    },
}


@dataclass(frozen=True)
class Timing:
    description: str
    arguments: list[str]
    suffix: str  # of its runs' labels


TIMINGS = {
    "call": Timing(
        "Inputs are rewritten, all_reduce is in place, and each call is timed alone.",
        ["--in-place", "--alone"],
        "",
    ),
    "use": Timing(
        "all_reduce is in place; the time includes rewriting the input and reading the result.",
        ["--in-place", "--read"],
        " (use)",
    ),
    "loop": Timing("Calls run back to back, and none is in place.", [], " (loop)"),
}


def is_peer(name: str) -> bool:
    """The bare loop is a limit, not a library."""
    return not name.startswith(("muster", "bare"))


@dataclass(frozen=True)
class Comparison:
    samples: Samples
    operation: str
    sizes: list[int]
    suffix: str = ""

    def times(self, library: str, dtype: str = "f32") -> list[float | None]:
        label = library + self.suffix
        return [self.samples.figure(label, self.operation, s, dtype=dtype) for s in self.sizes]

    def speedups(self, peers: list[str], own: str = "muster") -> list[float | None]:
        """At each size, the best peer's time over muster's."""
        columns = zip(self.times(own), *map(self.times, peers), strict=True)
        return [ratio(min(filter(None, theirs), default=None), ours) for ours, *theirs in columns]

    def print(self, libraries: list[str]) -> None:
        rows = [[f"{self.operation}, us", *map(size_text, self.sizes)]]
        rows += [[library, *map(number, self.times(library))] for library in libraries]
        for own in (library for library in libraries if library.startswith("muster")):
            speedups = self.speedups(list(filter(is_peer, libraries)), own)
            rows += [[f"best peer / {own}", *(number(x, "x") for x in speedups)]]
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


def _print_best_peer_verdicts(comparison: Comparison, peers: list[str]) -> None:
    speedups = comparison.speedups(peers)
    target = TARGETS.get(comparison.operation)
    if target:
        mean = geometric_mean(speedups)
        print_target("best peer / muster, geometric mean", mean, "at least", target.mean, "x")
    if target and target.worst:
        worst = min(complete(speedups), default=None)
        print_target("best peer / muster, worst size", worst, "at least", target.worst, "x")


def _print_worst_size(comparison: Comparison, peer: str, own: str) -> None:
    speedups = complete(comparison.speedups([peer], own))
    worst, size = min(zip(speedups, comparison.sizes, strict=False), default=(None, 0))
    what = f"{peer} / {own}, worst size" + f" ({size_text(size)})" * bool(speedups)
    print_target(what, worst, "at least", WORST_SIZE_TARGET, "x")


def _print_verdicts(comparison: Comparison, libraries: list[str]) -> None:
    _print_best_peer_verdicts(comparison, list(filter(is_peer, libraries)))
    for (own, peer), targets in INTEL_TARGETS.items() if "intelmpi" in libraries else ():
        what = f"{peer} / {own}, geometric mean"
        mean = geometric_mean(comparison.speedups([peer], own))
        if comparison.operation in targets:
            print_target(what, mean, "at least", targets[comparison.operation], "x")
        else:
            print(f"  {what}: {number(mean, 'x')}")
        _print_worst_size(comparison, peer, own)
    if "bare" in libraries and comparison.operation == "all_reduce":
        loops = [name for name in libraries if name.startswith("bare")]
        shares = comparison.speedups(loops, "muster heap")
        mean = ratio(1, geometric_mean(shares))
        print_target("muster heap / best bare, geometric mean", mean, "at most", BARE_TARGET, "x")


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


def _time_shared_memory(context: Context, libraries: list[str], timing: Timing) -> None:
    ranks = context.ranks or 2
    operations, sizes = context.operations or list(TARGETS), context.sizes or SIZES
    print_heading(f"Shared memory, {ranks} ranks, f32. {timing.description}\n{SIZE_NOTE}")
    placement = Placement(ranks, share_cpus(ranks))
    jobs = []
    for name in libraries:
        arguments = timing_arguments(context, operations, sizes)
        if name == "gloo":
            print("gloo runs back to back on unchanged inputs: its script has no other way.")
        else:
            arguments += timing.arguments
        jobs.append((name + timing.suffix, context.machine.job(name, placement, arguments)))
    compares_dtypes = "all_reduce" in operations and timing is TIMINGS["call"]
    if compares_dtypes:
        arguments = [*timing_arguments(context, ["all_reduce"], sizes), "--dtype", "f32,bf16"]
        jobs.insert(1, ("muster dtypes", context.machine.job("muster", placement, arguments)))
    samples = collect(context, jobs, repeats=3, seconds=max(60, 12 * len(jobs)))
    for operation in operations:
        comparison = Comparison(samples, operation, sizes, timing.suffix)
        comparison.print(libraries)
        _print_verdicts(comparison, libraries)
    if compares_dtypes:
        _print_bf16(samples, sizes)


def shared_memory(context: Context) -> None:
    present = context.machine.with_peers(*MPIS, *_gloo(context), "bare")
    libraries = [name for library in present for name in context.machine.variants(library)]
    for timing in context.timings:
        able = [name for name in libraries if name != "gloo" or timing != "use"]
        _time_shared_memory(context, able, TIMINGS[timing])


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
        if "openmpi" in present:
            _print_worst_size(comparison, "openmpi", "muster")
        if operation in transfers:
            what = f"{size_text(sizes[-1])}, ucx / muster"
            print_target(what, comparison.speedups(["ucx"])[-1], "at least", 0.9, "x")
