"""The stand-in device must be as unforgiving as a GPU, or the tests on it would prove little."""

from torch_ranks import Case, blank, block, dist, strided, torch  # isort: skip

import ranks


@ranks.on_cpu_only
class Device(Case):
    transport = "nccl"
    shares_job = True

    def start(self):
        self.init()

    def hold_stream_of_rank_0(self):
        """Rank 0's current stream waits until the ranks have called `release_stream`."""
        if self.rank == 0:
            dist.all_reduce(blank(1))

    def release_stream(self):
        self.sync()
        if self.rank == 1:
            dist.all_reduce(blank(1))
        self.platform.synchronize()

    def setup_streams(self):
        """A second stream. Also connects NCCL, so that later calls wait for no peer."""
        self.check_sum()
        return self.platform.new_stream()

    def test_operators_give_what_the_cpu_gives(self):
        def compute(x):
            joined = torch.cat([x.t() * 2, strided(x).t()]) + 1
            return [joined.sum(0), joined @ x, (x * 1j).conj().resolve_conj(), x.nonzero()]

        results = compute(block(1, 3, 4))
        self.same([result.cpu() for result in results], compute(block(1, 3, 4).cpu()))

    def test_kernels_run_in_the_order_of_their_stream_only(self):
        other, data = self.setup_streams(), blank(4)
        self.platform.synchronize()
        self.hold_stream_of_rank_0()
        data += 1
        if self.rank == 0:
            with other:
                self.assertEqual(data.tolist(), [0] * 4)
        self.release_stream()
        self.assertEqual(data.tolist(), [1] * 4)

    def test_synchronizing_waits_for_every_stream(self):
        with (other := self.platform.new_stream()):
            self.platform.stall(0.1)
        self.platform.synchronize()
        self.assertTrue(other.query())

    def test_freed_memory_is_poisoned_unless_its_stream_is_recorded(self):
        other = self.setup_streams()
        expected, unrecorded, recorded = (block(1, 4) for _ in range(3))
        self.platform.synchronize()
        with other:
            self.hold_stream_of_rank_0()
            copies = unrecorded.clone(), recorded.clone()
        recorded.record_stream(other)
        del unrecorded, recorded
        self.platform.current_stream().synchronize()
        self.release_stream()
        if self.rank == 0:
            self.assertFalse(torch.equal(copies[0], expected))
            self.same(copies[1], expected)


class OverNccl(Case):
    transport = "nccl"
    shares_job = True

    def start(self):
        self.init()

    def test_a_future_orders_its_callback(self):
        self.platform.stall(0.01)
        future = dist.all_reduce(strided(block(self.rank, 5)), async_op=True).get_future()
        doubled = future.then(lambda done: done.value()[0] * 2).wait()
        self.same(doubled, 2 * (block(0, 5) + block(1, 5)))

    def test_a_graph_runs_at_each_replay(self):
        data = blank(8)
        dist.all_reduce(data)
        with self.platform.capture() as graph:
            total = data * 2
            dist.all_reduce(total, async_op=True).wait()
        for step in range(3):
            data.fill_(step + self.rank)
            graph.replay()
            self.assertEqual(total.tolist(), [4 * step + 2] * 8)
        graph.reset()

    def test_ddp_averages_gradients(self):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(self.device))
        model(block(self.rank, 1, 4)).sum().backward()
        self.same(model.module.weight.grad, (block(0, 1, 4) + block(1, 1, 4)) / 2)


class OverIpc(OverNccl):
    transport = "ipc"
