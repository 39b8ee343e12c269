"""The engines that vLLM's weight-transfer registries know as "muster": a worker's and a trainer's.

Every rank of the trainer sends its own shards, and vLLM's model loads whole tensors as it would
from a checkpoint.
"""

import concurrent.futures
import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
from torch.distributed.tensor import Replicate, Shard
from vllm.distributed import weight_transfer  # type: ignore[import-not-found]
from vllm.distributed.weight_transfer import base  # type: ignore[import-not-found]

from . import weights
from ._options import NAME
from .weights._planning import runs_of
from .weights._state_dict import MeshPlace, box_on_mesh

__all__ = ["MusterTrainerInitInfo", "register"]


@dataclass
class MusterInitInfo(base.WeightTransferInitInfo):  # type: ignore[misc]
    """What a worker is told once. The fields are those of weights.Receiver."""

    rendezvous: str
    senders: int = 1
    receivers: int = 1
    bucket_bytes: int = weights.BUCKET_BYTES
    timeout: float | None = None
    through_host: bool = False
    rank_offset: int = 0  # of this server's first worker, where several share the connection


@dataclass
class MusterUpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    parts: int = 1  # how often the trainer calls Sender.send


class MusterEngine(weight_transfer.WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = MusterInitInfo
    update_info_cls = MusterUpdateInfo
    _receiver: weights.Receiver | None = None

    def init_transfer_engine(self, init_info: MusterInitInfo) -> None:
        self.shutdown()
        parallel = self.parallel_config
        worker = parallel.data_parallel_index * parallel.world_size + parallel.rank
        self._receiver = weights.Receiver(
            init_info.rendezvous,
            device="cpu" if init_info.through_host else self.device,
            rank=init_info.rank_offset + worker,
            senders=init_info.senders,
            receivers=init_info.receivers,
            bucket_bytes=init_info.bucket_bytes,
            timeout=init_info.timeout,
        )
        self._receiver.ready()

    def start_weight_update(self) -> None:
        _reload().start_reload(self.model)

    def receive_weights(self, update_info: MusterUpdateInfo) -> None:
        if self._receiver is None:
            raise RuntimeError("muster's engine has no trainer; call init_weight_transfer_engine")
        for _ in range(update_info.parts):
            self._receiver.load(self.model.load_weights)

    def finish_weight_update(self) -> None:
        _reload().finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        if self._receiver:
            self._receiver.close()
        self._receiver = None


def _reload() -> Any:
    """Imported late: it brings in all of vLLM's layers, which a trainer does not need."""
    from vllm.model_executor.model_loader import reload  # type: ignore[import-not-found]

    return reload


@dataclass
class MusterTrainerInitInfo(base.TrainerInitInfo):  # type: ignore[misc]
    """`rank` is one of the trainer's `senders`, and `receivers` counts all of vLLM's workers."""

    backend: ClassVar[str] = NAME

    rendezvous: str
    device: torch.device | str
    senders: int = 1
    receivers: int = 1
    bucket_bytes: int = weights.BUCKET_BYTES
    timeout: float | None = None


def _as_shard(meta: Any, rank: int, local: torch.Tensor) -> weights.Shard | torch.Tensor:
    if meta.placements is None:
        return local
    placements = [
        Shard(p.dim) if isinstance(p, base.Shard) else Replicate() for p in meta.placements
    ]
    index, mesh = meta.owners.index(rank), meta.mesh_shape
    coordinate = [index // math.prod(mesh[axis + 1 :]) % mesh[axis] for axis in range(len(mesh))]
    box = box_on_mesh(meta.shape, MeshPlace(tuple(placements), mesh, tuple(coordinate)))
    assert box
    return weights.Shard(local, meta.shape, box.offset)


class MusterTrainerEngine(weight_transfer.TrainerWeightTransferEngine):  # type: ignore[misc]
    init_info_cls = MusterTrainerInitInfo

    def __init__(self, init_info: MusterTrainerInitInfo, client: Any, source: Any) -> None:
        rank = init_info.rank
        super().__init__(client=client, source=source, is_sender=init_info.is_sender, rank=rank)
        # A source may make each tensor as it yields it, so the model goes a bucket at a time.
        sizes = [math.prod(meta.shape) * meta.dtype.itemsize for meta in source.metadata]
        self._parts = list(runs_of(sizes, init_info.bucket_bytes))
        settings = {
            name: getattr(init_info, name)
            for name in ("rendezvous", "senders", "receivers", "bucket_bytes", "timeout")
        }
        self._sender = weights.Sender(**settings, device=init_info.device, rank=rank)
        with self._telling_workers_of_failure():
            if self.is_sender:
                info = MusterInitInfo(**settings, through_host=self._sender.device.type == "cpu")
                client.init_weight_transfer_engine(asdict(info))
            self._sender.ready()

    @classmethod
    def trainer_init(
        cls, init_info: MusterTrainerInitInfo, *, client: Any, source: Any = None
    ) -> "MusterTrainerEngine":
        if source is None:
            raise ValueError("muster's engine needs a WeightSource, such as ModuleSource(model)")
        return cls(init_info, client, source)

    def send_weights(self) -> None:
        with self._telling_workers_of_failure():
            if not self.is_sender:
                self._send_parts()
                return
            self.client.start_weight_update()
            update = self._ask_workers_to_receive()
            self._send_parts()
            update.result()
        self.client.finish_weight_update()

    def shutdown(self) -> None:
        self._sender.close()

    @contextlib.contextmanager
    def _telling_workers_of_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._sender.abort(repr(error))
            raise

    def _ask_workers_to_receive(self) -> concurrent.futures.Future[None]:
        """The request returns only once they have received, so it needs a thread. If they refuse
        it, the senders must not go on waiting for them."""
        outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

        def ask() -> None:
            try:
                with self._telling_workers_of_failure():
                    self.client.update_weights(asdict(MusterUpdateInfo(len(self._parts))))
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=ask, name="muster-vllm", daemon=True).start()
        return outcome

    def _send_parts(self) -> None:
        source = self.source
        is_local = source.implements_iter_local()
        pairs = source.iter_local() if is_local else source.iter_full()
        for part in self._parts:
            state_dict = {}
            for meta in source.metadata[part.start : part.stop]:
                if meta.owners is None or self.rank in meta.owners:
                    tensor = self._take(pairs, meta)
                    state_dict[meta.name] = (
                        _as_shard(meta, self.rank, tensor) if is_local else tensor
                    )
            self._sender.send(state_dict)
        if extra := next(pairs, None):
            raise ValueError(f"the source yields {extra[0]!r} after all that its metadata lists")

    def _take(self, pairs: Iterator[tuple[str, torch.Tensor]], meta: Any) -> torch.Tensor:
        name, tensor = next(pairs, (None, torch.empty(0)))
        if (name, tensor.dtype) != (meta.name, meta.dtype):
            got = "nothing" if name is None else f"{name!r} as {tensor.dtype}"
            raise ValueError(f"the source yields {got}, but lists {meta.name!r} as {meta.dtype}")
        # Any other source may reuse or free a tensor's memory when it is asked for the next.
        lasts = type(self.source) is weight_transfer.ModuleSource
        return tensor if lasts else tensor.detach().clone()


@functools.cache
def register() -> None:
    """Importing this module calls it, as does vLLM's entry point."""
    weight_transfer.WeightTransferEngineFactory.register_engine(NAME, MusterEngine)
    weight_transfer.WeightTransferTrainerFactory.register_engine(NAME, MusterTrainerEngine)


register()
