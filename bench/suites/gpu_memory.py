"""What GPU groups cost to make, in memory and time."""

from itertools import pairwise

from .context import Context
from .jobs import Record
from .tables import number, print_heading, print_table

# The 32 channels that NCCL takes on an NVSwitch node.
WIDE = dict.fromkeys(
    ["NCCL_NCHANNELS_PER_NET_PEER", "NCCL_MIN_P2P_NCHANNELS", "NCCL_MIN_NCHANNELS"], "32"
)
TIMES = ["forming", "first exchange", "next exchange"]


def _play(
    context: Context, scenario: str, ranks: int, **settings: str
) -> tuple[dict[str, list[Record]], float]:
    """The events of muster with each kind of lanes and of raw NCCL; and the bytes that make a MiB
    for each rank."""
    placement, device = context.gpu_placement(context.ranks or ranks)
    events = {}
    for library in context.machine.with_peers("nccl"):
        for lanes in ("pair", "group") if library == "muster" else ("",):
            label = f"muster, {lanes} lanes" if lanes else "raw NCCL"
            arguments = ["scenario", scenario, device]
            environment = settings | ({"MUSTER_GPU_LANES": lanes} if lanes else {})
            job = context.machine.job(library, placement, arguments, **environment)
            outcome = context.journal.run(label, job, 60)
            if outcome.status == 0:
                events[label] = outcome.records
    return events, 2**20 * (placement.ranks if placement.share_gpu else 1)


def first_groups(context: Context) -> None:
    print_heading(f"GPU memory, {context.ranks or 2} ranks")
    if not context.check_gpu():
        return
    events, unit = _play(context, "memory", 2)
    rows: dict[str, list[str]] = {}
    for steps in events.values():
        for before, after in pairwise(steps):
            added = (after["value"] - before["value"]) / unit
            rows.setdefault(after["event"], [after["event"]]).append(f"{added:.0f}")
    print_table([["MiB added for each rank by", *events], *rows.values()])


def many_peers(context: Context) -> None:
    print_heading("A batch to and from all peers")
    if not context.check_gpu():
        return
    for title, ranks, settings in (("plain", 8, {}), ("wide", 6, WIDE)):
        events, unit = _play(context, "peers", ranks, **settings)
        rows = [[f"{context.ranks or ranks} ranks, {title}", "MiB", *(f"{t}, s" for t in TIMES)]]
        for label, records in events.items():
            values = {record["event"]: record["value"] for record in records}
            added = (values["bytes after"] - values["bytes before"]) / unit
            rows.append([label, f"{added:.0f}", *(number(values[name]) for name in TIMES)])
        print_table(rows)
