"""Runs the distributed test suite that ships inside PyTorch, on a stock backend and on muster.

It is loaded as for Gloo, so that it admits the very tests that it admits for Gloo. Whatever passes
there must pass on muster, under its own name and in Gloo's place, unless it is listed below.

With TEST_REAL_GPU=1 it runs on NCCL and on muster in NCCL's place. That takes three GPUs.
"""

import argparse
import importlib.util
import itertools
import os
import sys
import tempfile
import types
import unittest
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor

import ranks

STOCK = "nccl" if ranks.ON_GPU else "gloo"
os.environ.update(BACKEND=STOCK, WORLD_SIZE="3")
if not ranks.ON_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if not importlib.util.find_spec("expecttest"):  # which the suite imports, and does not use
    sys.modules["expecttest"] = types.ModuleType("expecttest")
    sys.modules["expecttest"].TestCase = unittest.TestCase

import torch_ranks  # noqa: E402, F401, I001
import torch._dynamo  # noqa: E402, F401  # once, and not in every rank
from torch.testing._internal.common_distributed import DistTestCases  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

_WORDS = dict.fromkeys(
    [
        "test_barrier_timeout_full_group",
        "test_monitored_barrier_gloo",
        "test_monitored_barrier_gloo_rank_0_timeout",
        "test_monitored_barrier_gloo_subgroup",
    ],
    "it gets its timeout, but wants it in Gloo's words",
)
_LOGGING = {"test_ddp_logging_data_cpu": 'DDP logs every backend from outside PyTorch as "custom"'}
# By the backend, the tests that cannot pass on it.
TIED_TO_GLOO = {"muster": _WORDS | _LOGGING, "replaced": _WORDS}
SAMPLE_STRIDE = 3


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # Without this every test passes, unrun.
        self._spawn_processes() if ranks.ON_GPU else self._start_processes(ranks.FORK.Process)

    @classmethod
    def _run(cls, *arguments, **keywords):
        if os.environ["MUSTER_TORCH_REPLACE"]:
            torch_ranks.muster.torch.replace()
        super()._run(*arguments, **keywords)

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
    named = STOCK if backend == "replaced" else backend
    suite.BACKEND = LikeGloo(named) if named == "muster" else named
    os.environ["BACKEND"] = named
    os.environ["MUSTER_TORCH_REPLACE"] = "nccl,gloo" if backend == "replaced" else ""
    result = unittest.TestResult()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
        unittest.TestSuite([Suite(name)]).run(result)
        output.seek(0)
        text = output.read() + "".join(trace for _, trace in result.errors + result.failures)
    return "skipped" if result.skipped else "passed" if result.wasSuccessful() else "FAILED", text


def judge(name, backend, verdicts):
    """What is wrong with a test's verdict on one of muster's backends, if anything is."""
    if name in TIED_TO_GLOO[backend]:
        return "it passes, so it is not tied to Gloo" if verdicts[backend] == "passed" else None
    if verdicts[backend] == "FAILED" and verdicts.get(STOCK) != "FAILED":
        return "it fails"
    if verdicts.get(STOCK) == "passed" and verdicts[backend] != "passed":
        return f"it runs on {STOCK} alone"
    return None


def review(name, futures, tally):
    """Returns the number of problems."""
    verdicts, problems = {backend: future.result()[0] for backend, future in futures.items()}, 0
    for backend, verdict in verdicts.items():
        tie = TIED_TO_GLOO.get(backend, {}).get(name)
        tally[backend]["tied to Gloo" if tie else verdict] += 1
        if backend != STOCK and (problem := judge(name, backend, verdicts)):
            problems += 1
            print(f"{name}, {backend}: {problem}\n{futures[backend].result()[1][-3000:]}")
        elif tie or verdict == "FAILED":
            print(f"{name}, {backend}: {tie or 'it fails'}")
    sys.stdout.flush()
    return problems


def plan(arguments):
    """For each test, the backends to run it on."""
    names = arguments.names or unittest.defaultTestLoader.getTestCaseNames(Suite)
    ours = ["replaced"] if ranks.ON_GPU else ["muster", "replaced"]
    if not arguments.sample:
        return {name: [STOCK, *ours] for name in names}
    names = [name for name in names if name not in TIED_TO_GLOO["muster"]][::SAMPLE_STRIDE]
    return {name: [backend] for name, backend in zip(names, itertools.cycle(ours))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="tests; by default all")
    parser.add_argument(
        "--sample", action="store_true", help="every third, on muster under one name or the other"
    )
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    admit_muster()
    tally = defaultdict(Counter)
    with ProcessPoolExecutor(arguments.jobs, ranks.FORK) as pool:
        runs = {
            name: {backend: pool.submit(run, name, backend) for backend in backends}
            for name, backends in plan(arguments).items()
        }
        problems = sum(review(name, futures, tally) for name, futures in runs.items())
    for backend, counts in tally.items():
        print(f"{backend}:", ", ".join(f"{n} {verdict}" for verdict, n in sorted(counts.items())))
    return problems > 0 or not all(counts["passed"] for counts in tally.values())


if __name__ == "__main__":
    sys.exit(main())
