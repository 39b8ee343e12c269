"""A rank's process. It runs the programs that come down its pipe, until one has a fault."""

import contextlib
import faulthandler
import os
import signal
import traceback
from dataclasses import dataclass
from datetime import timedelta
from unittest import mock

import devices
import muster.torch
import ranks
import torch
import torch.distributed as dist

from .interpreter import Interpreter, Stop
from .steps import Operation, walk

# With a fault any exception is fair, so a deadline that passes too soon does no harm.
ABSENCE_SECONDS, FAULT_SECONDS = (3, 10) if ranks.ON_GPU else (0.3, 2)


@dataclass
class Report:
    problems: list
    readings: int
    has_raised: bool


class Rank:
    def __init__(self, job, rank, pipe):
        self.job, self.rank, self.pipe = job, rank, pipe
        self.platform = devices.start(job.transport, rank)
        self.groups = []

    def choose_backend(self):
        if os.environ.get("TEST_REPLACE") != "1":
            return "muster"
        muster.torch.replace()
        if not self.job.transport:
            return "gloo"
        # The programs' transfers cross in ways that ProcessGroupNCCL's order does not allow.
        os.environ.setdefault("MUSTER_GPU_LANES", "pair")
        mock.patch("torch.cuda.device_count", return_value=self.job.size).start()
        return f"cpu:gloo,{self.platform.device.type}:nccl"

    def join(self, listener):
        port, timeout = listener.getsockname()[1], timedelta(seconds=ranks.SECONDS * 0.75)
        hosted = listener.detach() if self.rank == 0 else listener.close()
        store = dist.TCPStore("127.0.0.1", port, is_master=self.rank == 0, master_listen_fd=hosted)
        dist.init_process_group(
            self.choose_backend(),
            store=store,
            rank=self.rank,
            world_size=self.job.size,
            timeout=timeout,
            device_id=self.platform.device if self.job.eager else None,
        )
        self.groups = [dist.group.WORLD, dist.new_group(self.job.groups[1], timeout)]
        device = self.platform.device if self.job.eager else "cpu"
        for group in self.own_groups():
            dist.all_reduce(torch.zeros(1, device=device), group=group)
        self.platform.synchronize()

    def own_groups(self):
        return [group for group in self.groups if isinstance(group, dist.ProcessGroup)]

    def serve(self):
        self.pipe.send(Report([], 0, False))
        while program := self.pipe.recv():
            interpreter = Interpreter(program, self.rank, self.platform, self.groups)
            if program.fault:
                self.run_with_fault(interpreter)
                return
            with contextlib.suppress(Exception), interpreter.logging_exceptions():
                interpreter.run(program.steps)
                interpreter.clean_up()
            self.report(interpreter, fair=())
        dist.destroy_process_group()

    def report(self, interpreter, fair):
        errors = [entry for entry in interpreter.log if isinstance(entry, Exception)]
        problems = list(interpreter.wrong_readings())[:3]
        if errors and not isinstance(errors[0], fair):
            problems.append("".join(traceback.format_exception(errors[0], limit=-6)))
        self.pipe.send(Report(problems, len(interpreter.log) - len(errors), bool(errors)))

    def run_with_fault(self, interpreter):
        """The exception may come at any statement, so what it cuts short is done again."""
        program = interpreter.program
        seconds = ABSENCE_SECONDS if program.fault.kind == "absence" else FAULT_SECONDS
        for group in self.own_groups():
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)
        try:
            try:
                interpreter.run(program.steps)
            except Stop:
                self.report(interpreter, fair=RuntimeError)
                self.commit(program)
            self.leave(interpreter)
        except Exception as error:
            interpreter.log.append(error)
            self.leave(interpreter)

    def commit(self, program):
        if program.fault.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif program.fault.kind == "absence":
            self.pipe.recv()  # comes when all have reported
        else:
            target = (s for s in program.steps if getattr(s, "id", 0) == program.fault.target)
            operation = next(s for s in walk(target) if isinstance(s, Operation))
            self.groups[operation.group].abort()

    def leave(self, interpreter):
        """Some programs destroy their groups, and some just return."""
        self.report(interpreter, fair=RuntimeError)
        interpreter.clean_up()
        if interpreter.program.seed % 2 and dist.is_initialized():
            dist.destroy_process_group()


def main(job, rank, pipe, listener):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    process = Rank(job, rank, pipe)
    process.join(listener)
    process.serve()
