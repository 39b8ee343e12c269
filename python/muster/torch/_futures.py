"""The futures of collectives on CPU tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


class OrderedFuture(torch.futures.Future[Any]):
    """Its callbacks run in the order of the group's collectives, at the place where they are added.

    A callback may post collectives, and those must come in the same order on every rank. PyTorch
    runs it at once if the future is done, and else whenever it completes, which differs by rank.
    """

    _work: Any

    @classmethod
    def adopt(cls, future: Any, work: Any) -> OrderedFuture:
        ordered = cls()
        work.share_future(ordered, future)
        ordered._work = work
        return ordered

    def then(self, callback: Callable[[Any], Any]) -> OrderedFuture:
        turn = None if self.done() else self._work.take_turn()
        chained = turn.then(lambda _: callback(self)) if turn else super().then(callback)
        return self.adopt(chained, self._work)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        turn = None if self.done() else self._work.take_turn()
        if turn:
            turn.add_done_callback(lambda _: callback(self))
        else:
            super().add_done_callback(callback)

    def wait(self) -> Any:
        """Unlike PyTorch's, it answers Ctrl-C."""
        self._work.await_future(self)
        return super().wait()
