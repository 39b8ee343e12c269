"""A trainer hands its weights to an inference process on the same GPU, after every few steps.

    muster run -n 2 -- python examples/weight_sync.py

Nothing is set for it: muster sees that the two ranks share a GPU, and copies between them directly.
"""

import argparse
import time

import muster.torch  # noqa: F401  (registers the backend)
import torch
import torch.distributed as dist
from torch import nn

TRAINER, SERVER = 0, 1
STEPS_BETWEEN_SYNCS = 3


def sync_weights(model: nn.Module, device: torch.device) -> float:
    """Returns the seconds that it took."""
    post, peer = (dist.isend, SERVER) if dist.get_rank() == TRAINER else (dist.irecv, TRAINER)
    dist.barrier()
    started = time.perf_counter()
    for work in [post(tensor, peer) for tensor in model.state_dict().values()]:
        assert work is not None
        work.wait()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def train(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: torch.Tensor) -> None:
    for _ in range(STEPS_BETWEEN_SYNCS):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs.sin()).backward()  # type: ignore[no-untyped-call]
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--width", type=int, default=8192)
    parser.add_argument("--syncs", type=int, default=3)
    options = parser.parse_args()
    dist.init_process_group("muster")
    if dist.get_world_size() != 2:
        raise SystemExit("this example needs 2 ranks")

    # The two start with different weights, and the same question.
    torch.manual_seed(dist.get_rank())
    layers = [nn.Linear(options.width, options.width, device=options.device) for _ in range(2)]
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    question = torch.linspace(-1, 1, 4 * options.width, device=options.device).view(4, -1)
    megabytes = sum(tensor.nbytes for tensor in model.state_dict().values()) / 1e6

    for sync in range(1, options.syncs + 1):
        if dist.get_rank() == TRAINER:
            train(model, optimizer, question)
        seconds = sync_weights(model, options.device)
        with torch.no_grad():
            answer = model(question)
        trainers_answer = answer.clone()
        dist.broadcast(trainers_answer, TRAINER)
        torch.testing.assert_close(answer, trainers_answer)
        if dist.get_rank() == SERVER:
            print(f"sync {sync}: {megabytes:.0f} MB in {seconds * 1e3:.2f} ms; the answers agree")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
