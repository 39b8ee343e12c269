"""What PyTorch's flight recorder and profiler show of muster."""

from torch_ranks import RELEASE, Case, blank, dist, torch  # isort: skip

import json
import os
import pickle
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import muster.torch
import ranks
from torch._C import _distributed_c10d as stock

TRAINING = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, ones = dist.get_rank(), torch.ones
dist.all_gather([ones(3), ones(3)], ones(3))
dist.reduce_scatter_tensor(ones(3), ones(6), group=dist.new_group(group_desc="mesh_tp"))
dist.send(ones(2), 1) if rank == 0 else dist.recv(ones(2), 0)
dist.gather(ones(2), [ones(2), ones(2)] if rank == 0 else None)
dist.all_to_all_single(ones(2), ones(2))
dist.barrier()
dist.all_reduce(ones(4 + rank))
"""


def entries(dump=None, **keywords):
    return pickle.loads((dump or stock._dump_fr_trace)(**keywords))["entries"]


class Tools(Case):
    shares_job = True

    def start(self):
        self.init()
        self.check_sum()

    def test_the_recorder_has_operations_and_their_states(self):
        group = dist.new_group(group_desc="mesh_dp")
        self.check_sum(group)  # so that NCCL has connected
        dist.all_gather_into_tensor(blank(2, 3), blank(1, 3), group=group)
        muster.torch.flush(group)
        if self.rank == 0:
            dist.all_reduce(blank(5, dtype=torch.int64), group=group, async_op=True)
            for dump in stock._dump_fr_trace, stock._dump_nccl_trace:
                done, pending = entries(dump)[-2:]
                self.assertEqual(done["process_group"], (group.group_name, "mesh_dp"))
                self.assertEqual(done["profiling_name"], "nccl:_all_gather_base")
                self.assertEqual((done["input_sizes"], done["output_sizes"]), ([[1, 3]], [[2, 3]]))
                self.assertEqual((done["state"], pending["state"]), ("completed", "started"))
                self.assertEqual(pending["input_dtypes"], ["Long"])
                self.assertEqual(pending["collective_seq_id"], 3)
            self.assertEqual(entries(onlyActive=True), [pending])
        self.sync()
        if self.rank == 1:
            dist.all_reduce(blank(5, dtype=torch.int64), group=group)
        dist.destroy_process_group(group)
        dump = json.loads(stock._dump_fr_trace_json())
        self.assertEqual(dump["entries"][-1]["state"], "completed")
        self.assertEqual(dump["pg_config"][group.group_name]["ranks"], "[0, 1]")

    def test_a_profile_has_the_metadata_of_calls(self):
        group = dist.new_group(group_desc="mesh_ep")
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            splits = [self.rank + 1] * 2
            dist.all_to_all_single(blank(3), blank(sum(splits)), [1, 2], splits, group)
        with tempfile.NamedTemporaryFile() as file:
            profile.export_chrome_trace(file.name)
            events = json.loads(Path(file.name).read_text())["traceEvents"]
        (facts,) = (event["args"] for event in events if event["name"] == "record_param_comms")
        expected = {
            "Collective name": "all_to_allv",
            "Process Group Description": "mesh_ep",
            "Group size": 2,
            "In msg nelems": sum(splits),
            "Out split size": "[1, 2]",
            "dtype": "Float",
        }
        self.assertEqual({key: facts.get(key) for key in expected}, expected)
        dist.destroy_process_group(group)


@ranks.on_cpu_only
class Recorder(Case):
    def test_it_keeps_the_latest_2000(self):
        self.init()
        for length in range(2010):
            dist.broadcast(blank(length % 7), 0)
        numbers = [entry["collective_seq_id"] for entry in entries()]
        self.assertEqual(numbers, list(range(numbers[0], numbers[0] + 2000)))
        self.assertEqual(entries()[-1]["input_sizes"], [[2009 % 7]])
        self.finish()


@ranks.on_cpu_only
class ToolsOverNccl(Tools):
    transport = "nccl"


@ranks.on_cpu_only
class ToolsOverIpc(Tools):
    transport = "ipc"


@ranks.on_cpu_only
@unittest.skipIf(RELEASE < (2, 10), "PyTorch has no analyser in its wheel")
class Analyser(unittest.TestCase):
    def test_it_finds_the_call_that_differs_in_the_dumps_of_a_failed_job(self):
        with tempfile.TemporaryDirectory() as folder:
            variables = {"TORCH_FR_DUMP_TEMP_FILE": f"{folder}/rank_", "TORCH_FR_BUFFER_SIZE": "50"}
            launcher = [sys.executable, "-m", "muster", "run", "-n", "2", "--torch", "--keep-going"]
            job = subprocess.run(
                [*launcher, sys.executable, "-c", TRAINING],
                env=os.environ | variables,
                capture_output=True,
                text=True,
            )
            self.assertIn("rank 1 passed 5 x f32", job.stderr)
            command = [sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace", folder]
            report = subprocess.run(command, capture_output=True, text=True).stderr
        self.assertEqual(report.count("Culprit rank"), 1, report)
        self.assertRegex(report, "(?s)nccl:all_reduce.*SIZE_OR_SYNTAX_MISMATCH.*<string>:11")
