"""Every value that a random program reads is right, or the program has had an exception first.

TEST_SEED is the first seed, and TEST_RUNS how many programs run in each place. With
TEST_REPLACE=1 they all ask for "gloo" and "nccl", which muster replaces.
"""

import torch_ranks  # isort: skip

import os
import sys
import unittest
from unittest import mock

import devices
import ranks
import stand_ins
from programs import search, steps
from programs.collectives import KINDS
from programs.generate import generate
from programs.layouts import LAYOUTS

FIRST = int(os.environ.get("TEST_SEED", 0))
RUNS = int(os.environ.get("TEST_RUNS", 20 if ranks.ON_GPU else 120))


class Programs(unittest.TestCase):
    def check(self, transport, first, runs=RUNS):
        devices.prepare(transport)
        total = search.Outcome()
        jobs = 1 if ranks.ON_GPU else 3
        for outcome in search.run_seeds([transport], range(first, first + runs), jobs):
            total.add(outcome)
            if total.failures:
                self.fail(f"\n{total.failures[0]}")
        print(f"({total})", end=" ", file=sys.stderr, flush=True)
        self.assertEqual(total.counts["programs"], runs)

    @ranks.on_cpu_only
    def test_on_the_cpu(self):
        self.check(None, FIRST)

    @ranks.on_cpu_only
    @stand_ins.are_needed
    def test_over_nccl(self):
        self.check("nccl", FIRST + RUNS)

    @ranks.on_cpu_only
    @stand_ins.are_needed
    def test_over_ipc(self):
        self.check("ipc", FIRST + 2 * RUNS)

    @ranks.on_cpu_only
    @stand_ins.are_needed
    def test_in_place_of_gloo_and_nccl(self):
        with mock.patch.dict(os.environ, TEST_REPLACE="1"):
            for transport in None, "nccl":
                self.check(transport, FIRST + 3 * RUNS, RUNS // 5)

    @ranks.on_gpu_only
    def test_on_the_gpu(self):
        self.check(torch_ranks.chosen_transport(), FIRST)


@ranks.on_cpu_only
class TheTestItself(unittest.TestCase):
    def test_a_seed_gives_one_program(self):
        self.assertEqual(generate(7, "nccl"), generate(7, "nccl"))
        self.assertNotEqual(generate(7, "nccl").steps, generate(8, "nccl").steps)

    def test_programs_use_every_collective_layout_and_fault(self):
        programs = [generate(seed, "nccl") for seed in range(1000)]
        used = [step for program in programs for step in steps.walk(program.steps)]
        collectives = [step for step in used if isinstance(step, steps.Collective)]
        self.assertEqual({step.kind for step in collectives}, set(KINDS))
        self.assertEqual({name for step in collectives for name in step.layouts}, set(LAYOUTS))
        faults = {program.fault.kind for program in programs if program.fault}
        self.assertEqual(faults, {"kill", "absence", "abort", "count", "dtype", "op"})

    def test_a_wrong_value_is_found_and_its_program_made_smaller(self):
        gather, total = (
            steps.Collective(id=id, kind=kind, shape=(6, 2, 1, 1))
            for id, kind in enumerate(("all_gather", "all_reduce"), 1)
        )
        job = steps.Job(transport=None, size=2, eager=False)
        program = steps.Program(0, job, (gather, total, steps.Read(), steps.Settle()))
        self.assertEqual(search.run([program]).failures, [])
        with mock.patch("torch.distributed.all_reduce"):
            (failure,) = search.run([program]).failures
            self.assertIn("12 of 12 values are wrong", str(failure))
            self.assertEqual(search.minimize(failure, 1).program.steps, (total, steps.Settle()))
