"""Ranks that use torch.distributed. Importing this skips the test module if there is no PyTorch."""

import importlib.util
import unittest
from datetime import timedelta

import ranks

if not importlib.util.find_spec("torch"):
    raise unittest.SkipTest("PyTorch is not installed")

import muster.torch
import torch
import torch.distributed as dist

muster.torch._groups._extension()  # now, so that compiling counts against no test's time

DEVICE = torch.device("cuda:0" if ranks.ON_GPU else "cpu")


class Case(ranks.Case):
    store = None
    inits = 0

    def init(self, backend="muster", *, eager=ranks.ON_GPU, seconds=ranks.SECONDS * 0.75, **more):
        if self.store is None:
            listener = self.listener.detach() if self.rank == 0 else self.listener.close()
            self.store = dist.TCPStore(
                "127.0.0.1", self.port, is_master=self.rank == 0, master_listen_fd=listener
            )
        self.inits += 1
        more.setdefault("store", dist.PrefixStore(str(self.inits), self.store))
        more.setdefault("device_id", DEVICE if eager else None)
        timeout = timedelta(seconds=seconds)
        dist.init_process_group(
            backend, rank=self.rank, world_size=self.size, timeout=timeout, **more
        )

    def finish(self):
        dist.destroy_process_group()
        self.sync()

    def same(self, actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    def check_sum(self, group=None):
        count = torch.ones(1, device=DEVICE)
        dist.all_reduce(count, group=group)
        self.assertEqual(count.item(), dist.get_world_size(group))


def block(rank, *shape, dtype=torch.float32):
    """Small whole numbers that differ with the rank and the position."""
    steps = torch.arange(torch.Size(shape).numel()).reshape(shape)
    values = (steps * 3 + rank * 5) % 11
    if dtype.is_complex:
        values = values + 1j * (values + 1)
    return (values % 2 if dtype is torch.bool else values).to(dtype).to(DEVICE)


def blank(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def strided(tensor):
    """The same values with gaps between them."""
    return torch.stack([tensor, tensor], -1)[..., 0]
