"""What a program's operations must give: their results if one process ran them one by one."""

import torch

from .collectives import KINDS
from .steps import Graph, Operation, Transfer


def takes_source(step, outputs):
    """Whether a rank's outputs of the step's source fit."""
    return bool(outputs) and tuple(outputs[-1].shape) == step.shape


class Model:
    """`inputs` and `outputs` hold a list of tensors for each (operation's id, replay, rank)."""

    def __init__(self, program):
        self.program, self.inputs, self.outputs = program, {}, {}
        self._run(program.steps, 0)

    def _run(self, steps, replay):
        for step in steps:
            if isinstance(step, Transfer):
                self._transfer(step, replay)
            elif isinstance(step, Operation):
                self._collective(step, replay)
            elif isinstance(step, Graph):
                for turn in range(step.replays):
                    self._run(step.body, turn)
            else:
                self._run(getattr(step, "body", ()), replay)

    def _make_inputs(self, step, replay, rank, shapes):
        """Small whole numbers, so that sums are exact in any order."""
        seed = hash((self.program.seed, step.id, replay, rank)) % 2**32
        random, dtype = torch.Generator().manual_seed(seed), getattr(torch, step.dtype)
        inputs = [torch.randint(1, 100, s, generator=random).to(dtype) for s in shapes]
        if dtype.is_complex:
            inputs = [values * (1 + 2j) for values in inputs]
        earlier = self.outputs.get((step.source, replay, rank))
        if inputs and takes_source(step, earlier):
            inputs[0] = earlier[-1]
        self.inputs[step.id, replay, rank] = inputs
        return inputs

    def _collective(self, step, replay):
        kind, members = KINDS[step.kind], self.program.job.groups[step.group]
        inputs = [
            self._make_inputs(step, replay, rank, kind.shapes(step, index, len(members)))
            for index, rank in enumerate(members)
        ]
        for index, rank in enumerate(members):
            self.outputs[step.id, replay, rank] = kind.model(step, index, inputs)

    def _transfer(self, step, replay):
        unsent = {}
        for rank in {rank for pair in step.pairs for rank in pair}:
            shapes = [step.shape for sender, _ in step.pairs if sender == rank]
            unsent[rank] = iter(self._make_inputs(step, replay, rank, shapes))
            self.outputs[step.id, replay, rank] = []
        for sender, receiver in step.pairs:
            self.outputs[step.id, replay, receiver].append(next(unsent[sender]))
