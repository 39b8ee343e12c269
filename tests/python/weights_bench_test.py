"""The benchmark of weight sync, on a small model."""

import contextlib
import importlib
import io
import json
import math
import os
import sys
from unittest import mock

from weights_ranks import Case, torch  # isort: skip

import ranks

WIDTH, LAYERS = 304, 1  # its embedding is over 1 MiB, and so goes directly


@ranks.on_cpu_only
class OnHost(Case):
    methods = ["muster", "group", "buckets", "copy"]

    def setUp(self):
        self.store_port = self.reserve_port()

    def start(self):
        os.environ.update(RANK=str(self.rank), WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(self.store_port))
        sys.path.append(str(ranks.ROOT / "bench"))
        self.peer, self.suite = map(importlib.import_module, ["weights_peer", "suites.weights"])
        self.init("gloo", eager=False)

    def test_each_method_is_checked_and_gets_a_row(self):
        shapes = self.peer.llama_shapes(4096, 32).values()
        self.assertEqual((len(shapes), sum(map(math.prod, shapes))), (291, 6_738_415_616))
        model = {
            name: torch.empty(shape, dtype=torch.bfloat16, device=self.device)
            for name, shape in self.peer.llama_shapes(WIDTH, LAYERS).items()
        }
        with contextlib.redirect_stdout(io.StringIO()) as output:
            for method in self.methods:
                self.peer.measure(method, model, self.device, 2)
        if self.rank == 0:
            self.check_table(list(map(json.loads, output.getvalue().splitlines())))
        self.check_that_an_idle_method_is_caught(model)

    def check_table(self, records):
        rows = {record["operation"]: [record] for record in records}
        self.assertEqual(list(rows), self.methods)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            self.suite.print_rows(rows, self.suite.GPU_TITLES)
            self.suite.print_targets(rows, 1.3)
        self.assertRegex(output.getvalue(), r"(?s)muster( +[\d.,]+){4}.*plain copy's: \d")
        self.assertEqual("not measured" in output.getvalue(), "buckets" not in rows)

    def check_that_an_idle_method_is_caught(self, model):
        idle = {"idle": lambda *_: contextlib.nullcontext(lambda: None)}
        with mock.patch.dict(self.peer.METHODS, idle):
            if self.rank == 0:
                self.peer.time_once(lambda: None, self.device)
                return
            with self.assertRaisesRegex(SystemExit, "idle: wrong data in sync 0"):
                self.peer.measure("idle", model, self.device, 1)


class OverIpc(OnHost):
    """The stand-in device has neither ProcessGroupNCCL nor PyTorch's CUDA IPC."""

    transport = "ipc"
    methods = ["muster", "copy"]
