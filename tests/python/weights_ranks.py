"""Ranks that play the two sides of a weight sync."""

import contextlib
import socket
import tempfile
import types
import warnings
import weakref

import torch_ranks  # isort: skip
from torch_ranks import dist, torch  # isort: skip

import ranks
from muster.torch import weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def values(seed, *shape, dtype=torch.float32):
    """The same on every rank, on the CPU."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2 if dtype is torch.bool else 127, shape, generator=generator).to(dtype)


class Case(torch_ranks.Case):
    connections = 0

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.folder = folder.name

    def enter_rank(self):
        super().enter_rank()
        warnings.filterwarnings("ignore", "CUDA initialization")  # it finds the stand-in driver
        if self.device.type == "standin":
            torch.standin.current_stream = lambda device: types.SimpleNamespace(
                cuda_stream=torch.accelerator.current_stream(device).native_handle
            )

    def reserve_port(self):
        """Before the fork. A socket that does not listen keeps it from all but a store."""
        reservation = socket.socket()
        self.addCleanup(reservation.close)
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return reservation.getsockname()[1]

    def new_address(self):
        """All ranks call it equally often."""
        self.connections += 1
        return f"file://{self.folder}/{self.port}-{self.connections}"

    def connect(self, senders, address=None, **more):
        """The first ranks send, and the others receive."""
        self.sends = self.rank < senders
        self.own_rank = self.rank if self.sends else self.rank - senders
        more = {"device": self.device, "timeout": ranks.SECONDS * 0.75} | more
        return (weights.Sender if self.sends else weights.Receiver)(
            address or self.new_address(),
            rank=self.own_rank,
            senders=senders,
            receivers=self.size - senders,
            **more,
        )

    @contextlib.contextmanager
    def own_job(self, backend, members):
        """A default group of these ranks, in which the others have no part."""
        address = f"{self.new_address()}-of-{members[0]}"
        if self.rank in members:
            rank = members.index(self.rank)
            dist.init_process_group(backend, address, rank=rank, world_size=len(members))
        yield
        if self.rank in members:
            dist.destroy_process_group()

    def on_device(self, tensors):
        return {name: tensor.to(self.device) for name, tensor in tensors.items()}

    def blank_like(self, tensors):
        return self.on_device({name: torch.zeros_like(tensor) for name, tensor in tensors.items()})

    def sync_whole(self, end, expected):
        """Sends these tensors, or checks that they come."""
        if self.sends:
            return end.send(self.on_device(expected))
        version = end.receive(got := self.blank_like(expected))
        self.same(got, expected)
        return version


class Watch(TorchDispatchMode):
    """The most bytes of new tensors that live at once, and the bytes that PyTorch copies."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = self.copied = 0

    def _count(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)

    def __torch_dispatch__(self, function, kinds, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        given = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        if "copy_" in function.name():
            self.copied += sum(tensor.nbytes for tensor in tree_leaves(arguments[0]))
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            if all(storage is not tensor.untyped_storage() for tensor in given):
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result
