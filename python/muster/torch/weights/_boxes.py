"""Rectangular parts of a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

Lengths = tuple[int, ...]


def dense_strides(size: Lengths) -> Lengths:
    return tuple(math.prod(size[dim + 1 :]) for dim in range(len(size)))


class Box(NamedTuple):
    """Its offset counts from the start of the whole tensor."""

    offset: Lengths
    size: Lengths

    @classmethod
    def whole(cls, shape: Lengths) -> Box:
        return cls((0,) * len(shape), shape)

    def __str__(self) -> str:
        return f"[{', '.join(f'{start}:{end}' for start, end in self._spans())}]"

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    def _spans(self) -> list[tuple[int, int]]:
        return [(start, start + n) for start, n in zip(self.offset, self.size, strict=True)]

    def narrow(self, dim: int, start: int, end: int) -> Box:
        offset, size = list(self.offset), list(self.size)
        offset[dim], size[dim] = start, end - start
        return Box(tuple(offset), tuple(size))

    def contains(self, inner: Box) -> bool:
        if not len(inner.offset) == len(inner.size) == len(self.size):
            return False
        pairs = zip(self._spans(), inner._spans(), strict=True)
        return all(start <= low <= high <= end for (start, end), (low, high) in pairs)

    def overlap(self, other: Box) -> Box | None:
        offset, size = [], []
        for (start, end), (low, high) in zip(self._spans(), other._spans(), strict=True):
            offset.append(max(start, low))
            size.append(min(end, high) - offset[-1])
            if size[-1] <= 0:
                return None
        return Box(tuple(offset), tuple(size))

    def without(self, inner: Box) -> list[Box]:
        """Disjoint boxes that cover the rest of this one."""
        rest, core = [], self
        pairs = zip(self._spans(), inner._spans(), strict=True)
        for dim, ((start, end), (low, high)) in enumerate(pairs):
            rest += [core.narrow(dim, *span) for span in ((start, low), (high, end))]
            core = core.narrow(dim, low, high)
        return [box for box in rest if box.numel]

    def chunks(self, most: int) -> Iterator[Box]:
        """Boxes of at most `most` elements. Those of a contiguous box are contiguous too."""
        if self.numel <= most:
            yield self
            return
        dim = next(dim for dim, length in enumerate(self.size) if length > 1)
        step = max(most // (self.numel // self.size[dim]), 1)
        start, end = self._spans()[dim]
        for low in range(start, end, step):
            yield from self.narrow(dim, low, min(low + step, end)).chunks(most)

    def start_in(self, outer: Box) -> int | None:
        """The index of its first element in a dense `outer`; None if there are gaps between its."""
        first = last = 0
        strides = dense_strides(outer.size)
        for span, stride in zip(self.slices_in(outer), strides, strict=True):
            first += span.start * stride
            last += (span.stop - 1) * stride
        return first if last - first + 1 == self.numel else None

    def slices_in(self, outer: Box) -> tuple[slice, ...]:
        pairs = zip(self._spans(), outer.offset, strict=True)
        return tuple(slice(start - origin, end - origin) for (start, end), origin in pairs)
