"""Test cases whose methods run on every rank of a job of forked processes.

TEST_REAL_GPU=1 puts the tensors on the machine's GPU, which the ranks share. TEST_SECONDS is how
long a test may take. The ranks use NCCL, unless MUSTER_GPU_TRANSPORT=auto is set.
"""

import ctypes
import faulthandler
import functools
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
import unittest
from multiprocessing.connection import wait
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.setdefault("MUSTER_TEST_BUILD", str(ROOT / "build")))
ON_GPU = os.environ.get("TEST_REAL_GPU") == "1"
SECONDS = int(os.environ.get("TEST_SECONDS", 120))
FORK = multiprocessing.get_context("fork")

os.environ.update(OMP_NUM_THREADS="1", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
os.environ.update(MUSTER_INTERFACE="lo", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # CUDA must not start before the fork
if not ON_GPU:
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # its store warns whenever there is no DNS
    if (_driver := BUILD / "stand-ins" / "libcuda.so.1").exists():
        ctypes.CDLL(_driver)  # or importing PyTorch would load the machine's own under that name

on_gpu_only = unittest.skipUnless(ON_GPU, "it needs a GPU, and TEST_REAL_GPU=1")
on_cpu_only = unittest.skipIf(ON_GPU, "it does not use the GPU")


class Job:
    def __init__(self, case):
        self.pipes, self.processes = [], []
        self.syncing = FORK.Barrier(case.size)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(case.size):
                ours, theirs = FORK.Pipe()
                process = FORK.Process(target=self._serve, args=(case, rank, theirs, listener))
                process.start()
                theirs.close()
                self.pipes.append(ours)
                self.processes.append(process)

    def _serve(self, case, rank, pipe, listener):
        faulthandler.enable()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        faulthandler.register(signal.SIGUSR1)
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
        os.environ.setdefault("MUSTER_GPU_TRANSPORT", "nccl")
        case.rank, case.pipe, case.listener, case.syncing = rank, pipe, listener, self.syncing
        case.port = listener.getsockname()[1]
        case.enter_rank()
        while True:
            name = pipe.recv()
            try:
                getattr(type(case), name)(case)
                pipe.send("")
            except BaseException:
                pipe.send(f"rank {rank}: {traceback.format_exc()}")

    def _hear(self, pipe):
        try:
            return pipe.recv()
        except (EOFError, ConnectionError):
            process = self.processes[self.pipes.index(pipe)]
            process.join()
            return f"rank {self.pipes.index(pipe)} ended with status {process.exitcode}"

    def run(self, name):
        """What went wrong, if anything did. Once a rank has failed, the others get a moment."""
        for pipe in self.pipes:
            pipe.send(name)
        waiting, errors, end = list(self.pipes), [], time.monotonic() + SECONDS
        while waiting and (ready := wait(waiting, max(end - time.monotonic(), 0))):
            errors += filter(None, map(self._hear, ready))
            waiting = [pipe for pipe in waiting if pipe not in ready]
            end = min(end, time.monotonic() + 1) if errors else end
        for rank in map(self.pipes.index, waiting):
            errors.append(f"rank {rank} did not finish {name}; its stack is above")
            os.kill(self.processes[rank].pid, signal.SIGUSR1)
            time.sleep(0.1)
        return "\n".join(errors)

    def end(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


class Case(unittest.TestCase):
    size = 2
    shares_job = False  # if so, `start` runs once for the class, and again after a failure
    _job = None

    def __init__(self, name="runTest"):
        super().__init__(name)
        method = getattr(type(self), name, None)
        if method and not getattr(method, "__unittest_skip__", False):
            setattr(self, name, functools.partial(self._run_on_ranks, name))

    def enter_rank(self):
        """In each rank's process, before anything else."""

    def start(self):
        """On each rank, before its first test."""

    def finish(self):
        """On each rank of a shared job, after its last test."""

    @classmethod
    def _end_job(cls):
        if cls._job:
            cls._job.end()
        cls._job = None

    @classmethod
    def tearDownClass(cls):
        errors = cls._job and cls._job.run("finish")
        cls._end_job()
        assert not errors, errors

    def _run_on_ranks(self, name):
        cls, errors, started = type(self), "", time.monotonic()
        if not cls._job:
            cls._job = Job(self)
            errors = cls._job.run("start")
        errors = errors or cls._job.run(name)
        if errors or not cls.shares_job:
            cls._end_job()
        # At once, in case the run is cut short.
        print(f"({time.monotonic() - started:.1f} s)", errors, end="", file=sys.stderr, flush=True)
        if errors:
            self.fail("see above")

    def sync(self):
        """Meets the other ranks without muster."""
        self.syncing.wait()

    def die(self):
        self.pipe.send("")
        os.kill(os.getpid(), signal.SIGKILL)

    def interrupt_soon(self):
        """Ctrl-C, from a thread that can only run if the waiting one has released the GIL."""
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
