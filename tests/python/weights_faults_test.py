"""muster.torch.weights when a peer dies: an error, no harm to anything else, and a new peer."""

import contextlib
from unittest import mock

from weights_ranks import Case, dist, torch, values, weights  # isort: skip

import muster
import ranks
from muster._alarms import native
from muster.torch.weights._moving import Move


def model(version):
    return {f"layer{index}": values(version + index, 32, 32) for index in range(16)}


class OnHost(Case):
    """Ranks 0 and 1 are a job that survives. Rank 2 is its peer, and rank 3 takes that one's place.
    All meet at one address, and the buckets are small enough for many rounds."""

    size = 4

    def setUp(self):
        self.synced, self.replacing = ranks.FORK.Barrier(3), ranks.FORK.Event()
        self.address = f"tcp://127.0.0.1:{self.reserve_port()}"

    def open(self, kind, survivors_send):
        self.sends = kind is weights.Sender
        senders, receivers = (2, 1) if survivors_send else (1, 2)
        return kind(
            self.address,
            device=self.device,
            rank=self.rank if self.rank < 2 else 0,
            senders=senders,
            receivers=receivers,
            bucket_bytes=32 << 10,
            timeout=ranks.SECONDS * 0.75,
        )

    @contextlib.contextmanager
    def job_that_must_stay_healthy(self):
        """On a GPU its live graph would make a guarded group's failure spread to it."""
        with self.own_job("muster", [0, 1]), contextlib.ExitStack() as cleanup:
            self.check_sum()
            if self.device.type != "cpu":
                count = torch.ones(1, device=self.device)
                with self.platform.capture("thread_local") as graph:
                    dist.all_reduce(count)
                cleanup.callback(graph.reset)
            yield
            self.check_sum()
        self.assertEqual(native.muster_alarms_judge(0), 0)  # the status that it would exit with

    def arrange_death(self, *, is_idle):
        """Rank 2 dies now, or in the next version's third round, once the others have begun it."""
        self.synced.wait()
        if is_idle:
            return self.die() if self.rank == 2 else contextlib.nullcontext()
        start = Move._start

        def start_or_die(move, number):
            if number == 0:
                self.synced.wait()
            return self.die() if (self.rank, number) == (2, 2) else start(move, number)

        return mock.patch.object(Move, "_start", start_or_die)

    def lose_a_peer(self, *, survivors_send, is_idle=False):
        """Returns a survivor's version after the failure, and on rank 3 the one that it moved."""
        kind = weights.Sender if survivors_send == (self.rank < 2) else weights.Receiver
        if self.rank == 3:
            self.replacing.wait()
            with self.open(kind, survivors_send) as end:
                return self.sync_whole(end, model(2))
        with self.job_that_must_stay_healthy() if self.rank < 2 else contextlib.nullcontext():
            end = self.open(kind, survivors_send)
            self.sync_whole(end, model(1))
            words = f"weights from rank.*: rank {2 if survivors_send else 0} .*died"
            with self.arrange_death(is_idle=is_idle), self.assertRaisesRegex(muster.Error, words):
                self.sync_whole(end, model(0))
            self.replacing.set()
            with self.open(kind, survivors_send) as successor:
                self.sync_whole(successor, model(2))
        return end.version

    def test_a_sender_dies_halfway(self):
        self.assertEqual(self.lose_a_peer(survivors_send=False), 1 if self.rank == 3 else None)

    def test_a_sender_dies_between_versions(self):
        self.assertEqual(self.lose_a_peer(survivors_send=False, is_idle=True), 1)

    def test_a_receiver_dies_halfway(self):
        self.assertEqual(self.lose_a_peer(survivors_send=True), 1)


class OverNccl(OnHost):
    transport = "nccl"


class OverIpc(OnHost):
    transport = "ipc"
