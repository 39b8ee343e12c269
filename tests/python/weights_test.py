"""muster.torch.weights: what arrives, what is refused, and what it costs."""

import importlib
import json
import random
import threading
import unittest
import weakref
from unittest import mock

from weights_ranks import Case, Watch, dist, torch, values, weights  # isort: skip

import muster
from muster.torch.weights import _agreeing, _metadata, _state_dict
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel

KIB, MIB = 1 << 10, 1 << 20


def setUpModule():
    importlib.import_module("torch._dynamo")  # or each rank would, for seconds


def assortment(seed):
    kinds = [torch.bfloat16, torch.int64, torch.bool, torch.complex64, torch.float8_e4m3fn]
    return {
        "large": values(seed, 600, 512),
        "scalar": values(seed + 1),
        "empty": values(seed, 0, 3),
        **{str(dtype): values(seed + 2, 5, 7, dtype=dtype) for dtype in kinds},
        "cube": values(seed + 3, 9, 10, 11, dtype=torch.float16),
    }


def random_slices(choice, shape):
    ends = [sorted(choice.choices(range(length + 1), k=2)) for length in shape]
    return tuple(slice(*pair) for pair in ends)


def random_cut(choice, shape):
    """Two parts that cover the tensor. They may overlap, and one may be empty."""
    parts = [[slice(0, length) for length in shape] for _ in range(2)]
    if shape:
        dim = choice.randrange(len(shape))
        (overlap,) = random_slices(choice, [shape[dim]])
        parts[0][dim], parts[1][dim] = slice(0, overlap.stop), slice(overlap.start, shape[dim])
    return [tuple(part) for part in parts]


class OnHost(Case):
    size = 4
    shares_job = True

    def finish(self):
        self.sync()

    def shard(self, whole, slices, *, transposed):
        part = whole[slices]
        dims = list(reversed(range(part.dim()))) if transposed else list(range(part.dim()))
        local = part.permute(dims).contiguous().clone().to(self.device).permute(dims)
        return weights.Shard(local, whole.shape, [piece.start for piece in slices])

    def test_one_sender_reaches_many_version_after_version(self):
        with self.connect(1) as end:
            self.assertIsNone(end.version)
            for version in (1, 2, 3):
                self.assertEqual(self.sync_whole(end, assortment(version)), version)
            self.assertEqual(end.version, 3)
            (plan,) = end._agreement._plans.values()
            self.assertEqual([batch.call for batch in plan.batches.values()], ["coalesce"])

    def test_random_slices_go_from_two_senders_to_two_receivers(self):
        for seed, bucket in enumerate([512, 3000, weights.BUCKET_BYTES]):
            choice, own, expected = random.Random(seed), {}, {}
            with self.connect(2, bucket_bytes=bucket) as end:
                for index in range(30):
                    shape = choice.choices(range(1, 9), k=choice.randrange(4))
                    dtype = choice.choice([torch.uint8, torch.bfloat16, torch.float64])
                    whole = values(index, *shape, dtype=dtype)
                    parts = random_cut(choice, shape) + [random_slices(choice, shape) for _ in "ab"]
                    transposed = choice.choices([False, True], k=self.size)[self.rank]
                    start = whole if self.sends else torch.zeros_like(whole)
                    own[f"t{index}"] = self.shard(start, parts[self.rank], transposed=transposed)
                    expected[f"t{index}"] = whole[parts[self.rank]]
                end.send(own) if self.sends else end.receive(own)
                self.same({name: shard.tensor for name, shard in own.items()}, expected)

    def test_a_loader_gets_whole_tensors_beside_a_receiver_in_place(self):
        expected = assortment(1)
        with self.connect(2, bucket_bytes=256 * KIB) as end:
            if self.sends:
                shards = self.on_device(expected)
                rows = (slice(0, 7), slice(7, 600))[self.rank], slice(0, 512)
                shards["large"] = self.shard(expected["large"], rows, transposed=False)
                end.send(shards, 41)
            elif self.own_rank == 0:
                self.assertEqual(end.load((got := {}).update), 41)
                self.assertEqual(list(got), list(expected))
                self.same(got, expected)
            else:
                self.assertEqual(self.sync_whole(end, expected), 41)

    def test_a_large_contiguous_tensor_is_never_packed(self):
        small = {f"norm{index}": values(index, 64) for index in range(20)}
        expected = {"large": values(0, 1024, 512), **small}
        with self.connect(1, bucket_bytes=MIB) as end:
            own = self.on_device(expected) if self.sends else self.blank_like(expected)
            with Watch() as watch:
                end.send(own) if self.sends else end.receive(own)
            self.same(own, expected)
            self.assertEqual((watch.peak, watch.copied), (20 * 256, 20 * 256))
            (plan,) = end._agreement._plans.values()
            self.assertEqual([len(round.transfers) for round in plan.rounds.values()], [2])

    def test_converting_and_resharding_stay_within_the_bucket(self):
        whole, bucket = values(0, 512, 1024), 128 * KIB
        with self.connect(2, bucket_bytes=bucket * (1 + self.rank)) as end:
            rows = slice(256 * self.own_rank, 256 * self.own_rank + 256), slice(0, 1024)
            columns = slice(0, 512), slice(512 * self.own_rank, 512 * self.own_rank + 512)
            if self.sends:
                own = self.shard(whole, rows, transposed=False)
            else:
                own = self.shard(torch.zeros_like(whole).bfloat16(), columns, transposed=True)
            with Watch() as watch:
                end.send({"w": own}, dtype=torch.bfloat16) if self.sends else end.receive(
                    {"w": own}
                )
            self.same(own.tensor, whole[rows] if self.sends else whole[columns].bfloat16())
            self.assertTrue(0 < watch.peak <= bucket, watch.peak)
            self.assertEqual(watch.live, 0)

    def test_a_loader_holds_two_stages_at_most(self):
        expected, bucket = {f"t{index}": values(index, 8 * KIB) for index in range(24)}, 128 * KIB
        sums = {}

        def add_up(pairs):
            for name, tensor in pairs:
                sums[name] = int(tensor.sum())
                del tensor

        with self.connect(1, bucket_bytes=bucket) as end:
            if self.sends:
                end.send(self.on_device(expected))
                return
            with Watch() as watch:
                end.load(add_up)
        self.assertEqual(sums, {name: int(tensor.sum()) for name, tensor in expected.items()})
        self.assertLessEqual(watch.peak, 2 * bucket + 8)  # and a sum

    def test_it_follows_the_current_stream_and_takes_tensors_from_anywhere(self):
        expected = {"large": values(1, 600, 512), "small": values(2, 5), "host": values(3, 70, 70)}
        for device in {"cpu": 0, self.device: 0}:
            with self.connect(1, device=device) as end, self.busy_stream():
                own = self.blank_like(expected) | {"host": torch.zeros(70, 70)}
                sources = self.on_device(expected if self.sends else own)
                self.platform.stall(0.02)
                for name, tensor in own.items():
                    tensor.copy_(sources[name])
                end.send(own) if self.sends else end.receive(own)
                self.same(own, expected)

    def busy_stream(self):
        return self.platform.new_stream() if self.device.type != "cpu" else torch.no_grad()


class OverNccl(OnHost):
    transport = "nccl"


class OverIpc(OnHost):
    transport = "ipc"


class Comparing(Case):
    size = 3
    shares_job = True

    def finish(self):
        self.sync()

    def check_mismatch(self, end, own, words, **more):
        before = end.version
        with self.assertRaises(weights.Mismatch) as caught:
            end.send(own, **more) if self.sends else end.receive(own)
        self.assertIn(words, str(caught.exception))
        self.assertEqual(end.version, before)

    def test_a_later_change_is_named_on_all_ranks_and_moves_nothing(self):
        good = {"a": values(1, 4, 4), "b": values(2, 3)}
        tied = dict.fromkeys("ac", torch.zeros(4, 4))
        part = weights.Shard(torch.zeros(3, 4), (4, 4), (0, 0))
        changes = [  # for the sender, and for receiver 1
            ({}, {"a": torch.zeros(2, 8)}, "'a' is float32 [4, 4] on sender 0, but float32 [2, 8]"),
            ({}, {"b": torch.zeros(3).half()}, "but float16 [3] on receiver 1"),
            ({}, {"c": torch.zeros(1)}, "receiver 1 has 'c', but no sender does"),
            ({"c": torch.zeros(1)}, {}, "sender 0 has 'c', but receiver 0 does not"),
            ({"a": part}, {}, "receiver 0 needs [3:4, 0:4] of 'a', but no sender has that"),
            (
                {},
                {f"x{n}": torch.zeros(1) for n in range(10)},
                "'x7', but no sender does; and 2 more",
            ),
        ]
        with self.connect(1) as end:
            self.sync_whole(end, good)
            for sent, wanted, words in changes:
                own = good if self.sends else self.blank_like(good)
                self.check_mismatch(end, own | (sent, {}, wanted)[self.rank], words)
                self.assertEqual(bool(own["b"].any()), self.sends)
            own = good | ({"c": values(3, 4, 4)} if self.sends else tied)
            self.check_mismatch(
                end, own, "'a' and 'c' are tied on receiver 0, but not on the senders"
            )
            self.assertEqual(self.sync_whole(end, good), 2)

    def test_senders_that_differ_are_named(self):
        with self.connect(2) as end:
            own = {"a": torch.zeros(3 if self.rank == 1 else 2)}
            self.check_mismatch(
                end, own, "'a' is float32 [3] on sender 1, but float32 [2] on sender 0"
            )
            words = "sender 1 has version 6, but sender 0 has 5"
            self.check_mismatch(end, {}, words, version=5 + self.rank)

    def test_each_kind_of_state_dict_is_compared_once_and_none_is_kept(self):
        with self.connect(1) as end:
            with mock.patch.object(end._link, "exchange", wraps=end._link.exchange) as exchange:
                for version in range(6):
                    self.sync_whole(end, {f"t{version % 2}": values(version, 9)})
                    self.assertEqual(exchange.call_count, 3 * min(version + 1, 2))
                with mock.patch.object(_agreeing, "_MOST_CACHED_TENSORS", 3):
                    self.sync_whole(end, {"t0": values(7, 9)})
                self.assertEqual((exchange.call_count, len(end._agreement._plans)), (9, 1))
            own = {"t0": torch.zeros(9)}
            storage = weakref.ref(own["t0"].untyped_storage())
            end.send(own) if self.sends else end.receive(own)
            own.clear()
            self.assertIsNone(storage())

    def test_tied_tensors_travel_once_to_a_receiver_that_ties_them(self):
        shared = values(1, 100, 100)
        with self.connect(1) as end:
            own = dict.fromkeys("ab", shared if self.sends else torch.zeros_like(shared))
            if self.rank == 2:
                own["b"] = torch.zeros_like(shared)
            end.send(own) if self.sends else end.receive(own)
            self.same(own, dict.fromkeys("ab", shared))
            (plan,) = end._agreement._plans.values()
            moved = sum(transfer.size for transfer in plan.rounds[0].transfers)
            self.assertEqual(moved, (3, 1, 2)[self.rank] * shared.nbytes)

    def test_pipeline_stages_take_their_own_names(self):
        expected = {"a": values(1, 8), "b": values(2, 8)}
        with self.connect(1) as end:
            if self.sends:
                end.send(expected)
                return
            name, target = "ab"[self.own_rank], nn.Parameter(torch.zeros(8))
            loss = (target * target).sum()
            end.receive({name: target}, strict=False)
        self.same(target.detach(), expected[name])
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            loss.backward()

    def test_views_keep_their_meaning(self):
        numbers = values(1, 80, 80) * (1 + 2j)
        views = {"conjugate": numbers.conj(), "negative": numbers.conj().imag}
        views["expanded"] = values(2, 1, 80).expand(80, 80)
        with torch.inference_mode(self.rank == 1):
            own = {name: torch.zeros(80, 160, dtype=v.dtype)[:, ::2] for name, v in views.items()}
        if self.rank == 2:
            own["conjugate"] = own["conjugate"].conj()
            own["expanded"] = torch.zeros_like(numbers).conj().imag
        with self.connect(1) as end:
            end.send(views) if self.sends else end.receive(own)
            self.same(views if self.sends else own, views)

    def test_poll_tells_whether_a_version_has_begun(self):
        with self.connect(1) as end:
            self.assertTrue(end.ready())
            for _ in range(2):
                self.assertTrue(self.sends or not end.poll())
                self.sync()
                self.assertTrue(self.sends or (end.poll(None) and end.poll()))
                self.sync_whole(end, {"a": values(1, 3)})

    def test_a_bad_state_dict_is_refused_and_the_connection_lasts(self):
        zeros = torch.zeros(2, 2)
        refused = [
            (TypeError, "expected a state dict, not list", [zeros]),
            (TypeError, "'x' cannot be moved: expected a tensor or a Shard", {"x": 3}),
            (TypeError, "'x' cannot be moved", {"x": zeros.to_sparse()}),
            (ValueError, "'x' cannot be moved: it has no memory", {"x": zeros.to("meta")}),
            (ValueError, "no part of", {"x": weights.Shard(zeros, (3, 2), (2, 0))}),
            (ValueError, "no part of", {"x": weights.Shard(zeros, (3, 2), (0,))}),
            (ValueError, "a name must be a string", {7: zeros}),
        ]
        with self.connect(1) as end:
            if not self.sends:
                refused.append((ValueError, "cannot be written", {"x": zeros[:1].expand(2, 2)}))
            for kind, words, own in refused:
                with self.assertRaisesRegex(kind, words):
                    end.send(own) if self.sends else end.receive(own)
            self.assertEqual(self.sync_whole(end, {}), 1)
        with self.assertRaisesRegex(muster.Error, "the connection is closed"):
            end.ready()

    def test_a_loader_that_stops_early_fails_the_version_everywhere(self):
        with self.connect(1) as end:
            self.sync_whole(end, own := {"a": values(1, 3), "b": values(2, 3)})
            self.sync()
            kind = ValueError if self.rank == 1 else muster.Error
            with self.assertRaisesRegex(kind, "the loader returned without taking 'b'"):
                end.send(own) if self.sends else end.load(next if self.rank == 1 else list)
            self.assertIn(end.version, [(1,), (None,), (1, None)][self.rank])

    def test_sides_of_different_sizes_are_named(self):
        senders = 2 if self.rank == 0 else 1
        with self.connect(senders) as end, self.assertRaisesRegex(muster.Error, "has senders="):
            end.send({}) if self.sends else end.receive({})

    def test_malformed_metadata_closes_the_connection(self):
        outside = json.dumps([[0, [[0, [[2], [2]]]]]]).encode()
        with self.connect(2) as end, mock.patch.object(_metadata, "encode_schedule") as encode:
            encode.return_value = outside
            with self.assertRaisesRegex(Exception, "the metadata of receiver 0 is malformed"):
                self.sync_whole(end, {"a": values(1, 3)})

    def test_closing_ends_another_threads_wait(self):
        end = self.connect(2)
        end.ready()
        self.sync()
        if not self.sends:
            posted, wait = threading.Event(), end._link.wait
            end._link.wait = lambda work: (posted.set(), wait(work))
            closer = threading.Thread(target=lambda: (posted.wait(), end.close()))
            closer.start()
            with self.assertRaisesRegex(muster.Error, "closed during a call"):
                end.receive({})
            closer.join()
        self.sync()
        end.close()


def make_model(seed):
    """Its sizes leave some shards uneven and some empty."""
    torch.manual_seed(seed)
    model = nn.Module()
    model.embed, model.head = nn.Embedding(13, 6), nn.Linear(6, 13, bias=False)
    model.head.weight = model.embed.weight
    model.up, model.down, model.gate = nn.Linear(6, 10), nn.Linear(10, 6), nn.Linear(6, 1)
    model.register_buffer("steps", torch.tensor(seed))
    return model


def split_tensors(model, mesh):
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh, plan)


class Meshes(Case):
    """A trainer of four ranks on Gloo, and a server of two on muster."""

    size = 6
    shares_job = True

    def finish(self):
        self.sync()

    def check_served(self, end, model, seed):
        end.receive(model.state_dict())
        got = {
            name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            for name, tensor in model.state_dict().items()
        }
        self.same(got, make_model(seed).state_dict())

    def train(self, end):
        flat = init_device_mesh("cpu", (4,))
        grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        end.send(fully_shard(make_model(1), mesh=flat).state_dict())
        end.send(fully_shard(make_model(2), mesh=grid).state_dict())
        both = fully_shard(split_tensors(make_model(3), grid["inner"]), mesh=grid["outer"])
        end.send(both.state_dict())
        own = make_model(4).state_dict()
        own["up.weight"] = distribute_tensor(own["up.weight"], grid, [Shard(0), Shard(0)])
        own["down.weight"] = distribute_tensor(own["down.weight"], grid, [Shard(1), Replicate()])
        end.send(own)
        with self.assertRaisesRegex(ValueError, "'x' cannot be moved: its placement Partial"):
            end.send({"x": DTensor.from_local(torch.ones(2), flat, [Partial()])})

    def test_fsdp_hsdp_and_fsdp_over_tensor_parallelism_reach_tensor_parallelism(self):
        with self.own_job("gloo", [0, 1, 2, 3]), self.own_job("muster", [4, 5]):
            with self.connect(4, device="cpu", bucket_bytes=1024) as end:
                if self.sends:
                    self.train(end)
                else:
                    model = split_tensors(make_model(0), init_device_mesh("cpu", (2,)))
                    for seed in (1, 2, 3, 4):
                        self.check_served(end, model, seed)
            dist.barrier()


class Parsing(unittest.TestCase):
    GOOD = ["a", "torch.float32", [4, 4], [[0, 0], [2, 4]], True, 0]

    def test_a_manifest_reads_back(self):
        _, signature = _state_dict.survey(assortment(1))
        manifest = _state_dict.describe(signature, torch.device("cpu"), None, is_written=False)
        self.assertEqual(
            _metadata.parse_manifest(_metadata.encode_manifest(manifest), ""), manifest
        )

    def test_malformed_manifests_are_refused(self):
        fields = [
            [7, "x" * 2000],
            ["torch.load", "torch.qint8", []],
            [[-1, 4], [4.0, 4], [True, 4], [1 << 30] * 2, [1] * 17, "44"],
            [[[3, 0], [2, 4]], [[0], [2]], [[0, 0], [0, 4]], [[0, 0]], 5],
            [],
            [1, -1, None],
        ]
        rows = [
            [[*self.GOOD[:at], value, *self.GOOD[at + 1 :]]]
            for at, bad in enumerate(fields)
            for value in bad
        ]
        rows += [[self.GOOD] * 2, [self.GOOD[:3]], [3], {}, None]
        texts = [json.dumps(row).encode() for row in rows] + [b"", b"\x80\x04N.", b"[" * 100000]
        for text in texts:
            with self.assertRaisesRegex(ValueError, "the metadata of sender 3 is malformed"):
                _metadata.parse_manifest(text, "sender 3")

    def test_a_schedule_stays_within_what_the_sender_holds(self):
        manifest = _metadata.parse_manifest(json.dumps([self.GOOD]).encode(), "")
        inside, outside = [[1, 1], [1, 3]], [[1, 1], [2, 3]]
        good = json.dumps([[5, [[0, inside]]]]).encode()
        self.assertEqual(
            _metadata.parse_schedule(good, "", manifest), {5: [((0, ((1, 1), (1, 3))),)]}
        )
        for row in ([0, [[0, outside]]], [0, [[1, inside]]], [-1, [[0, inside]]], [0, []], [0]):
            with self.assertRaisesRegex(ValueError, "malformed"):
                _metadata.parse_schedule(json.dumps([row]).encode(), "", manifest)

    def test_bad_settings_are_named(self):
        for name, value in {"rank": 1, "senders": 0, "receivers": "2", "bucket_bytes": 8}.items():
            with self.assertRaisesRegex(ValueError, f"{name} must be a whole number"):
                weights.Receiver("tcp://127.0.0.1:1", device="cpu", **{name: value})
