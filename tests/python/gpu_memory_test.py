"""Suspending and reclaiming with torch.distributed, and how a shared GPU resembles NCCL."""

import contextlib
import io
import time
from datetime import timedelta
from functools import partial
from unittest import mock

from torch_ranks import Case, blank, block, dist, torch  # isort: skip

import muster.torch
import ranks
import stand_in_device
import stand_ins


class OverNccl(Case):
    transport = "nccl"

    def used_bytes(self):
        if ranks.ON_GPU:
            free, total = torch.cuda.mem_get_info()
            return total - free
        return stand_ins.Gpu(self.device.index).used_bytes()

    def test_a_suspended_group_takes_only_cpu_tensors_and_works_again(self):
        self.init()
        other = dist.new_group()
        parts = [blank(4) for _ in range(self.size)]
        dist.all_gather(parts, block(self.rank, 4), async_op=True)
        muster.torch.suspend()
        self.same(parts, [block(rank, 4) for rank in range(self.size)])
        with self.assertRaisesRegex(ValueError, "is suspended"):
            self.check_sum()
        dist.all_reduce(on_host := torch.ones(1))
        self.assertEqual(on_host.item(), self.size)
        self.check_sum(other)
        used = self.used_bytes()
        muster.torch.suspend_all()
        self.assertLess(self.used_bytes(), used)
        with self.assertRaisesRegex(ValueError, "is suspended"):
            self.check_sum(other)
        other._get_backend(self.device).resume()
        self.check_sum(other)
        muster.torch.resume_all()
        self.check_receive_that_spans_a_sum()
        with self.assertRaisesRegex(dist.DistBackendError, "rank 1 called resume"):
            muster.torch.resume() if self.rank == 1 else muster.torch.suspend()
        dist.destroy_process_group()


class WithoutStaging(Case):
    transport = "nccl"
    shares_job = True

    def start(self):
        self.init()

    def check_that_it_stages_nothing(self, call):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call()
        made = [e for e in profile.events() if e.name in ("aten::cat", "aten::mul", "aten::narrow")]
        self.assertEqual(made, [])

    def test_nccl_applies_a_premul_sums_factor(self):
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            for factor in (2.0**-self.rank, blank(1, dtype=dtype) + 2.0**-self.rank):
                op = dist._make_nccl_premul_sum(factor)
                expected = block(0, 2, 6, dtype=dtype) + block(1, 2, 6, dtype=dtype) / 2
                data, own = block(self.rank, 2, 6, dtype=dtype), blank(1, 6, dtype=dtype)
                dist.reduce_scatter_tensor(own, data, op)
                self.check_that_it_stages_nothing(partial(dist.all_reduce, data, op))
                self.same([data, own[0]], [expected, expected[self.rank]])

    def test_a_list_is_exchanged_where_it_lies(self):
        inputs = [block(self.rank, self.rank + peer) for peer in range(self.size)]
        outputs = [blank(self.rank + peer) for peer in range(self.size)]
        self.check_that_it_stages_nothing(partial(dist.all_to_all, outputs, inputs))
        self.same(outputs, [block(peer, self.rank + peer) for peer in range(self.size)])

    def test_lists_that_overlap_are_still_exchanged(self):
        both = [block(self.rank + 2 * peer, 3) for peer in range(self.size)]
        dist.all_to_all(both, both)
        self.same(both, [block(peer + 2 * self.rank, 3) for peer in range(self.size)])
        same = blank(3)
        dist.all_to_all([same, same], [block(7, 3), block(7, 3)])
        self.same(same, block(7, 3))


class OnSharedGpu(OverNccl):
    transport = "ipc"

    def test_both_ranks_may_send_first(self):
        self.init(seconds=20)
        dist.send(block(self.rank, 2), 1 - self.rank)
        dist.recv(got := blank(2), 1 - self.rank)
        self.same(got, block(1 - self.rank, 2))
        self.finish()

    def test_a_synchronize_covers_collectives_whose_peers_call_late(self):
        self.init()
        self.check_sum()
        total, parts, own = block(self.rank, 4), [blank(4), blank(4)], block(self.rank, 4)
        expected = [block(0, 4).cpu() + block(1, 4).cpu(), block(0, 4).cpu(), block(1, 4).cpu()]
        receiving = dist.irecv(got := blank(4), 1) if self.rank == 0 else None
        time.sleep(0.2 * self.rank)
        dist.all_reduce(total, async_op=True)
        dist.all_gather(parts, own, async_op=True)
        self.platform.synchronize()
        self.same([total, *parts], expected)
        self.sync()
        if receiving:
            receiving.wait()
            self.same(got, expected[2])
        else:
            dist.send(own, 0)
        self.finish()

    def test_a_synchronize_gives_up_on_a_peer_that_waits_for_it(self):
        muster.torch._synchronize.LONGEST_WAIT = timedelta(milliseconds=50)
        self.init()
        self.check_sum()
        total, said = block(self.rank, 4), io.StringIO()
        if self.rank == 1:
            self.sync()
        work = dist.all_reduce(total, async_op=True)
        if self.rank == 0:
            with contextlib.redirect_stderr(said):
                self.platform.synchronize()
            self.assertIn("does not cover it", said.getvalue())
            self.sync()
        work.wait()
        self.same(total, block(0, 4).cpu() + block(1, 4).cpu())
        self.finish()

    @ranks.on_cpu_only
    def test_reclaim_waits_for_the_peers_mapping(self):
        self.init()
        gpu = stand_ins.Gpu(0)
        dist.broadcast(blank(300_000), 0, async_op=True)
        dist.barrier()
        self.assertEqual(gpu.mappings(), self.rank)
        self.sync()
        with mock.patch.object(torch.cuda, "empty_cache", stand_in_device.empty_cache):
            muster.torch.reclaim()
        self.sync()
        self.assertEqual(gpu.mappings(), 0)
        self.finish()
