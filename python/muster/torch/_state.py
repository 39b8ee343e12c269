"""A training state, kept apart from the groups and meshes that it was made on."""

import copy
import dataclasses
import hashlib
import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

State = Mapping[str, Any]  # of things that have state_dict and load_state_dict


@dataclasses.dataclass(frozen=True)
class _Shard:
    """A DTensor without its mesh."""

    local: torch.Tensor
    mesh: tuple[Any, ...]
    placements: tuple[Any, ...]
    shape: torch.Size
    stride: tuple[int, ...]


def _mesh_key(tensor: DTensor) -> tuple[Any, ...]:
    return (tensor.device_mesh.ndim, tensor.device_mesh.mesh_dim_names)


def _map(kind: Any, change: Any, values: Any) -> Any:
    changed = tree_map_only(kind, change, values)
    if hasattr(values, "_metadata"):  # the versions of a module's parts
        changed._metadata = values._metadata
    return changed


def _detach(tensor: torch.Tensor, *, copies: bool) -> torch.Tensor | _Shard:
    local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
    local = local.clone() if copies else local
    if isinstance(tensor, DTensor):
        return _Shard(local, _mesh_key(tensor), tensor.placements, tensor.shape, tensor.stride())
    return local


def _part_of(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """Which of how many shards, along each dimension of the mesh that divides the tensor."""
    if not isinstance(tensor, DTensor):
        return []
    places = zip(tensor.device_mesh.get_coordinate() or (), tensor.device_mesh.shape, strict=False)
    return [
        at for at, how in zip(places, tensor.placements, strict=False) if not how.is_replicate()
    ]


class Copy(NamedTuple):
    """Ranks whose `key` is the same hold the same part of the state."""

    key: str
    large: dict[str, Any]  # of modules and optimizers, by name
    small: tuple[dict[str, Any], dict[str, Any]]  # the buffers, and all the other things

    def to_bytes(self) -> torch.Tensor:
        def to_cpu(value: torch.Tensor | _Shard) -> torch.Tensor | _Shard:
            if isinstance(value, _Shard):
                return dataclasses.replace(value, local=value.local.cpu())
            return value.resolve_neg().resolve_conj().cpu()  # or a strided view loses its sign

        large = {name: _map((torch.Tensor, _Shard), to_cpu, v) for name, v in self.large.items()}
        file = io.BytesIO()
        torch.save((self.key, large, _map((torch.Tensor, _Shard), to_cpu, self.small)), file)
        return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)

    @classmethod
    def from_bytes(cls, data: bytearray) -> "Copy":
        return cls(*torch.load(io.BytesIO(data), weights_only=False))


class Things:
    """What the state consists of between two calls of the program's `wrap`."""

    def __init__(self, state: State) -> None:
        for name, thing in state.items():
            if not hasattr(thing, "state_dict") or not hasattr(thing, "load_state_dict"):
                raise TypeError(f"state[{name!r}] needs a state_dict and a load_state_dict method")
        self._all = dict(state)
        self._modules = {n: t for n, t in state.items() if isinstance(t, nn.Module)}
        self._large = {n: t for n, t in state.items() if isinstance(t, nn.Module | Optimizer)}
        self._buffers = {
            f"{name}.{path}.{own_name}": (module, own_name)
            for name, root in self._modules.items()
            for path, module in root.named_modules()
            for own_name, _ in module.named_buffers(recurse=False)
        }
        values = {name: module.state_dict() for name, module in self._modules.items()}
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
        self._meshes = {_mesh_key(t): t.device_mesh for t in tensors if isinstance(t, DTensor)}
        self._devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
        names = {name: list(values.get(name, ())) for name in sorted(state)}
        facts = repr([names, list(map(_part_of, tensors))])
        self.key = hashlib.sha256(facts.encode()).hexdigest()

    def copy_small(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """All that a forward and a backward pass may change."""
        buffers = {n: _detach(getattr(*place), copies=True) for n, place in self._buffers.items()}
        others = self._all.keys() - self._large.keys()
        return buffers, {name: copy.deepcopy(self._all[name].state_dict()) for name in others}

    def set_aside(self, small: tuple[dict[str, Any], dict[str, Any]] | None) -> Copy:
        """Parameters are copied, as a `wrap` that fails may leave garbage in them."""
        for device in self._devices:
            torch.accelerator.synchronize(device)
        for thing in self._large.values():
            thing.zero_grad(set_to_none=True)
        large = {
            name: _map(
                torch.Tensor,
                lambda tensor, name=name: _detach(tensor, copies=name in self._modules),
                thing.state_dict(),
            )
            for name, thing in self._large.items()
        }
        return Copy(self.key, large, small or self.copy_small())

    def _attach(self, shard: _Shard) -> DTensor:
        mesh = self._meshes[shard.mesh]
        local = shard.local.to(mesh.device_type)
        return DTensor.from_local(
            local, mesh, shard.placements, shape=shard.shape, stride=shard.stride
        )

    @torch.no_grad()
    def load(self, source: Copy) -> None:
        buffers, others = _map(_Shard, self._attach, source.small)
        for name, values in (source.large | copy.deepcopy(others)).items():
            self._all[name].load_state_dict(_map(_Shard, self._attach, values))
        for name, value in buffers.items():
            present = getattr(*self._buffers[name])
            if present.shape == value.shape:
                present.copy_(value)
            else:
                setattr(*self._buffers[name], value.to(present.device, copy=True))
