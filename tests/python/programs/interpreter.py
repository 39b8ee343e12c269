"""Runs a program on one rank, and reads only what muster has promised by then."""

import contextlib
import threading
import time
from dataclasses import dataclass, field
from datetime import timedelta

import ranks
import torch
import torch.distributed as dist

from . import steps as s
from .collectives import KINDS, Call
from .layouts import fill, lay_out
from .model import Model, takes_source

UNWRITTEN = -7

# PyTorch notes an open batch for the whole process, and so takes a callback's all-reduce away
# before any backend sees it. These programs test the backend, so each thread gets its own note.
_open_batches = threading.local()
dist.distributed_c10d._World.pg_coalesce_state = property(lambda _: vars(_open_batches))


class Stop(BaseException):
    """This rank is the culprit, and makes no further call."""


@dataclass
class Posted:
    step: s.Operation
    replay: int = 0
    outputs: list = field(default_factory=list)
    has_passed_on: bool = False  # a later collective writes its last output
    works: list = field(default_factory=list)
    future: torch.Future | None = None  # of the callback that posts it
    is_readable: bool = False
    is_read: bool = False

    @property
    def queue(self):
        """Operations with the same one take effect in order. Transfers have none."""
        return (self.step.group, self.step.on_host) if isinstance(self.step, s.Collective) else None


@dataclass
class Reading:
    key: tuple  # of the model's outputs
    index: int
    values: torch.Tensor


class Interpreter:
    """`log` has the readings and exceptions of all threads, in order."""

    def __init__(self, program, rank, platform, groups):
        self.program, self.rank, self.platform, self.groups = program, rank, platform, groups
        self.model, self.log = Model(program), []
        self.fault = program.fault if program.fault and program.fault.rank == rank else None
        self.posted, self.graphs, self.profiler = {}, [], None

    def run(self, steps):
        for step in steps:
            self.HANDLERS[type(step)](self, step)

    def clean_up(self):
        if self.profiler:
            self.toggle_profiler(None)
        while self.graphs:
            self.graphs.pop().reset()

    def wrong_readings(self):
        """Those before the first exception."""
        for entry in list(self.log):
            if not isinstance(entry, Reading):
                return
            expected = self.model.outputs[entry.key][entry.index]
            if not torch.equal(entry.values, expected):
                differs = entry.values != expected
                yield (
                    f"output {entry.index} of {entry.key[0]}, replay {entry.key[1]}: "
                    f"{differs.sum()} of {differs.numel()} values are wrong, such as "
                    f"{entry.values[differs][0]} for {expected[differs][0]}"
                )

    @contextlib.contextmanager
    def logging_exceptions(self):
        try:
            yield
        except Exception as error:
            self.log.append(error)
            raise

    def stream_for(self, step):
        return self.platform.new_stream() if step.on_side_stream else contextlib.nullcontext()

    # ---- Faults ----

    def reach(self, target, replay=0, has_posted=False):
        fault = self.fault
        if fault and (target, replay, has_posted) == (
            fault.target,
            fault.replay,
            fault.after_posting,
        ):
            time.sleep(fault.delay_ms / 1000)
            if fault.kind in ("kill", "absence", "abort"):
                raise Stop

    def mismatch_in(self, step):
        is_hit = self.fault and self.fault.target == step.id
        return self.fault.kind if is_hit and self.fault.kind in ("count", "dtype", "op") else None

    def as_passed(self, step, tensors):
        """The culprit of a mismatch passes other views of the same memory."""
        if self.mismatch_in(step) == "count":
            return [tensor.view(-1)[: tensor.numel() // 2] for tensor in tensors]
        if self.mismatch_in(step) == "dtype":
            return [tensor.view(torch.int32) for tensor in tensors]
        return tensors

    # ---- Operations ----

    def tensor_for(self, step, turn, values):
        layout = step.layouts[(self.rank + turn) % len(step.layouts)]
        device = "cpu" if step.on_host else self.platform.device
        return lay_out(values, "plain" if self.mismatch_in(step) else layout, device)

    def source_of(self, step):
        """The operation whose last output is the first input, if there is one."""
        has_inputs = self.model.inputs[step.id, 0, self.rank]
        fits = takes_source(step, self.model.outputs.get((step.source, 0, self.rank)))
        return self.posted[step.source] if has_inputs and fits else None

    def prepare(self, posted):
        """Makes the outputs, and returns the inputs, which nothing else keeps alive."""
        step, source, inputs = posted.step, self.source_of(posted.step), []
        in_place = posted.queue and KINDS[step.kind].in_place
        for turn, values in enumerate(self.model.inputs[step.id, 0, self.rank]):
            if turn > 0 or not source:
                inputs.append(self.tensor_for(step, turn, values))
            elif step.chained:
                inputs.append(source.outputs[-1])
                source.has_passed_on |= in_place
            else:
                inputs.append(self.tensor_for(step, turn, source.outputs[-1]))
        posted.outputs = inputs if in_place else self.blank_outputs(step)
        return inputs

    def blank_outputs(self, step):
        expected = enumerate(self.model.outputs[step.id, 0, self.rank], 1)
        return [self.tensor_for(step, n, torch.full_like(like, UNWRITTEN)) for n, like in expected]

    def call_collective(self, step, inputs, outputs):
        group = self.groups[step.group]
        op = "PRODUCT" if self.mismatch_in(step) == "op" else step.op
        op, is_async = getattr(dist.ReduceOp, op), step.mode != "blocking"
        call = Call(group, group.rank(), step.root, op, inputs, outputs, is_async)
        return [KINDS[step.kind].post(call)]

    def call_transfer(self, step, inputs, outputs):
        common = {"group": self.groups[step.group], "tag": step.id}
        inputs, outputs, calls = iter(inputs), iter(outputs), []
        is_blocking = step.mode == "blocking"
        send, receive = (dist.send, dist.recv) if is_blocking else (dist.isend, dist.irecv)
        for sender, receiver in step.pairs:
            if sender == self.rank:
                calls.append((send, next(inputs), receiver))
            if receiver == self.rank:
                calls.append((receive, next(outputs), None if step.from_any_rank else sender))
        if step.batched:
            return dist.batch_isend_irecv([dist.P2POp(*call, **common) for call in calls])
        return [function(tensor, peer, **common) for function, tensor, peer in calls]

    def call(self, posted, inputs):
        step = posted.step
        call = self.call_collective if posted.queue else self.call_transfer
        return call(step, self.as_passed(step, inputs), self.as_passed(step, posted.outputs))

    def post(self, posted, inputs):
        works = self.call(posted, inputs)
        if posted.step.mode == "async":
            posted.works = works
        elif posted.step.mode == "blocking":
            self.vouch_up_to(posted)

    def takes_part(self, step):
        return (step.id, 0, self.rank) in self.model.outputs

    def operate(self, step):
        if not self.takes_part(step):
            return
        posted = self.posted[step.id] = Posted(step)
        if posted.queue and step.callback:
            self.attach(posted)
            return
        if self.source_of(step) and not step.chained:
            self.wait(s.Wait(target=step.source))
        self.reach(step.id)
        with self.stream_for(step):
            self.post(posted, self.prepare(posted))
        self.reach(step.id, has_posted=True)

    def attach(self, posted):
        def post_and_wait(done):
            with self.logging_exceptions():
                done.wait()
                (work,) = self.call(posted, self.prepare(posted))
                work.get_future().wait() if posted.step.id % 2 else work.wait()
                return posted.outputs

        source = self.posted[posted.step.source]
        future = source.future or source.works[0].get_future()
        posted.future = getattr(future, posted.step.callback)(post_and_wait)

    # ---- Waiting and reading ----

    def vouch_up_to(self, last):
        for posted in self.posted.values():
            posted.is_readable |= posted is last or (
                bool(last.queue) and posted.queue == last.queue
            )
            if posted is last:
                return

    def wait_for(self, work, how):
        if how == "future":
            work.get_future().wait()
        elif how == "timed":
            work.wait(timedelta(seconds=ranks.SECONDS))
        elif how == "wait":
            work.wait()
        while how == "poll" and not work.is_completed():
            time.sleep(0.0002)

    def wait(self, step):
        posted = self.posted.get(step.target)
        if not posted or (step.ranks is not None and self.rank not in step.ranks):
            return
        with self.stream_for(step):
            if posted.future:
                posted.future.wait()
            for work in posted.works:
                self.wait_for(work, step.how)
            if step.on_side_stream:
                self.read_outputs(posted)
            elif step.how in ("wait", "timed") and not posted.future:
                self.vouch_up_to(posted)
            else:
                posted.is_readable = True

    def synchronize(self, _):
        self.platform.synchronize()
        for posted in self.posted.values():
            is_covered = self.platform.transport == "nccl" and not posted.step.on_host
            posted.is_readable |= bool(posted.queue) and is_covered

    def read_outputs(self, posted):
        key = posted.step.id, posted.replay, self.rank
        for index in range(len(self.model.outputs[key]) - posted.has_passed_on):
            self.log.append(Reading(key, index, posted.outputs[index].to("cpu", copy=True)))

    def read(self, step):
        for posted in reversed(self.posted.values()):
            if posted.is_readable and not posted.is_read and step.target in (None, posted.step.id):
                self.read_outputs(posted)
                posted.is_read = True

    def settle(self, _):
        for group, on_host in sorted({posted.queue for posted in self.posted.values()} - {None}):
            device = "cpu" if on_host else self.platform.device
            dist.all_reduce(torch.zeros(1, device=device), group=self.groups[group])
        for posted in self.posted.values():
            posted.is_readable |= bool(posted.queue)
        self.read(s.Read())
        for posted in self.posted.values():
            if posted.step.mode == "async":
                self.wait(s.Wait(target=posted.step.id))
            posted.is_read = False
        self.read(s.Read())
        self.platform.synchronize()

    # ---- Threads, graphs and the rest ----

    def start_thread(self, function):
        """Returns a function that joins the thread, and raises what ended it."""
        errors = []

        def run():
            try:
                function()
            except Exception as error:
                self.log.append(error)
                errors.append(error)

        def join():
            thread.join()
            if errors:
                raise errors[0]

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return join

    def in_thread(self, step):
        self.start_thread(lambda: self.run(step.body))()

    def beside_receiver(self, step):
        members, group = self.program.job.groups[step.group], self.groups[step.group]
        if self.rank not in members:
            return
        count = sum(isinstance(inner, s.Operation) for inner in step.body)
        notes = list(torch.arange(1.0, count + 1).split(1))[:count]
        self.model.outputs[step.id, 0, self.rank] = notes.copy()

        def receive():
            for index in range(count):
                note = torch.zeros(1)
                dist.recv(note, members[group.rank() - 1], group, step.id)
                self.log.append(Reading((step.id, 0, self.rank), index, note.clone()))

        join, sends = self.start_thread(receive), []
        following = members[(group.rank() + 1) % len(members)]
        for inner in step.body:
            if isinstance(inner, s.Operation):
                sends.append(dist.isend(notes.pop(0), following, group, step.id))
            self.run([inner])
        for send in sends:
            send.wait()
        join()

    def capture(self, body):
        """Returns the graph, and the inputs of each operation in it."""
        inputs = {}
        for step in body:
            if isinstance(step, s.Operation) and self.takes_part(step):
                self.posted[step.id] = Posted(step)
                inputs[step.id] = self.prepare(self.posted[step.id])
        with self.platform.capture("thread_local") as graph:
            self.graphs.append(graph)
            for step in body:
                if isinstance(step, s.Wait):
                    self.wait(step)
                elif step.id in inputs:
                    self.post(self.posted[step.id], inputs[step.id])
        for name in inputs:
            self.posted[name].works = []  # they say nothing of replays
        return graph, inputs

    def graph(self, step):
        if self.rank not in self.program.job.groups[step.body[0].group]:
            return
        dist.all_reduce(
            torch.zeros(1, device=self.platform.device), group=self.groups[step.body[0].group]
        )
        graph, inputs = self.capture(step.body)
        for replay in range(step.replays):
            for name, tensors in inputs.items():
                posted = self.posted[name]
                posted.replay, posted.is_read = replay, False
                fresh = zip(tensors, self.model.inputs[name, replay, self.rank], strict=True)
                for tensor, values in list(fresh)[bool(self.source_of(posted.step)) :]:
                    fill(tensor, values)
            self.reach(step.id, replay)
            graph.replay()
            self.reach(step.id, replay, has_posted=True)
            if step.reads_each or replay == step.replays - 1:
                self.read(s.Read())
        self.platform.synchronize()  # before the inputs are freed

    def delay(self, step):
        if step.rank == self.rank:
            (self.platform.stall if step.of_stream else time.sleep)(step.ms / 1000)

    def toggle_profiler(self, _):
        profiler, self.profiler = self.profiler, None
        if profiler:
            profiler.__exit__(None, None, None)
        else:
            self.profiler = torch.autograd.profiler.profile(use_kineto=True).__enter__()
            for _ in range(100):  # later events lie where guard_freed_pages.c can guard them
                torch.empty(0)

    HANDLERS = {
        s.Collective: operate,
        s.Transfer: operate,
        s.Wait: wait,
        s.Read: read,
        s.Synchronize: synchronize,
        s.Settle: settle,
        s.InThread: in_thread,
        s.BesideReceiver: beside_receiver,
        s.Graph: graph,
        s.Delay: delay,
        s.ToggleProfiler: toggle_profiler,
    }
