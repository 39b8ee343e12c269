"""Threads, futures' callbacks and the profiler."""

import concurrent.futures
import contextlib
import gc
import time

import ranks
from torch_ranks import Case, blank, block, dist, strided, torch


@contextlib.contextmanager
def beside(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(function)
        yield running
        running.result()


@ranks.on_cpu_only
class Threads(Case):
    shares_job = True

    def start(self):
        self.init()
        self.peer = 1 - self.rank

    def test_a_receive_is_no_part_of_another_threads_batch(self):
        def listen():
            dist.recv(data := blank(3), self.peer, tag=7)
            self.same(data, block(self.peer, 3))

        with dist._coalescing_manager(device=self.device), beside(listen):
            with beside(lambda: dist.send(block(self.rank, 3), self.peer, tag=7)):
                pass

    def test_receives_beside_batches(self):
        def listen():
            for step in range(200):
                dist.recv(data := strided(blank(2)), self.peer, tag=7)
                self.same(data, blank(2) + step)

        with beside(listen):
            for step in range(200):
                note = dist.isend(blank(2) + step, self.peer, tag=7)
                got = strided(blank(4))
                ops = [(dist.isend, block(step, 4)), (dist.irecv, got)]
                dist.batch_isend_irecv([dist.P2POp(*op, self.peer) for op in ops])[0].wait()
                self.same(got, block(step, 4))
                note.wait()

    def test_two_threads_wait_for_one_work(self):
        for _ in range(50):
            work = dist.all_reduce(data := strided(blank(3) + 1), async_op=True)

            def wait(work=work, data=data):
                work.get_future().wait()
                work.wait()
                self.same(data, blank(3) + 2)

            with beside(wait):
                wait()

    def test_destroying_frees_a_thread_that_waits(self):
        def in_a_barrier(group):
            return lambda: dist.barrier(group)

        def in_a_receive(group):
            return lambda: dist.recv(blank(1), 1, group)

        def in_a_backward_pass(group):
            model = torch.nn.parallel.DistributedDataParallel(
                torch.nn.Linear(1, 1), process_group=group
            )
            return lambda: model(blank(1)).backward()

        for make_wait in (in_a_barrier, in_a_receive, in_a_backward_pass):
            wait = make_wait(group := dist.new_group())
            if self.rank == 0:

                def be_stuck(wait=wait):
                    # On a slow machine the group is gone before the call begins.
                    with self.assertRaisesRegex(
                        (RuntimeError, ValueError), "destroyed|not registered"
                    ):
                        wait()

                with beside(be_stuck):
                    time.sleep(0.2)
                    dist.destroy_process_group(group)
            self.sync()
            if self.rank == 1:
                dist.destroy_process_group(group)


def sum_of(value, count):
    """Sums of different counts, so that a wrong order is a mismatch."""
    return dist.all_reduce(blank(count) + value, async_op=True).get_future()


@ranks.on_cpu_only
class Callbacks(Case):
    """On rank 0 a future is pending when it gets its callback, and on rank 1 it is complete."""

    shares_job = True

    def start(self):
        self.init()

    def in_both_states(self, post, attach):
        if self.rank == 1:
            self.sync()
        futures = post()
        if self.rank == 1:
            futures[0].wait()
        results = attach(*futures)
        if self.rank == 0:
            self.sync()
        return [result.wait()[0][0].item() for result in results]

    def add_again(self, count):
        return lambda future: sum_of(future.value()[0][0], count).wait()

    def test_a_callbacks_collectives_come_before_later_ones(self):
        def attach(future):
            return [future.then(self.add_again(2)).then(self.add_again(3)), sum_of(5, 4)]

        self.assertEqual(self.in_both_states(lambda: [sum_of(1, 1)], attach), [8, 10])

    def test_and_after_those_that_were_posted_before_it_was_added(self):
        def attach(first, second):
            chained = second.then(self.add_again(3))
            later = first.then(self.add_again(4))
            return [later, sum_of(7, 5), chained.then(self.add_again(6))]

        posted = self.in_both_states(lambda: [sum_of(1, 1), sum_of(3, 2)], attach)
        self.assertEqual(posted, [4, 14, 24])

    def test_a_callback_of_all_futures_keeps_its_place(self):
        def attach(future):
            joined = torch.futures.collect_all([future])
            return [joined.then(lambda _: sum_of(3, 2).wait()), sum_of(5, 3)]

        self.assertEqual(self.in_both_states(lambda: [sum_of(1, 1)], attach), [6, 10])

    def test_powersgd_leaves_the_ranks_with_equal_gradients(self):
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hooks

        torch.manual_seed(0)
        layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(6)))
        model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.016)
        model.register_comm_hook(hooks.PowerSGDState(None, 2, 2), hooks.powerSGD_hook)
        torch.manual_seed(self.rank)
        for _ in range(12):
            model.zero_grad()
            model(torch.randn(8, 64)).square().mean().backward()
            own = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
            dist.broadcast(first := own.clone(), 0)
            self.same(own, first)


@ranks.on_cpu_only
class Profiler(Case):
    shares_job = True

    def start(self):
        self.init()

    def test_an_event_ends_with_its_operation_and_not_with_the_wait(self):
        with torch.autograd.profiler.profile() as profile:
            if self.rank == 1:
                self.sync()
            work = dist.all_reduce(blank(3), async_op=True)
            with torch.autograd.profiler.record_function("before the peer"):
                pass
            if self.rank == 0:
                self.sync()
            work.get_future().wait()
            with torch.autograd.profiler.record_function("before the wait"):
                pass
            work.wait()
        ends = {event.name: event.time_range.end for event in profile.function_events}
        self.assertLessEqual(ends["muster:all_reduce"], ends["before the wait"])
        if self.rank == 0:
            self.assertGreaterEqual(ends["muster:all_reduce"], ends["before the peer"])

    def test_work_may_outlast_its_profile(self):
        for is_pending in (False, True):
            if is_pending and self.rank == 1:
                self.sync()
            with torch.profiler.profile() as profile:
                works = [dist.all_reduce(blank(5), async_op=True) for _ in range(600)]
            del profile
            gc.collect()
            zeros = [bytearray(1 << bits) for bits in range(12, 21) for _ in range(8)]
            if is_pending and self.rank == 0:
                self.sync()
            for work in works:
                work.wait()
            self.assertEqual(sum(len(some) - some.count(0) for some in zeros), 0)
