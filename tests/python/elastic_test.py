"""Jobs that lose ranks and take them back."""

import functools
import os
import signal
import subprocess
import sys
import threading
import time
import unittest
from datetime import timedelta

from elastic_jobs import Launcher, Training, die, dist, states_of, torch, undisturbed_states  # isort: skip

import elastic_soak
import muster.torch
import ranks
import stand_ins
import torch_ranks
from muster.torch import elastic

STEPS = 6
undisturbed = functools.cache(functools.partial(undisturbed_states, steps=STEPS))


def init(backend="muster"):
    dist.init_process_group(backend, timeout=timedelta(seconds=ranks.SECONDS * 0.75))


def sum_of(value):
    total = torch.tensor([value])
    dist.all_reduce(total)
    return total.item()


class Shrinking(torch_ranks.Case):
    size = 4

    def lose_a_rank_of_a_mesh(self):
        pairs = ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
        rows, columns = (dist.new_subgroups_by_enumeration(each)[0] for each in pairs)
        self.check_sum(rows), self.check_sum(columns)
        self.sync()
        if self.rank == 3:
            self.die()
        with self.assertRaisesRegex(dist.DistBackendError, "rank 3 .*died"):
            self.check_sum(rows)
            self.check_sum(columns)  # rank 0 waits here for rank 2, which is already shrinking
        self.assertEqual(muster.torch.shrink(min_size=3), [0, 1, 2])
        self.check_sum()

    def test_ranks_leave_healthy_subgroups(self):
        self.init()
        self.lose_a_rank_of_a_mesh()

    @ranks.on_cpu_only
    def test_also_in_gloos_place(self):
        muster.torch.replace("gloo")
        self.init("gloo")
        self.lose_a_rank_of_a_mesh()

    def test_a_rank_with_an_error_of_its_own_is_followed(self):
        self.init()
        self.check_sum()
        self.sync()
        if self.rank != 0:
            with self.assertRaisesRegex(dist.DistBackendError, "rank 0 .*it shrinks the job"):
                self.check_sum()
        self.assertEqual(muster.torch.shrink(), [0, 1, 2, 3])
        self.check_sum()


@ranks.on_cpu_only
class ShrinkingOverNccl(torch_ranks.Case):
    size, transport = 4, "nccl"
    lose_a_rank_of_a_mesh = Shrinking.lose_a_rank_of_a_mesh
    test_ranks_leave_healthy_subgroups = Shrinking.test_ranks_leave_healthy_subgroups


@ranks.on_cpu_only
class Joining(unittest.TestCase):
    def test_a_replacement_gets_the_dead_ranks_number(self):
        def program(launcher):
            init()
            if launcher.life == 0:
                self.assertEqual(muster.torch.joiners(), 0)
                dist.barrier()
                launcher.tell("open")
                with self.assertRaisesRegex(dist.DistBackendError, "rank 0 .*died"):
                    time.sleep(ranks.SECONDS if launcher.rank == 0 else 0)
                    dist.barrier()
                self.assertEqual(muster.torch.shrink(), [1, 2])
                launcher.tell("shrunk")
                while sum_of(muster.torch.joiners()) == 0:
                    time.sleep(0.01)
                self.assertEqual(muster.torch.grow(3), [-1, 0, 1])
            self.assertEqual((dist.get_rank(), sum_of(1)), (launcher.rank, 3))

        with Launcher(program, 3) as launcher:
            launcher.replaces = False
            launcher.await_all("open")
            launcher.processes[0].kill()
            launcher.await_all("shrunk", among=[1, 2])
            launcher.replace(0)
            launcher.await_all("done")

    def test_a_job_whose_ranks_all_restart_begins_anew(self):
        def program(launcher):
            init()
            muster.torch.joiners()
            launcher.tell("open", text=str(sum_of(1)))
            time.sleep(ranks.SECONDS)

        with Launcher(program, 2) as launcher:
            launcher.await_all("open")
            for process in launcher.processes.values():
                process.kill()
                process.join()
            launcher.start(0), launcher.start(1)
            launcher.await_all("open")
        self.assertEqual([event.text for event in launcher.of_kind("open")], ["2"] * 4)

    def test_the_example(self):
        command = [ranks.BUILD / "bin" / "muster", "run", "-n", "2", "--restarts", "1"]
        command += [sys.executable, ranks.ROOT / "examples" / "elastic_ddp.py"]
        variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=ranks.SECONDS, env=variables
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertRegex(result.stderr, "recovering after 50 steps: .*rank 0 .*died")
        self.assertIn("step 100: 2 ranks, loss 0.00", result.stdout)


class TrainingCase(unittest.TestCase):
    def check(self, launcher, **setting):
        """Every state that a rank told of is an undisturbed run's."""
        states, expected = states_of(launcher), undisturbed(**setting)
        self.assertIn((STEPS, "0"), states)
        self.assertEqual(states, {key: expected[key] for key in states})

    def train(self, scripts, **setting):
        undisturbed(**setting)
        with Launcher(Training(STEPS, **scripts, **setting)) as launcher:
            launcher.await_all("done")
        self.check(launcher, **setting)
        return launcher

    def resumed_at(self, launcher):
        return sorted({event.step for event in launcher.of_kind("state")} - {0, STEPS})


@ranks.on_cpu_only
class Replicas(TrainingCase):
    def test_rank_0_and_another_are_replaced(self):
        launcher = self.train({"in_compute": {(0, 2): die}, "in_update": {(2, 3): die}})
        self.assertIn(self.resumed_at(launcher), ([2, 3], [2, 4]))

    def test_a_spare_takes_the_number_that_is_free(self):
        def program(launcher):
            if launcher.rank == 4:
                os.environ["MUSTER_SPARE"] = "1"
            Training(STEPS, in_compute={(1, 2): die})(launcher)

        with Launcher(program) as launcher:
            launcher.replaces = False
            launcher.start(4)
            launcher.await_all("done", among=[0, 2, 3, 4])
        self.check(launcher)
        self.assertEqual({e.text for e in launcher.of_kind("step") if e.rank == 4}, {"1 of 4"})

    def test_a_frozen_rank_comes_back(self):
        freeze = {(1, 2): lambda: os.kill(os.getpid(), signal.SIGSTOP)}
        with Launcher(Training(STEPS, in_compute=freeze), liveness_ms=2000) as launcher:
            launcher.await_all("log", among=[0, 2, 3])
            os.kill(launcher.processes[1].pid, signal.SIGCONT)
            launcher.await_all("done")
        self.check(launcher)

    def test_fewer_ranks_go_on_without_rank_0_and_the_launchers_store(self):
        def program(launcher):
            def lose_both():
                os.kill(launcher.store.pid, signal.SIGKILL)
                die()

            Training(STEPS, min_size=3, in_compute={(0, 2): lose_both})(launcher)

        with Launcher(program) as launcher:
            launcher.replaces = False
            launcher.await_all("done", among=[1, 2, 3])
        self.assertEqual(states_of(launcher)[2, "0"], undisturbed()[2, "0"])
        last = [event.text for event in launcher.of_kind("step") if event.step == STEPS - 1]
        self.assertEqual(sorted(last), ["0 of 3", "1 of 3", "2 of 3"])

    def test_a_smaller_job_takes_a_replacement_in_between_steps(self):
        class UntilWhole(Training):
            def update(self, step):
                super().update(step)
                time.sleep(0.02)

        with Launcher(UntilWhole(10**6, min_size=2, in_compute={(1, 1): die}), 3) as launcher:
            launcher.replaces = False
            launcher.await_all("step", among=[0, 2], step=2)
            launcher.replace(1)
            launcher.await_all("state", len(launcher.events))
            launcher.await_all("step", len(launcher.events))
        self.assertEqual(len(states_of(launcher)), 3)
        places = {event.rank: event.text for event in launcher.of_kind("step")}
        self.assertEqual(places, {rank: f"{rank} of 3" for rank in range(3)})

    def test_a_short_soak(self):
        self.assertEqual(elastic_soak.soak(6, seed=1, freezes=0)[0], {"kill": 6})


@ranks.on_cpu_only
class Shards(TrainingCase):
    def test_a_rank_that_missed_the_vote_catches_up(self):
        """Rank 1 alone is left with its shard, and a step behind the holders of the other."""

        def fail_after_next_vote():
            vote = elastic._Run._vote

            def fail(*arguments):
                elastic._Run._vote = vote
                vote(*arguments)
                while not muster.torch._regroup.has_failed():
                    time.sleep(0.01)
                raise dist.DistBackendError("the vote's result was lost")

            elastic._Run._vote = fail

        def die_when_all_have_voted():
            time.sleep(0.3)
            die()

        scripts = {"in_compute": {(1, 2): fail_after_next_vote}}
        self.train(scripts | {"in_update": {(3, 2): die_when_all_have_voted}}, is_sharded=True)

    def test_the_checkpoint_is_loaded_when_a_shard_is_gone(self):
        def program(launcher):
            def load():
                launcher.tell("load")
                return 0

            deaths = {(1, 2): die, (3, 2): die}
            Training(STEPS, is_sharded=True, load=load, in_update=deaths)(launcher)

        with Launcher(program) as launcher:
            launcher.await_all("done")
        self.check(launcher, is_sharded=True)
        self.assertEqual([event.rank for event in launcher.of_kind("load")].count(0), 2)


@unittest.skipUnless(ranks.ON_GPU or stand_ins.ARE_BUILT, "the stand-ins are not built")
class OnGpus(TrainingCase):
    def survive_on(self, transport):
        """Two ranks, whose sum is the same in any order. Rank 0 dies when both hosts are past the
        backward pass, and its GPU has yet to send the last gradients."""

        def stall_and_die(gradient):
            training.platform.stall(ranks.SECONDS)
            threading.Timer(0.5, die).start()

        def lay_trap():
            training.state["model"][0].weight.register_hook(stall_and_die)

        training = Training(STEPS, transport=transport, in_compute={(0, 2): lay_trap})
        expected = undisturbed(size=2, transport=transport)
        with Launcher(training, 2) as job:
            job.await_all("done")
        self.assertEqual(states_of(job), {(s, "0"): expected[s, "0"] for s in (0, 2, STEPS)})

    def test_no_garbage_survives_over_nccl(self):
        self.survive_on("nccl")

    def test_no_garbage_survives_on_a_shared_gpu(self):
        self.survive_on("ipc")


@ranks.on_cpu_only
class Mistakes(torch_ranks.Case):
    def train(self, state=None, compute=lambda wrapped, step: None, **more):
        elastic.run(state or {}, lambda: None, compute, lambda step: None, steps=2, **more)

    def test_bad_arguments(self):
        self.init()
        with self.assertRaisesRegex(TypeError, r"state\['step'\] needs a state_dict"):
            self.train({"step": 3})
        with self.assertRaisesRegex(ValueError, "min_size must be from 1 to 2, not 3"):
            self.train(min_size=3)
        with self.assertRaisesRegex(ValueError, "cannot grow to 1"):
            muster.torch.grow(1)

    def test_a_step_that_keeps_failing_is_given_up(self):
        self.init()
        with self.assertRaises(dist.DistBackendError):
            self.train(compute=lambda *_: dist.all_reduce(torch.ones(1 + self.rank)))

    def test_the_programs_own_exception_is_raised(self):
        def compute(wrapped, step):
            if self.rank == 0:
                raise KeyError("no such batch")

        self.init()
        if self.rank == 0:
            with self.assertRaisesRegex(KeyError, "no such batch"):
                self.train(compute=compute)
        else:
            self.train(compute=compute, min_size=1)
            self.assertEqual(dist.get_world_size(), 1)


@ranks.on_cpu_only
class Extras(torch_ranks.Case):
    size, shares_job = 3, True

    def start(self):
        self.init()

    def test_a_backend_from_a_store(self):
        store = dist.PrefixStore("own", self.store)
        backend = muster.torch.make_backend(store, self.rank, self.size)
        total = torch.ones(2)
        backend.allreduce([total]).wait()
        self.same(total, torch.full((2,), 3.0))
        backend.shutdown()

    def test_the_straggler_is_named_by_its_global_rank(self):
        group = dist.new_group([1, 2])
        named = torch.zeros(1)
        while self.rank > 0 and not named:
            time.sleep(0.02 if self.rank == 2 else 0)
            named.fill_(muster.torch.straggler(group) == 2)
            dist.all_reduce(named, dist.ReduceOp.MIN, group)
        self.sync()

    def is_shared(self, tensor):
        with open("/proc/self/maps") as maps:
            for line in maps:
                start, end = (int(part, 16) for part in line.split()[0].split("-"))
                if start <= tensor.data_ptr() < end:
                    return "muster" in line
        return False

    def test_tensors_and_buckets_in_shared_memory(self):
        data = muster.torch.empty(512, 512, dtype=torch.int32).fill_(self.rank)
        dist.all_reduce(data)
        self.same(data, torch.full((512, 512), 3, dtype=torch.int32))
        self.assertTrue(self.is_shared(data))
        self.assertFalse(self.is_shared(data.clone()))
        os.environ["DDP_DISABLE_COMM_MEM"] = "0"
        model = torch.nn.Linear(4, 1)
        wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        wrapped(torch.full((1, 4), 3.0 * self.rank)).sum().backward()
        self.same(model.weight.grad, torch.full((1, 4), 3.0))
        self.assertTrue(self.is_shared(model.weight.grad))
