"""GPU buffers: host time of a call, and bandwidth."""

from .context import Context
from .jobs import Job
from .samples import Samples, collect, timing_arguments
from .tables import number, print_heading, print_table, print_target, ratio, size_text

SMALL, LARGE = 8, 64 << 20
# A row's title, its job and its style.
ROWS = [
    ("muster auto", "muster", "plain"),
    ("muster auto, with a handle", "muster", "handle"),
    ("muster blocking", "muster blocking", "plain"),
    ("muster nonblocking", "muster nonblocking", "plain"),
    ("raw blocking NCCL", "nccl", "bare"),
    ("raw blocking NCCL, in a group call", "nccl", "grouped"),
    ("PyTorch blocking", "torch", "blocking"),
    ("PyTorch non-blocking", "torch", "nonblocking"),
]
STYLES = {"muster": "plain,handle", "nccl": "bare,grouped", "torch": "blocking,nonblocking"}


def _jobs(
    context: Context, libraries: list[str], operations: list[str], sizes: list[int]
) -> list[tuple[str, Job]]:
    placement, device = context.gpu_placement(context.ranks or 2)

    def job(library: str, own_sizes: list[int], styles: str, mode: str = "auto") -> Job:
        arguments = timing_arguments(context, operations, own_sizes, time_ms=300)
        arguments += ["--device", device, "--style", styles, "--batches", "5"]
        return context.machine.job(library, placement, arguments, MUSTER_NCCL_MODE=mode)

    jobs = [(name, job(name, sizes, STYLES[name])) for name in libraries if name != "torch"]
    if SMALL in sizes:
        jobs += [(name, job(name, [SMALL], STYLES[name])) for name in libraries if name == "torch"]
        for mode in ("blocking", "nonblocking"):
            jobs.append((f"muster {mode}", job("muster", [SMALL], "plain", mode)))
    return jobs


def _print_host_times(samples: Samples, operations: list[str]) -> None:
    def host(operation: str, label: str, style: str) -> float | None:
        return samples.figure(label, operation, SMALL, "host_us", style=style)

    names = ["send" if operation == "stream" else operation for operation in operations]
    rows = [[f"host time of a warm {SMALL}-byte call, us", *names]]
    rows += [[title, *(number(host(op, *row)) for op in operations)] for title, *row in ROWS]
    print_table(rows)
    for operation, name in zip(operations, names, strict=True):
        ours, raw = host(operation, "muster", "plain"), host(operation, "nccl", "bare")
        grouped = host(operation, "nccl", "grouped")
        print_target(f"{name}, muster auto / raw NCCL", ratio(ours, raw), "at most", 1.15, "x")
        if operation == "stream":
            lead = ratio(host(operation, "torch", "nonblocking"), ours)
            print_target(f"{name}, PyTorch non-blocking / muster auto", lead, "at least", 5, "x")
        if raw and grouped:
            print(f"  {name}, what the group call adds: {grouped - raw:+.2f} us")


def _print_bandwidths(samples: Samples, operations: list[str], size: int) -> None:
    def rate(operation: str, label: str, style: str) -> float | None:
        return samples.figure(label, operation, size, "algbw_gbs", style=style)

    rows = [[f"algbw at {size_text(size)}, GB/s", *operations]]
    for title, label, style in ROWS:
        if label in ("muster", "nccl"):
            rows.append([title, *(number(rate(op, label, style)) for op in operations)])
    print_table(rows)
    for operation in operations:
        share = ratio(rate(operation, "muster", "plain"), rate(operation, "nccl", "bare"))
        print_target(f"{operation}, muster auto / raw NCCL", share, "at least", 0.97, "x")


def speed(context: Context) -> None:
    ranks = context.ranks or 2
    sharing = " on one GPU" if context.gpu_placement(ranks)[0].share_gpu else ""
    print_heading(f"GPU calls, {ranks} ranks{sharing}")
    if not context.check_gpu():
        return
    operations = context.operations or ["stream", "all_reduce"]
    sizes = context.sizes or [SMALL, LARGE]
    jobs = _jobs(context, context.machine.with_peers("nccl", "torch"), operations, sizes)
    samples = collect(context, jobs, repeats=3, seconds=38)
    for size in sizes:
        if size == SMALL:
            _print_host_times(samples, operations)
        else:
            _print_bandwidths(samples, operations, size)
