"""What programs are made of. All ranks go through the same steps, and skip those of others."""

from dataclasses import dataclass, fields


class Step:
    def __repr__(self):
        """Leaves out the fields that have their defaults, and indents a body."""
        values = ((f, getattr(self, f.name)) for f in fields(self) if f.name != "body")
        told = (f"{f.name}={v!r}" for f, v in values if v != f.default)
        lines = [f"{type(self).__name__}({', '.join(told)})", *map(repr, getattr(self, "body", ()))]
        return "\n        ".join(lines)


step = dataclass(frozen=True, kw_only=True, repr=False)


@step
class Operation(Step):
    """With a source, its first input is that operation's last output, on ranks where it fits."""

    id: int
    group: int = 0
    shape: tuple  # of the first input
    dtype: str = "float32"
    layouts: tuple = ("plain",)  # the ranks' tensors take turns with them
    mode: str = "blocking"  # or "async", or "dropped": async, and the work is not kept
    on_host: bool = False  # CPU tensors in a job with a GPU
    on_side_stream: bool = False
    source: int | None = None
    chained: bool = False  # it takes the source's very tensor, with no wait; else waits and copies


@step
class Collective(Operation):
    kind: str
    op: str = "SUM"
    root: int = 0  # in the group
    callback: str | None = None  # "then" or "add_done_callback": the source's future posts it


@step
class Transfer(Operation):
    pairs: tuple  # (sender, receiver) for each message
    batched: bool = False
    from_any_rank: bool = False


@step
class Wait(Step):
    target: int
    how: str = "wait"  # or "timed", "future" or "poll"
    ranks: tuple | None = None
    on_side_stream: bool = False  # it reads there, too


@step
class Read(Step):
    """Reads all that has become readable, or only the target."""

    target: int | None = None


@step
class Synchronize(Step):
    pass


@step
class Delay(Step):
    rank: int
    ms: int
    of_stream: bool = False


@step
class ToggleProfiler(Step):
    pass


@step
class Settle(Step):
    """Waits for everything that it can, and reads everything again."""


@step
class InThread(Step):
    """A thread runs the body, and is joined at once."""

    body: tuple


@step
class BesideReceiver(Step):
    """Each operation of the body comes with a note, which a thread of the next rank receives."""

    id: int
    group: int
    body: tuple


@step
class Graph(Step):
    """Captures the body, and replays it with new inputs each time."""

    id: int
    body: tuple
    replays: int
    reads_each: bool


@step
class Fault(Step):
    """Kinds: "kill", "absence" and "abort"; and "count", "dtype" and "op", which differ."""

    kind: str
    rank: int
    target: int  # an operation or a graph
    replay: int = 0
    after_posting: bool = False
    delay_ms: int = 0


@step
class Job(Step):
    """What programs must have in common to run in the same processes."""

    transport: str | None
    size: int
    eager: bool

    @property
    def groups(self):
        """The members of each. With three ranks, the second leaves one out."""
        return tuple(range(self.size)), (0, self.size - 1)


@dataclass(frozen=True)
class Program:
    seed: int
    job: Job
    steps: tuple
    fault: Fault | None = None

    def __str__(self):
        lines = [f"seed {self.seed}: {self.job}, {self.fault or 'no fault'}"]
        return "\n    ".join(lines + [repr(step) for step in self.steps])


def walk(steps):
    """The steps, and those in their bodies."""
    for step in steps:
        yield step
        yield from walk(getattr(step, "body", ()))
