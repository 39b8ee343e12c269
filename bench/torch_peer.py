"""Times torch.distributed on Gloo, ProcessGroupNCCL or muster's backend. compare.py runs it.

It follows the method of the measuring core in cli/bench/measure.c, and prints the same rows. Its
all-reduce is in place, the only form that PyTorch has. That piles sums up over a batch, so what is
verified is one more call on fresh data.
"""

import argparse
import copy
import gc
import importlib
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, TCPStore

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
PERIOD = 127
USUAL_BATCHES, FEWEST_BATCHES = 15, 3
GPU_BURST = 20
LAYERS, BATCH = 8, 32


@dataclass(frozen=True)
class Case:
    calls: list[Callable[[], object]]  # one iteration of this rank
    reset: Callable[[], object]
    is_right: Callable[[], bool]
    size: int
    divisor: int = 1
    counts_host_time: bool = True


def emit(**fields: object) -> None:
    sys.stdout.write(json.dumps(fields) + "\n")
    sys.stdout.flush()


def open_group(device_name: str, style: str) -> torch.device:
    """Each style gets keys of its own in the launcher's store, so one process can try them all."""
    launcher = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = PrefixStore(style, launcher)
    ours = "muster" if style == "muster" else None
    if ours:
        importlib.import_module("muster.torch")
    if style == "idle":  # PyTorch's backend that does nothing
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
        ours = "fake"
    if device_name == "cpu":
        dist.init_process_group(ours or "gloo", store=store, rank=RANK, world_size=SIZE)
        return torch.device("cpu")
    device = torch.device("cuda", int(device_name.partition(":")[2] or os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = int(style != "nonblocking")
    dist.init_process_group(
        ours or "nccl",
        store=store,
        rank=RANK,
        world_size=SIZE,
        pg_options=options,
        device_id=device,
    )
    return device


def maximum(values: list[float], device: torch.device) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def block(count: int, device: torch.device, sources: range, number: int = 0) -> torch.Tensor:
    """The sum, over the sources, of their blocks of that number."""
    steps = torch.arange(PERIOD, dtype=torch.float32)
    tile = torch.stack([1 + (steps + 5 * source + 11 * number) % PERIOD for source in sources])
    return tile.sum(0).repeat(count // PERIOD + 1)[:count].to(device)


def only(rank: int) -> range:
    return range(rank, rank + 1)


def transfer_case(operation: str, count: int, device: torch.device) -> Case:
    source = block(count, device, only(RANK))
    out = torch.empty_like(source)
    calls: list[Callable[[], object]] = []
    if RANK < 2:
        calls = [partial(dist.send, source, 1 - RANK), partial(dist.recv, out, 1 - RANK)]
    calls = (calls[::-1] if RANK else calls)[: 2 if operation == "ping_pong" else 1]
    receives = RANK == 1 or (RANK == 0 and operation == "ping_pong")
    return Case(
        calls,
        out.zero_,
        lambda: not receives or out.equal(block(count, device, only(1 - RANK))),
        4 * count,
        divisor=2 if operation == "ping_pong" else 1,
        counts_host_time=RANK == 0,
    )


def in_place_case(operation: str, count: int, device: torch.device) -> Case:
    source = block(count, device, only(RANK))
    data = source.clone()
    reduces = operation == "all_reduce"
    return Case(
        [partial(dist.all_reduce, data) if reduces else partial(dist.broadcast, data, 0)],
        partial(data.copy_, source),
        lambda: data.equal(block(count, device, range(SIZE if reduces else 1))),
        4 * count,
    )


def blocks_case(operation: str, count: int, device: torch.device) -> Case:
    gathers = operation == "all_gather"
    source = torch.cat([block(count, device, only(RANK), n) for n in range(1 if gathers else SIZE)])
    origins = [range(SIZE)] if operation == "reduce_scatter" else list(map(only, range(SIZE)))
    wanted = torch.cat([block(count, device, ranks, 0 if gathers else RANK) for ranks in origins])
    out = torch.empty_like(wanted)
    functions: dict[str, Callable[..., object]] = {
        "all_gather": dist.all_gather_into_tensor,
        "reduce_scatter": dist.reduce_scatter_tensor,
        "all_to_all": dist.all_to_all_single,
    }
    call = partial(functions[operation], out, source)
    return Case([call], out.zero_, partial(out.equal, wanted), 4 * count * SIZE)


def ddp_case(size: int, device: torch.device) -> Case:
    """Forward and backward through `size` bytes of parameters."""
    width = max(math.isqrt(size // 4 // LAYERS), 1)
    torch.manual_seed(0)
    layers = [torch.nn.Linear(width, width, device=device) for _ in range(LAYERS)]
    inputs = torch.randn(SIZE, BATCH, width, device=device)
    alone = torch.nn.Sequential(*layers)
    shared = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))

    def step(model: torch.nn.Module, batch: torch.Tensor) -> None:
        model.zero_grad()
        model(batch).square().mean().backward()

    def is_right() -> bool:
        step(alone, inputs)
        pairs = zip(alone.parameters(), shared.parameters(), strict=True)
        gradients = [(a.grad, b.grad) for a, b in pairs if a.grad is not None]
        return all(b is not None and a.dist(b) < a.norm() * 1e-4 for a, b in gradients)

    return Case([partial(step, shared, inputs[RANK])], shared.zero_grad, is_right, size)


def make_case(operation: str, size: int, device: torch.device) -> Case:
    if operation == "ddp_step":
        return ddp_case(size, device)
    if operation in ("ping_pong", "stream"):
        return transfer_case(operation, max(size // 4, 1), device)
    if operation in ("all_reduce", "broadcast"):
        return in_place_case(operation, max(size // 4, 1), device)
    return blocks_case(operation, max(size // 4 // SIZE, 1), device)


def time_batch(case: Case, iterations: int, device: torch.device) -> list[float]:
    """Seconds until the calls were done, and until they had returned, on the slowest rank."""
    cold = int(iterations > 1)
    warm_calls = case.calls * (iterations - cold)
    start = time.perf_counter()
    for call in case.calls * cold:
        call()
    warm = time.perf_counter()
    for call in warm_calls:
        call()
    host = (time.perf_counter() - warm) * iterations / (iterations - cold)
    if device.type == "cuda":
        torch.cuda.synchronize()
    return maximum([time.perf_counter() - start, host * case.counts_host_time], device)


def measure(case: Case, seconds: float, batches: int, device: torch.device) -> dict[str, float]:
    once = time_batch(case, 1, device)[0]
    if once < seconds:
        once = time_batch(case, 1, device)[0]
    iterations = max(int(seconds / USUAL_BATCHES / once), 1)
    if device.type == "cuda":
        iterations = GPU_BURST
    times: list[list[float]] = []
    while len(times) < (batches or USUAL_BATCHES):
        times.append(time_batch(case, iterations, device))
        if not batches and len(times) >= FEWEST_BATCHES and sum(t[0] for t in times) >= seconds:
            break
    case.reset()
    time_batch(case, 1, device)
    if not case.is_right() and dist.get_backend() != "fake":
        sys.exit(f"rank {RANK} got wrong data")
    total, host = (
        statistics.median(t) * 1e6 / iterations / case.divisor for t in zip(*times, strict=True)
    )
    return {"time_us": total, "host_us": host, "algbw_gbs": case.size / total / 1e3}


def run_timings() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations")
    parser.add_argument("--sizes", required=True, help="bytes, with commas between")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--style", default="plain", help="muster, idle; NCCL: blocking, nonblocking"
    )
    parser.add_argument("--time-ms", type=int, default=150)
    parser.add_argument("--batches", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="always on")
    options = parser.parse_args()
    for style in options.style.split(","):
        device = open_group(options.device, style)
        for operation in options.operations.split(","):
            for size in map(int, options.sizes.split(",")):
                case = make_case(operation, size, device)
                figures = measure(case, options.time_ms / 1e3, options.batches, device)
                if RANK == 0:
                    emit(operation=operation, size=size, dtype="f32", style=style, **figures)
        maximum([0], device)
        # Gloo can abort the process if a DDP model keeps its group alive until the exit.
        del case
        gc.collect()
        dist.destroy_process_group()


def run_fault(device_name: str, signal_number: int) -> None:
    """The same events as peers/scenarios.c."""
    device = open_group(device_name, "blocking")
    for _ in range(10):
        maximum([0], device)
    if RANK == SIZE - 1:
        time.sleep(0.1)
        emit(event="fault", rank=RANK, value=time.monotonic(), text="")
        os.kill(os.getpid(), signal_number)
    try:
        maximum([0], device)
        emit(event="missed", rank=RANK, value=time.monotonic(), text="")
    except RuntimeError as error:
        emit(event="error", rank=RANK, value=time.monotonic(), text=str(error))
    os._exit(1)  # an orderly exit would wait for the victim


if __name__ == "__main__":
    if sys.argv[1:3] == ["scenario", "fault"]:
        run_fault(sys.argv[3], int(sys.argv[4]))
    else:
        run_timings()
