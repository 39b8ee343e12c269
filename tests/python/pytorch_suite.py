"""Runs the distributed test suite that ships inside PyTorch, on a stock backend and on muster.

It is loaded as for Gloo, so that it admits the very tests that it admits for Gloo. Whatever passes
there must pass on muster, under its own name and in Gloo's place, unless it is listed below.

With TEST_REAL_GPU=1 two ranks share one GPU. It then runs on NCCL, and on muster in NCCL's place
with each transport.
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

import one_gpu
import ranks
from lasting_ranks import LastingRanks, redirect_to

STOCK = "nccl" if ranks.ON_GPU else "gloo"
SIZE = 2 if ranks.ON_GPU else 3
OURS = ["replaced", "replaced, over IPC"] if ranks.ON_GPU else ["muster", "replaced"]
os.environ.update(BACKEND=STOCK, WORLD_SIZE=str(SIZE))
if not ranks.ON_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if not importlib.util.find_spec("expecttest"):  # which the suite imports, and does not use
    sys.modules["expecttest"] = types.ModuleType("expecttest")
    sys.modules["expecttest"].TestCase = unittest.TestCase

import torch_ranks  # noqa: E402, F401, I001
import torch._dynamo  # noqa: E402, F401  # once, and not in every rank

if ranks.ON_GPU:
    one_gpu.load_suite(SIZE)

from torch.testing._internal.common_distributed import TEST_SKIPS, DistTestCases  # noqa: E402
from torch.testing._internal.common_utils import set_rng_seed  # noqa: E402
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
TIED_TO_STOCK = {"muster": _WORDS | _LOGGING, "replaced": _WORDS}
if ranks.ON_GPU:
    _HANGS = ["test_monitored_barrier_allreduce_hang" + end for end in ("", "_wait_all_ranks")]
    _ON_GPU = dict.fromkeys(_HANGS, "it gets its timeout, but wants it in ProcessGroupNCCL's words")
    _LEFT = {
        "test_ddp_model_diff_shape_across_ranks": "muster reports the broadcast that it leaves"
    }
    TIED_TO_STOCK = dict(zip(OURS, [_ON_GPU | _LEFT, _ON_GPU], strict=True))
SAMPLE_STRIDE = 3


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # Without this every test passes, unrun.
        self._start_processes(ranks.FORK.Process)

    @classmethod
    def _run(cls, *arguments, **keywords):
        if os.environ["MUSTER_TORCH_REPLACE"]:
            torch_ranks.muster.torch.replace()
        super()._run(*arguments, **keywords)

    def run_test(self, name, pipe):
        assert torch_ranks.dist.get_backend() == os.environ["BACKEND"]
        super().run_test(name, pipe)


class SuiteOnGpu(Suite):
    job, backend, output = LastingRanks(SIZE), None, None

    @classmethod
    def make(cls, name, backend, output):
        if backend != cls.backend:
            cls.job.end()
        cls.backend, cls.output = backend, output
        os.environ["MUSTER_GPU_TRANSPORT"] = "auto" if "IPC" in backend else "nccl"
        return cls(name)

    def _start_processes(self, kind):
        """The job has its own."""

    def _join_processes(self, test):
        ends = self.job.run(run_as_rank, (self._testMethodName, self.file_name), self.output)
        if ends is None and test not in self.skip_return_code_checks:
            self.fail("see the ranks' output")
        if "skipped" in (ends or ()):
            self.skipTest("a rank skipped it")

    def run_test(self, name, pipe):
        assert torch_ranks.dist.get_backend() == STOCK
        set_rng_seed()
        getattr(self, name)()


def run_as_rank(rank, name, file_name):
    suite.Barrier.barrier_id = 0
    torch_ranks.dist.set_debug_level_from_env()  # an earlier test may have left its own
    try:
        SuiteOnGpu._run(rank, name, file_name, None)
    except SystemExit as end:
        if not end.code:
            return "passed"
        assert end.code in [skip.exit_code for skip in TEST_SKIPS.values()]
    except unittest.SkipTest:
        pass
    if torch_ranks.dist.is_initialized():
        torch_ranks.dist.destroy_process_group()
    return "skipped"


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
    is_replaced = backend.startswith("replaced")
    named = STOCK if is_replaced else backend
    suite.BACKEND = LikeGloo(named) if named == "muster" else named
    os.environ["BACKEND"] = named
    os.environ["MUSTER_TORCH_REPLACE"] = "nccl,gloo" if is_replaced else ""
    result = unittest.TestResult()
    with tempfile.NamedTemporaryFile("a+", errors="replace") as output:
        redirect_to(output)
        test = SuiteOnGpu.make(name, backend, output.name) if ranks.ON_GPU else Suite(name)
        unittest.TestSuite([test]).run(result)
        output.seek(0)
        text = output.read() + "".join(trace for _, trace in result.errors + result.failures)
    return "skipped" if result.skipped else "passed" if result.wasSuccessful() else "FAILED", text


def judge(name, backend, verdicts):
    """What is wrong with a test's verdict on one of muster's backends, if anything is."""
    if name in TIED_TO_STOCK[backend]:
        return f"it passes, so it is not tied to {STOCK}" if verdicts[backend] == "passed" else None
    if verdicts[backend] == "FAILED" and verdicts.get(STOCK) != "FAILED":
        return "it fails"
    if verdicts.get(STOCK) == "passed" and verdicts[backend] != "passed":
        return f"it runs on {STOCK} alone"
    return None


def review(name, futures, tally):
    """Returns the number of problems."""
    verdicts, problems = {backend: future.result()[0] for backend, future in futures.items()}, 0
    for backend, verdict in verdicts.items():
        tie = TIED_TO_STOCK.get(backend, {}).get(name)
        tally[backend][f"tied to {STOCK}" if tie else verdict] += 1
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
    if not arguments.sample:
        return {name: [STOCK, *OURS] for name in names}
    names = [name for name in names if name not in TIED_TO_STOCK[OURS[0]]][::SAMPLE_STRIDE]
    return {name: [backend] for name, backend in zip(names, itertools.cycle(OURS))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="tests; by default all")
    parser.add_argument(
        "--sample", action="store_true", help="every third, on muster under one name or the other"
    )
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    admit_muster()
    planned, tally = plan(arguments), defaultdict(Counter)
    with ProcessPoolExecutor(arguments.jobs, ranks.FORK) as pool:
        runs = {name: {} for name in planned}
        for backend in (STOCK, *OURS):  # in turn, so that the ranks on a GPU last
            for name in (name for name in planned if backend in planned[name]):
                runs[name][backend] = pool.submit(run, name, backend)
        problems = sum(review(name, futures, tally) for name, futures in runs.items())
    for backend, counts in tally.items():
        print(f"{backend}:", ", ".join(f"{n} {verdict}" for verdict, n in sorted(counts.items())))
    return problems > 0 or not all(counts["passed"] for counts in tally.values())


if __name__ == "__main__":
    sys.exit(main())
