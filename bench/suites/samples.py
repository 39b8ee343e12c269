"""Interleaved repeats of timing jobs, and the medians over them."""

import statistics
import time
from collections import defaultdict

from .context import Context
from .jobs import Job, Record


class Samples:
    def __init__(self, fastest: bool = False) -> None:
        self._fastest = fastest
        self._rows: dict[tuple[str, str, int], list[Record]] = defaultdict(list)

    def add(self, label: str, records: list[Record]) -> None:
        for row in records:
            if "time_us" in row:
                self._rows[label, row["operation"], row["size"]].append(row)

    def figure(
        self, label: str, operation: str, size: int, field: str = "time_us", **wanted: str
    ) -> float | None:
        """The median, or the fastest run's. `wanted` picks rows by other fields, such as dtype."""
        rows = [row for row in self._rows[label, operation, size] if wanted.items() <= row.items()]
        if self._fastest:
            rows = sorted(rows, key=lambda row: row["time_us"])[:1]
        return statistics.median(row[field] for row in rows) if rows else None


def timing_arguments(
    context: Context, operations: list[str], sizes: list[int], time_ms: int = 40
) -> list[str]:
    arguments = [",".join(operations), "--sizes", ",".join(map(str, sizes)), "--json"]
    return [*arguments, "--time-ms", str(context.time_ms or time_ms)] + [
        "--rewrite"
    ] * context.rewrite


def collect(context: Context, jobs: list[tuple[str, Job]], repeats: int, seconds: float) -> Samples:
    """Runs the jobs in turn, so that a noisy moment does not fall on one library alone.

    Each runs once, and again only if it worked and should end within the time that is left.
    """
    repeats, seconds = context.repeats or repeats, context.seconds or seconds
    samples = Samples(context.fastest)
    end = time.monotonic() + seconds
    durations: list[list[float]] = [[] for _ in jobs]
    failed = set()
    for _ in range(repeats):
        for index, (label, job) in enumerate(jobs):
            past = durations[index]
            if index in failed or (past and time.monotonic() + past[-1] > end):
                continue
            outcome = context.journal.run(label, job, 3 * past[-1] + 2 if past else seconds * 0.6)
            samples.add(label, outcome.records)
            past.append(outcome.seconds)
            if outcome.status != 0:
                failed.add(index)
    runs = (
        f"{label} {len(past)} ({sum(past):.0f} s)"
        for (label, _), past in zip(jobs, durations, strict=True)
    )
    print("The fastest of" if context.fastest else "Medians over", "these runs:", ", ".join(runs))
    return samples
