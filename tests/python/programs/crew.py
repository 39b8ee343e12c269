"""The processes of a job, as their parent sees them. It gives them programs and judges the end."""

import contextlib
import math
import os
import signal
import socket
import tempfile
import time
from multiprocessing.connection import wait

import ranks

from . import rank as rank_process
from .collectives import KINDS
from .steps import Collective

LOG_CHARACTERS = 20000


def doomed_ranks(program):
    """Those that post an operation which cannot succeed, unless an exception stops them first."""
    fault = program.fault
    step = next(step for step in program.steps if getattr(step, "id", None) == fault.target)
    if not isinstance(step, Collective) or fault.after_posting or not math.prod(step.shape):
        return set()
    if KINDS[step.kind].rooted or KINDS[step.kind].uneven:
        return set()
    return set(program.job.groups[step.group]) - {fault.rank}


class Crew:
    """Its methods return a list of what went wrong. It is spent after a fault or a problem."""

    def __init__(self, job):
        self.job, self.pipes, self.processes = job, [], []
        self.readings, self.raised = 0, set()
        self.log = tempfile.TemporaryFile("a+", errors="replace")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(job.size):
                ours, theirs = ranks.FORK.Pipe()
                self.pipes.append(ours)
                process = ranks.FORK.Process(target=self._be_rank, args=(rank, theirs, listener))
                process.start()
                theirs.close()
                self.processes.append(process)

    def _be_rank(self, rank, pipe, listener):
        os.dup2(self.log.fileno(), 2)
        for ours in self.pipes:
            ours.close()
        rank_process.main(self.job, rank, pipe, listener)

    def _tell(self, message):
        for pipe in self.pipes:
            with contextlib.suppress(ConnectionError):
                pipe.send(message)

    def _hear(self, until_they_end):
        """The last report of each rank. Once one has a problem, the others get a moment."""
        reports, waiting, end = {}, list(self.pipes), time.monotonic() + ranks.SECONDS
        while waiting and (ready := wait(waiting, max(end - time.monotonic(), 0))):
            for pipe in ready:
                report = self._receive(pipe)
                if report:
                    reports[self.pipes.index(pipe)] = report
                if not (report and until_they_end):
                    waiting.remove(pipe)
                if report and report.problems:
                    end = min(end, time.monotonic() + 1)
        problems = [
            f"rank {r}: {text}" for r, report in reports.items() for text in report.problems
        ]
        self.raised |= {rank for rank, report in reports.items() if report.has_raised}
        if not until_they_end:
            self.readings += sum(report.readings for report in reports.values())
        return reports, problems or [self._show_stuck(pipe) for pipe in waiting]

    def _receive(self, pipe):
        with contextlib.suppress(EOFError, ConnectionError):
            return pipe.recv()

    def _show_stuck(self, pipe):
        rank = self.pipes.index(pipe)
        os.kill(self.processes[rank].pid, signal.SIGUSR1)
        time.sleep(0.2)
        return f"rank {rank} is stuck"

    def _status(self, rank):
        self.processes[rank].join(ranks.SECONDS)
        return self.processes[rank].exitcode

    def _hear_all(self):
        reports, problems = self._hear(until_they_end=False)
        silent = (rank for rank in range(self.job.size) if rank not in reports)
        return problems or [f"rank {r} ended with status {self._status(r)}" for r in silent]

    def start(self):
        return self._hear_all()

    def run(self, program):
        self._tell(program)
        if not program.fault:
            return self._hear_all()
        _, problems = self._hear(until_they_end=False)
        return problems or self._dismiss() or list(self._judge_statuses(program))

    def _dismiss(self):
        self._tell(None)
        return self._hear(until_they_end=True)[1]

    def _judge_statuses(self, program):
        for rank in range(self.job.size):
            status = self._status(rank)
            was_killed = (rank, status) == (program.fault.rank, -signal.SIGKILL)
            if status is None or (status < 0 and not was_killed):
                yield f"rank {rank} ended with status {status}"
            elif status == 0 and rank in doomed_ranks(program) - self.raised:
                yield f"rank {rank} had no exception for its failed operation, and ended with 0"

    def finish(self):
        """After programs that had no fault."""
        statuses = (self._status(rank) for rank in range(self.job.size))
        return self._dismiss() or [f"a rank ended with status {s}" for s in statuses if s != 0]

    def close(self):
        """Returns the end of what the ranks have printed."""
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            process.close()
            pipe.close()
        with self.log:
            self.log.seek(0)
            return self.log.read()[-LOG_CHARACTERS:]
