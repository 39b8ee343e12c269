"""Runs many programs, and makes one that fails smaller."""

import itertools
from collections import Counter
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait

import ranks

from .crew import Crew
from .generate import SEEDS_PER_JOB, generate
from .steps import Program, Settle, walk


@dataclass
class Failure:
    program: Program
    problems: list
    printed: str

    def __str__(self):
        place = f"--on {self.program.job.transport or 'cpu'} --seed {self.program.seed}"
        replay = f"To run it again: tests/python/run_programs.py {place} --programs 1"
        return "\n".join([str(self.program), *self.problems, self.printed.rstrip(), replay])


@dataclass
class Outcome:
    failures: list = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)

    def add(self, other):
        self.failures += other.failures
        self.counts += other.counts

    def __str__(self):
        names = "programs", "readings", "faults", "exceptions"
        return ", ".join(f"{self.counts[name]} {name}" for name in names)


def _run_in_one_crew(programs):
    """Takes programs off the list for as long as the processes can go on."""
    crew, counts, program = Crew(programs[0].job), Counter(), programs[0]
    try:
        problems = crew.start()
        if problems:
            programs.pop(0)
        while not problems and programs and programs[0].job == crew.job:
            program = programs.pop(0)
            problems = crew.run(program)
            counts["programs"] += 1
            if program.fault:
                counts.update(faults=1, exceptions=len(crew.raised))
                break
        else:
            problems = problems or crew.finish()
    finally:
        printed = crew.close()
    counts["readings"] = crew.readings
    return Outcome([Failure(program, problems, printed)] if problems else [], counts)


def run(programs):
    programs, outcome = list(programs), Outcome()
    while programs:
        outcome.add(_run_in_one_crew(programs))
    return outcome


def _work(batches, taken, pipe):
    while True:
        with taken.get_lock():
            index, taken.value = taken.value, taken.value + 1
        if index >= len(batches):
            return
        transport, seeds = batches[index]
        pipe.send(run(generate(seed, transport) for seed in seeds))


def _outcomes(pipes):
    """Until the workers have ended."""
    while pipes:
        pipe = wait(pipes)[0]
        try:
            yield pipe.recv()
        except EOFError:
            pipes.remove(pipe)


def run_seeds(transports, seeds, jobs):
    """Yields an outcome for each few seeds. The transports take turns with them.

    Python's pools have threads, and one that holds a lock at a fork leaves it locked in the child.
    """
    groups = (list(group) for _, group in itertools.groupby(seeds, lambda s: s // SEEDS_PER_JOB))
    batches = list(zip(itertools.cycle(transports), groups))
    taken, pipes, workers = ranks.FORK.Value("i", 0), [], []
    for _ in range(jobs):
        ours, theirs = ranks.FORK.Pipe(duplex=False)
        workers.append(ranks.FORK.Process(target=_work, args=(batches, taken, theirs)))
        workers[-1].start()
        theirs.close()
        pipes.append(ours)
    try:
        yield from _outcomes(pipes)
    finally:
        with taken.get_lock():
            taken.value = len(batches)
        list(_outcomes(pipes))
        for worker in workers:
            worker.join()
    if any(worker.exitcode for worker in workers):
        raise RuntimeError("a worker has failed; see above")


def _without(program, index):
    """Callbacks go with the operation whose future they need. None if the fault would go."""
    gone, kept = {getattr(step, "id", 0) for step in walk([program.steps[index]])} - {0}, []
    for step in program.steps[:index] + program.steps[index + 1 :]:
        if getattr(step, "callback", None) and step.source in gone:
            gone.add(step.id)
        else:
            kept.append(step)
    if isinstance(program.steps[index], Settle) or (program.fault and program.fault.target in gone):
        return None
    return replace(program, steps=tuple(kept))


def minimize(failure, tries):
    """Takes out each step without which the program still fails in one of so many tries."""
    for index in reversed(range(len(failure.program.steps))):
        if smaller := _without(failure.program, index):
            failures = (found for _ in range(tries) for found in run([smaller]).failures)
            failure = next(failures, failure)
    return failure
