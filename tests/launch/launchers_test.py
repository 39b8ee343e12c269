"""An unchanged C program under the real launchers, and PyTorch under `muster run`."""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from interop import BUILD, free_port, keep_to_loopback, main, needs_torch

RANK = str(BUILD / "bin/launch_rank")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--monitor-interval=0.05"]
STOCK_PYTORCH = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, total = dist.get_rank(), torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(f"rank {rank} of {dist.get_world_size()}: sum {total.item()}\\n", end="")
dist.destroy_process_group()
"""


class Launchers(unittest.TestCase):
    def check_jobs(self, size, *commands, jobs=1):
        """Runs the commands at the same time. Each rank of each job must print the right sum."""
        running = [
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
            for command in commands
        ]
        for process in running:
            self.addCleanup(process.terminate)
        outputs = [process.communicate(timeout=200) for process in running]
        self.assertEqual([process.returncode for process in running], [0] * len(running), outputs)
        expected = [f"rank {rank} of {size}: sum {size * (size + 1) // 2}" for rank in range(size)]
        lines = [line for stdout, _ in outputs for line in stdout.splitlines()]
        self.assertEqual(sorted(lines), sorted(expected * jobs), outputs)

    def find(self, name):
        return shutil.which(name) or self.skipTest(f"{name} is not installed")

    def open_mpi(self):
        options = "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo"
        return [self.find("mpirun.openmpi"), *options.split()]

    @needs_torch
    def test_torchrun_with_a_restart(self):
        options = f"--nproc-per-node=3 --max-restarts=1 --master-port={free_port()}"
        self.check_jobs(3, [*TORCHRUN, *options.split(), RANK, "crash"])

    @needs_torch
    def test_torchrun_on_two_nodes_whose_restart_counts_differ(self):
        """Only node 0 sees a failure; node 1 restarts because the membership changed."""
        with tempfile.TemporaryDirectory() as folder:
            script = (
                f'if mkdir {folder}/$RANK 2>/dev/null; then exec "$0" crash; fi; '
                f'touch {folder}/count$TORCHELASTIC_RESTART_COUNT; exec "$0"'
            )
            options = (
                "--nnodes=2 --nproc-per-node=1 --max-restarts=1 --rdzv-backend=c10d "
                f"--rdzv-endpoint=127.0.0.1:{free_port()} --local-addr=127.0.0.1"
            )
            command = [*TORCHRUN, *options.split(), "sh", "-c", script, RANK]
            self.check_jobs(2, command, command)
            self.assertLessEqual({"count0", "count1"}, set(os.listdir(folder)))

    @needs_torch
    def test_stock_pytorch_under_muster_run(self):
        muster = str(BUILD / "bin/muster")
        self.check_jobs(2, [muster, "run", "-n", "2", sys.executable, "-c", STOCK_PYTORCH])

    def test_two_open_mpi_jobs_at_once(self):
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            commands = [
                [*self.open_mpi(), "--mca", "orte_tmpdir_base", folder, "-n", "3", RANK]
                for folder in (first, second)
            ]
            self.check_jobs(3, *commands, jobs=2)

    def test_open_mpi_on_two_nodes(self):
        with tempfile.TemporaryDirectory() as folder:
            agent = Path(folder, "agent")
            agent.write_text(f'#!/bin/sh\nshift\nTMPDIR={folder} exec sh -c "$*"\n')
            agent.chmod(0o755)
            options = f"--mca plm_rsh_agent {agent} --host localhost:2,127.0.0.2:1 -n 3"
            script = '[ "$OMPI_COMM_WORLD_LOCAL_SIZE" -lt 3 ] && exec "$0"'
            self.check_jobs(3, [*self.open_mpi(), *options.split(), "sh", "-c", script, RANK])

    def test_two_mpich_jobs_at_once(self):
        command = [self.find("mpirun.mpich"), "-localhost", "127.0.0.1", "-n", "3", RANK]
        self.check_jobs(3, command, command, jobs=2)

    def test_mpich_on_two_nodes(self):
        options = "-localhost 127.0.0.1 -launcher fork -hosts 127.0.0.1:2,127.0.0.2:1 -n 3"
        script = '[ "$MPI_LOCALNRANKS" -lt 3 ] && "$0"'
        self.check_jobs(3, [self.find("mpirun.mpich"), *options.split(), "sh", "-c", script, RANK])


if __name__ == "__main__":
    keep_to_loopback()
    main()
