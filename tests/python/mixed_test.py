"""A C rank, tests/mixed/rank.c, among ranks of PyTorch's NCCL backend.

With a GPU those are stock PyTorch. Without one they use PyTorch's rendezvous and store, and make
ProcessGroupNCCL's calls on the stand-in NCCL.
"""

import ctypes
import importlib.util
import os
import subprocess
import unittest
from ctypes import byref, c_size_t, c_void_p

import ranks
import stand_ins
from torch_ranks import DEVICE, Case, dist, torch

PROGRAM = ranks.BUILD / "bin" / "mixed_rank"
COUNT = 1000


class StockPyTorch:
    def __init__(self, is_eager):
        torch.cuda.set_device(DEVICE)
        dist.init_process_group("nccl", device_id=DEVICE if is_eager else None)
        self.send, self.recv, self.broadcast = dist.send, dist.recv, dist.broadcast
        self.all_reduce, self.barrier = dist.all_reduce, dist.barrier

    def make(self, value, blocks=1):
        return torch.full((blocks * COUNT,), float(value), device=DEVICE)

    def read(self, data):
        return data.tolist()

    def swap(self, data, to, out, source):
        ops = [dist.P2POp(dist.isend, data, to), dist.P2POp(dist.irecv, out, source)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()


class Imitation:
    class Id(ctypes.Structure):
        _fields_ = [("bytes", ctypes.c_ubyte * 128)]

    F32, SUM = 7, 0

    def __init__(self, is_eager):
        store, self.rank, self.size = next(dist.rendezvous("env://"))
        for prefix in ("default_pg", "0/", "cuda/"):
            store = dist.PrefixStore(prefix, store)
        self.store, self.is_eager, self.comms = store, is_eager, {}
        self.gpu = stand_ins.Gpu(0)
        self.nccl = self.gpu.nccl
        if is_eager:
            self.world()

    def comm(self, key, rank, size):
        if key not in self.comms:
            if rank == 0:
                self.nccl.ncclGetUniqueId(byref(made := self.Id()))
                self.store.set(key, bytes(made))
            unique = self.Id.from_buffer_copy(self.store.get(key))
            self.comms[key] = c_void_p()
            self.nccl.ncclCommInitRankConfig(byref(self.comms[key]), size, unique, rank, None)
        return self.comms[key]

    def world(self):
        return self.comm("0", self.rank, self.size)

    def route(self, peer):
        if self.is_eager:
            return peer, self.world()
        key = f"{min(self.rank, peer)}:{max(self.rank, peer)}"
        return int(peer > self.rank), self.comm(key, int(self.rank > peer), 2)

    def make(self, value):
        return self.gpu.upload([value] * COUNT)

    def read(self, data):
        return self.gpu.download(data, COUNT)

    def send(self, data, peer):
        self.nccl.ncclSend(data, c_size_t(COUNT), self.F32, *self.route(peer), None)

    def recv(self, data, peer):
        self.nccl.ncclRecv(data, c_size_t(COUNT), self.F32, *self.route(peer), None)

    def swap(self, data, to, out, source):
        world = self.world()
        self.nccl.ncclGroupStart()
        self.nccl.ncclSend(data, c_size_t(COUNT), self.F32, to, world, None)
        self.nccl.ncclRecv(out, c_size_t(COUNT), self.F32, source, world, None)
        self.nccl.ncclGroupEnd()

    def broadcast(self, data, root):
        # Real NCCL turns a broadcast's elements into bytes, which the stand-in leaves to us.
        self.nccl.ncclBroadcast(data, data, c_size_t(4 * COUNT), 1, root, self.world(), None)

    def all_reduce(self, data, count=COUNT):
        self.nccl.ncclAllReduce(data, data, c_size_t(count), self.F32, self.SUM, self.world(), None)

    def barrier(self):
        self.all_reduce(data := self.make(0), 1)
        self.read(data)


@unittest.skipUnless(PROGRAM.exists(), f"{PROGRAM} is not built")
class Mixed(Case):
    size = 3

    def be_the_c_rank(self, is_eager):
        command = [PROGRAM, "eager" if is_eager else "lazy"]
        if ranks.ON_GPU:
            (folder,) = importlib.util.find_spec("nvidia.nccl").submodule_search_locations
            os.environ["MUSTER_NCCL_LIBRARY"] = f"{folder}/lib/libnccl.so.2"
        else:
            os.environ["LD_LIBRARY_PATH"] = str(stand_ins.FOLDER)
        os.environ["MUSTER_TIMEOUT_MS"] = str(ranks.SECONDS * 500)
        subprocess.run(command + ["blocks"] * ranks.ON_GPU, check=True)

    def holds(self, data, *values):
        self.assertEqual(self.peer.read(data), [value for value in values for _ in range(COUNT)])

    def make_calls(self, peer):
        rank, size, own = self.rank, self.size, peer.make(self.rank + 1)
        for first in range(size):
            for source, to in ((first, (first + 1) % size), ((first + 1) % size, first)):
                if rank == source:
                    peer.send(own, to)
                if rank == to:
                    peer.recv(out := peer.make(-1), source)
                    self.holds(out, source + 1)
        peer.swap(own, (rank + 1) % size, out := peer.make(-1), (rank - 1) % size)
        self.holds(out, (rank - 1) % size + 1)
        for root in range(size):
            peer.broadcast(out := peer.make(rank + 1), root)
            self.holds(out, root + 1)
        peer.all_reduce(own)
        self.holds(own, size * (size + 1) / 2)
        peer.barrier()

    def make_calls_with_blocks(self, make):
        rank, size, each = self.rank, self.size, range(1, self.size + 1)
        dist.all_gather_into_tensor(out := make(-1, size), make(rank + 1))
        self.holds(out, *each)
        dist.reduce_scatter_tensor(out := make(-1), make(rank + 1, size), dist.ReduceOp.MAX)
        self.holds(out, size)
        dist.all_to_all_single(out := make(-1, size), make(rank + 1, size))
        self.holds(out, *each)
        for root in range(size):
            dist.reduce(out := make(rank + 1), root, dist.ReduceOp.MAX)
            self.holds(out, size if rank == root else rank + 1)
            whole = make(-1, size)
            dist.gather(make(rank + 1), list(whole.chunk(size)) if rank == root else None, root)
            self.holds(whole, *(each if rank == root else [-1] * size))
            dist.scatter(out, [make(rank + 1)] * size if rank == root else None, root)
            self.holds(out, root + 1)

    def run_job(self, c_rank, is_eager):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(self.port))
        os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(self.size))
        if self.rank == 0 and c_rank != 0:
            # PyTorch's rendezvous shares this server, and so listens on loopback alone.
            more = {"multi_tenant": True, "master_listen_fd": self.listener.detach()}
            self.store = dist.TCPStore("127.0.0.1", self.port, is_master=True, **more)
        self.listener.close()
        self.sync()
        if self.rank == c_rank:
            self.be_the_c_rank(is_eager)
        else:
            self.peer = (StockPyTorch if ranks.ON_GPU else Imitation)(is_eager)
            self.make_calls(self.peer)
        if self.rank != c_rank and ranks.ON_GPU:
            self.make_calls_with_blocks(self.peer.make)
            dist.destroy_process_group()
        self.sync()

    def test_lazy_in_the_middle(self):
        self.run_job(1, is_eager=False)

    def test_eager_and_first(self):
        self.run_job(0, is_eager=True)

    @ranks.on_cpu_only
    def test_lazy_and_first(self):
        self.run_job(0, is_eager=False)

    @ranks.on_cpu_only
    def test_eager_and_last(self):
        self.run_job(2, is_eager=True)
