"""The ways in which a tensor of four dimensions can lie in memory."""

import math

import torch


def _strided(shape, **options):
    return torch.empty(*shape, 2, **options)[..., 1]


def _transposed(shape, **options):
    return torch.empty(shape[::-1], **options).permute(3, 2, 1, 0)


def _channels_last(shape, **options):
    return torch.empty(shape, memory_format=torch.channels_last, **options)


def _offset(shape, **options):
    return torch.empty(math.prod(shape) + 1, **options)[1:].view(shape)


def _unaligned(shape, dtype, device):
    memory = bytearray((math.prod(shape) + 1) * dtype.itemsize + 1)
    return torch.frombuffer(memory, dtype=dtype, offset=1)[1:].view(shape)


LAYOUTS = {
    "plain": torch.empty,
    "strided": _strided,
    "transposed": _transposed,
    "channels_last": _channels_last,
    "offset": _offset,
    "unaligned": _unaligned,
    "conjugate": lambda shape, **options: torch.empty(shape, **options).conj(),
    "negative": lambda shape, **options: torch._neg_view(torch.empty(shape, **options)),
}


def fill(tensor, values):
    """Does not wait for the stream, so that the host can run ahead of it."""
    return tensor.copy_(values.to(tensor.device, non_blocking=True))


def lay_out(values, layout, device):
    return fill(LAYOUTS[layout](tuple(values.shape), dtype=values.dtype, device=device), values)
