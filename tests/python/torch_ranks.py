"""Ranks that use torch.distributed. Importing this skips the test module if there is no PyTorch."""

import importlib.util
import os
import unittest
from datetime import timedelta

import ranks

if not importlib.util.find_spec("torch"):
    raise unittest.SkipTest("PyTorch is not installed")

import devices
import muster.torch
import stand_ins
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

muster.torch._groups._extension()  # now, so that compiling counts against no test's time

RELEASE = muster.torch._build.RELEASE
DEVICE = torch.device("cuda:0" if ranks.ON_GPU else "cpu")
_device = DEVICE  # in a rank, that of its case


def chosen_transport():
    return "nccl" if os.environ.get("MUSTER_GPU_TRANSPORT", "nccl") == "nccl" else "ipc"


class Case(ranks.Case):
    """`platform` is one of devices.py, and `device` is its torch.device.

    Tensors live on DEVICE, unless the class names a transport, "nccl" or "ipc". Then they live on
    the stand-in GPU, or with TEST_REAL_GPU=1 on the real one.
    """

    transport = None
    store = None
    inits = 0

    @classmethod
    def setUpClass(cls):
        if cls.transport and not ranks.ON_GPU and not stand_ins.ARE_BUILT:
            raise unittest.SkipTest("the stand-ins are not built")
        devices.prepare(cls.transport)

    def enter_rank(self):
        global _device
        transport = self.transport or (chosen_transport() if ranks.ON_GPU else None)
        self.platform = devices.start(transport, self.rank)
        self.device = _device = self.platform.device

    def init(self, backend="muster", *, eager=None, seconds=ranks.SECONDS * 0.75, **more):
        eager = self.device.type != "cpu" if eager is None else eager
        if self.store is None:
            listener = self.listener.detach() if self.rank == 0 else self.listener.close()
            self.store = dist.TCPStore(
                "127.0.0.1", self.port, is_master=self.rank == 0, master_listen_fd=listener
            )
        self.inits += 1
        more.setdefault("store", dist.PrefixStore(str(self.inits), self.store))
        more.setdefault("device_id", self.device if eager else None)
        timeout = timedelta(seconds=seconds)
        dist.init_process_group(
            backend, rank=self.rank, world_size=self.size, timeout=timeout, **more
        )

    def finish(self):
        dist.destroy_process_group()
        self.sync()

    def same(self, actual, expected):
        # On the CPU, since describing a difference takes calls that the stand-in device lacks.
        actual, expected = tree_map_only(torch.Tensor, torch.Tensor.cpu, (actual, expected))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    def check_sum(self, group=None):
        count = torch.ones(1, device=self.device)
        dist.all_reduce(count, group=group)
        self.assertEqual(count.item(), dist.get_world_size(group))

    def check_receive_that_spans_a_sum(self):
        receiving = dist.irecv(got := blank(4), 0) if self.rank == 1 else None
        self.check_sum()
        if self.rank == 0:
            dist.send(block(0, 4), 1)
        elif self.rank == 1:
            receiving.wait()
            self.same(got, block(0, 4))


def block(rank, *shape, dtype=torch.float32):
    """Small whole numbers that differ with the rank and the position."""
    steps = torch.arange(torch.Size(shape).numel()).reshape(shape)
    values = (steps * 3 + rank * 5) % 11
    if dtype.is_complex:
        values = values + 1j * (values + 1)
    return (values % 2 if dtype is torch.bool else values).to(dtype).to(_device)


def blank(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=_device)


def strided(tensor):
    """The same values with gaps between them."""
    return torch.stack([tensor, tensor], -1)[..., 0]
