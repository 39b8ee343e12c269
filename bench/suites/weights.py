"""A model's weights from one process to another: muster's one call beside the usual ways."""

import statistics

from .context import Context
from .jobs import Job, Record
from .machine import Placement
from .tables import number, print_heading, print_table, print_target, ratio

GPU_TITLES = {
    "muster": "muster",
    "buckets": "bucketed CUDA IPC",
    "group": "ProcessGroupNCCL",
    "copy": "plain copy",
}
CPU_TITLES = GPU_TITLES | {"buckets": "buckets in shared memory", "group": "Gloo"}
CPU_MODEL = ["--width", "1024", "--layers", "32"]
# An allocator's setting, and the most that muster may take over a plain copy.
ALLOCATORS = {
    "default allocator": ("expandable_segments:False", 1.3),
    "expandable segments": ("expandable_segments:True", 1.3),
}

Rows = dict[str, list[Record]]


def _job(context: Context, arguments: list[str], settings: dict[str, str]) -> Job:
    package = str(context.machine.programs.parent / "python")
    placement = Placement(2, share_gpu=True)
    settings = settings | {"PYTHONPATH": package, "MUSTER_GPU_TRANSPORT": "auto"}
    return context.machine.job("torch", placement, arguments, "weights_peer.py", **settings)


def collect(context: Context, jobs: dict[str, list[str]], settings: dict[str, str]) -> Rows:
    rows: Rows = {}
    for _ in range(context.repeats or 1):
        for label, arguments in jobs.items():
            job = _job(context, arguments, settings)
            for record in context.journal.run(label, job, context.seconds or 120).records:
                rows.setdefault(record["operation"], []).append(record)
    return rows


def _median(rows: Rows, method: str, field: str = "time_us") -> float | None:
    return statistics.median(row[field] for row in rows[method]) if method in rows else None


def print_rows(rows: Rows, titles: dict[str, str]) -> None:
    table = [["", "ms", "GB/s", "over a plain copy", "first sync, ms"]]
    for method, title in titles.items():
        time, size = _median(rows, method), _median(rows, method, "size")
        figures = [ratio(time, 1e3), ratio(ratio(size, 1e3), time)]
        figures += [
            ratio(time, _median(rows, "copy")),
            ratio(_median(rows, method, "first_us"), 1e3),
        ]
        table.append([title, *map(number, figures)])
    print_table(table)


def print_targets(rows: Rows, most: float) -> None:
    ours = _median(rows, "muster")
    print_target(
        "time over a plain copy's", ratio(ours, _median(rows, "copy")), "at most", most, "x"
    )
    print_target("speed over buckets'", ratio(_median(rows, "buckets"), ours), "at least", 1, "x")


def _has_pytorch(context: Context, peer: str) -> bool:
    return peer in context.machine.with_peers(peer)


def on_gpu(context: Context) -> None:
    """It takes 54 GB of the GPU: a model for each rank, and as much again for the plain copy."""
    # Each peer has a job of its own, so that its failure costs only its row.
    jobs = {
        "muster": ["muster", "copy"],
        "buckets": ["buckets"],
        "torch": ["group", "--syncs", "1"],
    }
    jobs = {label: [*arguments, "--device", "cuda:0"] for label, arguments in jobs.items()}
    for title, (setting, most) in ALLOCATORS.items():
        print_heading(f"A 7B model's weights in bf16 on one GPU, {title}")
        if context.check_gpu() and _has_pytorch(context, "torch"):
            rows = collect(context, jobs, {"PYTORCH_CUDA_ALLOC_CONF": setting})
            print_rows(rows, GPU_TITLES)
            print_targets(rows, most)


def on_cpu(context: Context) -> None:
    print_heading("A model's weights in bf16 on the CPU")
    if _has_pytorch(context, "gloo"):
        jobs = {"muster and peers": [*CPU_TITLES, "--device", "cpu", *CPU_MODEL]}
        print_rows(collect(context, jobs, {}), CPU_TITLES)
