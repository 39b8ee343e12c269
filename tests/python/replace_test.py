"""muster in the place of Gloo and NCCL, and beside them."""

from torch_ranks import Case, blank, block, dist, strided, torch  # isort: skip

import contextlib
import io
import os
import subprocess
import sys
import unittest
from datetime import timedelta
from unittest import mock

import muster.torch
import ranks
from muster.torch._groups import is_musters
from torch._C import _distributed_c10d as stock
from torch.distributed import distributed_c10d as c10d

UNEDITED = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(count := torch.ones(1), group=dist.new_group())
if dist.get_rank() == 0:
    print(count.item(), type(dist.group.WORLD._get_backend(torch.device("cpu"))).__module__)
"""
LOADED = "import torch, sys; print('muster' in sys.modules, 'muster_autoload' in sys.modules)"


def backend_on(device, group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device(device))


@ranks.on_cpu_only
class Launching(unittest.TestCase):
    def python(self, *arguments, **variables):
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, timeout=600
        )

    def test_an_unedited_program_runs_on_muster_and_says_so_once(self):
        run = ["-m", "muster", "run", "-n", "2", "--torch", sys.executable]
        result = self.python(*run, "-c", UNEDITED)
        self.assertEqual(result.stdout, "2.0 muster_torch_backend\n", result.stderr)
        self.assertEqual(result.stderr.count("muster: in use in place of nccl and gloo"), 1)

    def test_without_the_variable_muster_is_not_loaded(self):
        self.assertEqual(self.python("-c", LOADED).stdout, "False True\n")

    def test_an_unknown_name_is_refused_also_if_muster_is_imported_first(self):
        result = self.python("-c", "import muster.torch", MUSTER_TORCH_REPLACE="gloo,mpi")
        self.assertIn("MUSTER_TORCH_REPLACE: muster can replace", result.stderr)
        self.assertIn("not 'gloo,mpi'", result.stderr)
        self.assertEqual(result.returncode, 1)


@ranks.on_cpu_only
class AsGloo(Case):
    size = 3
    shares_job = True

    def start(self):
        muster.torch.replace("gloo")
        self.init("gloo")

    def test_it_keeps_the_name_and_the_classes(self):
        backend = backend_on("cpu")
        self.assertTrue(is_musters(backend))
        names = dist.get_backend(), dist.group.WORLD.name(), backend.name()
        self.assertEqual(names, ("gloo",) * 3)
        self.assertIsInstance(backend, dist.ProcessGroupGloo)
        self.assertNotIsInstance(backend, dist.ProcessGroupNCCL)
        self.assertIsInstance(backend.options, dist.ProcessGroupGloo._Options)
        self.assertIs(dist.ProcessGroupNCCL, stock.ProcessGroupNCCL)

    def test_ddp_reads_its_options_as_gloos(self):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        model(block(self.rank, 1, 4) * 3).sum().backward()
        total = sum(block(rank, 1, 4) for rank in range(3))
        torch.testing.assert_close(model.module.weight.grad, total)
        threads = model._get_ddp_logging_data()["gloo_num_threads"]
        self.assertEqual(threads, backend_on("cpu").options._threads)

    def test_a_batch_gives_a_work_for_each_transfer(self):
        before, after = (self.rank - 1) % 3, (self.rank + 1) % 3
        ops = [dist.P2POp(dist.isend, block(self.rank, 4), after)]
        ops += [dist.P2POp(dist.irecv, got := blank(4), before)]
        sending, receiving = dist.batch_isend_irecv(ops)
        receiving.wait()
        self.same(got, block(before, 4))
        self.assertEqual(receiving._source_rank(), before)
        sending.wait()

    def test_a_receive_may_be_larger_than_the_send(self):
        for length in 3, 300_000:
            for lay in torch.clone, strided:
                data = lay(block(1, 2 * length))
                if self.rank == 0:
                    dist.send(block(0, length), 1)
                elif self.rank == 1:
                    dist.recv(data, 0)
                    self.same(data, torch.cat([block(0, length), block(1, 2 * length)[length:]]))

    def test_a_sharded_tensor_is_gathered(self):
        from torch.distributed._shard import sharded_tensor, sharding_spec

        spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(3)])
        whole = blank(6, 2) if self.rank == 0 else None
        sharded_tensor.ones(spec, 6, 2).gather(0, whole)
        self.same(whole, blank(6, 2) + 1 if self.rank == 0 else None)

    def test_conjugate_views_get_their_results(self):
        data = block(self.rank, 3, dtype=torch.complex64)
        dist.group.WORLD.broadcast([data.conj()]).wait()
        self.same(data, block(0, 3, dtype=torch.complex64))

    def test_a_group_that_is_made_by_hand(self):
        store = dist.PrefixStore("by hand", self.store)
        backend = dist.ProcessGroupGloo(store, self.rank, 3, timedelta(seconds=60))
        backend.allreduce([count := torch.ones(1)]).wait()
        self.assertEqual((is_musters(backend), count.item()), (True, 3))
        backend.shutdown()

    def test_calls_are_checked_and_errors_use_the_jobs_words(self):
        group = dist.new_group([1, 2], group_desc="mesh_tp")
        if self.rank > 0:
            with self.assertRaises(dist.DistBackendError) as caught:
                dist.all_reduce(blank(self.rank), group=group)
            self.assertRegex(str(caught.exception), 'on group "mesh_tp".*rank 2.* passed 2 x f32')
            dist.destroy_process_group(group)

    def test_a_monitored_barrier_names_who_is_missing(self):
        group = dist.new_group()
        dist.monitored_barrier(group)
        if self.rank == 0:
            with self.assertRaisesRegex(dist.DistBackendError, "ranks 1-2 .*not entered"):
                dist.monitored_barrier(group, timedelta(seconds=0.2), wait_all_ranks=True)
        self.sync()
        dist.destroy_process_group(group)


class AsNccl(Case):
    transport = "nccl"
    size = 3

    def start(self):
        if not ranks.ON_GPU:
            dist.Backend.backend_capability["nccl"] = [self.device.type]
            dist.Backend.backend_capability["gloo"] = ["cpu", self.device.type]
            mock.patch("torch.cuda.device_count", return_value=3).start()
        muster.torch.replace()

    def test_options_and_variables_are_honoured_or_logged_once(self):
        os.environ.update(TORCH_NCCL_NAN_CHECK="1", TORCH_NCCL_ENABLE_TIMING="1")
        os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="1", TORCH_NCCL_HIGH_PRIORITY="true")
        options = dist.ProcessGroupNCCL.Options()
        options.config.max_ctas, options.config.cga_cluster_size = 4, 2
        with contextlib.redirect_stderr(log := io.StringIO()):
            self.init("nccl", pg_options=options)
            self.check_sum(dist.new_group(pg_options=options))
        said = [line for line in log.getvalue().splitlines() if line.startswith("muster: ")]
        expected = [
            "muster: in use in place of nccl and gloo",
            "muster: ignoring config.cga_cluster_size of ProcessGroupNCCL.Options",
            "muster: ignoring TORCH_NCCL_ENABLE_TIMING",
        ]
        self.assertEqual(said, expected if self.rank == 0 else [])
        backend = backend_on(self.device)
        self.assertIsInstance(backend, dist.ProcessGroupNCCL)
        self.assertIsInstance(backend.options, dist.ProcessGroupNCCL.Options)
        settings = backend.settings
        facts = settings.gpu_lanes, settings.max_ctas, settings.is_high_priority
        self.assertEqual(facts, ("group", 4, True))
        with self.assertRaisesRegex(ValueError, "NaN"):
            dist.all_reduce(blank(1) + float("nan"))
        self.finish()

    def test_a_blocking_wait_returns_when_the_kernel_has_run(self):
        os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
        self.init("nccl")
        self.platform.stall(0.1)
        work = dist.all_reduce(blank(1), async_op=True)
        work.wait()
        self.assertTrue(work.is_completed())
        self.finish()

    def test_a_profile_pairs_a_wait_with_its_call(self):
        self.init("nccl")
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities) as profile:
            dist.all_reduce(blank(1))
            dist.all_reduce(blank(1), async_op=True).wait()
        self.assertEqual([event.name for event in profile.events()].count("record_param_comms"), 3)
        self.finish()

    def test_a_gloo_side_group_takes_no_gpu(self):
        self.init("nccl")
        side = dist.new_group(backend="gloo")
        dist.all_reduce(count := torch.ones(1), group=side)
        self.assertEqual((count.item(), backend_on("cpu", side)._is_initialized()), (3, False))
        self.finish()

    def exchange(self):
        before, after = (self.rank - 1) % 3, (self.rank + 1) % 3
        ops = [dist.P2POp(dist.isend, block(self.rank, 4), after)]
        ops += [dist.P2POp(dist.irecv, got := blank(4), before)]
        (work,) = dist.batch_isend_irecv(ops)
        work.wait()
        self.same(got, block(before, 4))

    def test_a_batch_is_one_work(self):
        self.init("nccl")
        self.exchange()
        self.finish()

    def test_after_a_barrier_without_a_device_a_batch_needs_only_its_own_ranks(self):
        self.init("nccl", eager=False, seconds=20)
        dist.barrier()
        if self.rank < 2:
            ops = [dist.P2POp(dist.isend, block(self.rank, 4), peer) for peer in (0, 1)]
            ops += [dist.P2POp(dist.irecv, blank(4), peer) for peer in (0, 1)]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            self.same([op.tensor for op in ops[2:]], [block(0, 4), block(1, 4)])
        self.sync()
        self.check_sum()
        self.exchange()
        self.finish()

    def test_without_a_device_a_transfer_holds_up_no_collective(self):
        self.init("nccl", eager=False)
        if self.rank < 2:  # as with NCCL, the first one waits for the peer
            dist.send(blank(1), 1) if self.rank == 0 else dist.recv(blank(1), 0)
        self.check_receive_that_spans_a_sum()
        self.exchange()
        self.finish()


@ranks.on_cpu_only
class Beside(Case):
    def test_a_stock_group_under_a_parent_of_musters_is_not_split_from_it(self):
        self.init()
        dist.group.WORLD.bound_device_id = torch.device("cuda:0")
        stop = mock.patch.object(stock.ProcessGroupNCCL, "__init__", side_effect=InterruptedError)
        with stop as construct, self.assertRaises(InterruptedError):
            with mock.patch("torch.accelerator.device_count", return_value=1):
                dist.new_group(backend="nccl")
        self.assertIsNone(construct.call_args.args[3].split_from)
        self.sync()

    def test_a_group_of_musters_does_not_split_a_stock_parent(self):
        self.init("gloo")
        parent = mock.Mock(supports_splitting=True)
        world = mock.Mock(wraps=dist.group.WORLD, bound_device_id=torch.device("cuda:0"))
        world._get_backend = lambda device: parent
        with mock.patch.object(c10d, "_get_default_group", return_value=world):
            group, _ = c10d._new_process_group_helper(
                1, 0, [0], "muster", self.store, "alone", timeout=timedelta(seconds=60)
            )
        self.assertEqual(isinstance(group, dist.ProcessGroup), self.rank == 0)
        parent.perform_nocolor_split.assert_not_called()
        self.sync()


@ranks.on_gpu_only
class BesideOnTheGpu(Case):
    size = 3

    def check(self, parent, child):
        self.init(parent)
        group = dist.new_group([0, 2], backend=child)
        if self.rank != 1:
            self.check_sum(group)
        self.check_sum()
        self.finish()

    def test_nccl_under_muster(self):
        self.check("muster", "nccl")

    def test_muster_under_nccl(self):
        self.check("nccl", "muster")
