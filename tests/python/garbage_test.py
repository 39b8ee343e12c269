"""A program that never flushes gets its exception before it can read a failed operation's data."""

import concurrent.futures
import time
from datetime import timedelta

import ranks
from torch_ranks import Case, blank, block, dist, muster, torch


class Failures:
    def raises(self, pattern):
        return self.assertRaisesRegex(dist.DistBackendError, pattern)

    def start(self):
        self.init()
        self.check_sum()

    def die_in_the_stream(self, post):
        """The last rank makes its call, so that the others' go on, but its kernel never runs."""
        self.sync()
        is_victim = self.rank == self.size - 1
        if is_victim:
            self.platform.stall(5)
        post()
        if is_victim:
            time.sleep(0.3)
            self.die()


class OnDevice(Failures):
    def test_a_death_in_the_last_step_of_ddp(self):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(self.device))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        inputs = block(self.rank, 4, 8)

        def step():
            model(inputs).sum().backward()
            optimizer.step()

        for _ in range(3):
            step()
        self.platform.synchronize()
        with self.raises(r"rank 1 \(.*\) died"):
            self.die_in_the_stream(step)
            model.module.weight.cpu()
        self.assertEqual(muster.torch.shrink(), [0])
        self.check_sum()
        dist.destroy_process_group()

    def test_a_death_under_a_receive(self):
        data = block(self.rank, 5)

        def transfer():
            dist.send(data, 0) if self.rank == 1 else dist.recv(data, 1)

        transfer()
        self.platform.synchronize()
        with self.raises("rank 1 .*died"):
            self.die_in_the_stream(transfer)
            data.cpu()

    def test_a_death_under_a_replay(self):
        data = blank(5)
        with self.platform.capture() as graph:
            dist.all_reduce(data)
        with self.raises("rank 1 .*died"):
            self.die_in_the_stream(graph.replay)
            data.cpu()
        graph.reset()

    def test_a_deadline(self):
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        self.sync()
        if self.rank == 0:
            with self.raises("rank 1 .* not entered all_reduce"):
                dist.all_reduce(data := blank(1))
                data.cpu()
        self.sync()

    def test_a_mismatch_whose_kernels_could_finish(self):
        ops = [dist.ReduceOp.SUM, dist.ReduceOp.MAX]
        for op in ops:
            dist.all_reduce(data := blank(1), op)
        self.platform.synchronize()
        self.sync()
        with self.raises("passed op max"):
            dist.all_reduce(data, ops[self.rank])
            data.cpu()
        self.sync()

    def test_the_thread_that_posted_gets_it(self):
        def train():
            self.init()
            self.check_sum()
            data = blank(1)
            with self.raises("rank 1 .*died"):
                self.die_in_the_stream(lambda: dist.all_reduce(data))
                data.cpu()

        self.finish()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(train).result()

    def test_one_death_in_many_groups_is_one_exception(self):
        groups, data = [None, dist.new_group(), dist.new_group()], blank(1)
        for group in groups:
            self.check_sum(group)
        with self.raises("rank 1 .*died"):
            self.die_in_the_stream(lambda: [dist.all_reduce(data, group=g) for g in groups])
            data.cpu()
        self.platform.synchronize()
        dist.destroy_process_group()

    def test_an_exception_that_strikes_in_a_finalizer_is_raised_again(self):
        data = blank(1)

        class Reader:
            def __del__(self):
                data.cpu()

        with self.raises("rank 1 .*died"):
            self.die_in_the_stream(lambda: dist.all_reduce(data))
            Reader()
            data.cpu()

    def test_ctrl_c_ends_a_call_that_waits_for_the_peer(self):
        """Over NCCL the first gather connects; on a shared GPU every call waits."""
        if self.rank == 0:
            with self.assertRaises(KeyboardInterrupt):
                self.interrupt_soon()
                dist.gather(blank(1), [blank(1), blank(1)])
            dist.destroy_process_group()
        self.sync()


class OverNccl(OnDevice, Case):
    transport = "nccl"


class OverIpc(OnDevice, Case):
    transport = "ipc"


class ThroughAnotherGroup(Failures, Case):
    transport = "nccl"
    size = 3

    def test_a_rank_outside_the_failed_group_gets_it_too(self):
        first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
        own = [[first], [first, second], [second]][self.rank]
        data = blank(1)
        for group in own:
            self.check_sum(group)
        self.sync()
        if self.rank == 0:
            self.sync()
            first.abort()
        else:
            with self.raises("rank 0 aborted"):
                for group in own:
                    dist.all_reduce(data, group=group)
                self.sync_while_failing()
                data.cpu()

    def sync_while_failing(self):
        """The exception must not strike inside the barrier, which it would break."""
        concurrent.futures.ThreadPoolExecutor(1).submit(self.sync)


@ranks.on_cpu_only
class OnCpu(Failures, Case):
    def post_in_vain(self):
        if self.rank == 1:
            self.sync()
            self.die()
        work = dist.all_reduce(blank(1), async_op=True)
        self.sync()
        return work

    def test_polling_raises_once(self):
        work = self.post_in_vain()
        with self.raises("rank 1 .*died"):
            while not work.is_completed():
                pass
        self.assertTrue(work.is_completed())

    def test_destroying_raises_what_nobody_was_given(self):
        self.post_in_vain()
        with self.raises("rank 1 .*died.* all_reduce #2"):
            dist.destroy_process_group()
        dist.destroy_process_group()

    def test_an_error_that_a_future_gave_is_not_raised_again(self):
        with self.assertRaisesRegex(RuntimeError, "rank 1 .*died"):
            self.post_in_vain().get_future().wait()
        dist.destroy_process_group()
