"""The two ends of a connection."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import ClassVar, TypeVar

import torch

from ..._library import Error
from ._agreeing import Agreement, Wish
from ._link import Link
from ._moving import Plan, move_in_place, move_into_new
from ._planning import Mismatch
from ._state_dict import StateDict, describe, survey

BUCKET_BYTES = 256 << 20
_LEAST_BYTES_FOR_A_PEER = 256

Loader = Callable[[Iterator[tuple[str, torch.Tensor]]], object]
_EndT = TypeVar("_EndT", bound="_End")


def _whole_number(name: str, value: int, least: int, limit: int = 2**63) -> int:
    if not isinstance(value, int) or not least <= value < limit:
        raise ValueError(
            f"{name} must be a whole number from {least} to {limit - 1}, not {value!r}"
        )
    return value


class _End:
    _is_sender: ClassVar[bool]

    def __init__(
        self,
        rendezvous: str,
        *,
        device: torch.device | str,
        rank: int = 0,
        senders: int = 1,
        receivers: int = 1,
        name: str = "weights",
        bucket_bytes: int = BUCKET_BYTES,
        timeout: float | None = None,
    ) -> None:
        """Returns at once, and connects in the background.

        `rendezvous` is "tcp://host:port", which sender 0 hosts, or "file:///path". `rank` counts
        within this side. Data moves in the memory of `device`, wherever the tensors are.
        `bucket_bytes` bounds the memory for packing; the least of all ranks holds. `timeout` is the
        deadline in seconds of connecting, of waiting for a version to begin, and of each round.
        """
        sizes = _whole_number("senders", senders, 1), _whole_number("receivers", receivers, 1)
        _whole_number("rank", rank, 0, senders if self._is_sender else receivers)
        _whole_number("bucket_bytes", bucket_bytes, _LEAST_BYTES_FOR_A_PEER * max(sizes))
        self.device = torch.empty(0, device=device).device  # which has an index
        # The last whole version. None before the first, and while a receiver holds a part of one.
        self.version: int | None = None
        rank += 0 if self._is_sender else senders
        self._link = Link(rendezvous, name, rank, sizes, self.device, timeout)
        self._agreement = Agreement(self._link, bucket_bytes)
        self._busy = threading.Lock()
        self._closed_by = ""

    def __enter__(self: _EndT) -> _EndT:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        # The peers get a Mismatch by themselves, unless an abort overtakes it.
        self._close(None if error is None or isinstance(error, Mismatch) else repr(error))

    def ready(self, timeout: float | None = None) -> bool:
        """True once all ranks have connected; False if `timeout` seconds pass first."""
        with self._alone(), self._closing_on_failure():
            return self._link.ready(timeout)

    def close(self) -> None:
        """A call that another thread has under way fails."""
        self._close("it was closed during a call" if self._busy.locked() else None)

    def abort(self, reason: str) -> None:
        """Closes, and gives the peers `reason` as their error."""
        self._close(reason or "no reason was given")

    def _close(self, reason: str | None) -> None:
        self._closed_by = self._closed_by or reason or "close()"
        self._link.close(reason)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if self._closed_by:
            raise Error(f"the connection is closed, by {self._closed_by}")
        if not self._busy.acquire(blocking=False):
            raise Error("another call on this connection is under way")
        try:
            yield
        finally:
            self._busy.release()

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """A rank that leaves halfway is out of step. And only closing stops what was posted from
        writing to the caller's tensors."""
        try:
            yield
        except BaseException as error:
            self._close(repr(error))
            raise

    def _agree(self, prepared: tuple[int, Wish], version: int = 0) -> tuple[Plan, int]:
        with self._closing_on_failure():
            outcome = self._agreement.reach(*prepared, version)
        if isinstance(outcome, Mismatch):
            raise outcome
        return outcome


class Sender(_End):
    """One rank of the trainer. A muster.Error closes it; make a new one to connect again."""

    _is_sender = True

    def send(
        self, state_dict: StateDict, version: int | None = None, *, dtype: torch.dtype | None = None
    ) -> int:
        """Returns the version once every receiver has all of it. All senders call.

        Versions count from 1 unless they are given. With `dtype`, floating tensors are converted
        to it a bucket at a time. The call follows the work on the device's current stream.
        """
        if version is None:
            version = (self.version or 0) + 1
        _whole_number("version", version, 0)
        if dtype is not None and not getattr(dtype, "is_floating_point", False):
            raise ValueError(f"dtype must be a floating type of torch, not {dtype!r}")
        with self._alone():
            tensors, signature = survey(state_dict)
            prepared = self._agreement.prepare(
                (signature, dtype),
                lambda: Wish(describe(signature, self.device, dtype, is_written=False)),
            )
            plan, _ = self._agree(prepared, version)
            with self._closing_on_failure():
                move_in_place(self._link, plan, tensors)
                self._link.commit()
            self.version = version
            return version


class Receiver(_End):
    """One rank of the inference side. A muster.Error closes it, and `version` then tells
    whether the last version is still whole. Make a new one to connect again."""

    _is_sender = False

    def poll(self, timeout: float | None = 0) -> bool:
        """True once sender 0 has begun a version; False if `timeout` seconds pass first."""
        with self._alone(), self._closing_on_failure():
            return self._link.has_notice(timeout)

    def receive(self, state_dict: StateDict, *, strict: bool = True) -> int:
        """Writes the next version into these tensors. Returns it once every receiver has it all.

        Unless `strict`, the senders may have names that this receiver lacks.
        """
        with self._alone():
            tensors, signature = survey(state_dict)
            prepared = self._agreement.prepare(
                (signature, strict),
                lambda: Wish(describe(signature, self.device, None, is_written=True), strict),
            )
            plan, version = self._agree(prepared)
            with self._taking(version):
                torch.autograd.graph.increment_version(tensors)
                move_in_place(self._link, plan, tensors)
            return version

    def load(self, loader: Loader) -> int:
        """Like receive, but calls `loader` once, with an iterator over names and whole tensors.

        The tensors are new, and ready for work on the current stream. The loader must take them
        all, and may keep them.
        """
        if not callable(loader):
            raise TypeError(f"the loader must be callable, not {type(loader).__name__}")
        with self._alone():
            plan, version = self._agree(self._agreement.prepare(None, lambda: Wish(None)))
            with self._taking(version):
                _feed(loader, plan, move_into_new(self._link, plan))
            return version

    @contextlib.contextmanager
    def _taking(self, version: int) -> Iterator[None]:
        with self._closing_on_failure():
            self.version = None
            yield
            self._link.synchronize()
            self._link.commit()
            self.version = version


def _feed(loader: Loader, plan: Plan, pairs: Iterator[tuple[str, torch.Tensor]]) -> None:
    taken = 0

    def count(pair: tuple[str, torch.Tensor]) -> tuple[str, torch.Tensor]:
        nonlocal taken
        taken += 1
        return pair

    loader(map(count, pairs))
    if taken < len(plan.manifest):
        raise ValueError(f"the loader returned without taking {plan.manifest[taken].name!r}")
