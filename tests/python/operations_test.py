"""Every operation of torch.distributed, on the CPU or the GPU."""

import functools
import gc
import unittest
import weakref
from datetime import timedelta

import muster
import ranks
from torch_ranks import DEVICE, Case, blank, block, dist, strided, torch

Op = dist.ReduceOp


def finish(work):
    return work is None or work.wait()


def in_each_form(test):
    """Synchronous and not, on contiguous tensors and others."""

    @functools.wraps(test)
    def run(self):
        for async_op in (False, True):
            for lay in (torch.clone, strided):
                test(self, lay, {"async_op": async_op})

    return run


class Operations(Case):
    size = 2 if ranks.ON_GPU else 3
    shares_job = True

    def start(self):
        self.init()
        self.everyone = range(self.size)
        self.next, self.previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size

    def blocks(self, *shape, **more):
        return [block(rank, *shape, **more) for rank in self.everyone]

    @in_each_form
    def test_broadcast(self, lay, how):
        data = lay(block(self.rank, 3, 4))
        finish(dist.broadcast(data, 1, **how))
        self.same(data, block(1, 3, 4))

    @in_each_form
    def test_all_reduce_and_reduce(self, lay, how):
        data = lay(block(self.rank, 3, 4))
        finish(dist.all_reduce(data, **how))
        self.same(data, sum(self.blocks(3, 4)))
        data = lay(block(self.rank, 5))
        finish(dist.reduce(data, 1, **how))
        self.same(data, sum(self.blocks(5)) if self.rank == 1 else block(self.rank, 5))

    @in_each_form
    def test_all_gather(self, lay, how):
        whole = lay(blank(self.size * 2, 3))
        finish(dist.all_gather_into_tensor(whole, lay(block(self.rank, 2, 3)), **how))
        self.same(whole, torch.cat(self.blocks(2, 3)))
        for lengths in ([2] * self.size, self.everyone):
            outputs = [lay(blank(n, 3)) for n in lengths]
            finish(dist.all_gather(outputs, lay(block(self.rank, lengths[self.rank], 3)), **how))
            self.same(outputs, [block(rank, n, 3) for rank, n in enumerate(lengths)])

    @in_each_form
    def test_reduce_scatter(self, lay, how):
        out = lay(blank(4))
        finish(dist.reduce_scatter_tensor(out, lay(block(self.rank, self.size * 4)), **how))
        self.same(out, sum(self.blocks(self.size * 4)).chunk(self.size)[self.rank])
        for lengths in ([2] * self.size, range(1, self.size + 1)):
            out = lay(blank(lengths[self.rank]))
            inputs = [lay(block(self.rank, n) + to) for to, n in enumerate(lengths)]
            finish(dist.reduce_scatter(out, inputs, **how))
            self.same(out, sum(self.blocks(len(out))) + self.rank * self.size)

    @in_each_form
    def test_gather_and_scatter(self, lay, how):
        blocks = [lay(blank(2, 2)) for _ in self.everyone] if self.rank == 1 else None
        finish(dist.gather(lay(block(self.rank, 2, 2)), blocks, 1, **how))
        if self.rank == 1:
            self.same(blocks, self.blocks(2, 2))
        out = lay(blank(2, 2))
        finish(dist.scatter(out, blocks, 1, **how))
        self.same(out, block(self.rank, 2, 2))

    @unittest.skipUnless(hasattr(dist, "gather_single"), "this PyTorch has no gather_single")
    @in_each_form
    def test_gather_single(self, lay, how):
        whole = lay(blank(self.size, 2)) if self.rank == 1 else None
        finish(dist.gather_single(lay(block(self.rank, 2)), whole, 1, **how))
        if self.rank == 1:
            self.same(whole, torch.stack(self.blocks(2)))

    @in_each_form
    def test_all_to_all(self, lay, how):
        out = lay(blank(self.size, 2))
        finish(dist.all_to_all_single(out, lay(block(self.rank, self.size, 2)), **how))
        self.same(out, torch.stack(self.blocks(self.size, 2))[:, self.rank])
        lengths = [self.rank + peer for peer in self.everyone]
        inputs = [lay(block(self.rank, n, 2)) for n in lengths]
        expected = [block(peer, n, 2) for peer, n in enumerate(lengths)]
        outputs = [lay(blank(n, 2)) for n in lengths]
        finish(dist.all_to_all(outputs, inputs, **how))
        self.same(outputs, expected)
        out = lay(blank(sum(lengths), 2))
        finish(dist.all_to_all_single(out, lay(torch.cat(inputs)), lengths, lengths, **how))
        self.same(out, torch.cat(expected))

    def test_all_gather_from_its_own_block(self):
        whole = blank(self.size, 4)
        whole[self.rank] = block(self.rank, 4)
        dist.all_gather_into_tensor(whole, whole[self.rank])
        self.same(whole, torch.stack(self.blocks(4)))

    def test_reduce_ops(self):
        every = torch.stack(self.blocks(6))
        cases = [(Op.PRODUCT, every.prod(0)), (Op.MIN, every.amin(0)), (Op.MAX, every.amax(0))]
        cases += [(Op.AVG, every.mean(0)), (dist._make_nccl_premul_sum(0.5), every.sum(0) / 2)]
        cases += [(dist._make_nccl_premul_sum(blank(1) + 2), every.sum(0) * 2)]
        for op, expected in cases:
            data = block(self.rank, 6)
            dist.all_reduce(data, op)
            torch.testing.assert_close(data, expected)

    @ranks.on_cpu_only
    def test_bitwise_ops(self):
        for op, fold in ((Op.BAND, "and"), (Op.BOR, "or"), (Op.BXOR, "xor")):
            data = block(self.rank, 9, dtype=torch.int16)
            dist.all_reduce(data, op)
            every = self.blocks(9, dtype=torch.int16)
            self.same(data, functools.reduce(getattr(torch, f"bitwise_{fold}"), every))

    def test_dtypes(self):
        names = "int8 uint8 int32 int64 float16 bfloat16 float64 complex64 complex128 bool"
        for dtype in (getattr(torch, name) for name in names.split()):
            data = block(self.rank, 7, dtype=dtype)
            dist.group.WORLD.allreduce([data]).wait()  # which passes complex tensors as they are
            self.same(data, functools.reduce(torch.add, self.blocks(7, dtype=dtype)))
        for dtype in (torch.uint16, torch.float8_e4m3fn, torch.float8_e5m2fnuz):
            data = block(self.rank, 8, dtype=torch.uint8)
            dist.broadcast(data.view(dtype), 1)
            self.same(data, block(1, 8, dtype=torch.uint8))

    def test_unusual_tensors(self):
        with torch.inference_mode():
            inferred = strided(block(self.rank, 4))
        leaf = strided(block(self.rank, 4)).requires_grad_()
        scalar = blank() + 1
        for tensor in (inferred, leaf, scalar, blank(0, 3)):
            dist.group.WORLD.allreduce([tensor]).wait()
        self.same([inferred, leaf.detach()], [sum(self.blocks(4))] * 2)
        self.assertEqual(scalar.item(), self.size)

    def test_sparse_all_reduce(self):
        dense = [block(rank, 6, 2) * (block(rank, 6, 1) > 4 * rank) for rank in self.everyone]
        data = dense[self.rank].to_sparse(1)
        self.same(dist.all_reduce(data, async_op=True).get_future().wait()[0], data)
        self.same(data.to_dense(), sum(dense))

    def test_sends_that_cross(self):
        for lay in (torch.clone, strided):
            out = lay(blank(100_000))
            works = [dist.isend(lay(block(self.rank, 100_000)), self.next, tag=3)]
            works += [dist.irecv(out, self.previous, tag=3)]
            self.assertTrue(all(work.wait() for work in works))
            self.same(out, block(self.previous, 100_000))

    def test_batch_isend_irecv(self):
        peers, outputs = (self.previous, self.rank), [blank(9), blank(9)]
        ops = [dist.P2POp(dist.irecv, *pair) for pair in zip(outputs, peers, strict=True)]
        ops += [dist.P2POp(dist.isend, block(self.rank, 9), to) for to in (self.next, self.rank)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        self.same(outputs, [block(peer, 9) for peer in peers])

    def test_a_batch_of_large_transfers_that_cross(self):
        count = 4 << 20
        outputs = [strided(blank(count)), blank(count)]
        ops = [dist.P2POp(dist.isend, block(self.rank + n, count), self.next) for n in (0, 1)]
        ops += [dist.P2POp(dist.irecv, out, self.previous) for out in outputs]
        (work,) = dist.batch_isend_irecv(ops)
        work.wait()
        self.same(outputs, [block(self.previous + n, count) for n in (0, 1)])

    def test_tags_and_any_source_on_the_cpu(self):
        if self.rank > 0:
            for work in [dist.isend(torch.tensor([self.rank, tag]), 0, tag=tag) for tag in (1, 2)]:
                work.wait()
        for tag in (2, 1) if self.rank == 0 else ():
            outputs = [torch.tensor([0, 0]) for _ in range(1, self.size)]
            sources = [dist.recv(out, tag=tag) for out in outputs]
            self.assertEqual([out.tolist() for out in outputs], [[s, tag] for s in sources])
            self.assertEqual(sorted(sources), list(range(1, self.size)))

    def test_coalescing(self):
        for device, async_ops in ((None, False), (None, True), (DEVICE, False), (DEVICE, True)):
            coalescing = functools.partial(dist._coalescing_manager, None, device, async_ops)
            sums = [block(self.rank, n) for n in (2, 3)]
            wholes, parts = [blank(self.size * n) for n in (2, 3)], [blank(2), blank(3)]
            with coalescing() as first:
                list(map(dist.all_reduce, sums))
            first.wait()
            with coalescing() as second:
                list(map(dist.all_gather_into_tensor, wholes, sums))
            second.wait()
            with coalescing() as third:
                list(map(dist.reduce_scatter_tensor, parts, wholes))
            third.wait()
            self.same(parts, [sum(self.blocks(n)) * self.size for n in (2, 3)])

    def test_coalescing_unlike_calls(self):
        out, data = blank(3), block(self.rank, 3)
        with dist._coalescing_manager(device=DEVICE, async_ops=True) as manager:
            dist.irecv(out, self.previous)
            dist.broadcast(data, 1)
            dist.isend(block(self.rank, 3), self.next)
        (work,) = manager.works
        self.assertEqual(len(work.get_future().wait()), 3)
        self.same([out, data], [block(self.previous, 3), block(1, 3)])

    def test_objects(self):
        gathered, shared = [None] * self.size, [{"rank": self.rank}]
        dist.all_gather_object(gathered, "x" * self.rank)
        dist.broadcast_object_list(shared, 1)
        self.assertEqual((gathered, shared), (["x" * r for r in self.everyone], [{"rank": 1}]))
        if self.rank == 0:
            dist.send_object_list([(1, "two")], 1)
        if self.rank == 1:
            self.assertEqual((dist.recv_object_list(shared, 0), shared), (0, [(1, "two")]))

    def test_futures(self):
        def reduce_again(future):
            return dist.all_reduce(future.value()[0] * 2, async_op=True).get_future().wait()[0]

        if self.rank == 0:
            self.sync()  # so that on the other ranks the callback cannot run here and now
        chained = dist.all_reduce(strided(block(self.rank, 5)), async_op=True)
        chained = chained if ranks.ON_GPU else chained.get_future().then(reduce_again)
        if self.rank > 0:
            self.sync()
        chained = chained.get_future().then(reduce_again) if ranks.ON_GPU else chained
        self.same(chained.wait(), sum(self.blocks(5)) * 2 * self.size)

    def test_polling_and_timed_waits(self):
        polled, timed = strided(block(self.rank, 5)), strided(block(self.rank, 5))
        work = dist.all_reduce(polled, async_op=True)
        while not work.is_completed():
            pass
        dist.all_reduce(timed, async_op=True).wait(timedelta(seconds=60))
        self.same([polled, timed], [sum(self.blocks(5))] * 2)

    def test_a_barrier_finishes_dropped_work(self):
        outputs = [blank(2) for _ in self.everyone]
        dist.all_gather(outputs, block(self.rank, 2), async_op=True)
        dist.barrier()
        self.same(outputs, self.blocks(2))
        dist.barrier(async_op=True).wait()

    def test_a_dropped_tensor_lasts_as_long_as_its_send(self):
        count = 1 << 20
        if self.rank == 0:
            data = block(0, count)
            storage = weakref.ref(data.untyped_storage())
            dist.isend(data, 1)
            del data
            gc.collect()
            self.assertIsNotNone(storage())
        self.sync()
        if self.rank == 1:
            out = blank(count)
            dist.recv(out, 0)
            self.same(out, block(0, count))
        if self.rank == 0:
            muster.torch.flush()
            self.assertIsNone(storage())

    def test_dropped_work_does_not_pile_up(self):
        storages = []
        for _ in range(20):
            data = blank(4)
            storages.append(weakref.ref(data.untyped_storage()))
            dist.all_reduce(data, async_op=True)
            dist.all_reduce(blank(1), async_op=True).wait(timedelta(seconds=60))
        self.assertLessEqual(sum(storage() is not None for storage in storages), 3)

    def test_bad_arguments_leave_the_group_intact(self):
        world, one = dist.group.WORLD, blank(1)
        many = blank(self.size)
        for error, text, call in (
            (ValueError, "needed", lambda: dist.all_gather_into_tensor(blank(99), one)),
            (TypeError, "one dtype", lambda: dist.all_gather_into_tensor(many.int(), one)),
            (ValueError, "list has 1 tensors", lambda: dist.all_gather([one], one)),
            (ValueError, "root is rank 9", lambda: world.broadcast(one, 9)),
            (ValueError, "peer is rank -1", lambda: world.recv([one], -1, 0)),
            (ValueError, "tag -1", lambda: dist.isend(one, self.next, tag=-1)),
            (ValueError, "does not apply to f32", lambda: dist.all_reduce(one, Op.BOR)),
            (ValueError, "complex", lambda: world.allreduce(one.cfloat(), Op.MAX)),
            (TypeError, "cannot reduce", lambda: dist.all_reduce(blank(1, dtype=torch.uint16))),
            (ValueError, "splits", lambda: dist.all_to_all_single(many, many, [9], [9])),
            (ValueError, "one tensor", lambda: world.allreduce([one, one])),
        ):
            with self.assertRaisesRegex(error, text):
                call()
        self.check_sum()

    @ranks.on_cpu_only
    def test_the_profiler_sees_calls(self):
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(blank(3))
        (event,) = (e for e in profile.function_events if e.name == "muster:all_reduce")
        self.assertEqual(event.input_shapes, [[3]])

    # ---- Streams ----

    def hold_up(self):
        """Makes the current stream late."""
        torch.cuda._sleep(100_000_000)

    @ranks.on_gpu_only
    def test_calls_follow_the_current_stream(self):
        for async_op in (False, True):
            data, filling = blank(1000), block(self.rank, 1000)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                self.hold_up()
                data.copy_(filling)
                finish(dist.all_reduce(data, async_op=async_op))
                self.same(data, sum(self.blocks(1000)))

    @ranks.on_gpu_only
    def test_memory_is_not_reused_under_another_stream(self):
        count, other = 1 << 18, torch.cuda.Stream()
        outputs, data = [blank(count) for _ in self.everyone], block(self.rank, count)
        work = dist.all_gather(outputs, data, async_op=True)
        torch.cuda.synchronize()
        with torch.cuda.stream(other):
            self.hold_up()
            work.wait()
        # The gathered blocks have yet to be copied out of their buffer, which has been freed.
        spoilers = [blank(count * self.size) for _ in range(4)]
        work.wait()
        self.same(outputs, self.blocks(count))
        del spoilers

    @ranks.on_gpu_only
    def test_graphs(self):
        data, graph = blank(64), torch.cuda.CUDAGraph()

        def step():
            dist.all_reduce(data)
            dist.all_reduce(data, async_op=True).wait()
            dist.all_reduce(data, async_op=True).get_future().wait()

        step()
        muster.torch.flush()
        with torch.cuda.graph(graph):
            step()
        for value in (1, 2):
            data.fill_(value)
            graph.replay()
            self.same(data, blank(64) + value * self.size**3)
        muster.torch.flush()
