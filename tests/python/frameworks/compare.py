"""Runs programs that know nothing of muster on their stock backend and then on muster, and compares
their losses. They use the GPUs if there are any."""

import argparse
import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Program(NamedTuple):
    package: str
    ranks: int = 2
    # Two ranks' sums are the same in any order. More ranks' may be rounded differently.
    tolerance: float = 0


PROGRAMS = {
    "trainer": Program("transformers"),
    "accelerate": Program("accelerate"),
    "lightning": Program("lightning"),
    "deepspeed": Program("deepspeed"),
    "tensor_parallelism": Program("transformers", ranks=3, tolerance=1e-5),
}
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "MUSTER_INTERFACE": "lo"}


def run(name, replaced):
    """The program's report."""
    command = [sys.executable, "-m", "muster", "run", "-n", str(PROGRAMS[name].ranks)]
    command += ["--share-gpu", sys.executable, Path(__file__).resolve().parent / f"with_{name}.py"]
    environment = os.environ | QUIET | LOOPBACK | {"MUSTER_TORCH_REPLACE": replaced}
    with tempfile.TemporaryDirectory() as folder:
        job = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    if job.returncode != 0:
        raise RuntimeError(f"with MUSTER_TORCH_REPLACE={replaced}:\n{job.stderr[-4000:]}")
    return json.loads(job.stdout.rpartition("\nRESULT")[2].splitlines()[0])


def compare(name):
    stock, ours = run(name, ""), run(name, "nccl,gloo")
    if "muster" in stock["backend"] or "muster" not in ours["backend"]:
        raise RuntimeError(f"the backends came from {stock['backend']} and {ours['backend']}")
    pairs = list(zip(stock["losses"], ours["losses"], strict=True))
    if not pairs or not all(math.isclose(*p, rel_tol=PROGRAMS[name].tolerance) for p in pairs):
        raise RuntimeError(f"the losses differ:\n{stock['losses']}\n{ours['losses']}")
    gap = max(abs(a - b) for a, b in pairs)
    return f"{len(pairs)} losses, {pairs[0][1]:.4f} to {pairs[-1][1]:.4f}, differ by {gap:.1g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(PROGRAMS)}; by default all")
    names = parser.parse_args().names
    if unknown := set(names) - PROGRAMS.keys():
        parser.error(f"there is no program {', '.join(sorted(unknown))}")
    subprocess.run([sys.executable, "-m", "muster.torch"], check=True, stdout=subprocess.DEVNULL)
    failures = 0
    for name in names or PROGRAMS:
        if not names and not importlib.util.find_spec(PROGRAMS[name].package):
            print(f"skipping: {name}: {PROGRAMS[name].package} is not installed")
            continue
        start = time.monotonic()
        try:
            print(f"{name}: {compare(name)} ({time.monotonic() - start:.0f} s)", flush=True)
        except RuntimeError as error:
            failures += 1
            print(f"{name}: FAILED {error}", flush=True)
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
