"""Times an elastic job's recovery beside torchrun's restart, and its step beside plain DDP's.

python bench/recovery.py [--ranks 4] [--device cuda] [--runs 3] [WORD...]

A recovery lasts from the kill of the last rank until rank 0 has finished another step. torchrun's
job has saved a checkpoint just before the kill, so it too loses only one step.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import muster
import torch
import torch.distributed as dist
from muster.torch import elastic
from torch.nn.parallel import DistributedDataParallel

KILL_AT, WARM_UP = 10, 5
WIDTH, LAYERS = 256, 4


class Rank:
    def __init__(self, given: argparse.Namespace) -> None:
        self.given, self.folder = given, Path(given.folder)
        self.device = torch.device("cpu")
        if given.device == "cuda":
            ordinal = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
            self.device = torch.device("cuda", ordinal)
            if given.ranks > torch.cuda.device_count():  # as `muster run --share-gpu` does
                os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"
        layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)]
        self.model = torch.nn.Sequential(*layers).to(self.device)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.state: dict[str, Any] = {"model": self.model, "optimizer": self.optimizer}
        self.inputs = torch.randn(given.batch, WIDTH, device=self.device)
        self.ends: list[float] = []

    def compute(self, wrapped: torch.nn.Module, step: int) -> None:
        is_victim = self.given.kills and os.environ["RANK"] == str(self.given.ranks - 1)
        if is_victim and step == KILL_AT and not (self.folder / "killed").exists():
            time.sleep(1)  # for the checkpoint
            (self.folder / "killed").write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        wrapped(self.inputs).square().mean().backward()

    def update(self, step: int) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.device.type == "cuda" and self.given.kills:
            torch.cuda.synchronize(self.device)
        self.ends.append(time.monotonic())

    def train_plainly(self) -> None:
        checkpoint, first = self.folder / "checkpoint", 0
        if checkpoint.exists():
            first = KILL_AT
            for name, values in torch.load(checkpoint).items():
                self.state[name].load_state_dict(values)
        wrapped = DistributedDataParallel(self.model)
        for step in range(first, self.given.steps):
            if self.given.kills and step == KILL_AT != first and dist.get_rank() == 0:
                torch.save(
                    {name: part.state_dict() for name, part in self.state.items()}, checkpoint
                )
            self.compute(wrapped, step)
            self.update(step)

    def seconds(self) -> float:
        if not self.given.kills:
            ends = self.ends[WARM_UP:]
            return statistics.median(b - a for a, b in zip(ends, ends[1:], strict=False))
        killed = float((self.folder / "killed").read_text())
        return min(end for end in self.ends if end > killed) - killed

    def run(self) -> None:
        if os.environ.get("MUSTER_SPARE") == "1":  # it has time to load the kernels of a step
            self.compute(self.model, 0)
            self.update(0)
        dist.init_process_group(
            "muster", device_id=self.device if self.given.device == "cuda" else None
        )
        if self.given.plain:
            self.train_plainly()
        else:
            elastic.run(
                self.state,
                lambda: DistributedDataParallel(self.model),
                self.compute,
                self.update,
                steps=self.given.steps,
                min_size=self.given.min_size,
            )
        if dist.get_rank() == 0:
            (self.folder / "seconds").write_text(str(self.seconds()))
        dist.destroy_process_group()


def measure(launcher: list[str], arguments: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, __file__, *sys.argv[1:], "--folder", folder, *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
        return float((Path(folder) / "seconds").read_text())


def compare(given: argparse.Namespace) -> None:
    def muster_run(*flags: str) -> list[str]:
        program = str(Path(muster.__file__).parent / "bin" / "muster")
        return [program, "run", "-n", str(given.ranks), *flags, sys.executable]

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=1"]
    torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={given.ranks}"]
    kill = ["--kills", f"--steps={KILL_AT + 2}"]
    fewer = [*kill, f"--min-size={given.ranks - 1}"]
    ways = {
        "a step, plain DDP": (muster_run(), ["--plain"]),
        "a step, elastic": (muster_run(), []),
        "a recovery, torchrun's restart": (torchrun, [*kill, "--plain"]),
        "a recovery, with a replacement": (muster_run("--restarts=1"), kill),
        "a recovery, with a spare": (muster_run("--spares=1"), kill),
        "a recovery, with one rank fewer": (muster_run("--keep-going"), fewer),
    }
    for name, way in ways.items():
        if given.words and not any(word in name for word in given.words):
            continue
        times = sorted(1000 * measure(*way) for _ in range(given.runs))
        spread = f"{times[0]:.1f} to {times[-1]:.1f}"
        print(f"{name:32} {statistics.median(times):9.1f} ms  ({spread})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*", help="only rows with one of them, such as spare")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--steps", type=int, default=200, help="of a job without a fault")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    parser.add_argument("--min-size", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--plain", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--kills", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    Rank(given).run() if given.folder else compare(given)
