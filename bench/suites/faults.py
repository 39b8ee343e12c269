"""What becomes of the survivors when the last rank is killed or frozen during an all-reduce."""

import signal
import statistics
from dataclasses import dataclass, replace

from .context import Context
from .jobs import Outcome
from .machine import Placement
from .tables import number, print_heading, print_table, print_target

START_SECONDS = 30
# The signal, and how long the job is watched afterwards. muster's liveness limit is 10 s.
FAULTS = {"kill": (int(signal.SIGKILL), 6), "stop": (int(signal.SIGSTOP), 13)}


@dataclass(frozen=True)
class Trial:
    outcome: Outcome
    survivors: int

    def delay_ms(self, event: str) -> float | None:
        """From the fault until the last survivor got that far; None unless all did."""
        faults, stamps = self.outcome.values("fault"), self.outcome.values(event)
        return (max(stamps) - faults[0]) * 1e3 if faults and len(stamps) == self.survivors else None

    def story(self) -> str:
        faults, errors = self.outcome.values("fault"), self.outcome.events("error")
        if not faults:
            return f"did not get as far as the fault ({self.outcome.problem()})"
        parts = []
        if errors:
            text = " ".join(errors[0]["text"].split())[:200]
            parts.append(f"{len(errors)} of {self.survivors} survivors got an error: {text}")
        if missed := self.outcome.events("missed"):
            parts.append(f"{len(missed)} of {self.survivors} survivors' calls returned no error")
        elapsed = self.outcome.ended - faults[0]
        if len(errors) < self.survivors and self.outcome.status is None:
            parts.append(f"still waiting {elapsed:.0f} s later, when it was stopped")
        elif len(errors) < self.survivors:
            parts.append(f"the whole job ended {elapsed:.1f} s later")
        elif recovery := self.delay_ms("recovered"):
            parts.append(
                f"recovery alone took {number(recovery - (self.delay_ms('error') or 0))} ms"
            )
        return "; ".join(parts)


def _delays(trials: list[Trial], event: str) -> tuple[float | None, float | None]:
    """The median and the worst."""
    delays = [delay for trial in trials if (delay := trial.delay_ms(event)) is not None]
    return (statistics.median(delays), max(delays)) if len(delays) == len(trials) else (None, None)


def _try(context: Context, library: str, placement: Placement, device: str, fault: str) -> Trial:
    signal_number, patience = FAULTS[fault]
    job = context.machine.job(library, placement, ["scenario", "fault", device, str(signal_number)])
    job = replace(job, patience=context.seconds or patience)
    limit = START_SECONDS + (context.seconds or patience)
    trial = Trial(context.journal.run(library, job, limit, may_fail=True), placement.ranks - 1)
    if library == "muster" and trial.delay_ms("recovered") is None:
        context.journal.report_failure(library, trial.outcome)
    return trial


def _print_fault(fault: str, trials: dict[str, list[Trial]], on_gpu: bool) -> None:
    rows = [
        [f"ms from SIG{fault.upper()}", "runs", "to all errors", "worst", "to recovery", "worst"]
    ]
    for library, own in trials.items():
        delays = (*_delays(own, "error"), *_delays(own, "recovered"))
        rows.append([library, str(len(own)), *map(number, delays)])
    print_table(rows)
    for library, own in trials.items():
        print(f"  {library}: {own[-1].story()}")
    if fault != "kill":
        return
    print_target(
        "median to all errors", _delays(trials["muster"], "error")[0], "at most", 20, " ms"
    )
    if not on_gpu:
        recovery = _delays(trials["muster"], "recovered")[0]
        print_target("median to a working shrunk group", recovery, "at most", 100, " ms")


def _compare(context: Context, libraries: list[str], placement: Placement, device: str) -> None:
    """Only muster's kills are repeated: the other cases take seconds and do not vary in kind."""
    on_gpu = device != "cpu"
    for fault in context.faults:
        trials = {name: [_try(context, name, placement, device, fault)] for name in libraries}
        repeats = (context.repeats or (3 if on_gpu else 11)) if fault == "kill" else 1
        ours = trials["muster"]
        while len(ours) < repeats and ours[-1].delay_ms("recovered") is not None:
            ours.append(_try(context, "muster", placement, device, fault))
        _print_fault(fault, trials, on_gpu)


def on_host(context: Context) -> None:
    placement = Placement(max(context.ranks or 4, 2), keep_going=True)
    print_heading(f"Faults on the host, {placement.ranks} ranks, default deadlines")
    _compare(context, context.machine.with_peers("openmpi", "mpich", "gloo"), placement, "cpu")


def on_gpu(context: Context) -> None:
    placement, device = context.gpu_placement(max(context.ranks or 3, 2), keep_going=True)
    print_heading(f"Faults on the GPU, {placement.ranks} ranks, default deadlines")
    if context.check_gpu():
        _compare(context, context.machine.with_peers("nccl", "torch"), placement, device)
