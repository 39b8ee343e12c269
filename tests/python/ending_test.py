"""How a rank's end looks to itself, to its launcher and to its peers."""

import subprocess
import sys
import textwrap
import unittest

import ranks
from torch_ranks import Case, blank, dist, muster, torch

# Importing PyTorch takes seconds, so one interpreter forks the two ranks. Each then leaves through
# the interpreter's own exit, or returns to multiprocessing.
JOB = """
import multiprocessing, os, signal, socket, sys, threading, time
import torch, torch.distributed as dist, muster.torch
from datetime import timedelta

def run(rank):
    store = dist.TCPStore("127.0.0.1", port, is_master=rank == 0,
                          master_listen_fd=listener.detach() if rank == 0 else listener.close())
    dist.init_process_group("muster", store=store, rank=rank, world_size=2,
                            timeout=timedelta(seconds=600))
    dist.barrier()
    exec(sys.argv[2 + rank], globals(), {})

listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
if sys.argv[1] == "multiprocessing":
    job = [multiprocessing.get_context("fork").Process(target=run, args=(r,)) for r in (0, 1)]
    [process.start() for process in job], [process.join() for process in job]
    print(*(process.exitcode for process in job))
    sys.exit()
pids = []
for rank in (0, 1):
    pids.append(os.fork())
    if pids[-1] == 0:
        run(rank)
        break
else:
    print(*(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids))
"""
PENDING_SEND = "dist.isend(torch.ones(1 << 20), 1)\n"
STUCK_PEER = "dist.all_reduce(torch.ones(1))"


class Leaving:
    def run_job(self, first, second):
        command = [sys.executable, "-c", JOB, self.launcher, *map(textwrap.dedent, (first, second))]
        result = subprocess.run(command, capture_output=True, text=True, timeout=ranks.SECONDS)
        self.errors = result.stderr
        return tuple(map(int, result.stdout.split()))

    def test_a_status_ends_a_job_with_a_send_pending(self):
        self.assertEqual(self.run_job(PENDING_SEND + "sys.exit(3)", STUCK_PEER), (3, 1))
        self.assertRegex(self.errors, r"rank 0 aborted .*exits with (status 3|SystemExit\(3\))")

    def test_a_success_finishes_a_send_for_a_late_receiver(self):
        late = "time.sleep(2.5); dist.recv(data := torch.zeros(1 << 20), 0); assert data.all()"
        self.assertEqual(self.run_job(PENDING_SEND, late), (0, 0), self.errors)

    def test_a_failure_that_was_never_raised_spoils_the_status(self):
        unwaited = "dist.all_reduce(torch.ones(1), async_op=True); dist.send(torch.ones(1), 1)"
        dying = "dist.recv(torch.ones(1), 0); os.kill(os.getpid(), signal.SIGKILL)"
        self.assertEqual(self.run_job(unwaited, dying), (1, -9))
        self.assertRegex(self.errors, r"never raised: .*rank 1 .* died.*all_reduce #2")


@ranks.on_cpu_only
class ByReturning(Leaving, unittest.TestCase):
    launcher = "multiprocessing"


@ranks.on_cpu_only
class ByExiting(Leaving, unittest.TestCase):
    launcher = "fork"

    def test_a_status_ends_the_job_though_an_exit_function_destroys_the_group(self):
        failing = f"import atexit; atexit.register(dist.destroy_process_group); {PENDING_SEND}"
        self.assertEqual(
            self.run_job(failing + "sys.exit(3)", "dist.recv(torch.ones(1), 0, tag=5)"), (3, 1)
        )

    def test_an_exception_frees_a_thread_that_would_keep_the_process(self):
        failing = """
            threading.Thread(target=dist.recv, args=(torch.ones(1), 1)).start()
            raise KeyError("a bad batch")"""
        self.assertEqual(self.run_job(failing, STUCK_PEER), (1, 1))
        self.assertRegex(self.errors, "rank 0 aborted .*exits with KeyError.*a bad batch")


@ranks.on_cpu_only
class Destroying(Case):
    def start(self):
        self.init()
        dist.barrier()

    def test_in_a_finally_block_it_gives_up_a_send_and_keeps_the_exception(self):
        if self.rank == 1:
            with self.assertRaisesRegex(dist.DistBackendError, "destroyed after KeyError.*batch"):
                dist.barrier()
            return
        with self.assertRaises(KeyError):
            try:
                dist.isend(torch.ones(1 << 20), 1)
                raise KeyError("a bad batch")
            finally:
                dist.destroy_process_group()

    def test_it_gives_up_a_send_whose_receiver_needs_another_collective_first(self):
        if self.rank == 0:
            dist.isend(torch.ones(1 << 20), 1)
            dist.destroy_process_group()
            return
        with self.assertRaisesRegex(dist.DistBackendError, "destroyed before a collective"):
            dist.barrier()

    def test_a_receive_that_is_left_posted_is_no_failure_when_its_sender_leaves(self):
        if self.rank == 0:
            work = dist.irecv(blank(1), 1)
        self.sync()
        if self.rank == 0:
            future = work.get_future()
            while not future.done():
                pass
        dist.destroy_process_group()

    def test_ctrl_c_ends_the_wait_for_a_future(self):
        for post in (
            lambda: dist.all_reduce(blank(1), async_op=True),
            lambda: dist.irecv(blank(1), 1),
            lambda: dist.batch_isend_irecv([dist.P2POp(dist.irecv, blank(1), 1)])[0],
        ):
            if self.rank == 0:
                future = post().get_future().then(lambda _: 0)
                with self.assertRaises(KeyboardInterrupt):
                    self.interrupt_soon()
                    future.wait()
        self.sync()

    def test_ctrl_c_ends_a_shrink(self):
        if self.rank == 0:
            with self.assertRaises(KeyboardInterrupt):
                self.interrupt_soon()
                muster.torch.shrink()
            dist.destroy_process_group()
        self.sync()
