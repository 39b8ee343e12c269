"""Operations take effect in the order of posting, whatever the layout and whoever waits."""

import ranks
from torch_ranks import Case, blank, block, dist, strided, torch


def negative(tensor):
    """The same values, from memory that holds their opposites."""
    return torch._neg_view(-tensor)


class Order:
    shares_job = True

    def start(self):
        self.init()

    def total(self, *shape, **more):
        return sum(block(rank, *shape, **more) for rank in range(self.size))

    def post_early(self, post):
        """Rank 0's operations are certain to be pending until it has posted them all."""
        if self.rank > 0:
            self.sync()
        result = post()
        if self.rank == 0:
            self.sync()
        return result

    def test_a_blocking_collective_vouches_for_an_earlier_list(self):
        outputs = [blank(4) for _ in range(self.size)]
        dist.all_gather(outputs, block(self.rank, 4), async_op=True)
        self.check_sum()
        self.same(outputs, [block(rank, 4) for rank in range(self.size)])

    def test_a_late_wait_does_not_undo_a_later_collective(self):
        data = block(self.rank, 2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        work = dist.all_reduce(data, async_op=True)
        dist.all_reduce(data)
        work.wait()
        self.same(data, self.total(2, 3, 4, 5) * self.size)

    def test_each_collective_reads_what_the_last_one_wrote(self):
        data = block(self.rank, 4, 6)
        for view in (data, data.t(), data[:, ::2], data, data.t()):
            work = dist.all_reduce(view, async_op=True)
        work.wait()
        expected = self.total(4, 6) * self.size**3
        expected[:, ::2] *= self.size
        self.same(data, expected)

    def test_a_strided_receive_arrives_without_a_wait(self):
        data = strided(block(self.rank, 5))
        dist.send(data, 1) if self.rank == 0 else dist.irecv(data, 0)
        while not torch.equal(data, block(0, 5)):
            self.platform.synchronize()

    def test_negative_and_conjugate_views_get_their_results(self):
        dist.all_reduce(data := negative(block(self.rank, 5)))
        self.same(data, self.total(5))
        data = negative(block(self.rank, 5))
        dist.send(data, 1) if self.rank == 0 else dist.recv(data, 0)
        self.same(data, block(0, 5))
        data = block(self.rank, 5, dtype=torch.cfloat).conj_physical().conj()
        dist.group.WORLD.allreduce([data]).wait()
        self.same(data, self.total(5, dtype=torch.cfloat))

    def test_an_expanded_output_is_refused(self):
        with self.assertRaisesRegex(ValueError, "expanded"):
            dist.all_reduce(blank(1).expand(4), async_op=True)
        self.check_sum()


@ranks.on_cpu_only
class OnCpu(Order, Case):
    def test_a_list_arrives_though_nobody_calls_again(self):
        outputs = [blank(4) for _ in range(self.size)]
        dist.all_gather(outputs, block(self.rank, 4), async_op=True)
        while not torch.equal(outputs[1], block(1, 4)):
            pass

    def test_posting_behind_a_staged_collective_does_not_block(self):
        data = block(self.rank, 4, 6)
        works = self.post_early(lambda: [dist.all_reduce(data.t(), async_op=True) for _ in "abc"])
        works[-1].wait()
        self.same(data, self.total(4, 6) * self.size**2)

    def test_an_unaligned_tensor(self):
        data = torch.frombuffer(bytearray(4 * 9 + 2), dtype=torch.float32, offset=2)
        dist.all_reduce(data.copy_(block(self.rank, 9)))
        self.same(data, self.total(9))

    def test_a_tensor_that_is_pointed_elsewhere_keeps_its_memory(self):
        data, expected = block(self.rank, 1 << 18), self.total(1 << 18)
        total = blank(self.size << 18)

        def post_and_swap():
            work = dist.all_gather_into_tensor(total, data, async_op=True)
            data.set_()
            return work, [blank(1 << 18) - 1 for _ in range(4)]

        self.post_early(post_and_swap)[0].wait()
        self.same(total.view(self.size, -1).sum(0), expected)

    def test_gloo_still_gets_a_views_values(self):
        gloo = dist.new_group(backend="gloo")
        data = negative(block(0, 5)) if self.rank == 0 else blank(5)
        dist.broadcast(data, 0, gloo)
        self.same(data, block(0, 5))
        dist.destroy_process_group(gloo)


class OrderOnGpu(Order):
    def chain_across_streams(self, first, second):
        """`first` and `second` are views of one tensor, summed on two streams in turn."""
        side = self.platform.new_stream()
        self.check_sum()
        self.platform.synchronize()
        self.platform.stall(0.2)
        dist.all_reduce(first)
        with side:
            dist.all_reduce(second)
        self.platform.synchronize()

    def test_a_copy_on_another_stream_follows_a_blocking_collective(self):
        data = block(self.rank, 4, 6)
        self.chain_across_streams(data, data[:, ::2])
        self.same(data[:, ::2], self.total(4, 6)[:, ::2] * self.size)

    def test_a_kernel_on_another_stream_follows_a_blocking_copy(self):
        data = block(self.rank, 4, 6)
        self.chain_across_streams(data[:, ::2], data)
        self.same(data[:, ::2], self.total(4, 6)[:, ::2] * self.size)

    def test_another_stream_reads_a_list_only_once_it_is_filled(self):
        """The copies race with the next collective, and cannot be held back, so it is repeated."""
        for length in range(5, 155):
            side = self.platform.new_stream()
            outputs = [strided(blank(6, length)) for _ in range(self.size)]
            dist.all_gather(outputs, block(self.rank, 6, length))
            with side:
                work = dist.all_reduce(outputs[-1], async_op=True)
            work.wait()
            self.same(outputs[-1], block(self.size - 1, 6, length) * self.size)


class OverNccl(OrderOnGpu, Case):
    transport = "nccl"

    def test_a_synchronize_covers_what_was_posted(self):
        for count in (7, 3 << 18):
            data, outputs = block(self.rank, count), [blank(count) for _ in range(self.size)]
            dist.all_gather(outputs, data, async_op=True)
            dist.all_reduce(data, async_op=True)
            received = block(self.rank, count)
            dist.isend(received, 1) if self.rank == 0 else dist.irecv(received, 0)
            self.platform.synchronize()
            self.same([data, outputs[1]], [self.total(count), block(1, count)])
            self.same(received, block(0, count))

    def test_a_capture_may_follow_a_future_of_a_list(self):
        outputs = [blank(4) for _ in range(self.size)]
        data = block(self.rank, 4)
        dist.all_gather(outputs, data, async_op=True).get_future().wait()
        with self.platform.capture() as graph:
            dist.all_gather(outputs, data, async_op=True).wait()
        data += 1
        graph.replay()
        self.same(outputs, [block(rank, 4) + 1 for rank in range(self.size)])
        graph.reset()


class OverIpc(OrderOnGpu, Case):
    transport = "ipc"

    def test_posting_lists_does_not_wait_for_the_peer(self):
        lists = [[blank(4) for _ in range(self.size)] for _ in range(3)]
        data = block(self.rank, 4)
        self.post_early(lambda: [dist.all_gather(out, data, async_op=True) for out in lists])
        self.check_sum()
        self.same(lists, [[block(rank, 4) for rank in range(self.size)]] * 3)
