"""Writes the program of a seed. It keeps muster's rules, and still does if steps are taken out."""

import itertools
import math
import random
from dataclasses import replace

from . import steps as s
from .collectives import KINDS

SEEDS_PER_JOB = 20  # neighbours can share their processes
FAULTY_SHARE = 0.2
LARGE_SHAPE = (6, 4, 100, 120)  # above 1 MiB, which ranks on one GPU copy without staging
MOST_ELEMENTS = 300_000
LONGEST_CHAIN = 6  # keeps sums exact in float32


class Writer:
    def __init__(self, seed, job):
        self.random, self.job = random.Random(seed), job
        self.ids = itertools.count(1)
        self.sources = []  # operations whose last output a later one may take
        self.depths = {None: 0}
        self.waitable = []

    def chance(self, share):
        return self.random.random() < share

    def pick(self, **weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    # ---- Arguments ----

    def shape(self):
        small = 6, self.random.randint(2, 3), self.random.randint(1, 3), self.random.randint(2, 5)
        shapes = small, (0, 2, 2, 2), (12, 3, 20, 25), LARGE_SHAPE
        return self.random.choices(shapes, (88, 2, 8, 2))[0]

    def layouts(self, dtype, on_cpu, takes_conjugates):
        names = ["plain", "plain", "strided", "transposed", "channels_last", "offset"]
        names += ["unaligned"] * on_cpu
        names += ["conjugate"] * 3 * takes_conjugates if dtype == "complex64" else ["negative"]
        return ("plain",) if self.chance(0.3) else tuple(self.random.choices(names, k=3))

    def output_shape(self, step):
        rows = KINDS[step.kind].rows if isinstance(step, s.Collective) else 0
        size = len(self.job.groups[step.group])
        return (round(step.shape[0] * size**rows), *step.shape[1:])

    def arguments(self, source=None, takes_conjugates=False, **fixed):
        chosen = {
            "id": next(self.ids),
            "group": int(self.chance(0.35)),
            "shape": self.shape(),
            "dtype": self.pick(float32=6, int64=1, float64=1, int32=1, complex64=2),
            "mode": self.pick(**{"blocking": 3, "async": 6, "dropped": 1}),
            "on_host": bool(self.job.transport) and self.chance(0.1),
        }
        if source:
            chosen.update(source=source.id, shape=self.output_shape(source), dtype=source.dtype)
            chosen.update(on_host=source.on_host)
        chosen.update(fixed)
        on_cpu = chosen["on_host"] or not self.job.transport
        return {"layouts": self.layouts(chosen["dtype"], on_cpu, takes_conjugates), **chosen}

    def source(self, is_fit):
        fit = [step for step in self.sources if is_fit(step)]
        return self.random.choice(fit[-3:]) if fit else None

    # ---- Operations ----

    def kind_for(self, source, is_chained):
        """With a source, one whose first input its output can be."""

        def is_fit(name, kind):
            if not source:
                return True
            divides = kind.rows >= 0 and name != "all_to_all_single"
            divides = divides or self.output_shape(source)[0] % 6 == 0
            refuses = is_chained and source.dtype == "complex64" and not kind.takes_conjugates
            return divides and not (kind.uneven or refuses or name == "barrier")

        names = [name for name, kind in KINDS.items() if is_fit(name, kind)]
        return self.random.choice(names + ["all_reduce"] * 3 * ("all_reduce" in names))

    def collective(self, source=None, **fixed):
        name = self.kind_for(source, fixed.get("chained", False))
        kind = KINDS[name]
        if name == "barrier":  # PyTorch chooses where it runs
            fixed["on_host"] = bool(self.job.transport) and not self.job.eager
        step = s.Collective(kind=name, **self.arguments(source, kind.takes_conjugates, **fixed))
        if kind.rooted:
            step = replace(step, root=self.random.randrange(len(self.job.groups[step.group])))
        if kind.reduces and step.dtype != "complex64":
            step = replace(step, op=self.pick(SUM=4, MAX=1, MIN=1))
        return step

    def transfer(self, source=None, batched=False, **fixed):
        arguments = self.arguments(source, **fixed)
        possible = list(itertools.permutations(self.job.groups[arguments["group"]], 2))
        pairs = tuple(self.random.choices(possible, k=self.random.randint(1, 4) if batched else 1))
        step = s.Transfer(pairs=pairs, batched=batched, **arguments)
        if batched and step.mode == "blocking":
            return replace(step, mode="async")
        may_be_any = not batched and step.mode != "dropped" and not self.job.transport
        return replace(step, from_any_rank=may_be_any and self.chance(0.2))

    def remember(self, step):
        """Notes what later steps may do with it, and no longer with its source."""
        is_collective = isinstance(step, s.Collective)
        if not step.chained or KINDS[step.kind].in_place:
            self.sources = [other for other in self.sources if other.id != step.source]
        self.depths[step.id] = self.depths[step.source] + 1
        is_odd = is_collective and (KINDS[step.kind].uneven or step.kind == "barrier")
        is_small = math.prod(self.output_shape(step)) <= MOST_ELEMENTS
        if is_small and not is_odd and self.depths[step.id] < LONGEST_CHAIN:
            self.sources.append(step)
        if step.mode == "async":
            self.waitable.append(step)
        return step

    # ---- Pieces of a program ----

    def posting(self, step):
        waits_first = step.source and not step.chained
        if self.job.transport and not (step.on_host or waits_first or step.mode == "blocking"):
            step = replace(step, on_side_stream=self.chance(0.2))
        steps = [self.remember(step)]
        if step.mode == "async" and self.chance(0.3):
            return steps + self.wait(step)
        return steps + [s.Read()] * (step.mode == "blocking" and self.chance(0.6))

    def copied_source(self):
        return self.source(lambda step: step.mode != "dropped") if self.chance(0.35) else None

    def new_collective(self):
        return self.posting(self.collective(self.copied_source()))

    def new_transfer(self):
        return self.posting(self.transfer(self.copied_source(), batched=self.chance(0.5)))

    def chain(self):
        source = self.source(lambda step: isinstance(step, s.Collective) and not step.callback)
        if not source:
            return self.new_collective()
        return self.posting(self.collective(source, group=source.group, chained=True))

    def callback(self):
        source = self.source(lambda step: isinstance(step, s.Collective) and step.mode == "async")
        if not source:
            return self.posting(self.collective(mode="async"))
        method = self.pick(then=3, add_done_callback=1)
        mode = "async" if method == "then" else "dropped"
        return self.posting(self.collective(source, group=source.group, mode=mode, callback=method))

    def wait(self, target=None):
        if not self.waitable:
            return []
        target = target or self.random.choice(self.waitable)
        some = tuple(rank for rank in range(self.job.size) if self.chance(0.6))
        step = s.Wait(
            target=target.id,
            how=self.pick(wait=5, timed=1, future=2, poll=2),
            ranks=some if self.chance(0.3) else None,
            on_side_stream=bool(self.job.transport) and self.chance(0.15),
        )
        return [step] + [s.Read()] * self.chance(0.7)

    def synchronize(self):
        return [s.Synchronize(), s.Read()]

    def delay(self):
        of_stream = bool(self.job.transport) and self.chance(0.5)
        rank, ms = self.random.randrange(self.job.size), self.random.choice((1, 2, 5))
        return [s.Delay(rank=rank, ms=ms, of_stream=of_stream)]

    def profile(self):
        inside = self.pieces(self.random.randint(1, 2))
        return [s.ToggleProfiler(), *inside, *[s.ToggleProfiler()] * self.chance(0.8)]

    def thread(self):
        step = self.remember(self.collective(mode="async"))
        ending = (s.Wait(target=step.id), s.Read(target=step.id)) if self.chance(0.6) else ()
        return [s.InThread(body=(step, *ending))]

    def receiver(self):
        group, body = int(self.chance(0.35)), []
        for _ in range(self.random.randint(2, 8)):
            batch = self.transfer(batched=True, group=group, mode="async", shape=(6, 2, 1, 2))
            body += [batch, s.Wait(target=batch.id), s.Read(target=batch.id)]
        return [s.BesideReceiver(id=next(self.ids), group=group, body=tuple(body))]

    def captured(self):
        fixed = {"group": int(self.chance(0.35)), "on_host": False}
        body, source = [], None
        while len(body) < 3 and (not body or self.chance(0.6)):
            mode = self.pick(**{"blocking": 1, "async": 1})
            step = self.collective(source, mode=mode, chained=bool(source), **fixed)
            if step.kind != "barrier" and 0 < math.prod(step.shape) < MOST_ELEMENTS // 9:
                body.append(step)
                source = None if KINDS[step.kind].uneven or self.chance(0.3) else step
        if self.chance(0.3):
            body.append(self.transfer(batched=True, mode="async", shape=(6, 2, 1, 2), **fixed))
        return body + [
            s.Wait(target=step.id, how=self.pick(wait=2, future=1))
            for step in body
            if step.mode == "async"
        ]

    def graph(self):
        body, replays = tuple(self.captured()), self.random.randint(1, 4)
        graph = s.Graph(id=next(self.ids), body=body, replays=replays, reads_each=self.chance(0.5))
        return [s.Settle(), graph]

    def pieces(self, count):
        weights = dict(new_collective=20, chain=14, new_transfer=10, callback=7, wait=14, delay=8)
        weights.update(profile=3, thread=3, receiver=2)
        if self.job.transport:
            weights.update(synchronize=4, graph=3)
        return [step for _ in range(count) for step in getattr(self, self.pick(**weights))()]

    # ---- Faults ----

    def mismatches(self, step):
        """The root of a scatter may finish alone, with its own block of the size that it asked."""
        if isinstance(step, s.Graph) or step.chained or not math.prod(step.shape):
            return []
        kinds = ["count"] * (step.shape[1] % 2 == 0) + ["dtype"] * (step.dtype == "float32")
        if isinstance(step, s.Transfer):
            return [] if step.batched else kinds
        if KINDS[step.kind].uneven or step.kind in ("barrier", "scatter"):
            return []
        return kinds + ["op"] * (KINDS[step.kind].reduces and step.dtype != "complex64")

    def exposure(self):
        """Steps whose first result is read with no call between that would raise its failure."""
        if self.job.transport and self.chance(0.2):
            return self.graph()
        make = self.transfer if self.chance(0.25) else self.collective
        step = self.remember(make(mode=self.pick(**{"blocking": 1, "async": 1}), on_host=False))
        if step in self.sources and self.chance(0.4):  # through the other group
            relay = self.collective(step, group=1 - step.group, mode="blocking")
            return [step, self.remember(relay), s.Read()]
        return [step, s.Wait(target=step.id, how=self.pick(wait=3, future=1, poll=1)), s.Read()]

    def fault_in(self, target):
        kind = self.random.choice(["kill", "kill", "absence", "abort", *self.mismatches(target)])
        operation = target.body[0] if isinstance(target, s.Graph) else target
        ranks = getattr(operation, "pairs", [self.job.groups[operation.group]])[0]
        return s.Fault(
            kind=kind,
            rank=self.random.choice(ranks),
            target=target.id,
            replay=self.random.randrange(getattr(target, "replays", 1)),
            after_posting=kind in ("kill", "abort") and self.chance(0.3),
            delay_ms=self.random.choice((0, 3, 30, 30)),
        )


def job_of(seed, transport):
    turn = seed // SEEDS_PER_JOB
    return s.Job(transport=transport, size=3 - turn % 2, eager=bool(transport) and turn % 5 != 4)


def can_fail(step):
    return isinstance(step, s.Operation | s.Graph) and not getattr(step, "callback", None)


def generate(seed, transport):
    writer = Writer(seed, job_of(seed, transport))
    steps = writer.new_collective() + writer.pieces(writer.random.randint(2, 14))
    if not writer.chance(FAULTY_SHARE):
        return s.Program(seed, writer.job, (*steps, s.Settle()))
    if writer.chance(0.6):
        exposure = writer.exposure()
        target = next(filter(can_fail, exposure))
        steps += exposure + writer.pieces(writer.random.randint(0, 2))
    else:
        target = writer.random.choice(list(filter(can_fail, steps)))
    ending = [s.Settle()] * writer.chance(0.7)
    return s.Program(seed, writer.job, (*steps, *ending), writer.fault_in(target))
