"""How a muster.Group changes its members, and what it tells of them. Needs no NumPy."""

import time

import muster
import ranks


@ranks.on_cpu_only
class Membership(ranks.Case):
    size = 3

    def start(self):
        self.listener.close()
        self.sync()
        self.address = f"tcp://127.0.0.1:{self.port}"

    def open(self, size=3):
        return muster.Group(self.address, rank=self.rank, world_size=size)

    def test_growing_and_admitting(self):
        if self.rank == 0:
            alone = self.open(1)
            self.assertIsNone(alone.admit(3))
        self.sync()
        if self.rank < 2:
            pair = alone.grow(2) if self.rank == 0 else muster.Group.join(self.address)
        self.sync()
        while self.rank < 2 and pair.joiners() != 1:
            time.sleep(0.01)
        with pair.admit(8) if self.rank < 2 else muster.Group.join(self.address) as group:
            group.barrier()
            self.assertEqual((group.rank, group.size), (self.rank, 3))

    def test_ctrl_c_ends_a_join(self):
        if self.rank == 0:
            with self.open(1), self.assertRaises(KeyboardInterrupt):
                self.interrupt_soon()
                muster.Group.join(self.address)

    def test_aborting_the_tree_frees_a_rank_that_waits_in_a_subgroup(self):
        group = self.open()
        pair = group.subgroup([2, 1]) if self.rank else None
        group.barrier()
        if pair:
            self.assertTrue(pair.ready() and pair.rank == 2 - self.rank)
        self.sync()
        if self.rank == 0:
            group.abort_tree("time to recover")
        if self.rank == 1:
            with self.assertRaisesRegex(muster.Error, "time to recover"):
                pair.barrier()
        self.sync()

    def test_the_straggler_is_named(self):
        with self.open() as group:
            group.describe("trainers", [10, 11, 12])
            with self.assertRaisesRegex(muster.Error, "2 numbers for 3 ranks"):
                group.describe(job_ranks=[0, 1])
            self.assertIsNone(group.straggler())
            while group.all_gather_object(group.straggler()) != [1, 1, 1]:
                time.sleep(0.02 * (self.rank == 1))
            late = group.lateness(1)
            self.assertTrue(late.compared >= late.times_last > 0 and late.cost > 0, late)
            self.assertRegex(muster.metrics(), 'trainers.*"12"')
            self.sync()
