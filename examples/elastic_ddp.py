"""muster run -n 4 --restarts 3 python elastic_ddp.py

Training that outlives its ranks. Rank 0 is killed halfway, and you may kill or stop any other. The
launcher starts a replacement, the survivors give it their state, and the loss is that of an
undisturbed run.
"""

import os
import signal

import torch
import torch.distributed as dist
from muster.torch import elastic
from torch.nn.parallel import DistributedDataParallel

STEPS = 100

has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
dist.init_process_group("muster", device_id=device if has_gpus else None)

torch.manual_seed(0)
model = torch.nn.Linear(8, 1, device=device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)


def wrap() -> torch.nn.Module:
    """At the start, and whenever the ranks have changed."""
    return DistributedDataParallel(model)


def compute(wrapped: torch.nn.Module, step: int) -> None:
    """All that communicates. After a fault it may run again for the same step."""
    if (step, dist.get_rank(), os.environ.get("MUSTER_RESTART_COUNT")) == (STEPS // 2, 0, "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs = torch.randn(32, 8, device=device)
    loss = torch.nn.functional.mse_loss(wrapped(inputs), inputs.sum(1, keepdim=True))
    torch.autograd.backward(loss)
    if step % 20 == 19 and dist.get_rank() == 0:
        print(f"step {step + 1}: {dist.get_world_size()} ranks, loss {loss.item():.6f}", flush=True)


def update(step: int) -> None:
    """Once for each step, when every rank's gradients are known to be good."""
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()


state = {"model": model, "optimizer": optimizer, "schedule": schedule}
elastic.run(state, wrap, compute, update, steps=STEPS)
dist.destroy_process_group()
