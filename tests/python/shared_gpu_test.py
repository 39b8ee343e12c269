"""Two ranks on one GPU, with no setting. Without a GPU the same runs on the CPU."""

import copy
import os
import sys

from torch_ranks import DEVICE, Case, dist, torch  # isort: skip

from torch import nn

STEPS, BATCH, WIDTH = 8, 64, 1024


def losses_of(model, inputs, targets):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


class SharedGpu(Case):
    def start(self):
        del os.environ["MUSTER_GPU_TRANSPORT"], os.environ["NCCL_HOSTID"]
        self.init(eager=False)

    def test_ddp_gives_the_loss_of_one_process(self):
        torch.manual_seed(0)
        layers = nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)
        alone = nn.Sequential(*layers).to(DEVICE)
        inputs, targets = torch.randn(2, BATCH, WIDTH).to(DEVICE)
        parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=2)
        losses = losses_of(parallel, inputs.chunk(2)[self.rank], targets.chunk(2)[self.rank])
        dist.all_reduce(losses, dist.ReduceOp.AVG)
        expected = losses_of(alone, inputs, targets)
        print(f"loss {losses[-1]:.7f}, and {expected[-1]:.7f} in one process", file=sys.stderr)
        self.assertLess(expected[-1], 0.98 * expected[0])
        torch.testing.assert_close(losses, expected)
        torch.testing.assert_close(parallel.module.state_dict(), alone.state_dict())
        self.finish()
