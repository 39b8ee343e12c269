"""What muster.Group offers in place of mpi4py, as far as it needs no NumPy."""

import array
import concurrent.futures
import ctypes
import os
import socket
import tempfile
import time

import muster
import ranks


class Case(ranks.Case):
    def open(self):
        self.listener.close()
        self.sync()
        return muster.Group(f"tcp://127.0.0.1:{self.port}", rank=self.rank, world_size=self.size)

    def raises(self, pattern):
        return self.assertRaisesRegex(muster.Error, pattern)


@ranks.on_cpu_only
class Healthy(Case):
    size = 3
    shares_job = True

    def start(self):
        self.group = self.open()
        self.next, self.previous = (self.rank + 1) % 3, (self.rank - 1) % 3

    def finish(self):
        self.group.close()

    def test_collectives_on_objects(self):
        group, rank = self.group, self.rank
        texts = ["", "é" * 50_000, "c"]
        self.assertEqual(group.broadcast_object({"from": rank}, 1), {"from": 1})
        for text in ("x" * n for n in (*range(100, 115), 100_000)):
            self.assertEqual(group.broadcast_object(text * rank, 1), text)
        self.assertEqual(group.all_gather_object(texts[rank]), texts)
        self.assertEqual(group.gather_object(texts[rank], 2), texts if rank == 2 else None)
        self.assertEqual(group.scatter_object(None if rank else texts, 0), texts[rank])
        swapped = group.all_to_all_object([(rank, text) for text in texts])
        self.assertEqual(swapped, [(sender, texts[rank]) for sender in range(3)])
        self.assertEqual(group.all_reduce_object([rank]), [0, 1, 2])
        self.assertEqual(group.all_reduce_object(rank, max), 2)

    def test_objects_of_any_size_from_any_thread_and_rank(self):
        sizes = [0, 1, *range(3975, 3990), 70_000, 70_001, 70_002, 3_000_000]
        group, senders = self.group, (1, 2)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            if self.rank in senders:
                list(pool.map(lambda n: group.send_object(bytes([self.rank]) * n, 0), sizes))
            else:
                got = sorted(pool.map(lambda _: group.recv_any_object(), sizes * 2))
                self.assertTrue(got == [(r, bytes([r]) * n) for r in senders for n in sizes])

    def test_objects_keep_their_order_and_stay_apart_from_arrays(self):
        group, values = self.group, ["x" * 100_000, None, 7]
        receiving = group.recv(
            data := bytearray(8000), None, tag=None, accept_fewer=True, wait=False
        )
        works = [group.send_object(value, self.next, wait=False) for value in values]
        works.append(group.send_object("tagged", self.next, tag=5, wait=False))
        self.assertEqual(group.recv_object(None, tag=5), "tagged")
        self.assertIsNone(group.peek(tag=None, timeout=0))
        group.send(b"array", self.next)
        self.assertEqual([group.recv_object(self.previous) for _ in values], values)
        self.assertTrue(all(work.wait() for work in [receiving, *works]))
        self.assertEqual(data[: receiving.count], b"array")

    def test_calls_that_outlast_a_slice_of_waiting(self):
        group, data = self.group, array.array("h", [0, 0])
        for call in (
            lambda: group.send_object(5, 0) if self.rank else group.recv_object(1) == 5,
            lambda: group.send(data, 0) if self.rank else group.recv(data, 1).count == 2,
        ):
            time.sleep(0.1 * (self.rank == 1))
            self.assertTrue(self.rank == 2 or call())

    def test_buffers(self):
        group = self.group
        group.all_gather(b"abc"[self.rank :][:1], out := bytearray(3))
        self.assertEqual(out, b"abc")
        group.broadcast(memoryview(out := bytearray(b"%d---%d" % (self.rank, self.rank)))[::-4], 2)
        self.assertEqual(out, b"2---2")
        group.all_reduce(array.array("d", [1.5]), total := (ctypes.c_double * 1)())
        self.assertEqual(total[0], 4.5)
        with self.raises("read-only"):
            group.all_reduce(b"abc")
        with self.raises("pointers to Python objects"):
            group.send((ctypes.py_object * 1)(self), 0)

    def test_a_buffer_cannot_be_resized_under_an_operation(self):
        work = self.group.recv(data := bytearray(2), self.previous, wait=False)
        self.assertRaises(BufferError, data.clear)
        self.group.send(b"ok", self.next)
        self.assertTrue(work.wait() and data == b"ok")
        data.clear()

    def test_a_peek_and_a_receive_tell_what_was_sent(self):
        group = self.group
        self.assertIsNone(group.peek(self.previous, tag=None, timeout=0.01))
        self.sync()
        if self.rank == 0:  # so that the next rank's peek outlasts its first slice
            group.peek(0, tag=99, timeout=0.1)
        group.send(array.array("i", [4, 5]), self.next, tag=8)
        self.assertEqual(group.peek(tag=None), muster.Message(self.previous, 8, 2, "int32"))
        work = group.recv(out := array.array("i", [0, 0, 9]), None, tag=None, accept_fewer=True)
        self.assertEqual((work.source, work.tag, work.count), (self.previous, 8, 2))
        self.assertEqual(out.tolist(), [4, 5, 9])
        group.batch([(b"hi", self.next)], [(out := bytearray(2), self.previous)])
        self.assertEqual(out, b"hi")

    def test_wait_any(self):
        group, data = self.group, [bytearray(1), bytearray(1)]
        works = [group.recv(data[tag], self.previous, tag=tag, wait=False) for tag in (0, 1)]
        self.assertIsNone(muster.wait_any(works, 0.01))
        for tag in (1, 0):
            self.sync()
            group.send(b"x", self.next, tag=tag)
            self.assertEqual((muster.wait_any(works), data[tag]), (tag, b"x"))
            works[tag] = None
        with self.raises("no work"):
            muster.wait_any(works)
        self.assertEqual(muster.wait_any([None, group.barrier()]), 1)

    def test_bad_arguments_leave_the_group_intact(self):
        group = self.group
        for text, call in (
            ("object's tag", lambda: group.send_object(1, 0, tag=2**30)),
            ("object's tag", lambda: group.recv_object(0, tag=None)),
            ("rank 3", lambda: group.recv_object(3)),
            ("rank 3", lambda: group.gather_object(1, 3)),
            ("each of 3 ranks, not 2", lambda: group.all_to_all_object([1, 2])),
            ("expected 3 counts", lambda: group.all_gather_v(b"a", bytearray(2), [1, 1])),
            ("not negative", lambda: group.all_gather_v(b"a", bytearray(1), [1, 1, -1])),
            ("output has 2 elements", lambda: group.all_gather_v(b"a", bytearray(2), [1] * 3)),
            ("entry 1 of the list", lambda: group.batch([(b"a", 0), (b"a", 5)])),
            ("seconds above 0", lambda: group.barrier(timeout=0)),
            ("rank 7", lambda: group.peek(7)),
        ):
            with self.raises(text):
                call()
        with self.assertRaises(TypeError):
            group.broadcast_object((n for n in ()), self.rank)
        group.barrier()


@ranks.on_cpu_only
class Faults(Case):
    def test_a_calls_own_timeout(self):
        group = self.open()
        group.ready()
        if self.rank == 0:
            with self.raises("rank 1") as caught:
                group.recv_object(1, timeout=0.1)
            self.assertEqual(caught.exception.status, muster.Status.TIMEOUT)
        self.sync()

    def test_an_interrupted_call_keeps_its_buffer_and_goes_on(self):
        with self.open() as group:
            data = bytearray([1])
            if self.rank == 0:
                with self.assertRaises(KeyboardInterrupt):
                    self.interrupt_soon()
                    group.all_reduce(data)
                self.assertRaises(BufferError, data.clear)
            self.sync()
            if self.rank == 1:
                group.all_reduce(data)
        self.assertEqual(data, b"\2")

    def test_ctrl_c_ends_a_peek_and_the_wait_for_an_object(self):
        group = self.open()
        other = group.split(0)
        with group, other:
            group.barrier()
            other.barrier()
            self.sync()
            with self.assertRaises(KeyboardInterrupt):
                self.interrupt_soon()
                group.peek() if self.rank else other.recv_object(None)
            self.sync()
            for aborted in (group, other):
                with self.raises("interrupted"):
                    aborted.recv(bytearray(1), None)

    def test_wait_any_raises_a_failure(self):
        group = self.open()
        work = group.recv(bytearray(1), 1 - self.rank, wait=False)
        group.ready()
        self.sync()
        if self.rank == 1:
            self.die()
        with self.raises("rank 1 .* died"):
            muster.wait_any([work])


@ranks.on_cpu_only
class Stores(Case):
    size = 1
    shares_job = True

    def test_keys_and_values(self):
        with (
            tempfile.TemporaryDirectory() as folder,
            muster.Store.serve("tcp://127.0.0.1:0") as host,
        ):
            for address in (f"tcp://127.0.0.1:{host.port}", f"file://{folder}/store"):
                with muster.Store(address) as store:
                    store.set("a", b"x\0y")
                    self.assertEqual((store.get("a"), store.get("b", 0.01)), (b"x\0y", None))
                    self.assertEqual((store.add("n"), store.add("n", 2**40)), (1, 2**40 + 1))
                    self.assertEqual([store.compare_set("c", "", v) for v in "12"], [b"1", b"1"])
                    self.assertTrue(store.wait(["a", "c"]))
                    store.remove("a")
                    self.assertFalse(store.wait(["a", "c"], 0))
                    with muster.Group(store=store, world_size=1) as group:
                        self.assertTrue(group.ready())
                with self.raises("closed"):
                    store.get("c")

    def test_a_wait_ends_by_its_deadline_and_a_close_stops_the_host(self):
        with muster.Store.serve("tcp://127.0.0.1:0") as host:
            with muster.Store(f"tcp://127.0.0.1:{host.port}", timeout=1) as store:
                with self.raises("absent"):
                    store.get("absent")
        self.assertRaises(ConnectionError, socket.create_connection, ("127.0.0.1", host.port))

    def test_ctrl_c_ends_a_wait_and_a_connection_that_gets_no_answer(self):
        with muster.Store.serve("tcp://127.0.0.1:0") as host:
            for call in (
                lambda: host.get("a"),
                lambda: muster.Store(f"tcp://127.0.0.1:{self.port}"),
            ):
                with self.assertRaises(KeyboardInterrupt):
                    self.interrupt_soon()
                    call()
            host.set("a", "1")


def address_of(view):
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


@ranks.on_cpu_only
class SharedMemory(Case):
    size = 1

    def test_it_lasts_while_a_view_or_an_operation_uses_it(self):
        with self.open() as group:
            view = muster.alloc(1 << 20)
            view[-1], address = 7, address_of(view)
            sending = group.send(view[1:], 0, wait=False)
            del view
            self.assertNotEqual(address_of(muster.alloc(1 << 20)), address)
            group.recv(out := bytearray(2**20 - 1), 0)
            self.assertTrue(sending.wait() and out[-1] == 7)
            self.assertEqual(address_of(muster.alloc(1 << 20)), address)

    def test_a_forked_child_does_no_harm(self):
        view = muster.alloc(10)
        view[0] = 1
        if (child := os.fork()) == 0:
            view[0] += 1
            seen, own = view[0], muster.alloc(10)
            del view
            os._exit(seen + own[0])
        self.assertEqual((os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), view[0]), (2, 1))
