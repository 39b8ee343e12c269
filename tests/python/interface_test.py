"""The methods of PyTorch's Backend and Work beyond the operations, and ProcessGroupNCCL's."""

from torch_ranks import RELEASE, Case, blank, block, dist, torch  # isort: skip

import time
import types
import unittest
from datetime import timedelta

import muster.torch
import ranks
import torch.distributed._functional_collectives as functional
from torch._C._distributed_c10d import ErrorType, WorkResult
from torch.distributed import distributed_c10d as c10d

SHORT, LONG = timedelta(seconds=0.2), timedelta(seconds=60)


def new_group_with_short_timeout():
    """It is given the timeout once it has formed, which may take longer."""
    group = dist.new_group()
    dist.barrier(group)
    c10d._set_pg_timeout(SHORT, group)
    return group


@ranks.on_cpu_only
class Deadlines(Case):
    shares_job = True

    def start(self):
        self.init()

    def barrier_with_rank_0_late(self, group):
        self.sync()
        time.sleep(3 * SHORT.total_seconds() if self.rank == 0 else 0)
        dist.barrier(group)

    def check_times_out(self, call, group):
        if self.rank == 1:
            with self.assertRaisesRegex(dist.DistBackendError, "timed out"):
                call()
            self.assertEqual(group._get_backend(self.device).get_error(), ErrorType.TIMEOUT)
        self.sync()
        dist.destroy_process_group(group)

    def test_a_timeout_can_be_raised_later(self):
        group = new_group_with_short_timeout()
        c10d._set_pg_timeout(LONG, group)
        self.barrier_with_rank_0_late(group)
        c10d._set_pg_timeout(SHORT, group)
        self.check_times_out(lambda: dist.barrier(group), group)

    def test_an_ephemeral_timeout_lasts_for_one_operation(self):
        group = new_group_with_short_timeout()
        c10d._add_ephemeral_timeout_for_all_pgs(timedelta(hours=1))
        self.barrier_with_rank_0_late(group)
        self.check_times_out(lambda: dist.barrier(group), group)

    def test_transfers_may_stay_posted_for_longer_than_the_timeout(self):
        group = new_group_with_short_timeout()
        data = block(self.rank, 1 << 20)
        for early in 0, 1:
            post = (dist.isend, dist.irecv)[self.rank]
            work = post(data, 1 - self.rank, group) if self.rank == early else None
            time.sleep(2 * SHORT.total_seconds())
            self.assertFalse(work and work.is_completed())
            self.sync()
            (work or post(data, 1 - self.rank, group)).wait(LONG)
            self.same(data, block(0, 1 << 20))
        dist.destroy_process_group(group)

    def test_every_kind_of_wait_starts_a_receives_deadline(self):
        for wait in (
            lambda work, group: work.wait(),
            lambda work, group: muster.torch.flush(group),
            lambda work, group: work.get_future_result().wait() and work.wait(),
        ):
            group = new_group_with_short_timeout()
            self.check_times_out(lambda w=wait, g=group: w(dist.irecv(blank(1), 0, g), g), group)

    def test_destroying_starts_a_sends_deadline(self):
        group = new_group_with_short_timeout()
        if self.rank == 1:
            dist.isend(blank(1 << 20), 0, group)
            with self.assertRaisesRegex(dist.DistBackendError, "timed out"):
                group.shutdown()
        self.sync()
        dist.destroy_process_group(group)

    def test_a_monitored_barrier(self):
        group = dist.new_group()
        dist.monitored_barrier(group)
        self.check_times_out(lambda: dist.monitored_barrier(group, SHORT), group)


@ranks.on_cpu_only
class Settings(Case):
    def test_a_store_without_libuv(self):
        self.store = dist.TCPStore(
            "127.0.0.1",
            self.port,
            is_master=self.rank == 0,
            master_listen_fd=self.listener.detach() if self.rank == 0 else self.listener.close(),
            use_libuv=False,
        )
        self.init(seconds=20)
        for late in 0, 1:
            self.sync()
            time.sleep(0.1 if self.rank == late else 0)
            self.check_sum(dist.new_group(timeout=timedelta(seconds=20)))
        self.finish()

    def test_all_calls_work_under_detailed_debugging(self):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        self.init()
        gathered = functional.all_gather_tensor(block(self.rank, 2), 0, dist.group.WORLD)
        self.same(gathered + 0, torch.cat([block(0, 2), block(1, 2)]))
        self.finish()

    @unittest.skipIf(RELEASE < (2, 9), "PyTorch has no merge_remote_group")
    def test_groups_of_one_merge(self):
        self.init()
        own = dist.new_group([self.rank], use_local_synchronization=True)
        store = dist.PrefixStore("merging", self.store)
        merged = own.merge_remote_group(store, 2, LONG, "merged")
        merged.allreduce([count := torch.ones(1)]).wait()
        self.assertEqual(count.item(), 2)
        merged.shutdown()
        self.finish()


class Works(Case):
    shares_job = True

    def start(self):
        self.init()

    def test_a_result_future_and_an_exception_tell_of_success(self):
        ops = [dist.P2POp(post, blank(1), 1 - self.rank) for post in (dist.isend, dist.irecv)]
        for work in dist.all_reduce(blank(1), async_op=True), *dist.batch_isend_irecv(ops):
            self.assertEqual(WorkResult(work.get_future_result().wait()), WorkResult.SUCCESS)
            self.assertIsNone(work.exception())
            work.wait()
            self.assertTrue(work.get_future_result().done())

    def test_they_tell_of_a_failure(self):
        group = dist.new_group()
        self.check_sum(group)
        muster.torch.flush(group)
        self.sync()
        if self.rank == 0:  # a send alone, whose failure spoils no data and interrupts no thread
            work = dist.isend(blank(1 << 20), 1, group)
            result = work.get_future_result()
        self.sync()
        if self.rank == 0:
            self.assertEqual(WorkResult(result.wait()), WorkResult.COMM_ERROR)
            self.assertIsInstance(work.exception(), dist.DistBackendError)
            self.assertIn("rank 1 aborted", str(work.exception()))
        c10d._abort_process_group(group)

    def test_what_muster_lacks_is_refused_by_name(self):
        world = dist.group.WORLD
        backend = world._get_backend(self.device)
        work = dist.all_reduce(blank(1), async_op=True)
        for name, call in {
            "_get_duration": work._get_duration,
            "_enable_collectives_timing": world._enable_collectives_timing,
            "_register_on_completion_hook": lambda: world._register_on_completion_hook(print),
            "_comm_ptr": backend._comm_ptr,
            "_start_time_estimate": backend._start_time_estimate,
            "_set_enable_nan_check": lambda: backend._set_enable_nan_check(True),
            "mem_allocator": lambda: backend.mem_allocator,
            "allocate_tensor": lambda: backend.allocate_tensor(
                1, dtype=torch.float32, device=torch.device("cuda:0")
            ),
        }.items():
            with self.assertRaisesRegex(NotImplementedError, f"muster .*has no {name}"):
                call()
        world._wait_for_pending_works()
        self.assertTrue(work.is_completed())


@ranks.on_cpu_only
class WorksOverNccl(Works):
    transport = "nccl"

    def test_a_pools_memory_is_registered(self):
        group = dist.new_group()
        backend, data = group._get_backend(self.device), blank(1024) + 1
        segments = [{"address": data.data_ptr(), "total_size": data.nbytes}]
        pool = types.SimpleNamespace(id=(0, 1), snapshot=lambda: segments)
        for _ in range(2):
            backend.register_mem_pool(pool)
        dist.all_reduce(data, group=group)
        self.same(data, blank(1024) + 2)
        backend.deregister_mem_pool(pool)
        with self.assertRaisesRegex(ValueError, "registered"):
            backend.deregister_memory(data.data_ptr())
        dist.destroy_process_group(group)


@ranks.on_cpu_only
class WithoutDeviceId(Case):
    transport = "nccl"
    size = 3

    def pass_on(self, sender, receiver):
        if self.rank == sender:
            dist.send(block(sender, 4), receiver)
        elif self.rank == receiver:
            dist.recv(got := blank(4), sender)
            self.same(got, block(sender, 4))

    def pairs_with_a_group(self):
        keys = self.store.list_keys()
        return {key.rpartition("/cuda:")[2][:3] for key in keys if "/cuda:" in key}

    def test_only_a_pair_that_is_ahead_of_the_first_collective_opens_a_group(self):
        self.init(eager=False)
        self.check_receive_that_spans_a_sum()
        for pair in (1, 0), (1, 2), (2, 0):
            self.pass_on(*pair)
        self.sync()
        self.assertEqual(self.pairs_with_a_group(), {"0-1"})
        self.finish()
