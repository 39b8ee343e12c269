"""Training that goes on through the death, freezing and return of ranks.

A step has two halves. `compute` communicates, and leaves parameters and optimizers alone. The ranks
then vote that their gradients are good, and `update` applies them without communicating. So if any
rank has updated, every survivor can, and otherwise none has anything large to undo.
"""

import array
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from .._group import Group
from .._library import Error
from . import _regroup
from ._groups import _backend_of
from ._roster import Wish
from ._state import Copy, State, Things

__all__ = ["run"]

_NO_STEP = -1
_MOST_TRIES = 3  # of a step that fails though no rank is lost
_log = logging.getLogger(__name__)


class _Holding(NamedTuple):
    step: int
    has: str | None  # the key of its copy
    needs: str  # that of the state which `wrap` has made

    def has_part(self, step: int) -> bool:
        return (self.step, self.has) == (step, self.needs)


def _send(group: Group, data: torch.Tensor, peer: int) -> list[Any]:
    return [group.send(part, peer, wait=False) for part in (torch.tensor([len(data)]), data)]


def _receive(group: Group, peer: int) -> Copy:
    length = torch.zeros(1, dtype=torch.int64)
    group.recv(length, peer)
    data = bytearray(int(length))
    group.recv(torch.frombuffer(data, dtype=torch.uint8), peer)
    return Copy.from_bytes(data)


class _Run:
    def __init__(
        self,
        state: State,
        wrap: Callable[[], Any],
        compute: Callable[[Any, int], object],
        update: Callable[[int], object],
        load: Callable[[], int] | None,
        steps: int,
    ) -> None:
        self.state, self.wrap, self.compute, self.update = state, wrap, compute, update
        self.load, self.steps = load, steps
        self.things = Things(state)
        self.wrapped: Any = None
        self.step = _NO_STEP
        self.copy: Copy | None = self.things.set_aside(None)  # None while the state is in use
        self.before_step: Any = None
        self.has_good_gradients = self.is_updating = False
        self.ballot = array.array("i", [0])  # which is posted sooner than a tensor
        self.job = _regroup.Job.open()
        self.roster = self.job.roster

    # ---- A step ----

    def _vote(self, wants_more: bool) -> bool:
        """Returns once every rank's data is good, with whether any has heard of a newcomer."""
        self.ballot[0] = wants_more and self.roster.group.joiners() > 0
        self.roster.group.all_reduce(self.ballot, op="max")
        return bool(self.ballot[0])

    def _flush(self) -> None:
        for backend in _regroup.all_backends():
            backend.flush()

    def _apply(self) -> None:
        self.is_updating = True
        self.update(self.step)
        self.step += 1
        self.before_step, self.has_good_gradients, self.is_updating = None, False, False

    def _take_step(self, wish: Wish) -> bool:
        self.before_step = self.things.copy_small()
        self.compute(self.wrapped, self.step)
        self._flush()
        self.has_good_gradients = True
        someone_waits = self._vote(self.roster.group.size < wish.most)
        self._apply()
        return someone_waits

    # ---- Between two sets of groups ----

    def _set_aside(self) -> None:
        for part in tree_leaves(self.wrapped):
            if isinstance(part, DistributedDataParallel):  # a traceback may keep it alive
                part._remove_autograd_hooks()  # type: ignore[no-untyped-call]
        self.wrapped, self.has_good_gradients = None, False
        self.copy = self.copy or self.things.set_aside(self.before_step)
        self.before_step = None

    def _meet(self, wish: Wish) -> list[Any]:
        try:
            return self.job.meet(wish, self.step)
        except Error as error:
            if not self.job.can_be_joined:
                raise
            _log.warning("muster: this rank asks to join again: %s", error)
        self._set_aside()
        self.step = _NO_STEP
        self.roster.join_again()
        return self._meet(wish)

    def _change_ranks(self, wish: Wish) -> bool:
        """False if the last step is done. Others may have left by then, so nobody is waited for."""
        cards = self._meet(Wish(1, 1) if self.step >= self.steps else wish)
        newest = max(card.note for card in cards)
        if self.has_good_gradients and newest == self.step + 1:
            self._apply()
        if newest >= self.steps:
            if self.step < newest:
                raise TimeoutError("the job finished before this rank had its state")
            return False
        self._set_aside()
        self.job.make_groups(cards)
        return True

    def _share(self, holdings: list[_Holding], donors: dict[str | None, int], step: int) -> Copy:
        """A rank that has its part gets only what is small, which may differ among replicas."""
        group, members, rank = self.roster.group, self.roster.members, dist.get_rank()
        own, works = self.copy, []
        assert own
        data: dict[bool, torch.Tensor] = {}
        for peer, holding in enumerate(holdings):
            if donors[holding.needs] == rank != peer:
                has_part = holding.has_part(step)
                if has_part not in data:
                    data[has_part] = (own._replace(large={}) if has_part else own).to_bytes()
                works += _send(group, data[has_part], members[peer])
        donor = donors[self.things.key]
        theirs = own if donor == rank else _receive(group, members[donor])
        for work in works:
            work.wait()
        return theirs._replace(large=own.large) if holdings[rank].has_part(step) else theirs

    def _start_afresh(self, lost_step: int) -> int:
        if not self.load:
            if lost_step > 0:
                raise LookupError(
                    f"a part of the state after {lost_step} steps was lost with the ranks that "
                    "held it; pass `load` to go on from a checkpoint"
                )
            return 0
        step = self.load()
        if not isinstance(step, int) or step < 0:
            raise TypeError(f"load must return how many steps are done, not {step!r}")
        self._flush()
        if len(set(steps := self.roster.tell_all(step))) > 1:
            raise ValueError(f"load must return the same step on all ranks, not {steps}")
        return step

    def _restore(self) -> None:
        assert self.copy
        if self.step == _NO_STEP and self.copy.key == self.things.key:
            self.things.load(self.copy)
        self.wrapped = self.wrap()
        self.things = Things(self.state)
        self._flush()
        own = _Holding(self.step, self.copy.key if self.step >= 0 else None, self.things.key)
        holdings = self.roster.tell_all(own)
        step = max(holding.step for holding in holdings)
        donors = {h.has: rank for rank, h in reversed(list(enumerate(holdings))) if h.step == step}
        if all(holding.needs in donors for holding in holdings):
            self.copy, self.step = self._share(holdings, donors, step), step
            self.things.load(self.copy)
        else:
            self.step = self._start_afresh(step)
        self.copy = None

    # ---- The whole ----

    def _train(self, wish: Wish, must_regroup: bool) -> None:
        while not must_regroup or self._change_ranks(wish):
            self._restore()
            must_regroup = False
            while self.step < self.steps and not must_regroup:
                must_regroup = self._take_step(wish)
            if self.step >= self.steps:
                self._vote(False)  # nobody leaves while another may need it to recover
                return

    def _is_fault(self, error: Exception) -> bool:
        """DDP and autograd pass a group's failure on as a plain RuntimeError."""
        if self.is_updating or not isinstance(error, RuntimeError):
            return False
        if isinstance(error, dist.DistError | Error):
            return self.roster.is_open
        return _regroup.has_failed()

    def finish(self, wish: Wish) -> None:
        failures: list[tuple[int, int]] = []
        while True:
            try:
                return self._train(wish, bool(failures))
            except Exception as error:
                failures = [*failures[1 - _MOST_TRIES :], (self.step, self.roster.losses)]
                is_stuck = failures.count(failures[-1]) == _MOST_TRIES
                is_fault = self._is_fault(error)
                cause = str(error).partition("\n")[0]
                if self.roster.is_open:
                    self.job.give_up_groups(f"{type(error).__name__}: {cause}")
                if is_stuck or not is_fault:
                    raise
                _log.warning("muster: recovering after %d steps: %s", max(self.step, 0), cause)


def run(
    state: State,
    wrap: Callable[[], Any],
    compute: Callable[[Any, int], object],
    update: Callable[[int], object],
    *,
    steps: int,
    min_size: int | None = None,
    load: Callable[[], int] | None = None,
) -> None:
    """Trains for `steps` steps, while ranks die, freeze and come back.

    Every rank calls it once, with no collective between `init_process_group` and this call.

    :param state: Modules, optimizers and anything else with `state_dict` and `load_state_dict`,
        by name.
    :param wrap: Makes all that depends on groups, such as DDP or a mesh. It is called at the start
        and after each change of ranks. It may put new things into `state`, which are then given the
        old ones' values.
    :param compute: Called with `wrap`'s result and the step. It runs the forward and backward
        passes and all other communication, including clipping, evaluation and checkpoints. It must
        leave parameters and optimizers alone, and may be run again for the same step.
    :param update: Called once with each step, to change parameters and optimizers. It must not
        communicate.
    :param steps: How many steps the job takes in all.
    :param min_size: With fewer ranks than this the job waits for replacements, up to the group's
        timeout. By default it is the size that the job began with.
    :param load: Puts a checkpoint into `state` and returns its step, or 0 if there is none. All
        ranks call it at the start, and when no survivor holds some part of the state. Without it,
        such a loss raises `LookupError`.
    """
    _backend_of(None)  # refuses any other backend
    newcomers_wish = _regroup.Job.current and _regroup.Job.current.roster.wish
    size = max(dist.get_world_size(), newcomers_wish.most if newcomers_wish else 0)
    if min_size is not None and not 1 <= min_size <= size:
        raise ValueError(f"min_size must be from 1 to {size}, not {min_size}")
    training = _Run(state, wrap, compute, update, load, steps)
    try:
        training.finish(Wish(min_size or size, size))
    except (Error, TimeoutError) as error:
        raise dist.DistBackendError(str(error)) from error
    finally:
        training.job.close()
