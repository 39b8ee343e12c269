"""Each kind of collective: its inputs, what it must give, and how a program calls it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions, ReduceScatterOptions

FOLDS = {"SUM": torch.add, "MAX": torch.maximum, "MIN": torch.minimum}


@dataclass
class Call:
    """A rank's arguments. `rank` and `root` count within the group."""

    group: dist.ProcessGroup
    rank: int
    root: int
    op: dist.ReduceOp
    inputs: list
    outputs: list
    is_async: bool

    @property
    def common(self):
        return {"group": self.group, "async_op": self.is_async}

    def coalesced(self, method, options, *tensors):
        """torch.distributed has no public function for these."""
        options.asyncOp = self.is_async
        if hasattr(options, "reduceOp"):
            options.reduceOp = self.op
        work = method(*tensors, options)
        if work and not self.is_async:
            work.wait()
        return work


@dataclass(frozen=True)
class Kind:
    shapes: Callable  # (step, rank, size) -> those of the rank's inputs
    model: Callable  # (step, rank, every rank's inputs) -> the rank's outputs
    post: Callable  # (Call) -> work
    in_place: bool = False
    reduces: bool = False
    rows: int = 0  # 1: the output has `size` times the input's rows; -1: the other way round
    rooted: bool = False
    uneven: bool = False
    takes_conjugates: bool = False  # PyTorch's other functions refuse them before muster can


def one(step, rank, size):
    return [step.shape]


def two(step, rank, size):
    return [step.shape] * 2


def one_for_each(step, rank, size):
    return [step.shape] * size


def with_rows(step, rows):
    return (rows, *step.shape[1:])


def splits_from(rank, size):
    """The rows that a rank sends to each, in an uneven exchange."""
    return [(2 * rank + peer) % 3 for peer in range(size)]


def splits_to(rank, size):
    return [splits_from(peer, size)[rank] for peer in range(size)]


def reduced(step, rank, inputs):
    return [functools.reduce(FOLDS[step.op], column) for column in zip(*inputs, strict=True)]


def reduced_part(step, rank, inputs):
    return [whole.tensor_split(len(inputs))[rank] for whole in reduced(step, rank, inputs)]


def firsts(step, rank, inputs):
    return [own[0] for own in inputs]


def joined(step, rank, inputs):
    return [torch.cat(column) for column in zip(*inputs, strict=True)]


def exchanged_evenly(step, rank, inputs):
    return [torch.cat([own[0].tensor_split(len(inputs))[rank] for own in inputs])]


def exchanged_unevenly(step, rank, inputs):
    parts = [own[0].split(splits_from(peer, len(inputs))) for peer, own in enumerate(inputs)]
    return [torch.cat([part[rank] for part in parts])]


def exchange_unevenly(c):
    splits = splits_to(c.rank, c.group.size()), splits_from(c.rank, c.group.size())
    return dist.all_to_all_single(*c.outputs, *c.inputs, *splits, **c.common)


KINDS = {
    "barrier": Kind(lambda *_: [], lambda *_: [], lambda c: dist.barrier(**c.common)),
    "all_reduce": Kind(
        one,
        reduced,
        lambda c: dist.all_reduce(*c.inputs, c.op, **c.common),
        in_place=True,
        reduces=True,
    ),
    "all_reduce_coalesced": Kind(
        two,
        reduced,
        lambda c: c.coalesced(
            c.group.allreduce_coalesced, dist.AllreduceCoalescedOptions(), c.inputs
        ),
        in_place=True,
        reduces=True,
        takes_conjugates=True,
    ),
    "broadcast": Kind(
        one,
        lambda step, rank, inputs: inputs[step.root],
        lambda c: dist.broadcast(*c.inputs, group_src=c.root, **c.common),
        in_place=True,
        rooted=True,
    ),
    "reduce": Kind(
        one,
        lambda step, rank, ins: reduced(step, rank, ins) if rank == step.root else ins[rank],
        lambda c: dist.reduce(*c.inputs, op=c.op, group_dst=c.root, **c.common),
        in_place=True,
        reduces=True,
        rooted=True,
        takes_conjugates=True,
    ),
    "all_gather": Kind(one, firsts, lambda c: dist.all_gather(c.outputs, *c.inputs, **c.common)),
    "all_gather_uneven": Kind(
        lambda step, rank, size: [with_rows(step, rank + 1)],
        firsts,
        lambda c: dist.all_gather(c.outputs, *c.inputs, **c.common),
        uneven=True,
    ),
    "all_gather_into_tensor": Kind(
        one,
        joined,
        lambda c: dist.all_gather_into_tensor(*c.outputs, *c.inputs, **c.common),
        rows=1,
    ),
    "all_gather_coalesced": Kind(
        two,
        joined,
        lambda c: c.coalesced(
            c.group.allgather_into_tensor_coalesced, AllgatherOptions(), c.outputs, c.inputs
        ),
        rows=1,
        takes_conjugates=True,
    ),
    "gather": Kind(
        one,
        lambda step, rank, inputs: firsts(step, rank, inputs) if rank == step.root else [],
        lambda c: dist.gather(*c.inputs, c.outputs or None, group_dst=c.root, **c.common),
        rooted=True,
        takes_conjugates=True,
    ),
    "scatter": Kind(
        lambda step, rank, size: [step.shape] * size if rank == step.root else [],
        lambda step, rank, inputs: [inputs[step.root][rank]],
        lambda c: dist.scatter(*c.outputs, c.inputs or None, group_src=c.root, **c.common),
        rooted=True,
    ),
    "reduce_scatter": Kind(
        one_for_each,
        lambda step, rank, inputs: [reduced(step, rank, inputs)[rank]],
        lambda c: dist.reduce_scatter(*c.outputs, c.inputs, c.op, **c.common),
        reduces=True,
        takes_conjugates=True,
    ),
    "reduce_scatter_tensor": Kind(
        one,
        reduced_part,
        lambda c: dist.reduce_scatter_tensor(*c.outputs, *c.inputs, c.op, **c.common),
        reduces=True,
        rows=-1,
        takes_conjugates=True,
    ),
    "reduce_scatter_coalesced": Kind(
        two,
        reduced_part,
        lambda c: c.coalesced(
            c.group.reduce_scatter_tensor_coalesced, ReduceScatterOptions(), c.outputs, c.inputs
        ),
        reduces=True,
        rows=-1,
        takes_conjugates=True,
    ),
    "all_to_all": Kind(
        one_for_each,
        lambda step, rank, inputs: [own[rank] for own in inputs],
        lambda c: dist.all_to_all(c.outputs, c.inputs, **c.common),
    ),
    "all_to_all_single": Kind(
        one, exchanged_evenly, lambda c: dist.all_to_all_single(*c.outputs, *c.inputs, **c.common)
    ),
    "all_to_all_uneven": Kind(
        lambda step, rank, size: [with_rows(step, sum(splits_from(rank, size)))],
        exchanged_unevenly,
        exchange_unevenly,
        uneven=True,
    ),
}
