"""The torch.distributed backend, beside Gloo and ProcessGroupNCCL in the same script."""

from .context import Context
from .host import SIZES, Comparison, geometric_mean
from .jobs import Job
from .machine import Placement
from .samples import collect, timing_arguments
from .tables import number, print_heading, print_table, print_target, ratio, size_text

MODEL_SIZES = [1 << 20, 64 << 20]
SMALL = 8
GPU_STYLES = {
    "muster": "muster",
    "blocking": "ProcessGroupNCCL, blocking",
    "nonblocking": "ProcessGroupNCCL, non-blocking",
}


def _job(context: Context, placement: Placement, arguments: list[str]) -> Job:
    package = str(context.machine.programs.parent / "python")
    return context.machine.job(
        "torch", placement, arguments, PYTHONPATH=package, MUSTER_GPU_TRANSPORT="nccl"
    )


def _is_ready(context: Context, peer: str) -> bool:
    """Compiles the backend if need be, which must not count against a job's time."""
    if peer not in context.machine.with_peers(peer):
        return False
    settings = _job(context, Placement(1), []).environment
    compiling = Job([context.machine.python, "-m", "muster.torch"], settings)
    return context.journal.run("muster's backend", compiling, 600).status == 0


def on_cpu(context: Context) -> None:
    ranks = context.ranks or 2
    print_heading(f"torch.distributed on the CPU, {ranks} ranks, f32")
    if not _is_ready(context, "gloo"):
        return
    operations, sizes = context.operations or ["all_reduce"], context.sizes or SIZES
    runs = [timing_arguments(context, operations, sizes, time_ms=150)]
    if not context.operations:
        runs.append(timing_arguments(context, ["ddp_step"], MODEL_SIZES, time_ms=700))
    jobs = [
        (label, _job(context, Placement(ranks), [*arguments, "--style", style]))
        for arguments in runs
        for label, style in (("muster", "muster"), ("gloo", "plain"))
    ]
    idle = timing_arguments(context, ["all_reduce"], [SMALL], time_ms=150)
    jobs.append(("idle", _job(context, Placement(ranks), [*idle, "--style", "idle"])))
    samples = collect(context, jobs, repeats=3, seconds=90)
    for operation in operations:
        comparison = Comparison(samples, operation, sizes)
        comparison.print(["muster", "gloo"])
        if operation == "all_reduce":
            mean = geometric_mean(comparison.speedups(["gloo"]))
            print_target("geometric mean", mean, "at least", 5, "x")
            ours, floor = (samples.figure(name, operation, SMALL) for name in ("muster", "idle"))
            title = f"{SMALL} B, over a backend that does nothing"
            print_target(title, ratio(ours, floor), "at most", 1.3, "x")
    if not context.operations:
        comparison = Comparison(samples, "ddp_step", MODEL_SIZES)
        comparison.print(["muster", "gloo"])
        for size, speedup in zip(MODEL_SIZES, comparison.speedups(["gloo"]), strict=True):
            print_target(f"{size_text(size)} of parameters", speedup, "at least", 1, "x")


def on_gpu(context: Context) -> None:
    ranks = context.ranks or 2
    print_heading(f"torch.distributed on GPUs, {ranks} ranks")
    if not context.check_gpu() or not _is_ready(context, "torch"):
        return
    names = {"stream": "dist.send", "all_reduce": "dist.all_reduce"}
    placement, device = context.gpu_placement(ranks)
    arguments = timing_arguments(context, list(names), [SMALL])
    arguments += ["--device", device, "--style", ",".join(GPU_STYLES), "--batches", "9"]
    samples = collect(context, [("muster", _job(context, placement, arguments))], 3, seconds=90)
    times = {
        style: [samples.figure("muster", op, SMALL, "host_us", style=style) for op in names]
        for style in GPU_STYLES
    }
    rows = [[f"host time of a warm {SMALL}-byte call, us", *names.values()]]
    print_table(rows + [[title, *map(number, times[s])] for s, title in GPU_STYLES.items()])
    for name, ours, blocking, nonblocking in zip(names.values(), *times.values(), strict=True):
        print_target(f"{name}, blocking / muster", ratio(blocking, ours), "at least", 2, "x")
        lead = ratio(nonblocking, ours)
        print_target(f"{name}, non-blocking / muster", lead, "at least", 2.5, "x")
