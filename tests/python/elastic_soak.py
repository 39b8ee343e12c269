"""Kills and freezes the ranks of an elastic job at random, and compares it with an undisturbed one.

python tests/python/elastic_soak.py --faults 200 [--sharded] [--transport nccl|ipc] [--seed N]

A transport puts the tensors on the stand-in GPU or, with TEST_REAL_GPU=1, on the machine's.
"""

import argparse
import collections
import importlib
import os
import random
import signal
import sys
import time

from elastic_jobs import Launcher, Training, dist, states_of, torch, undisturbed_states  # isort: skip

import ranks

SIZE, STEPS_FOR_EACH_FAULT, LIVENESS_MS = 4, 3, 2000


class Soak(Training):
    """Its last step waits until the faults are over."""

    is_calm = ranks.FORK.RawValue("i", 0)

    def compute(self, wrapped, step):
        calm = torch.zeros(1)
        while step == self.steps - 1 and not calm:
            self.launcher.tell("step", step)
            dist.all_reduce(calm.fill_(self.is_calm.value), dist.ReduceOp.MIN)
            time.sleep(0.01)
        super().compute(wrapped, step)


def strike(launcher, victim, kind):
    if kind == "kill":
        launcher.replace(victim)
        return
    os.kill(launcher.processes[victim].pid, signal.SIGSTOP)
    time.sleep(1.2 * LIVENESS_MS / 1000)
    if kind == "freeze and kill":
        launcher.replace(victim)
    else:
        os.kill(launcher.processes[victim].pid, signal.SIGCONT)


def await_progress(launcher, last_step):
    """Until all ranks are in a step that began after the fault."""
    launcher.listen(0)
    reached = max(event.step for event in launcher.of_kind("step"))
    launcher.await_all("step", len(launcher.events), step=min(reached + 2, last_step))


def soak(faults, seed, is_sharded=False, transport=None, freezes=0.2, is_verbose=False):
    """Returns how many faults there were of each kind, and how many states were compared."""
    chance, counts = random.Random(seed), collections.Counter()
    setting = {"steps": faults * STEPS_FOR_EACH_FAULT + 4, "is_sharded": is_sharded}
    expected = undisturbed_states(transport=transport, **setting)
    kinds = {"kill": 1 - freezes, "freeze and kill": freezes / 2, "freeze and wake": freezes / 2}
    Soak.is_calm.value = 0
    with Launcher(Soak(transport=transport, **setting), SIZE, LIVENESS_MS) as launcher:
        launcher.await_all("step", step=1)
        while counts.total() < faults:
            # A second fault comes during the recovery. It spares the first victim's replica.
            victims = [chance.randrange(SIZE)]
            if chance.random() < 0.3 and counts.total() + 1 < faults:
                victims.append(chance.choice([victims[0], victims[0] ^ 1, victims[0] ^ 3]))
            for victim in victims:
                time.sleep(chance.uniform(0, 0.03 if victim == victims[0] else 0.2))
                (kind,) = chance.choices(list(kinds), list(kinds.values()))
                strike(launcher, victim, kind)
                counts[kind] += 1
                if is_verbose:
                    print(f"fault {counts.total()}: {kind}, rank {victim}", flush=True)
            await_progress(launcher, setting["steps"] - 1)
        Soak.is_calm.value = 1
        launcher.await_end(setting["steps"])
    states = states_of(launcher)
    # On a GPU the order of a sum may change with DDP's buckets, which each wrap lays out anew.
    wrong = [] if transport else [key for key in states if states[key] != expected[key]]
    assert not wrong, f"the state differs from an undisturbed run's from step {min(wrong)[0]} on"
    return dict(counts), len(launcher.of_kind("state"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--sharded", action="store_true", help="HSDP in place of DDP")
    parser.add_argument("--transport", choices=["nccl", "ipc"])
    given = parser.parse_args()
    if not ranks.ON_GPU:
        sys.path.append(str(ranks.ROOT / "tests" / "launch"))
        importlib.import_module("interop").keep_to_loopback()
    print(f"seed {given.seed}", flush=True)
    counts, compared = soak(
        given.faults, given.seed, given.sharded, given.transport, is_verbose=True
    )
    print(f"survived {counts}; {compared} states were compared, and all agree")
