"""Two replicas under torchft's Manager. One is killed, comes back, and is healed through muster."""

import multiprocessing
import os
import signal
import socket
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torchft
from muster.torch.torchft import ProcessGroupMuster
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer

STEPS, KILL_AT, TIMEOUT = 8, 3, timedelta(seconds=60)


def train(replica, lighthouse, dies, results):
    torch.manual_seed(os.getpid())
    model = torch.nn.Linear(4, 2)
    adam = torch.optim.Adam(model.parameters())
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    group = ProcessGroupMuster(TIMEOUT)

    def load(values):
        model.load_state_dict(values["model"])
        adam.load_state_dict(values["adam"])

    manager = torchft.Manager(
        pg=group,
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "adam": adam.state_dict()},
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica{replica}",
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
    )
    optimizer = torchft.Optimizer(manager, adam)
    while manager.current_step() < STEPS:
        optimizer.zero_grad()
        if dies and manager.current_step() == KILL_AT:
            manager.wait_quorum()
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.randn(8, 4)).square().mean().backward()
        for parameter in model.parameters():
            manager.allreduce(parameter.grad).wait()
        optimizer.step()
    results.put(model.weight.tolist())
    manager.shutdown()


def main():
    os.environ.setdefault("MUSTER_TEST_BUILD", "build")
    sys.path.append(str(Path(__file__).resolve().parents[2] / "launch"))
    import interop

    interop.keep_to_loopback()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        print(
            "skipping: torchft listens on every interface; run this under `unshare --map-root-user`"
        )
        return
    server = LighthouseServer("127.0.0.1:0", min_replicas=2, heartbeat_timeout_ms=2000)
    lighthouse = f"http://127.0.0.1:{server.address().rpartition(':')[2]}"
    context = multiprocessing.get_context("spawn")
    results = context.Queue()

    def start(replica, dies=False):
        process = context.Process(target=train, args=(replica, lighthouse, dies, results))
        process.daemon = True
        process.start()
        return process

    start(0)
    victim = start(1, dies=True)
    victim.join(3 * TIMEOUT.total_seconds())
    assert victim.exitcode == -signal.SIGKILL, f"replica 1 ended with {victim.exitcode}"
    start(1)
    first, second = (results.get(timeout=3 * TIMEOUT.total_seconds()) for _ in range(2))
    server.shutdown()
    assert first == second, (first, second)
    print(f"both replicas have the same weights after {STEPS} steps")


if __name__ == "__main__":
    main()
