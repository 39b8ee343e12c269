"""A launcher whose ranks are forked, and so start at once, and a training program for it."""

import collections
import faulthandler
import hashlib
import json
import logging
import os
import select
import signal
import socket
import time
import warnings
from dataclasses import dataclass, field
from datetime import timedelta

from torch_ranks import dist, torch  # isort: skip

import devices
import ranks
import torch._dynamo  # noqa: F401, F811  # or each rank's first optimizer would import it
import training_test
from muster.torch import elastic
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

Event = collections.namedtuple("Event", "kind rank life step text")


class Launcher:
    """Calls `program(launcher)` in each rank. It hosts a store, as torchrun does."""

    def __init__(self, program, size=4, liveness_ms=10000):
        self.program, self.size, self.liveness_ms = program, size, liveness_ms
        self.processes, self.lives, self.events = {}, collections.Counter(), []
        self.replaces = True
        self._reader, self._writer = os.pipe()
        self._unread = b""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
            self.store = ranks.FORK.Process(target=self._host_store, args=(listener,))
            self.store.start()
        for rank in range(size):
            self.start(rank)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.processes.values(), self.store]:
            process.kill()
            process.join()
        os.close(self._reader)
        os.close(self._writer)

    def _host_store(self, listener):
        store = dist.TCPStore(
            "127.0.0.1", self.port, is_master=True, master_listen_fd=listener.detach()
        )
        while store:
            signal.pause()

    def _be_rank(self, rank):
        self.rank, self.life = rank, self.lives[rank]
        faulthandler.register(signal.SIGUSR1)
        warnings.filterwarnings("ignore", "CUDA initialization")  # its runtime finds the stand-in
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(self.size), NCCL_HOSTID=f"rank-{rank}")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(self.port))
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RUN_ID="muster")
        os.environ["MUSTER_LIVENESS_MS"] = str(self.liveness_ms)
        handler = logging.Handler()
        handler.emit = lambda record: self.tell("log", text=record.getMessage())
        logging.getLogger(elastic.__name__).handlers = [handler]
        self.program(self)
        self.tell("done")

    def start(self, rank):
        self.lives[rank] += rank in self.processes
        self.processes[rank] = ranks.FORK.Process(target=self._be_rank, args=(rank,))
        self.processes[rank].start()

    def tell(self, kind, step=None, text=""):
        """In a rank. One short write is whole, even if the rank is killed."""
        line = json.dumps([kind, self.rank, self.life, step, text[:500]])
        os.write(self._writer, f"{line}\n".encode())

    def replace(self, rank):
        self.processes[rank].kill()
        self.processes[rank].join()
        self.start(rank)

    def listen(self, seconds):
        if select.select([self._reader], [], [], seconds)[0]:
            *lines, self._unread = (self._unread + os.read(self._reader, 1 << 16)).split(b"\n")
            self.events += [Event(*json.loads(line)) for line in lines]
        for rank, process in list(self.processes.items()):
            assert process.exitcode in (None, 0, -signal.SIGKILL), f"rank {rank} has failed"
            if process.exitcode == -signal.SIGKILL and self.replaces:
                self.start(rank)

    def await_all(self, kind, since=0, among=None, step=0):
        """Until each rank's present process has told of that, after the first `since` events."""
        end = time.monotonic() + ranks.SECONDS
        while missing := self._missing(kind, since, among or range(self.size), step):
            if time.monotonic() > end:
                for process in filter(ranks.FORK.Process.is_alive, self.processes.values()):
                    os.kill(process.pid, signal.SIGUSR1)
                    time.sleep(0.1)
                raise AssertionError(f"no {kind!r} from {missing} after {self.events[-12:]}")
            self.listen(0.01)

    def await_end(self, steps):
        """In stages, since each wait has a deadline."""
        for step in range(0, steps, 50):
            self.await_all("step", step=step)
        self.await_all("done")

    def _missing(self, kind, since, among, step):
        heard = {
            e.rank
            for e in self.events[since:]
            if e.kind == kind and e.life == self.lives[e.rank] and (e.step or 0) >= step
        }
        return sorted(set(among) - heard)

    def of_kind(self, kind):
        return [event for event in self.events if event.kind == kind]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Tally:
    """State that a forward pass changes, as a data loader's position does."""

    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, values):
        self.count = values["count"]


def digest_of(state):
    digest = hashlib.sha256()
    values = {name: thing.state_dict() for name, thing in sorted(state.items())}
    for value in tree_leaves(values):
        value = value.to_local() if isinstance(value, DTensor) else value
        if isinstance(value, torch.Tensor):
            value = value.cpu().flatten().view(torch.int32).tolist()
        digest.update(repr(value).encode())
    return digest.hexdigest()[:16]


@dataclass
class Training:
    """A small transformer. Each rank tells a digest of its state after a change and at the end."""

    steps: int = 6
    is_sharded: bool = False  # over pairs of ranks
    is_elastic: bool = True  # if not, it is plain PyTorch, and tells a digest for each step
    transport: str | None = None
    min_size: int | None = None
    load: object = None
    # By rank and step: what the rank's first process does before its backward pass, or its update.
    in_compute: dict = field(default_factory=dict)
    in_update: dict = field(default_factory=dict)

    def _make_state(self):
        torch.manual_seed(0 if self.is_sharded else self.launcher.rank + 10 * self.launcher.life)
        model = torch.nn.Sequential(
            torch.nn.Embedding(training_test.WORDS, training_test.WIDTH),
            training_test.Block(),
            torch.nn.Linear(training_test.WIDTH, training_test.WORDS),
        )
        model.register_buffer("passes", torch.zeros(1))
        model.to(self.device)
        if self.is_sharded:
            shape = (dist.get_world_size() // 2, 2)
            mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("replica", "shard"))
            fully_shard(model[1], mesh=mesh)
            fully_shard(model, mesh=mesh)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.003, foreach=False)
        self.state.update(model=model, optimizer=optimizer, tally=Tally())

    def wrap(self):
        self.is_new = True
        if not self.is_sharded:
            return torch.nn.parallel.DistributedDataParallel(
                self.state["model"], bucket_cap_mb=0.02
            )
        self._make_state()
        return self.state["model"]

    def _tell_state(self, step):
        part = dist.get_rank() % 2 if self.is_sharded else 0
        self.launcher.tell("state", step, f"{part} {digest_of(self.state)}")

    def _follow(self, script, step):
        if self.launcher.life == 0 and (action := script.pop((self.launcher.rank, step), None)):
            action()

    def compute(self, wrapped, step):
        if self.is_new or not self.is_elastic:
            self._tell_state(step)
        self.is_new = False
        self.launcher.tell("step", step, f"{dist.get_rank()} of {dist.get_world_size()}")
        self.state["tally"].count += 1
        self.state["model"].passes += 1
        chance = torch.Generator().manual_seed(step * 100 + dist.get_rank())
        words = torch.randint(training_test.WORDS, (2, training_test.LENGTH), generator=chance)
        words = words.to(self.device)
        loss = training_test.loss_of(wrapped(words), words)
        self._follow(self.in_compute, step)
        self.platform.stall(0.005)
        loss.backward()

    def update(self, step):
        self._follow(self.in_update, step)
        self.state["optimizer"].step()
        self.state["optimizer"].zero_grad()

    def __call__(self, launcher):
        self.launcher, self.state = launcher, {}
        self.platform = devices.start(self.transport, launcher.rank)
        self.device = self.platform.device
        timeout = timedelta(seconds=ranks.SECONDS * 0.75)
        device_id = self.device if self.transport else None
        dist.init_process_group("muster", timeout=timeout, device_id=device_id)
        if not self.is_sharded:
            self._make_state()
        if self.is_elastic:
            parts = (self.state, self.wrap, self.compute, self.update)
            elastic.run(*parts, steps=self.steps, min_size=self.min_size, load=self.load)
        else:
            wrapped = self.wrap()
            for step in range(self.steps):
                self.compute(wrapped, step)
                self.update(step)
        self._tell_state(self.steps)
        dist.destroy_process_group()


def states_of(launcher):
    """By step and part of the state, its digest. No two ranks may have told different ones."""
    states = {}
    for event in launcher.of_kind("state"):
        part, digest = event.text.split()
        assert states.setdefault((event.step, part), digest) == digest, f"replicas differ: {event}"
    return states


def undisturbed_states(size=4, **arguments):
    devices.prepare(arguments.get("transport"))
    with Launcher(Training(is_elastic=False, **arguments), size) as launcher:
        launcher.await_end(arguments["steps"])
    return states_of(launcher)
