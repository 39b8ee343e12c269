"""muster.Group, which needs no PyTorch."""

import concurrent.futures
import ctypes
import gc
import importlib.util
import itertools
import os
import unittest
import weakref

import muster
import ranks
import stand_ins
from muster._arrays import _DLTensor

if not importlib.util.find_spec("numpy"):
    raise unittest.SkipTest("NumPy is not installed")

import numpy as np
from numpy.lib.stride_tricks import as_strided


class Case(ranks.Case):
    def open(self, **more):
        self.listener.close()
        self.sync()
        address = f"tcp://127.0.0.1:{self.port}"
        return muster.Group(address, rank=self.rank, world_size=self.size, **more)

    def same(self, actual, expected):
        self.assertEqual(actual.tolist(), list(expected))

    def raises(self, pattern):
        return self.assertRaisesRegex(muster.Error, pattern)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@ranks.on_cpu_only
class Operations(Case):
    size = 3
    shares_job = True

    def start(self):
        self.group = self.open()

    def finish(self):
        self.group.close()

    def test_reductions(self):
        self.group.all_reduce(data := np.array([self.rank, 1.0]))
        self.same(data, [3, 3])
        self.group.all_reduce(np.int8([self.rank]), out := np.int8([9]), op="max")
        self.same(out, [2])
        self.group.reduce(data := np.array([1j * self.rank]), 1, op="avg")
        self.same(data, [1j if self.rank == 1 else 1j * self.rank])
        self.group.reduce_scatter(np.arange(3), out := np.array([9]))
        self.same(out, [3 * self.rank])

    def test_moving(self):
        self.group.broadcast(data := np.float16([self.rank]), 2)
        self.same(data, [2])
        self.group.all_gather(np.array(self.rank == 1), out := np.ones(3, bool))
        self.same(out, [False, True, False])
        whole = np.zeros(3, int) if self.rank == 1 else None
        self.group.gather(np.array([self.rank + 5]), whole, 1)
        self.group.scatter(whole, out := np.array([0]), 1)
        self.same(out, [self.rank + 5])
        self.group.all_to_all(np.arange(3) + 10 * self.rank, out := np.zeros(3, int))
        self.same(out, [self.rank, 10 + self.rank, 20 + self.rank])

    def test_any_type_can_be_moved(self):
        for dtype in ("u2", ">f8", "M8[s]", "U3", "g", "c16", "i1,f8"):
            expected = np.array([1, 2, 2, 3, 3, 3]).astype(dtype)
            own, out = np.full(self.rank + 1, self.rank + 1).astype(dtype), np.zeros(6, dtype)
            self.group.all_gather_v(own, out, [1, 2, 3])
            self.same(out, expected.tolist())
            self.group.send(own, self.rank)
            self.assertEqual(self.group.recv(out, None, accept_fewer=True).count, len(own))
            self.sync()

    def test_counts_for_each_rank(self):
        group, rank, counts = self.group, self.rank, np.array([2, 0, 1])
        part = np.zeros(counts[rank], int)
        group.reduce_scatter_v(np.arange(3), part, counts)
        group.gather_v(part, whole := np.zeros(3, int) if rank == 1 else None, counts, 1)
        group.scatter_v(whole[::-1] if rank == 1 else None, part, counts, 1)
        self.same(part, [[6, 3], [], [0]][rank])
        out = np.zeros(3 * rank, complex)
        group.all_to_all_v(np.full(3, 1j * rank), out, [0, 1, 2], [rank] * 3)
        self.same(out, np.repeat([0, 1j, 2j], rank))

    def test_scans_and_locations(self):
        self.group.scan(data := np.array([self.rank + 1]))
        self.group.exclusive_scan(data, out := np.array([-1]), op="prod")
        self.same(np.append(data, out), [(1, -1), (3, 1), (6, 3)][self.rank])
        for value in ("i4", "i8", "f4", "f8"):
            pairs = np.array([(self.rank % 2, self.rank)], np.dtype(f"{value},i4", align=True))
            self.group.all_reduce(pairs, out := pairs.copy(), op="maxloc")
            self.group.all_reduce(pairs, op="minloc")
            self.same(np.append(pairs, out), [(0, 0), (1, 1)])

    def test_elements_pair_up_by_index_whatever_the_strides(self):
        views = [np.transpose, np.flip, lambda a: a[1:, ::2], lambda a: a[:, 1, 1:3], np.diagonal]
        for view, dtype, wrap in itertools.product(views, "bfd", (np.asarray, OnlyDLPack)):
            whole = np.arange(24, dtype=dtype).reshape(2, 3, 4)
            expected, data = whole.copy(), view(whole)
            changed = view(expected)
            data.flags.writeable = changed.flags.writeable = True
            changed *= 3
            if self.rank == 1:
                whole, expected = (data := data.copy()), changed
            self.assertTrue(self.group.all_reduce(wrap(data), wait=False).wait())
            self.same(whole, expected.tolist())

    def test_collectives_on_a_strided_array_keep_their_order(self):
        data = np.ones(4)
        self.group.all_reduce(data[::2], wait=False)
        self.group.all_reduce(data[:3:2], wait=False)
        self.group.all_reduce(data)
        self.group.all_reduce(data, wait=False)
        self.group.all_reduce(data[::3])
        self.same(data, [243, 9, 81, 27])

    def test_columns_are_exchanged_and_a_close_delivers_them(self):
        grid = np.full((2, 4), self.rank)
        left, right = (self.rank - 1) % 3, (self.rank + 1) % 3
        with self.group.subgroup(range(3)) as ring:
            ring.recv(grid[:, 0], left, wait=False)
            sends = [(grid[:, 2], right), (grid[:, 1], left, 1)]
            ring.batch(sends, [(grid[:, 3], right, 1)], wait=False)
        self.same(grid, [[left, self.rank, self.rank, right]] * 2)

    def test_an_array_in_shared_memory(self):
        data = muster.empty((300, 1000), "f4")[100:]
        gc.collect()
        data[:] = self.rank
        self.group.all_reduce(data)
        self.assertTrue(data.shape == (200, 1000) and data.dtype == "f4" and (data == 3).all())
        self.assertEqual([muster.empty(shape).shape for shape in (0, 2, ())], [(0,), (2,), ()])

    def test_transfers_keep_their_arrays_alive(self):
        data = np.full(100_000, self.rank)
        kept = weakref.ref(data)
        sending = self.group.send(data, (self.rank + 1) % 3, tag=4, wait=False)
        del data
        gc.collect()
        self.assertFalse(sending.wait(0) or kept() is None)
        self.sync()
        work = self.group.recv(out := np.zeros(100_000, int), None, tag=4)
        self.assertEqual({work.source, *out.tolist()}, {(self.rank - 1) % 3})
        self.assertTrue(sending.wait() and kept() is None)

    def test_dlpack(self):
        data = np.arange(6, dtype=np.float32).reshape(3, 2)
        self.group.all_reduce(OnlyDLPack(data[1:]))
        self.same(data.ravel(), [0, 1, 6, 9, 12, 15])

    def test_a_scalar_is_read_while_it_lives(self):
        if self.rank > 0:
            self.sync()
        self.group.barrier(wait=False)  # so that on rank 0 the input is read later
        work = self.group.all_reduce(np.ones(5).sum(), out := np.zeros(1), wait=False)
        others = [np.full(1, 1000.0) for _ in range(8)]  # they take whatever memory was freed
        if self.rank == 0:
            self.sync()
        self.assertTrue(work.wait() and others)
        self.same(out, [15])

    def test_a_read_only_array_is_an_input_through_dlpack_too(self):
        self.group.all_reduce(OnlyDLPack(np.frombuffer(np.ones(1).tobytes())), out := np.zeros(1))
        self.same(out, [3])

    def test_outputs_whose_result_would_be_lost_are_refused(self):
        class Copying(OnlyDLPack):
            def __init__(self):
                super().__init__(np.ones(3))
                self.__dlpack__ = lambda **options: np.ones(3).__dlpack__(**options)

        for temporary in (np.ones(5).sum(), Copying()):
            with self.assertRaisesRegex(TypeError, "only copies"):
                self.group.all_reduce(temporary)
        with self.raises("read-only"):
            self.group.all_reduce(OnlyDLPack(np.frombuffer(bytes(8))))

    @unittest.skipUnless(importlib.util.find_spec("torch"), "PyTorch is not installed")
    def test_a_negative_view_is_refused(self):
        import torch

        with self.raises("negative view"):
            self.group.send(torch._neg_view(torch.ones(1)), 0)

    def test_a_rank_of_the_c_library_can_take_part_in_a_split(self):
        if self.rank == 0:
            child = ctypes.c_void_p()
            self.assertEqual(self.group._handle.call("group_split", 0, 0, ctypes.byref(child)), 0)
            child = muster.Group._adopt(child)
        else:
            child = self.group.split(0)
        with child:
            child.all_reduce(count := np.ones(1))
            self.same(count, [3])

    def test_split(self):
        child = self.group.split(None if self.rank == 1 else 0, -self.rank)
        self.assertEqual(child is None, self.rank == 1)
        if child:
            with child:
                self.assertEqual((child.size, child.parent_rank(0), child.device), (2, 2, None))

    def test_bad_arguments_leave_the_group_intact(self):
        group, one = self.group, np.zeros(1)
        for text, call in (
            ("pointers to Python objects", lambda: group.send(np.array([self]), 0)),
            ("share their memory", lambda: group.all_reduce(as_strided(one, (2,), (0,)))),
            ("op minloc does not apply", lambda: group.all_reduce(one, op="minloc")),
            ("align=True", lambda: group.all_reduce(np.zeros(1, "f8,i4"), op="minloc")),
            ("op min does not apply", lambda: group.all_reduce(np.zeros(1, "i4,i4"), op="min")),
            ("pointers to Python objects", lambda: muster.empty(1, object)),
            ("negative length", lambda: muster.empty((-1, -1))),
            ("read-only", lambda: group.all_reduce(np.frombuffer(bytes(8)))),
            ("no arrays of uint16", lambda: group.all_reduce(np.uint16([1]))),
            ("byte order", lambda: group.all_reduce(one.astype(one.dtype.newbyteorder()))),
            ("1 and 2 elements", lambda: group.all_gather(one, np.zeros(2))),
            ("differ in their type", lambda: group.all_reduce(one, np.zeros(1, int))),
            ("op must be one of", lambda: group.all_reduce(one, op="mean")),
            ("does not apply to complex", lambda: group.all_reduce(one + 1j, op="max")),
            ("peer is rank 3", lambda: group.send(one, 3)),
            ("out of range", lambda: group.send(one, 2**32)),
            ("NUL", lambda: muster.Group(name="a\0b")),
            ("seconds above 0", lambda: muster.Group(timeout=-1)),
        ):
            with self.raises(text):
                call()
        with self.assertRaisesRegex(TypeError, "not list"):
            group.all_reduce([1])
        group.barrier()


@ranks.on_cpu_only
class Faults(Case):
    size = 3

    def test_survivors_go_on(self):
        group = self.open()
        group.barrier()
        work = None if self.rank == 1 else group.barrier(wait=False)
        self.sync()
        if self.rank == 1:
            self.die()
        with self.raises("rank 1 .* died") as caught:
            work.wait()
        self.assertEqual((caught.exception.status, group.lost()), (muster.Status.PEER_LOST, [1]))
        with group, group.shrink(2) as survivors:
            survivors.all_reduce(data := np.array([self.rank + 1]))
            self.same(data, [4])
        with self.raises("closed"):
            group.barrier()

    def test_ctrl_c_ends_a_wait_and_the_peers_hear_why(self):
        group = self.open()
        group.ready()
        if self.rank == 0:
            with self.assertRaises(KeyboardInterrupt), group:
                self.interrupt_soon()
                group.recv(np.zeros(1), 1)
        else:
            with self.raises("rank 0 aborted the group: .*KeyboardInterrupt"):
                group.barrier()

    def test_ctrl_c_ends_a_split_and_a_shrink(self):
        group = self.open()
        group.ready()
        for call in (lambda: group.split(0), group.shrink) if self.rank == 0 else ():
            with self.assertRaises(KeyboardInterrupt):
                self.interrupt_soon()
                call()
        self.sync()
        group.close()

    def test_closing_frees_a_thread_that_waits(self):
        group = self.open()
        group.ready()
        if self.rank == 0:
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                waiting = pool.submit(group.barrier)
                while not group._handle.waiters:
                    pass
                group.close()
                self.assertRegex(str(waiting.exception()), "another thread waited")
        self.sync()

    def test_closing_raises_a_failure_that_no_wait_has(self):
        group = self.open()
        group.ready()
        if self.rank == 0:
            group.barrier(wait=False)
        self.sync()
        if self.rank == 1:
            group.abort("no more")
        if self.rank == 0:
            with self.raises("no more"):
                group.close()
        self.sync()


class StandInArray:
    def __init__(self, pointer, count, ordinal):
        self.shape = (ctypes.c_int64 * 1)(count)
        self.tensor = _DLTensor(pointer, 2, ordinal, 1, 2, 32, 1, self.shape)

    def __dlpack_device__(self):
        return 2, self.tensor.device_id

    def __dlpack__(self, stream):
        self.stream = stream
        make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        return make(("PyCapsule_New", ctypes.pythonapi))(ctypes.byref(self.tensor), b"dltensor", 0)


class Cuda(Case):
    @ranks.on_cpu_only
    @stand_ins.are_needed
    def test_on_the_stand_ins(self):
        os.environ["MUSTER_NCCL_LIBRARY"] = str(stand_ins.FOLDER / "libnccl.so.2")
        gpu = stand_ins.Gpu(self.rank)
        pointer = gpu.upload([self.rank, 2])
        with self.open(device=f"cuda:{self.rank}") as group:
            group.all_reduce(array := StandInArray(pointer, 2, self.rank), wait=False).wait_stream()
            self.assertEqual((gpu.download(pointer, 2), array.stream), ([1, 4], 1))
            group.all_reduce(on_host := np.ones(1))
            self.same(on_host, [2])
            with self.raises(f"array is on cuda:7, but the group is on cuda:{self.rank}"):
                group.all_reduce(StandInArray(pointer, 2, 7))

    @ranks.on_cpu_only
    @stand_ins.are_needed
    def test_a_failure_comes_before_the_stream_goes_on(self):
        os.environ["MUSTER_NCCL_LIBRARY"] = str(stand_ins.FOLDER / "libnccl.so.2")
        gpu = stand_ins.Gpu(self.rank)
        pointer = gpu.upload([1])
        group = self.open(device=f"cuda:{self.rank}")
        group.all_reduce(array := StandInArray(pointer, 1, self.rank))
        if self.rank == 1:
            group.recv(np.ones(1), 0)
            self.die()
        with self.raises("rank 1 .* died") as caught:
            group.all_reduce(array, wait=False).wait_stream()
            group.send(np.ones(1), 1, wait=False)
            gpu.download(pointer, 1)
        self.assertEqual(caught.exception.status, muster.Status.PEER_LOST)
        group.close()

    @ranks.on_cpu_only
    @stand_ins.are_needed
    def test_a_group_is_suspended_and_resumed(self):
        os.environ["MUSTER_NCCL_LIBRARY"] = str(stand_ins.FOLDER / "libnccl.so.2")
        gpu = stand_ins.Gpu(self.rank)
        array = StandInArray(pointer := gpu.upload([1]), 1, self.rank)
        before = gpu.used_bytes()
        group = self.open(device=f"cuda:{self.rank}")
        ways = (group.suspend, group.resume), (muster.suspend_all, muster.resume_all)
        for suspend, resume in ways:
            group.all_reduce(array, wait=False)
            suspend()
            self.assertEqual((group.is_suspended, gpu.used_bytes()), (True, before))
            with self.raises("is suspended"):
                group.all_reduce(array)
            resume()
        self.assertEqual((group.is_suspended, gpu.download(pointer, 1)), (False, [4]))
        with self.raises("rank 1 called barrier"):
            group.barrier() if self.rank == 1 else muster.suspend_all()
        group.close()

    @ranks.on_cpu_only
    @stand_ins.are_needed
    def test_reclaim_waits_for_the_peers_mapping(self):
        gpu, count = stand_ins.Gpu(0), 300_000
        os.environ["MUSTER_GPU_TRANSPORT"] = "auto"
        with self.open(device="cuda:0") as group:
            group.broadcast(StandInArray(pointer := gpu.upload([0] * count), count, 0), 0)
            self.assertEqual(gpu.mappings(), self.rank)
            self.sync()
            gpu.cuda.cuMemFree_v2(pointer)
            group.reclaim()
            self.sync()
            self.assertEqual(gpu.mappings(), 0)

    @ranks.on_gpu_only
    def test_on_pytorchs_tensors(self):
        import torch

        data, stream = torch.zeros(8, dtype=torch.bfloat16, device="cuda"), torch.cuda.Stream()
        with self.open(device="cuda:0") as group:
            torch.cuda._sleep(100_000_000)
            group.all_reduce(data.add_(self.rank + 1)[4:], stream=stream.cuda_stream)
            self.same(data, [self.rank + 1] * 4 + [3] * 4)
