"""A small transformer reaches the same losses as on Gloo or, on a GPU, on NCCL."""

import sys

from torch_ranks import DEVICE, Case, dist, torch  # isort: skip

import ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

WORDS, WIDTH, HEAD, LENGTH, BATCH, STEPS = 32, 32, 8, 8, 8, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.mix, self.up, self.down = (
            nn.Linear(WIDTH, WIDTH) for _ in range(6)
        )

    def forward(self, x):
        normed = self.first_norm(x)
        q, k, v = (
            layer(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        attention = (q @ k.mT / HEAD**0.5).softmax(-1) @ v
        x = x + self.mix(attention.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.second_norm(x)).relu())


def make_model():
    torch.manual_seed(0)
    layers = [nn.Embedding(WORDS, WIDTH), Block(), Block(), nn.Linear(WIDTH, WORDS)]
    return nn.Sequential(*layers).to(DEVICE)


def make_words(seed):
    return torch.randint(WORDS, (BATCH, LENGTH), generator=torch.manual_seed(seed)).to(DEVICE)


def loss_of(logits, words):
    return functional.cross_entropy(logits.flatten(0, 1), words.flatten())


def train(model, words, compute_gradients=None):
    def by_autograd():
        loss = loss_of(model(words), words)
        loss.backward()
        return loss.item()

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses.append((compute_gradients or by_autograd)())
        optimizer.step()
    return losses


def with_ddp(rank):
    model = nn.parallel.DistributedDataParallel(make_model(), bucket_cap_mb=0.02)
    return train(model, make_words(rank))


def with_fsdp2(rank):
    model, mesh = make_model(), init_device_mesh(DEVICE.type, (2,))
    for module in (model[1], model[2], model):
        fully_shard(module, mesh=mesh)
    return train(model, make_words(rank))


def with_dtensor(rank):
    model, mesh = make_model(), init_device_mesh(DEVICE.type, (2,))
    for block in model[1:3]:
        plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
        parallelize_module(block, mesh, plan | {n: RowwiseParallel() for n in ("mix", "down")})
    return train(model, make_words(0))


def with_1f1b(rank):
    half, words = make_model()[2 * rank : 2 * rank + 2], make_words(0)
    schedule = Schedule1F1B(PipelineStage(half, rank, 2, DEVICE), 4, loss_fn=loss_of)

    def step():
        losses = []
        schedule.step(words) if rank == 0 else schedule.step(target=words, losses=losses)
        loss = sum(losses) / 4 if losses else torch.zeros((), device=DEVICE)
        dist.broadcast(loss := loss.detach(), 1)
        return loss.item()

    return train(half, words, step)


class Training(Case):
    shares_job = True

    def start(self):
        self.losses = {}
        if ranks.ON_GPU:
            torch.cuda.set_device(DEVICE)

    def finish(self):
        pass

    def train_on(self, backend):
        """Every way in one group, as NCCL's groups are slow to make."""
        self.init(backend)
        for way in (with_ddp, with_fsdp2, with_dtensor, with_1f1b):
            self.losses[way, backend] = way(self.rank)
            if self.rank == 0:
                print(backend, way.__name__, self.losses[way, backend], file=sys.stderr)
        super().finish()

    def compare(self, way):
        backends = ("muster", "nccl" if ranks.ON_GPU else "gloo")
        for backend in backends if not self.losses else ():
            self.train_on(backend)
        ours, theirs = (torch.tensor(self.losses[way, backend]) for backend in backends)
        self.assertLess(ours[-1], ours[0])
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)

    def test_ddp(self):
        self.compare(with_ddp)

    def test_fsdp2(self):
        self.compare(with_fsdp2)

    def test_dtensor(self):
        self.compare(with_dtensor)

    def test_1f1b(self):
        self.compare(with_1f1b)
