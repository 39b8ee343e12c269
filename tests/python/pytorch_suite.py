"""Runs the distributed test suite that ships inside PyTorch, on Gloo and on muster.

It is loaded as for Gloo, so that it admits the very tests that it admits for Gloo. Whatever passes
there must pass on muster, unless it is listed below. Each test's three ranks are forked processes.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
import types
import unittest
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import ranks

os.environ.update(BACKEND="gloo", WORLD_SIZE="3", CUDA_VISIBLE_DEVICES="")
if not importlib.util.find_spec("expecttest"):  # which the suite imports, and does not use
    sys.modules["expecttest"] = types.ModuleType("expecttest")
    sys.modules["expecttest"].TestCase = unittest.TestCase

import torch_ranks  # noqa: E402, F401, I001
import torch._dynamo  # noqa: E402, F401  # once, and not in every rank
from torch.testing._internal.common_distributed import DistTestCases  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

MONITORED = "PyTorch offers monitored_barrier on Gloo alone"
TIED_TO_GLOO = {
    "test_barrier_timeout_full_group": 'it wants the words "Timed out"; muster says "timed out"',
    "test_ddp_logging_data_cpu": 'DDP logs every backend from outside PyTorch as "custom"',
    "test_monitored_barrier_gloo": MONITORED,
    "test_monitored_barrier_gloo_rank_0_timeout": MONITORED,
    "test_monitored_barrier_gloo_subgroup": MONITORED,
}
SAMPLE_STRIDE = 3


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(ranks.FORK.Process)  # without this every test passes, unrun

    def run_test(self, name, pipe):
        assert torch_ranks.dist.get_backend() == os.environ["BACKEND"]
        super().run_test(name, pipe)


class LikeGloo(str):
    """A backend's name for which tests take Gloo's branch. Some have none for other backends."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))

    def __ne__(self, other):
        return not self == other


def admit_muster():
    for backends in DistTestCases.backend_feature.values():
        backends.add("muster")
    suite.PROFILING_SUPPORTED_BACKENDS.append("muster")
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("muster")


def run(name, backend):
    """The verdict, and what the test printed."""
    suite.BACKEND, os.environ["BACKEND"] = LikeGloo(backend), backend
    result = unittest.TestResult()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
        unittest.TestSuite([Suite(name)]).run(result)
        output.seek(0)
        text = output.read() + "".join(trace for _, trace in result.errors + result.failures)
    return "skipped" if result.skipped else "passed" if result.wasSuccessful() else "FAILED", text


def judge(name, verdicts):
    """What is wrong with a test's verdicts, if anything is."""
    if name in TIED_TO_GLOO:
        return "it passes, so it is not tied to Gloo" if verdicts["muster"] == "passed" else None
    if verdicts["muster"] == "FAILED" and verdicts.get("gloo") != "FAILED":
        return "it fails on muster"
    if verdicts.get("gloo") == "passed" and verdicts["muster"] != "passed":
        return "it runs on Gloo alone"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="tests; by default all")
    parser.add_argument("--sample", action="store_true", help="every third, on muster alone")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    names = arguments.names or unittest.defaultTestLoader.getTestCaseNames(Suite)
    backends = ["muster"] if arguments.sample else ["gloo", "muster"]
    if arguments.sample:
        names = [name for name in names if name not in TIED_TO_GLOO][::SAMPLE_STRIDE]
    admit_muster()
    tally, problems = {backend: Counter() for backend in backends}, 0
    with ProcessPoolExecutor(arguments.jobs, ranks.FORK) as pool:
        runs = {name: {b: pool.submit(run, name, b) for b in backends} for name in names}
        for name, futures in runs.items():
            verdicts = {backend: future.result()[0] for backend, future in futures.items()}
            for backend, verdict in verdicts.items():
                is_tied = backend == "muster" and name in TIED_TO_GLOO
                tally[backend]["tied to Gloo" if is_tied else verdict] += 1
            if problem := judge(name, verdicts):
                problems += 1
                print(f"{name}: {problem}\n{futures['muster'].result()[1][-3000:]}", flush=True)
            elif name in TIED_TO_GLOO:
                print(f"{name} is tied to Gloo: {TIED_TO_GLOO[name]}", flush=True)
            elif "FAILED" in verdicts.values():
                print(f"{name}: {verdicts}", flush=True)
    for backend, counts in tally.items():
        print(f"{backend}:", ", ".join(f"{n} {verdict}" for verdict, n in sorted(counts.items())))
    return problems > 0 or tally["muster"]["passed"] == 0


if __name__ == "__main__":
    sys.exit(main())
