"""Times the sync of a Llama's weights from rank 0 to rank 1, in several ways. compare.py runs it.

    muster run -n 2 -- python bench/weights_peer.py muster group --device cpu --layers 2

A sync lasts from a barrier until both ranks' devices are idle. Before each one the sender's tensors
get new values, and after it the receiver checks every element. The first is reported by itself.
"""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from muster.torch import weights
from torch.multiprocessing.reductions import reduce_tensor
from torch_peer import RANK, emit

SENDER, RECEIVER = 0, 1
PEER = 1 - RANK
PERIOD = 251  # bf16 holds whole numbers up to 256

Model = dict[str, torch.Tensor]
Sync = Callable[[], object]


def llama_shapes(width: int, layers: int) -> dict[str, tuple[int, ...]]:
    """Those of Llama 2 7B, at a width of 4096 and 32 layers."""
    inner, vocabulary = width * 43 // 16, width * 125 // 16
    layer: dict[str, tuple[int, ...]] = {f"self_attn.{x}_proj": (width, width) for x in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    layer |= {"mlp.down_proj": (width, inner)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens": (vocabulary, width)}
    shapes |= {f"model.layers.{n}.{name}": layer[name] for n in range(layers) for name in layer}
    shapes |= {"model.norm": (width,), "lm_head": (vocabulary, width)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


class Pattern:
    """Values that differ with the version, the tensor and the position."""

    def __init__(self, model: Model, device: torch.device) -> None:
        periods = max(tensor.numel() for tensor in model.values()) // PERIOD + 2
        self._values = torch.arange(PERIOD).bfloat16().to(device).repeat(periods)
        self._model = model

    def _pairs(self, version: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for index, tensor in enumerate(self._model.values()):
            start = (index + version) % PERIOD
            yield tensor.view(-1), self._values[start : start + tensor.numel()]

    def write(self, version: int) -> None:
        for tensor, values in self._pairs(version):
            tensor.copy_(values)

    def is_held(self, version: int) -> bool:
        return all(torch.equal(tensor, values) for tensor, values in self._pairs(version))


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextlib.contextmanager
def with_muster(model: Model, device: torch.device) -> Iterator[Sync]:
    address = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    if RANK == SENDER:
        with weights.Sender(address, device=device) as sender:
            sender.ready()
            yield lambda: sender.send(model)
    else:
        with weights.Receiver(address, device=device) as receiver:
            receiver.ready()
            yield lambda: receiver.receive(model)


@contextlib.contextmanager
def with_process_group(model: Model, device: torch.device) -> Iterator[Sync]:
    """ProcessGroupNCCL, or Gloo on the CPU, with all transfers in one batch."""
    group = dist.new_group(backend="gloo" if device.type == "cpu" else "nccl")
    post = dist.isend if RANK == SENDER else dist.irecv

    def sync() -> None:
        batch = [dist.P2POp(post, tensor, PEER, group) for tensor in model.values()]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    yield sync
    dist.destroy_process_group(group)


def share_buffer(count: int, device: torch.device) -> torch.Tensor:
    """The sender's memory on both ranks: by PyTorch's CUDA IPC, or on the CPU in a memfd."""
    if device.type == "cpu":
        path = [f"/proc/{os.getpid()}/fd/{os.memfd_create('bucket')}" if RANK == SENDER else ""]
        dist.broadcast_object_list(path, SENDER)
        return torch.from_file(path[0], shared=True, size=count, dtype=torch.bfloat16)
    if RANK == SENDER:
        buffer = torch.empty(count, dtype=torch.bfloat16, device=device)
        dist.send_object_list([reduce_tensor(buffer)], RECEIVER)  # type: ignore[no-untyped-call]
        return buffer
    handle: list[tuple[Callable[..., torch.Tensor], tuple[object, ...]]] = [(torch.empty, ())]
    dist.recv_object_list(handle, SENDER)
    return handle[0][0](*handle[0][1])


def fill_buckets(
    model: Model, halves: torch.Tensor
) -> list[list[tuple[torch.Tensor, torch.Tensor]]]:
    """For each bucket, its tensors and their places in the half whose turn it is."""
    buckets: list[list[tuple[torch.Tensor, torch.Tensor]]] = [[]]
    used = 0
    for tensor in model.values():
        if used + tensor.numel() > halves.size(1):
            buckets.append([])
            used = 0
        place = halves[(len(buckets) - 1) % 2, used : used + tensor.numel()]
        buckets[-1].append((tensor.view(-1), place))
        used += tensor.numel()
    return buckets


@contextlib.contextmanager
def with_buckets(model: Model, device: torch.device) -> Iterator[Sync]:
    """The usual hand-written way: two shared buckets, each twice the largest tensor. One is filled
    while the other is emptied, and a small message says when either is done."""
    count = 2 * max(tensor.numel() for tensor in model.values())
    buckets = fill_buckets(model, share_buffer(2 * count, device).view(2, count))
    signal = torch.zeros(1)

    def sync() -> None:
        signals = []
        for index, bucket in enumerate(buckets):
            if RANK == RECEIVER or index >= 2:
                dist.recv(torch.empty(1), PEER)
            own, shared = map(list, zip(*bucket, strict=True))
            torch._foreach_copy_(*((shared, own) if RANK == SENDER else (own, shared)))
            synchronize(device)
            if RANK == SENDER or index + 2 < len(buckets):
                signals.append(dist.isend(signal, PEER))
        for work in filter(None, signals):
            work.wait()

    yield sync


@contextlib.contextmanager
def with_copy(model: Model, device: torch.device) -> Iterator[Sync]:
    """The limit: rank 1 copies as many bytes within its own memory, in one call."""
    count = sum(tensor.numel() for tensor in model.values()) * (RANK == RECEIVER)
    source, target = torch.ones(2, count, dtype=torch.bfloat16, device=device)
    yield lambda: target.copy_(source)


METHODS = {
    "muster": with_muster,
    "group": with_process_group,
    "buckets": with_buckets,
    "copy": with_copy,
}


def time_once(sync: Sync, device: torch.device) -> float:
    """From the first rank's start to the last one's end, on the machine's one monotonic clock."""
    synchronize(device)
    dist.barrier()
    started = time.monotonic()
    sync()
    synchronize(device)
    ends = torch.tensor([-started, time.monotonic()], dtype=torch.float64)
    dist.all_reduce(ends, dist.ReduceOp.MAX)
    return float(ends.sum())


def measure(method: str, model: Model, device: torch.device, syncs: int) -> None:
    pattern, seconds = Pattern(model, device), []
    with METHODS[method](model, device) as sync:
        for version in range(1 + syncs):
            pattern.write(version if RANK == SENDER else version - 1)
            seconds.append(time_once(sync, device))
            if RANK == RECEIVER and method != "copy" and not pattern.is_held(version):
                raise SystemExit(f"{method}: wrong data in sync {version}")
        dist.barrier()  # so that no row is printed before its data is checked
    if RANK == SENDER:
        times = {"time_us": statistics.median(seconds[1:]) * 1e6, "first_us": seconds[0] * 1e6}
        size = sum(tensor.nbytes for tensor in model.values())
        emit(operation=method, size=size, tensors=len(model), **times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="+", choices=METHODS)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--syncs", type=int, default=7)
    options = parser.parse_args()
    if min(options.width, options.layers, options.syncs) < 1 or os.environ["WORLD_SIZE"] != "2":
        parser.error("it needs 2 ranks, and numbers above 0")
    dist.init_process_group("gloo")
    model = {
        name: torch.empty(shape, dtype=torch.bfloat16, device=options.device)
        for name, shape in llama_shapes(options.width, options.layers).items()
    }
    for method in options.methods:
        measure(method, model, options.device, options.syncs)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
