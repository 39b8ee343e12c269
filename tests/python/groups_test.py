"""Making, dividing and ending process groups, and what happens when ranks fail."""

import atexit
import contextlib
import os
import shutil
import sys
import tempfile
import threading
import unittest
from datetime import timedelta
from pathlib import Path
from unittest import mock

import muster
import ranks
import stand_ins
from torch_ranks import DEVICE, RELEASE, Case, blank, block, dist, torch


def count_threads(name):
    count = 0
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            count += (thread / "comm").read_text().strip() == name
    return count


class Founding(Case):
    def test_the_first_receive_has_its_data(self):
        os.environ.update(MUSTER_GPU_TRANSPORT="nccl", MUSTER_NCCL_MODE="nonblocking")
        self.init()
        data = block(self.rank, 10, 10)
        dist.send(data, 1) if self.rank == 0 else dist.recv(data, 0)
        self.same(data, block(0, 10, 10))
        self.finish()


class Children(Case):
    size = 3
    shares_job = True

    def start(self):
        self.init()

    def test_new_group(self):
        group = dist.new_group([0, 2])
        if self.rank != 1:
            self.check_sum(group)
            dist.destroy_process_group(group)

    @unittest.skipIf(RELEASE < (2, 9) and not ranks.ON_GPU, "PyTorch splits only for CUDA")
    def test_split_group(self):
        world = dist.group.WORLD
        # split_group insists on a bound device, which it only passes on.
        world.bound_device_id = world.bound_device_id or torch.device("cuda:0")
        group = dist.split_group(split_ranks=[[1, 2]])
        world.bound_device_id = DEVICE if ranks.ON_GPU else None
        self.assertEqual(isinstance(group, dist.ProcessGroup), self.rank > 0)
        if self.rank > 0:
            self.assertEqual(group.rank(), self.rank - 1)
            self.check_sum(group)
            dist.destroy_process_group(group)


@ranks.on_cpu_only
@stand_ins.are_needed
class EagerOnStandIns(Case):
    """PyTorch can make no tensor on them, but its groups form."""

    size = 3

    def test_every_group_connects_without_an_operation(self):
        os.environ["MUSTER_NCCL_LIBRARY"] = str(stand_ins.FOLDER / "libnccl.so.2")
        os.environ["STAND_IN_NCCL_VERSION"] = "22605"  # with it, each lane keeps its thread
        stand_ins.Gpu(self.rank)
        lanes = []
        with mock.patch("torch.accelerator.device_count", return_value=self.size):
            self.init(device_id=torch.device("cuda", self.rank))
        for make in (lambda: None, lambda: dist.new_group([0, 1]), self.split):
            group = make()
            if self.rank < 2:
                muster.torch.flush(group)
                lanes.append(count_threads("muster-lane"))
        self.assertEqual(lanes, [1, 2, 3] if self.rank < 2 else [])
        self.finish()

    def split(self):
        return dist.split_group(split_ranks=[[0, 1]])


@ranks.on_gpu_only
class Lazy(Case):
    size = 3

    def test_a_transfer_needs_no_bystander(self):
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        self.init(eager=False, pg_options=options)
        if self.rank > 0:
            data = block(self.rank, 5)
            dist.send(data, 1) if self.rank == 2 else dist.recv(data, 2)
            self.same(data, block(2, 5))
        dist.barrier()
        self.check_sum()
        self.finish()

    def test_a_batch_spans_the_pairs(self):
        self.init(eager=False)
        outputs = [blank(1 << 20) for _ in range(self.size)]
        data = block(self.rank, 1 << 20)
        ops = [dist.P2POp(dist.isend, data, peer) for peer in range(self.size)]
        ops += [dist.P2POp(dist.irecv, out, peer) for peer, out in enumerate(outputs)]
        dist.batch_isend_irecv(ops)[0].wait()
        self.same(outputs, [block(peer, 1 << 20) for peer in range(self.size)])
        self.finish()


@ranks.on_cpu_only
class Stores(Case):
    def test_a_file(self):
        self.init()
        path = [tempfile.mkdtemp() if self.rank == 0 else None]
        dist.broadcast_object_list(path)
        self.finish()
        self.init(store=None, init_method=f"file://{path[0]}/store")
        self.check_sum()
        self.finish()
        self.sync()
        if self.rank == 0:
            shutil.rmtree(path[0])

    def test_a_store_of_another_kind(self):
        class Wrapper(dist.Store):
            def set(self, key, value):
                inner.set(key, value)

            def get(self, key):
                return inner.get(key)

            def add(self, key, amount):
                return inner.add(key, amount)

            def compare_set(self, key, expected, desired):
                return inner.compare_set(key, expected, desired)

        self.init()
        self.finish()
        inner, wrapper = self.store, Wrapper()
        for _ in range(2):
            self.init(store=wrapper)
            self.check_sum()
            self.finish()

    def test_the_same_keys_again(self):
        self.init()
        self.finish()
        for _ in range(3):
            self.init(store=self.store)
            self.check_sum(dist.new_group())
            dist.destroy_process_group()
        self.sync()

    def test_beside_gloo(self):
        self.init("cpu:muster")
        self.check_sum()
        self.check_sum(dist.new_group(backend="gloo"))
        with self.assertRaisesRegex(ValueError, "gloo, not muster"):
            muster.torch.flush(dist.new_group(backend="gloo"))
        self.finish()

    def test_options_of_another_kind(self):
        with self.assertRaisesRegex(TypeError, "ProcessGroupNCCL.Options"):
            self.init(pg_options={"fast": True})
        self.sync()


class FaultCase(Case):
    size = 3

    def raises(self, pattern):
        return self.assertRaisesRegex(dist.DistBackendError, pattern)

    def warm_up(self, **more):
        self.init(**more)
        self.check_sum()
        muster.torch.flush()
        self.sync()

    def reduce_and_flush(self, count=1):
        dist.all_reduce(blank(count))
        muster.torch.flush()


class Faults(FaultCase):
    def test_a_mismatch_names_the_rank(self):
        self.warm_up()
        with self.raises("rank 2 passed 5 x f32, ranks 0-1 passed 4 x f32"):
            self.reduce_and_flush(5 if self.rank == 2 else 4)
        self.finish()

    def test_ctrl_c_ends_a_barrier_and_destroy_does_not_resume_it(self):
        self.warm_up()
        if self.rank == 0:
            with self.assertRaises(KeyboardInterrupt):
                self.interrupt_soon()
                dist.barrier(async_op=True).wait()
            dist.destroy_process_group()
        self.sync()

    def test_the_survivors_of_rank_0_and_its_store_go_on(self):
        self.warm_up()
        if self.rank == 0:
            self.die()
        with self.raises(r"rank 0 \(.*\) died"):
            self.reduce_and_flush()
        self.assertEqual(muster.torch.shrink(2), [1, 2])
        self.assertEqual((dist.get_rank(), dist.get_world_size()), (self.rank - 1, 2))
        self.check_sum()
        self.check_sum(None if ranks.ON_GPU else dist.new_group())
        dist.destroy_process_group()


@ranks.on_cpu_only
class HostFaults(FaultCase):
    def test_too_few_survive(self):
        self.warm_up()
        if self.rank == 2:
            self.die()
        with self.raises("only 2 of the 3 needed"):
            muster.torch.shrink(3)

    @unittest.skipUnless(hasattr(dist, "shrink_group"), "PyTorch has no shrink_group")
    def test_shrink_group(self):
        self.warm_up()
        if self.rank == 1:
            self.die()
        group = dist.shrink_group([1], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        self.assertEqual((group.rank(), group.size()), (self.rank // 2, 2))
        self.check_sum(group)
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)

    def test_a_deadline_names_who_is_missing(self):
        self.warm_up()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5))
        if self.rank == 0:
            with self.raises("ranks 1-2 .* not entered all_reduce #2"):
                self.reduce_and_flush()
        self.sync()

    def test_a_wait_that_times_out_cancels_nothing(self):
        self.warm_up()
        if self.rank > 0:
            self.sync()
        work = dist.all_reduce(data := blank(1) + 1, async_op=True)
        if self.rank == 0:
            with self.raises("timed out after waiting 20 ms"):
                work.wait(timedelta(milliseconds=20))
            self.sync()
        work.wait()
        self.assertEqual(data.item(), 3)
        self.finish()

    def test_an_abort_fails_waits_and_futures(self):
        self.warm_up()
        if self.rank == 1:
            self.sync()
            dist.distributed_c10d._abort_process_group()
            return
        work = dist.all_reduce(blank(1), async_op=True)
        future = work.get_future()
        self.sync()
        with self.raises("rank 1 aborted the group"):
            work.wait()
        with self.assertRaisesRegex(RuntimeError, "rank 1 aborted the group"):
            future.wait()

    def test_a_subgroup_is_in_the_default_groups_tree(self):
        self.warm_up()
        group = dist.new_group([1, 2])
        self.sync()
        if self.rank == 0:
            dist.group.WORLD._get_backend(self.device).abort_tree("it starts afresh")
        elif self.rank == 1:
            with self.raises("it starts afresh"):
                dist.barrier(group)
        self.sync()

    def test_another_thread_can_abort(self):
        self.warm_up()
        if self.rank == 0:
            threading.Timer(0.1, dist.group.WORLD.abort).start()
            with self.raises("rank 0 aborted the group|destroyed"):
                dist.barrier()
        self.sync()

    def test_ctrl_c_ends_a_synchronous_call(self):
        self.warm_up()
        if self.rank == 0:
            with self.assertRaises(KeyboardInterrupt):
                self.interrupt_soon()
                dist.all_reduce(blank(1))
        self.sync()

    def test_ctrl_c_ends_a_flush(self):
        self.warm_up()
        if self.rank == 0:
            dist.all_reduce(blank(1), async_op=True)
            with self.assertRaises(KeyboardInterrupt):
                self.interrupt_soon()
                muster.torch.flush()
        self.sync()

    def test_destroy_gives_up_a_receive_that_nobody_waits_for(self):
        self.warm_up()
        world = dist.group.WORLD
        dist.irecv(blank(1))
        self.sync()
        self.finish()
        with self.raises("has been destroyed"):
            world.allreduce([blank(1)])

    def test_an_exit_tells_its_reason(self):
        self.warm_up()
        if self.rank == 2:
            sys.last_value = KeyError("no such layer")
            atexit._run_exitfuncs()
            self.die()
        with self.raises("rank 2 aborted the group: .*exits with KeyError.*no such layer"):
            dist.barrier()
