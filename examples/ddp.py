"""torchrun --nproc-per-node 4 ddp.py

An ordinary PyTorch program, but for the import of muster.torch and the backend's name.
"""

import os

import muster.torch  # noqa: F401
import torch
import torch.distributed as dist

has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
dist.init_process_group("muster", device_id=device if has_gpus else None)

torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(50):
    inputs = torch.randn(32, 8, device=device)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()

if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} ranks, loss {loss.item():.4f}")
dist.destroy_process_group()
