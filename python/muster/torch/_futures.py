"""The futures that the backend gives Python, for operations on CPU tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


class Future(torch.futures.Future[Any]):
    """Unlike PyTorch's, its wait answers Ctrl-C."""

    _work: Any

    @classmethod
    def adopt(cls, future: Any, work: Any) -> Future:
        adopted = cls()
        work.share_future(adopted, future)
        adopted._work = work
        return adopted

    def then(self, callback: Callable[[Any], Any]) -> Future:
        return self.adopt(super().then(callback), self._work)

    def _await_done(self) -> None:
        with contextlib.suppress(dist.DistBackendError):  # the future has it too
            self._work.wait()

    def wait(self) -> Any:
        if not self.done():
            self._await_done()
        return super().wait()


class OrderedFuture(Future):
    """A collective's. Its callbacks run at the place in the group's order where they are added.

    A callback may post collectives, and those must come in the same order on every rank. PyTorch
    runs it at once if the future is done, and else whenever it completes, which differs by rank.
    """

    def then(self, callback: Callable[[Any], Any]) -> Future:
        turn = None if self.done() else self._work.take_turn()
        if not turn:
            return super().then(callback)
        return self.adopt(turn.then(lambda _: callback(self)), self._work)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        turn = None if self.done() else self._work.take_turn()
        if turn:
            turn.add_done_callback(lambda _: callback(self))
        else:
            super().add_done_callback(callback)

    def _await_done(self) -> None:
        self._work.await_future(self)
