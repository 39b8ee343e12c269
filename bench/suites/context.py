"""What every suite is given."""

from dataclasses import dataclass

from .jobs import Journal
from .machine import Machine, Placement


@dataclass(frozen=True)
class Context:
    """A choice that is None is left to the suite."""

    machine: Machine
    journal: Journal
    ranks: int | None
    operations: list[str] | None
    sizes: list[int] | None
    repeats: int | None
    fastest: bool
    seconds: float | None
    time_ms: int | None
    idle_ms: int
    rewrite: bool
    timings: list[str]
    faults: list[str]

    def check_gpu(self) -> bool:
        if not self.machine.gpus:
            print("FAILED: this machine has no CUDA driver or no GPU")
            self.journal.muster_failed = True
        return self.machine.gpus > 0

    def gpu_placement(self, ranks: int, *, keep_going: bool = False) -> tuple[Placement, str]:
        """And the device to ask for. With too few GPUs, all ranks share the first."""
        shared = self.machine.gpus < ranks
        placement = Placement(ranks, share_gpu=shared, keep_going=keep_going)
        return placement, "cuda:0" if shared else "cuda"
