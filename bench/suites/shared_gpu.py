"""Two ranks on one GPU: muster beside NCCL and a plain copy, all in the same two processes."""

from .context import Context
from .jobs import Job
from .machine import Placement
from .samples import Samples, timing_arguments
from .tables import number, print_heading, print_table, print_target, ratio, size_text

SIZES = [8, 64 << 20, 1 << 30]
# A row's title, its library and its style.
ROWS = [
    ("muster", "muster", "plain"),
    ("muster, with a handle", "muster", "handle"),
    ("raw NCCL", "nccl", "bare"),
    ("plain copy", "copy", "plain"),
]


def _job(context: Context, libraries: list[str], sizes: list[int]) -> Job:
    small, large, largest = sizes

    def part(library: str, operations: str, own_sizes: list[int], *more: str) -> list[str]:
        timing = timing_arguments(context, [operations], own_sizes, time_ms=200)
        return ["+", library, *timing, "--device", "cuda:0", "--batches", "5", *more]

    both = "ping_pong,stream,all_reduce"
    parts = part("copy", "all_gather", [large, largest])
    parts += part("muster", "stream", [largest])
    parts += part("muster", both, [small, large], "--style", "plain,handle")
    if "nccl" in libraries:
        parts += part("nccl", both, [small, large])
    placement = Placement(2, share_gpu=True)
    return context.machine.job("in_turn", placement, parts[1:], MUSTER_GPU_TRANSPORT="auto")


def _collect(context: Context, job: Job) -> Samples:
    """Each library's rows follow a record that names it."""
    samples = Samples(context.fastest)
    for _ in range(context.repeats or 1):
        library = ""
        for record in context.journal.run("muster and peers", job, context.seconds or 90).records:
            library = record.get("library", library)
            if library == "copy" and "operation" in record:
                record["operation"] = "stream"
            samples.add(library, [record])
    return samples


def _print(samples: Samples, sizes: list[int]) -> None:
    small, large, largest = sizes
    columns = [
        (f"{size_text(small)} round trip", "ping_pong", small),
        (f"{size_text(small)} all_reduce", "all_reduce", small),
        (f"{size_text(large)} send", "stream", large),
        (f"{size_text(large)} all_reduce", "all_reduce", large),
        (f"{size_text(largest)} send", "stream", largest),
        (f"{size_text(small)} send", "stream", small),
    ]

    def time(library: str, style: str, column: int) -> float | None:
        _, operation, size = columns[column]
        one_way = samples.figure(library, operation, size, style=style)
        return one_way and one_way * (2 if operation == "ping_pong" else 1)

    def lead(library: str, style: str, column: int) -> float | None:
        return ratio(time(library, style, column), time("muster", "plain", column))

    titles = [title for title, _, _ in columns]
    times = {
        title: [time(name, style, at) for at in range(len(columns))] for title, name, style in ROWS
    }
    print_table([["us", *titles], *([title, *map(number, own)] for title, own in times.items())])
    rates = [
        [title, *(number(ratio(columns[at][2] / 1e3, own[at])) for at in (2, 3, 4))]
        for title, own in times.items()
    ]
    print_table([["GB/s", *titles[2:5]], *rates])
    for column, target in ((0, 8), (2, 50), (3, 20), (5, 1)):
        what = f"{titles[column]}, speed over raw NCCL's"
        print_target(what, lead("nccl", "bare", column), "at least", target, "x")
    what = f"{titles[4]}, speed over a plain copy's"
    print_target(what, lead("copy", "plain", 4), "at least", 0.7, "x")


def speed(context: Context) -> None:
    print_heading("2 ranks on one GPU")
    sizes = context.sizes or SIZES
    if len(sizes) != len(SIZES):
        raise SystemExit("--sizes: shared-gpu takes three, such as 8,64M,1G")
    if context.check_gpu():
        job = _job(context, context.machine.with_peers("nccl"), sizes)
        _print(_collect(context, job), sizes)
