"""Runs one job under a deadline, and reads the lines of JSON that its ranks print."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

Record = dict[str, Any]


@dataclass(frozen=True)
class Job:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    patience: float | None = None  # seconds that it may go on once a rank has reported an event


@dataclass(frozen=True)
class Outcome:
    """Times are on the monotonic clock, like the ranks' own stamps."""

    job: Job
    status: int | None  # None: stopped at the deadline
    started: float
    ended: float
    records: list[Record]
    errors: str

    @property
    def seconds(self) -> float:
        return self.ended - self.started

    def events(self, name: str) -> list[Record]:
        return [record for record in self.records if record.get("event") == name]

    def values(self, name: str) -> list[float]:
        return [record["value"] for record in self.events(name)]

    def problem(self) -> str:
        if self.status is None:
            return f"stopped after {self.seconds:.0f} s"
        last_lines = " | ".join(self.errors.strip().splitlines()[-3:])
        return f"exit status {self.status}: {last_lines[-500:]}"


def read_records(output: str) -> list[Record]:
    """Line by line, so that a job that is cut short keeps the rows that it finished."""
    records = []
    for line in output.splitlines():
        whole = line + "]}" if line.endswith("[") else line.rstrip(",")
        with contextlib.suppress(ValueError):
            if line.startswith("{"):
                records.append(json.loads(whole))
    return records


def _family(root: int) -> list[int]:
    """A process and its descendants. Launchers give ranks process groups of their own."""
    children: dict[int, list[int]] = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parent = int(path.read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(path.parent.name))
    family = [root]
    for pid in family:
        family.extend(children.get(pid, []))
    return family


def _stop(process: subprocess.Popen[bytes]) -> None:
    """The launcher dies last, and gets a moment to remove its files."""
    for pid in _family(process.pid)[1:]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(2)
    process.kill()
    process.wait()


def _wait(process: subprocess.Popen[bytes], job: Job, output: IO[bytes], end: float) -> int | None:
    while (left := end - time.monotonic()) > 0:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(min(left, 0.5))
        if job.patience is not None and b'{"event"' in os.pread(output.fileno(), 1 << 16, 0):
            end = min(end, time.monotonic() + job.patience)
    return None


def run(job: Job, limit: float) -> Outcome:
    """Output goes to files, which a stray rank cannot hold open as it can a pipe."""
    with tempfile.TemporaryFile("a+b") as output, tempfile.TemporaryFile("a+b") as errors:
        environment = os.environ | job.environment
        started = time.monotonic()
        try:
            process = subprocess.Popen(
                job.command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=errors
            )
        except OSError as error:
            return Outcome(job, 127, started, started, [], str(error))
        status = None
        try:
            status = _wait(process, job, output, started + limit)
        finally:
            ended = time.monotonic()
            if status is None:
                _stop(process)
        output.seek(0)
        errors.seek(0)
        records = read_records(output.read().decode(errors="replace"))
        return Outcome(job, status, started, ended, records, errors.read().decode(errors="replace"))


class Journal:
    """Runs jobs and keeps all that they gave."""

    def __init__(self) -> None:
        self.entries: list[tuple[str, Outcome]] = []
        self.muster_failed = False

    def run(self, label: str, job: Job, limit: float, *, may_fail: bool = False) -> Outcome:
        if sys.stderr.isatty():
            print(f"running {label}", end="\r", file=sys.stderr, flush=True)
        outcome = run(job, limit)
        if sys.stderr.isatty():
            print("\033[K", end="", file=sys.stderr, flush=True)
        self.entries.append((label, outcome))
        if outcome.status != 0 and not may_fail:
            self.report_failure(label, outcome)
        return outcome

    def report_failure(self, label: str, outcome: Outcome) -> None:
        print(f"FAILED {label}: {outcome.problem()}", flush=True)
        self.muster_failed |= label.startswith("muster")
