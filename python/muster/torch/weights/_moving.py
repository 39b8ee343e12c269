"""Turns schedules into transfers and copies once, and runs them for each version.

A plan holds no tensor, so it keeps no memory alive, and serves any tensors of the same signature.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..._work import Posted
from ._boxes import Lengths, dense_strides
from ._link import Batch, Link
from ._metadata import Entry, Message, Piece, Schedule
from ._planning import Stage, aligned

# Contiguous pieces of these types are copied in one launch.
_FUSED_TYPES = (torch.float32, torch.bfloat16, torch.float16)

Tensors = Sequence[torch.Tensor] | Mapping[int, torch.Tensor]


class Copy(NamedTuple):
    """Between a piece of a tensor and the bucket."""

    tensor: int
    slices: tuple[slice, ...] | None  # None: all of the tensor
    view: tuple[Lengths, Lengths, int]  # its size, strides and first element in the bucket


class Transfer(NamedTuple):
    peer: int
    tensor: int | None  # None: the bucket
    start: int  # in bytes
    size: int


@dataclass
class Round:
    transfers: list[Transfer] = field(default_factory=list)
    # By the dtype in the bucket, and by whether they can share a launch.
    copies: dict[tuple[torch.dtype, bool], list[Copy]] = field(default_factory=dict)
    staged_bytes: int = 0


def _stage_piece(round: Round, entry: Entry, piece: Piece) -> int:
    """Returns where it ends in the bucket."""
    assert entry.box
    size, item_bytes, start = piece.box.size, entry.dtype.itemsize, round.staged_bytes
    slices = None if piece.box == entry.box else piece.box.slices_in(entry.box)
    is_fused = entry.dtype in _FUSED_TYPES and entry.direct_start(piece.box) is not None
    copy = Copy(piece.tensor, slices, (size, dense_strides(size), start // item_bytes))
    round.copies.setdefault((entry.dtype, is_fused), []).append(copy)
    end = start + piece.box.numel * item_bytes
    round.staged_bytes = aligned(end)
    return end


def _locate(round: Round, manifest: list[Entry], message: Message) -> tuple[int | None, int, int]:
    """Each side decides for itself whether a message needs its bucket."""
    tensor, box = message[0]
    start = manifest[tensor].direct_start(box) if len(message) == 1 else None
    if start is not None:
        return tensor, start, box.numel * manifest[tensor].dtype.itemsize
    start = round.staged_bytes
    ends = [_stage_piece(round, manifest[piece.tensor], piece) for piece in message]
    return None, start, ends[-1] - start


def _make_rounds(manifest: list[Entry], schedules: Mapping[int, Schedule]) -> dict[int, Round]:
    """From a schedule for each peer. What several peers ask for in a round is packed once."""
    rounds = {number: Round() for number in sorted(set().union(*schedules.values()))}
    places: dict[tuple[int, Message], tuple[int | None, int, int]] = {}
    for peer, schedule in schedules.items():
        for number, messages in schedule.items():
            for message in messages:
                if (number, message) not in places:
                    places[number, message] = _locate(rounds[number], manifest, message)
                rounds[number].transfers.append(Transfer(peer, *places[number, message]))
    return rounds


class Plan:
    def __init__(
        self,
        manifest: list[Entry],
        schedules: Mapping[int, Schedule],
        stages: list[Stage] | None,
        is_broadcast: bool,
    ) -> None:
        """Only a receiver has stages."""
        self.manifest, self.stages, self.sends = manifest, stages or [], stages is None
        self.rounds = _make_rounds(manifest, schedules)  # this rank's, in rising order
        self.half_bytes = max((round.staged_bytes for round in self.rounds.values()), default=0)
        self.batches = {
            number: Batch(
                [(transfer.peer, transfer.size) for transfer in round.transfers],
                sends=self.sends,
                is_broadcast=is_broadcast,
            )
            for number, round in self.rounds.items()
        }


class _Views(NamedTuple):
    own: list[torch.Tensor]
    staged: list[torch.Tensor]
    is_fused: bool


class _Running(NamedTuple):
    number: int
    work: Posted
    to_unpack: list[_Views]


def _views(round: Round, tensors: Tensors, half: torch.Tensor) -> list[_Views]:
    views = []
    for (dtype, is_fused), copies in round.copies.items():
        typed = half.view(dtype)
        own = [tensors[i] if slices is None else tensors[i][slices] for i, slices, _ in copies]
        views.append(_Views(own, [typed.as_strided(*copy.view) for copy in copies], is_fused))
    return views


def _copy_one(target: torch.Tensor, source: torch.Tensor) -> None:
    """Between devices, PyTorch gets the sign of a strided negative or conjugate view wrong. So the
    sign is applied on the view's own device."""
    if target.is_neg() or target.is_conj():
        source = source.to(target.device)
    target.copy_(source.resolve_neg().resolve_conj())


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor], is_fused: bool) -> None:
    # Tensors that were made in inference mode can be written only there.
    with torch.inference_mode(any(map(torch.Tensor.is_inference, targets))), torch.no_grad():
        if is_fused:
            torch._foreach_copy_(targets, sources)
        else:
            for target, source in zip(targets, sources, strict=True):
                _copy_one(target, source)


class Move:
    """One version's passage through a plan. Two rounds are under way at a time, each with a half of
    the bucket."""

    def __init__(self, link: Link, plan: Plan, tensors: Tensors) -> None:
        self._link, self._plan, self._tensors = link, plan, tensors
        self._halves = [
            torch.empty(plan.half_bytes, dtype=torch.uint8, device=link.device)
            for _ in range(min(len(plan.rounds), 2))
        ]

    @torch.no_grad()
    def _start(self, number: int) -> _Running:
        self._halves.reverse()
        round, half, tensors = self._plan.rounds[number], self._halves[0], self._tensors
        for own, staged, is_fused in _views(round, tensors, half) if self._plan.sends else ():
            _copy(staged, own, is_fused)
        addresses = [
            (half if tensor is None else tensors[tensor]).data_ptr() + start
            for _, tensor, start, _ in round.transfers
        ]
        work = self._link.post(self._plan.batches[number], addresses, self)
        return _Running(number, work, [] if self._plan.sends else _views(round, tensors, half))

    def _finish(self, running: _Running) -> int:
        self._link.wait(running.work)
        for views in running.to_unpack:
            _copy(*views)
        return running.number

    def steps(self) -> Iterator[int]:
        """Yields the number of each round once its data is in place, in the stream's order."""
        running: list[_Running] = []
        for number in self._plan.rounds:
            running.append(self._start(number))
            if len(running) == 2:
                yield self._finish(running.pop(0))
        if running:
            yield self._finish(running.pop())


class _NewTensors(dict[int, torch.Tensor]):
    """Makes each tensor when a round first needs it."""

    def __init__(self, manifest: list[Entry], device: torch.device) -> None:
        self._manifest, self._device = manifest, device

    def __missing__(self, index: int) -> torch.Tensor:
        entry = self._manifest[index]
        self[index] = torch.empty(entry.shape, dtype=entry.dtype, device=self._device)
        return self[index]

    def take(self, index: int) -> torch.Tensor:
        tensor = self[index]
        del self[index]
        return tensor


def move_in_place(link: Link, plan: Plan, tensors: Tensors) -> None:
    for _ in Move(link, plan, tensors).steps():
        pass


def move_into_new(link: Link, plan: Plan) -> Iterator[tuple[str, torch.Tensor]]:
    """The next round is under way while the caller works on a tensor."""
    tensors = _NewTensors(plan.manifest, link.device)
    steps, rounds_done = Move(link, plan, tensors).steps(), 0
    for stage in plan.stages:
        while rounds_done < stage.rounds_needed:
            rounds_done = next(steps) + 1
        for index in stage.tensors:
            yield plan.manifest[index].name, tensors.take(index)
