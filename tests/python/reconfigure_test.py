"""c10d's reconfigure: a backend that gets its peers later, and other peers after a fault."""

import unittest
from datetime import timedelta

from torch_ranks import Case, blank, block, dist, torch  # isort: skip

import muster.torch
import ranks
from muster.torch import _groups

HAS_RECONFIGURE = hasattr(dist, "_reconfigure")
LONG = timedelta(seconds=ranks.SECONDS * 0.75)


class WithHandles(Case):
    size = 3

    def setUp(self):
        self.posted = [ranks.FORK.Array("c", 400) for _ in range(self.size)]

    def swap_handles(self, own):
        self.posted[self.rank].value = own.encode()
        self.sync()
        return [handle.value.decode() for handle in self.posted]


class OnHost(WithHandles):
    """The backend by itself, which every release of PyTorch can run. No two ranks share a store."""

    def start(self):
        settings = _groups.settings_for("muster", None, LONG)
        self.backend = _groups.make(dist.HashStore(), 0, 1, settings, awaits_reconfigure=True)
        self.backend.eager_connect_single_device(self.device)
        self.handles = self.swap_handles(self.backend._reconfigure_handle())

    def reconfigure(self, uuid, members, timeout=None):
        self.backend._reconfigure_with(uuid, [self.handles[rank] for rank in members], timeout)

    def check_members(self, members):
        parts = [blank(4) for _ in members]
        self.backend.allgather([parts], [block(self.rank, 4)]).wait()
        self.same(parts, [block(rank, 4) for rank in members])

    def test_members_come_go_and_change_places(self):
        with self.assertRaisesRegex(dist.DistBackendError, "no members until a reconfigure"):
            self.check_members([0])
        for uuid, members in enumerate([[0, 1], [2, 0, 1], [1], [1, 2], [0, 1, 2]]):
            if self.rank in members:
                self.reconfigure(uuid, members)
                self.check_members(members)
        self.backend.shutdown()

    def test_the_survivors_of_the_first_rank_go_on(self):
        self.reconfigure(1, [0, 1, 2])
        self.check_members([0, 1, 2])
        self.sync()
        if self.rank == 0:
            self.die()
        with self.assertRaisesRegex(dist.DistBackendError, "rank 0 .*died"):
            self.check_members([0, 1, 2])
        self.reconfigure(2, [2, 1])
        self.check_members([2, 1])
        self.backend.shutdown()


class OverNccl(OnHost):
    transport = "nccl"

    def test_garbage_on_a_stream_is_raised_before_the_new_peers_are_met(self):
        self.reconfigure(1, [0, 1, 2])
        self.check_members([0, 1, 2])
        self.backend.allreduce([block(self.rank, 4)]).wait()
        self.backend.flush()
        if self.rank == 0:
            self.backend.allreduce([block(self.rank, 4)]).wait()
            with self.assertRaisesRegex(dist.DistBackendError, "GPU work was lost"):
                self.reconfigure(2, [0, 1, 2])
        self.sync()
        self.reconfigure(2, [0, 1, 2])
        self.check_members([0, 1, 2])
        self.backend.shutdown()


class OverIpc(OnHost):
    transport = "ipc"


@ranks.on_cpu_only
class Refusals(OnHost):
    test_members_come_go_and_change_places = test_the_survivors_of_the_first_rank_go_on = None

    def test_pending_work_is_cancelled(self):
        self.reconfigure(1, [0, 1, 2])
        work = self.backend.allreduce([blank(4)]) if self.rank == 0 else None
        if work:
            self.reconfigure(2, [0])
            with self.assertRaisesRegex(dist.DistBackendError, "it is being reconfigured"):
                work.wait()
        self.sync()
        self.reconfigure(3, [0, 1, 2])
        self.check_members([0, 1, 2])
        self.backend.shutdown()

    def test_bad_arguments_leave_the_group_as_it_was(self):
        self.reconfigure(1, [0, 1, 2])
        own, other = self.handles[self.rank], self.handles[self.rank - 1]
        refused = [
            (1, self.handles, None, "given the uuid 1 before"),
            (2, [], None, "do not include"),
            (2, [other], None, "do not include"),
            (2, [own, other, other], None, "name a rank twice"),
            (2, [own, "gloo:3"], None, "'gloo:3' is no reconfigure handle"),
            (2, [own, other + "99"], None, "is no reconfigure handle"),
            (2, [own], timedelta(0), "must be positive"),
        ]
        for *arguments, words in refused:
            with self.assertRaisesRegex(ValueError, words):
                self.backend._reconfigure_with(*arguments)
        self.check_members([0, 1, 2])
        self.backend.shutdown()

    def test_a_rank_that_does_not_come_is_named(self):
        if self.rank == 0:
            with self.assertRaisesRegex(dist.DistBackendError, "ranks 1-2 of 3 never came"):
                self.reconfigure(1, [0, 1, 2], timedelta(seconds=2))
            with self.assertRaisesRegex(dist.DistBackendError, "no members until"):
                self.check_members([0, 1, 2])
        self.reconfigure(2, [0, 1, 2])
        self.check_members([0, 1, 2])
        self.backend.shutdown()


@ranks.on_cpu_only
@unittest.skipUnless(HAS_RECONFIGURE, "this PyTorch has no reconfigure")
class ThroughPyTorch(WithHandles):
    def run_job(self, backend):
        self.init(backend, enable_reconfigure=True)
        self.assertTrue(dist._supports_reconfigure())
        handles = self.swap_handles(dist._get_reconfigure_handle())
        self.assertTrue(dist._reconfigure(1, set(handles)).wait())
        self.assertEqual(dist.get_rank(), sorted(handles).index(handles[self.rank]))
        self.check_sum()
        self.sync()
        if self.rank == 0:
            self.die()
        with self.assertRaisesRegex(dist.DistBackendError, "died"):
            self.check_sum()
        dist._reconfigure(2, [handles[2], handles[1]], timeout=LONG).wait()
        self.assertEqual((dist.get_rank(), dist.get_world_size()), (2 - self.rank, 2))
        dist.broadcast(first := torch.tensor(self.rank), 0)
        self.assertEqual(first.item(), 2)
        dist.destroy_process_group()

    def test_under_its_own_name(self):
        self.run_job("muster")

    def test_in_place_of_gloo(self):
        muster.torch.replace("gloo")
        self.run_job("gloo")
