"""From a state dict to this rank's plain tensors, and a manifest of what they are."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, placement_types

from ._boxes import Box, Lengths
from ._metadata import DTYPES, LONGEST_NAME, MOST_DIMENSIONS, MOST_ELEMENTS, MOST_TENSORS, Entry


@dataclass(frozen=True, slots=True)
class Shard:
    """`tensor` is the part that starts at `offset` of a whole tensor of `shape`."""

    tensor: torch.Tensor
    shape: Sequence[int]
    offset: Sequence[int]


StateDict = Mapping[str, torch.Tensor | Shard]


class MeshPlace(NamedTuple):
    placements: tuple[Any, ...]
    mesh_shape: Lengths
    coordinate: Lengths | None  # None: this rank is not in the mesh


class Facts(NamedTuple):
    """All about a tensor that a plan depends on. Its address is not among that."""

    name: str
    shape: Lengths
    place: MeshPlace | Lengths | None  # or an offset, or None for the whole tensor
    size: Lengths
    strides: Lengths
    dtype: torch.dtype
    device: torch.device
    is_contiguous: bool
    is_conj: bool  # these two: a conjugation or a sign is still to be applied
    is_neg: bool
    has_address: bool
    memory: int


# A column for each field of Facts, since `map` makes those much faster than a loop makes rows.
Signature = tuple[tuple[Any, ...], ...]

_PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter}
_LAYOUT: tuple[Callable[[torch.Tensor], object], ...] = (
    operator.attrgetter("shape"),
    torch.Tensor.stride,
    operator.attrgetter("dtype"),
    operator.attrgetter("device"),
    torch.Tensor.is_contiguous,
    torch.Tensor.is_conj,
    torch.Tensor.is_neg,
)


def _unwrap(value: object) -> tuple[torch.Tensor, Lengths, MeshPlace | Lengths | None]:
    """The local tensor, the whole one's shape and, unless they are the same, its place in it."""
    if isinstance(value, DTensor):
        mesh = value.device_mesh
        found = mesh.get_coordinate()
        place = MeshPlace(value.placements, mesh.shape, None if found is None else tuple(found))
        return value.to_local(), value.shape, place
    if isinstance(value, torch.Tensor):
        return value, value.shape, None
    if not isinstance(value, Shard):
        raise TypeError(f"expected a tensor or a Shard, not {type(value).__name__}")
    if isinstance(value.tensor, DTensor) or not isinstance(value.tensor, torch.Tensor):
        raise TypeError(f"a Shard holds a plain tensor, not {type(value.tensor).__name__}")
    shape, offset = (tuple(map(operator.index, part)) for part in (value.shape, value.offset))
    return value.tensor, shape, offset


def _first_users(addresses: tuple[int, ...], layout: Signature) -> tuple[int, ...]:
    """For each tensor, the first that is the same view of the same memory."""
    if len(set(addresses)) == len(addresses):
        return tuple(range(len(addresses)))
    firsts: dict[tuple[Any, ...], int] = {}
    views = enumerate(zip(addresses, *layout, strict=True))
    return tuple(firsts.setdefault(view, index) if view[0] else index for index, view in views)


def _survey(state_dict: StateDict) -> tuple[Sequence[torch.Tensor], Signature]:
    tensors: Sequence[Any] = tuple(state_dict.values())
    shapes, places = None, (None,) * len(tensors)
    if not _PLAIN_TYPES.issuperset(map(type, tensors)):
        tensors, shapes, places = zip(*map(_unwrap, tensors), strict=True)
    addresses = tuple(map(torch.Tensor.data_ptr, tensors))
    layout = tuple(tuple(map(read, tensors)) for read in _LAYOUT)
    memory = (tuple(map(bool, addresses)), _first_users(addresses, layout))
    return tensors, (tuple(state_dict), shapes or layout[0], places, *layout, *memory)


@torch.no_grad()
def survey(state_dict: StateDict) -> tuple[Sequence[torch.Tensor], Signature]:
    """This rank's tensors and their signature. It runs in every call, so it checks little."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"expected a state dict, not {type(state_dict).__name__}")
    try:
        return _survey(state_dict)
    except (TypeError, RuntimeError):  # sparse and nested tensors lack an address or strides
        for name, value in state_dict.items():
            try:
                _survey({name: value})
            except (TypeError, RuntimeError) as error:
                raise TypeError(f"{name!r} cannot be moved: {error}") from None
        raise


def _order_of_cuts(place: MeshPlace) -> list[int]:
    """The mesh's dimensions that shard the tensor. FSDP over tensor parallelism comes first in the
    mesh but cuts last, which a strided shard says."""
    cuts: list[int] = []
    for axis, placement in reversed(list(enumerate(place.placements))):
        if placement.is_replicate():
            continue
        later = [cut for cut in cuts if place.placements[cut].dim == getattr(placement, "dim", -1)]
        parts = math.prod(place.mesh_shape[cut] for cut in later)
        if isinstance(placement, placement_types._StridedShard) and placement.split_factor == parts:
            cuts.append(axis)
        elif type(placement) is placement_types.Shard:
            cuts.insert(0, axis)
        else:
            raise ValueError(f"its placement {placement!r} gives a rank no one slice of the values")
    return cuts


def box_on_mesh(shape: Lengths, place: MeshPlace) -> Box | None:
    if place.coordinate is None:
        return None
    box = Box.whole(shape)
    for axis in _order_of_cuts(place):
        dim = place.placements[axis].dim
        start, length = box.offset[dim], box.size[dim]
        step = -(-length // place.mesh_shape[axis])  # as torch.chunk cuts
        low, high = (start + min(step * (place.coordinate[axis] + n), length) for n in (0, 1))
        box = box.narrow(dim, low, high)
    return box


def _box_of(facts: Facts) -> Box | None:
    shape, size = tuple(facts.shape), tuple(facts.size)
    if isinstance(facts.place, MeshPlace):
        box = box_on_mesh(shape, facts.place)
        if box and box.size != size and (box.numel or math.prod(size)):
            raise ValueError(f"its placements give this rank {box}, but it holds {list(size)}")
    else:
        box = Box.whole(size) if facts.place is None else Box(facts.place, size)
        if not Box.whole(shape).contains(box):
            raise ValueError(f"{list(size)} at {list(box.offset)} is no part of {list(shape)}")
    return box if box and box.numel else None


def _check_limits(facts: Facts) -> None:
    if not isinstance(facts.name, str) or len(facts.name) > LONGEST_NAME:
        raise ValueError(f"a name must be a string of at most {LONGEST_NAME} characters")
    if str(facts.dtype) not in DTYPES:
        raise ValueError(f"{facts.dtype} is not supported")
    if len(facts.shape) > MOST_DIMENSIONS or math.prod(filter(None, facts.shape)) > MOST_ELEMENTS:
        raise ValueError(f"the limits are {MOST_DIMENSIONS} dimensions, {MOST_ELEMENTS} elements")


def _check_memory(facts: Facts, is_written: bool) -> None:
    if not facts.has_address or facts.device.type == "meta":
        raise ValueError(
            "it has no memory of its own: it is on meta, freed, or wraps other tensors"
        )
    axes = zip(facts.size, facts.strides, strict=True)
    if is_written and any(length > 1 and stride == 0 for length, stride in axes):
        raise ValueError("its elements share their memory, so it cannot be written")


def describe(
    signature: Signature, device: torch.device, cast: torch.dtype | None, *, is_written: bool
) -> list[Entry]:
    """The manifest, for a connection on `device` over which floating types travel as `cast`."""
    if (count := len(signature[0])) > MOST_TENSORS:
        raise ValueError(f"a state dict has at most {MOST_TENSORS} tensors, not {count}")
    manifest = []
    for facts in map(Facts, *signature):
        try:
            _check_limits(facts)
            if box := _box_of(facts):
                _check_memory(facts, is_written)
        except ValueError as error:
            raise ValueError(f"{facts.name!r:.200} cannot be moved: {error}") from None
        dtype = cast if cast and facts.dtype.is_floating_point else facts.dtype
        is_dense = facts.is_contiguous and not (facts.is_conj or facts.is_neg)
        is_direct = is_dense and facts.device == device and facts.dtype == dtype
        manifest.append(Entry(facts.name, dtype, tuple(facts.shape), box, is_direct, facts.memory))
    return manifest
