"""One interface over the places where a rank's tensors can live."""

import contextlib
import os
import unittest

import ranks
import stand_in_device
import torch
from muster.torch._build import RELEASE


class Cpu:
    transport = None
    device = torch.device("cpu")

    def synchronize(self):
        """Waits for all streams."""

    def stall(self, seconds):
        """Keeps the current stream busy, so that the host runs ahead of it."""


class Gpu(Cpu):
    """Its streams are torch.Stream, which `with` makes current, and its events torch.Event."""

    def __init__(self, transport, device):
        self.transport, self.device = transport, device

    def synchronize(self):
        torch.accelerator.synchronize(self.device)

    def new_stream(self):
        return torch.Stream(self.device)

    def current_stream(self):
        return torch.accelerator.current_stream(self.device)

    @contextlib.contextmanager
    def capture(self, mode="global"):
        """Yields a graph with replay() and reset(). Reset it before destroying its groups."""
        graph = self.Graph()
        self.synchronize()
        with self.new_stream():
            try:
                graph.capture_begin(capture_error_mode=mode)
                yield graph
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the first error says more
                    graph.capture_end()
                graph.reset()
                raise
            graph.capture_end()


class RealGpu(Gpu):
    Graph = torch.cuda.CUDAGraph
    CYCLES_PER_SECOND = 1.7e9

    def stall(self, seconds):
        torch.cuda._sleep(int(seconds * self.CYCLES_PER_SECOND))


class StandInGpu(Gpu):
    Graph = stand_in_device.Graph

    def stall(self, seconds):
        stand_in_device.stall(seconds)


def prepare(transport):
    """Before the fork, so that compiling counts against no test's time."""
    if transport and not ranks.ON_GPU:
        if RELEASE < (2, 11):
            raise unittest.SkipTest("the stand-in device needs PyTorch 2.11")
        stand_in_device.build()


def start(transport, rank):
    """Once in a rank's process. `transport` is "nccl", "ipc", or None for the CPU."""
    if transport is None:
        return Cpu()
    os.environ["MUSTER_GPU_TRANSPORT"] = "nccl" if transport == "nccl" else "auto"
    if ranks.ON_GPU:
        return RealGpu(transport, torch.device("cuda:0"))
    return StandInGpu(transport, stand_in_device.start(rank if transport == "nccl" else 0))
