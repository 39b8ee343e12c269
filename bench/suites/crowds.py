"""Start-up, and more ranks than cores."""

import os
import statistics

from .context import Context
from .jobs import Outcome
from .machine import Placement
from .samples import collect, timing_arguments
from .tables import number, print_heading, print_table, print_target, size_text

MANY_RANKS = 256


def _start(context: Context, library: str, ranks: int) -> Outcome:
    job = context.machine.job(library, Placement(ranks), ["scenario", "start", "cpu"])
    return context.journal.run(library, job, context.seconds or 60)


def _start_times_ms(outcomes: list[Outcome]) -> list[float | None]:
    """Medians of the time to the last rank's result: from the launcher, and from the first main."""
    if any(outcome.status != 0 for outcome in outcomes):
        return [None, None]
    spans = [
        (max(o.values("reduced")) - o.started, max(o.values("reduced")) - min(o.values("began")))
        for o in outcomes
    ]
    return [statistics.median(column) * 1e3 for column in zip(*spans, strict=True)]


def startup(context: Context) -> None:
    ranks = context.ranks or 4
    print_heading("From the start to the first all-reduce's result on the last rank")
    libraries = context.machine.with_peers("openmpi", "mpich")
    outcomes: dict[str, list[Outcome]] = {library: [] for library in libraries}
    for _ in range(context.repeats or 9):
        for library, own in outcomes.items():
            if all(outcome.status == 0 for outcome in own):
                own.append(_start(context, library, ranks))
    times = {f"{name}, {ranks} ranks": _start_times_ms(own) for name, own in outcomes.items()}
    if not context.ranks:
        crowd = _start(context, "muster", MANY_RANKS)
        times[f"muster, {MANY_RANKS} ranks"] = _start_times_ms([crowd])
    rows = [["median ms", "from the launcher's start", "from the first rank's main"]]
    print_table(rows + [[title, *map(number, own)] for title, own in times.items()])
    if ranks == 4:
        print_target(
            "4 ranks, launcher included", times["muster, 4 ranks"][0], "at most", 20, " ms"
        )


def _idle_percent(context: Context, library: str, placement: Placement) -> float | None:
    # A library that never sleeps shows that in a second.
    ms = context.idle_ms if library == "muster" else min(context.idle_ms, 1000)
    job = context.machine.job(library, placement, ["scenario", "idle", "cpu", str(ms)])
    outcome = context.journal.run(library, job, ms / 1e3 + 20)
    return 100 * sum(outcome.values("cpu_share")) if outcome.status == 0 else None


def one_core(context: Context) -> None:
    ranks = context.ranks or 4
    sizes = context.sizes or [8, 4 << 10]
    print_heading(f"{ranks} ranks on one core")
    placement = Placement(ranks, [[max(os.sched_getaffinity(0))]] * ranks)
    libraries = context.machine.with_peers("openmpi", "mpich")
    arguments = timing_arguments(context, ["all_reduce"], sizes)
    jobs = [(name, context.machine.job(name, placement, arguments)) for name in libraries]
    samples = collect(context, jobs, repeats=3, seconds=20)
    idle = {library: _idle_percent(context, library, placement) for library in libraries}
    rows = [["all_reduce, us", *map(size_text, sizes), "% of the core while waiting, all ranks"]]
    for library in libraries:
        times = (samples.figure(library, "all_reduce", size) for size in sizes)
        rows.append([library, *map(number, times), number(idle[library])])
    print_table(rows)
    small = samples.figure("muster", "all_reduce", sizes[0])
    print_target(f"all_reduce of {size_text(sizes[0])}", small, "at most", 100, " us")
    print_target("processor time while waiting", idle["muster"], "at most", 1, "%")
