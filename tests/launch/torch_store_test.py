"""muster's stores against PyTorch's, each as the other's client."""

import ctypes
import os
import socket
import struct
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

from interop import BUILD, HAS_TORCH, free_port, keep_to_loopback, main, needs_torch

keep_to_loopback()
if HAS_TORCH:
    import torch.distributed as dist

PATIENCE = timedelta(seconds=60)
PENDING = 1
lib = ctypes.CDLL(str(BUILD / "lib/libmuster.so"))
lib.muster_last_error.restype = ctypes.c_char_p


def must(status):
    assert status == 0, lib.muster_last_error().decode()


def sized(data):
    return data, ctypes.c_size_t(len(data))


class Store:
    """muster's public store API."""

    def __init__(self, address=None):
        self.handle = ctypes.c_void_p()
        place = ctypes.byref(self.handle)
        if address:
            must(lib.muster_store_connect(address.encode(), ctypes.c_int64(0), place))
        else:
            must(lib.muster_store_serve(b"tcp://127.0.0.1:0", place))
        self.port = lib.muster_store_port(self.handle)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        lib.muster_store_close(self.handle)

    def _value(self, function, *arguments):
        value, length = ctypes.c_void_p(), ctypes.c_size_t()
        status = function(self.handle, *arguments, ctypes.byref(value), ctypes.byref(length))
        if status == PENDING:
            return None
        must(status)
        data = ctypes.string_at(value, length.value)
        lib.muster_store_free(value)
        return data

    def set(self, key, value):
        must(lib.muster_store_set(self.handle, key, *sized(value)))

    def get(self, key, wait_ms=60000):
        return self._value(lib.muster_store_get, key, ctypes.c_int64(wait_ms))

    def compare_set(self, key, expected, desired):
        return self._value(lib.muster_store_compare_set, key, *sized(expected), *sized(desired))

    def add(self, key, amount):
        total = ctypes.c_int64()
        must(lib.muster_store_add(self.handle, key, ctypes.c_int64(amount), ctypes.byref(total)))
        return total.value

    def remove(self, key):
        must(lib.muster_store_remove(self.handle, key))


def torch_server(**options):
    return dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=PATIENCE, **options)


def torch_client(port):
    return dist.TCPStore("127.0.0.1", port, timeout=PATIENCE)


def use_every_call(store):
    """Gives the result of each."""
    store.set("a", b"\0\xff")
    store.append("a", "more")
    store.multi_set(["b", "c"], ["2", "x" * 1_000_000])
    store.wait(["a", "b"])
    for item in ("first", "second"):
        store.queue_push("q", item)
    results = [store.get("a"), store.multi_get(["b", "c"]), store.add("b", -9), store.get("b")]
    results += [store.compare_set("k", *pair) for pair in (("x", "y"), ("", "y"), ("z", "w"))]
    results += [store.check(["a", "k"]), store.check(["a", "absent"]), store.check(["q"])]
    results += [store.queue_len("q"), store.queue_pop("q"), store.queue_pop("q", block=False)]
    results += [store.delete_key("a"), store.delete_key("a"), store.num_keys()]
    if hasattr(store, "list_keys"):
        results.append(sorted(store.list_keys()))
    try:
        store.wait(["absent"], timedelta(milliseconds=20))
    except dist.DistStoreError:
        results.append("timed out")
    return [*results, store.get("k")]


def string(text):
    return struct.pack("<Q", len(text)) + text


def listed(*texts):
    return struct.pack("<Q", len(texts)) + b"".join(map(string, texts))


PING = b"\x0dlast"
EVERY_OPCODE = [
    b"\x00\xce\xf7\x85\x3c",
    b"\x01" + string(b"a") + string(b"1"),
    b"\x02" + string(b"a") + string(b"1") + string(b"2"),
    b"\x02" + string(b"absent") + string(b"1") + string(b"2"),
    b"\x03" + string(b"a"),
    b"\x04" + string(b"a") + struct.pack("<q", -5),
    b"\x05" + listed(b"a", b"absent"),
    b"\x06" + listed(b"a"),
    b"\x07",
    b"\x09" + string(b"a") + string(b"x"),
    b"\x0b" + struct.pack("<Q", 1) + string(b"b") + string(b""),
    b"\x0a" + listed(b"a", b"b"),
    b"\x08" + string(b"b"),
    b"\x06" + listed(b"absent"),
    b"\x0c",
    b"\x0e" + string(b"q") + string(b"item"),
    b"\x10" + string(b"q"),
    b"\x0f" + string(b"q"),
    b"\x0f" + string(b"q"),
]


def transcript(port, requests):
    replies = []
    with socket.create_connection(("127.0.0.1", port), PATIENCE.seconds) as link:
        for request in requests:
            link.sendall(request + PING)
            reply = b""
            while not reply.endswith(PING[1:]):
                piece = link.recv(4096)
                assert piece, f"hung up at {request}"
                reply += piece
            replies.append(reply)
    return replies


@needs_torch
class StoreInterop(unittest.TestCase):
    def check_shared(self, ours, theirs):
        ours.set(b"ours", b"\0one")
        self.assertEqual(theirs.get("ours"), b"\0one")
        with ThreadPoolExecutor() as pool:
            awaited = pool.submit(ours.get, b"theirs")
            self.assertIsNone(ours.get(b"theirs", wait_ms=20))
            theirs.set("theirs", "two")
            self.assertEqual(awaited.result(), b"two")
        self.assertEqual([ours.add(b"n", 5), theirs.add("n", -7), ours.add(b"n", 0)], [5, -2, -2])
        self.assertEqual(ours.compare_set(b"k", b"old", b"new"), b"")
        self.assertEqual(ours.compare_set(b"k", b"", b"first"), b"first")
        self.assertEqual(theirs.compare_set("k", "first", "second"), b"second")
        self.assertEqual(ours.compare_set(b"k", b"first", b"third"), b"second")
        ours.remove(b"k")
        self.assertFalse(theirs.check(["k"]))
        theirs.delete_key("ours")
        self.assertIsNone(ours.get(b"ours", wait_ms=0))

    def test_pytorchs_client_cannot_tell_the_servers_apart(self):
        theirs = torch_server()
        with Store() as ours:
            results = use_every_call(torch_client(ours.port))
        self.assertIn("timed out", results)
        self.assertEqual(results, use_every_call(torch_client(theirs.port)))

    def test_the_servers_answer_each_opcode_with_the_same_bytes(self):
        theirs = torch_server()
        requests = list(EVERY_OPCODE)
        if hasattr(theirs, "list_keys"):
            requests.append(b"\x11")
        if hasattr(theirs, "barrier"):
            requests.append(b"\x12" + string(b"gate") + struct.pack("<q", 1))
        with Store() as ours:
            self.assertEqual(transcript(ours.port, requests), transcript(theirs.port, requests))

    def test_our_client_on_both_of_pytorchs_servers(self):
        for use_libuv in (True, False):
            theirs = torch_server(use_libuv=use_libuv)
            with self.subTest(use_libuv=use_libuv), Store(f"tcp://127.0.0.1:{theirs.port}") as ours:
                self.check_shared(ours, theirs)

    def test_both_clients_on_our_server(self):
        with Store() as ours:
            self.check_shared(ours, torch_client(ours.port))

    def test_a_token_admits_pytorchs_client_and_is_not_stored_in_its_server(self):
        with mock.patch.dict(os.environ, MUSTER_TOKEN="sesame"), Store() as ours:
            client = torch_client(ours.port)
            self.assertTrue(client.check(["muster/token/sesame"]))
            self.assertEqual(client.add("n", 1), 1)
            theirs = torch_server()
            with Store(f"tcp://127.0.0.1:{theirs.port}"):
                self.assertEqual(theirs.num_keys(), 0)

    def test_a_file_is_shared_whoever_made_it(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "store")
            with Store(f"file://{path}") as ours:
                theirs = dist.FileStore(str(path), 2)
                self.check_shared(ours, theirs)
            del theirs
            self.assertEqual(os.listdir(folder), [])
            theirs = dist.FileStore(str(path), 2)
            theirs.set("early", "bird")
            with Store(f"file://{path}") as ours:
                self.assertEqual(ours.get(b"early"), b"bird")
                self.check_shared(ours, theirs)
            del theirs
            self.assertEqual(os.listdir(folder), [])

    def test_a_pytorch_host_counts_a_c_rank_as_a_worker(self):
        port = free_port()
        variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}

        def start(rank):
            program = str(BUILD / "bin/launch_rank")
            return os.posix_spawn(program, [program], {**variables, "RANK": str(rank)})

        ranks = [start(1)]
        host = dist.TCPStore("127.0.0.1", port, 2, is_master=True, timeout=PATIENCE)
        ranks.append(start(0))
        self.assertEqual([os.waitpid(pid, 0)[1] for pid in ranks], [0, 0])
        del host


if __name__ == "__main__":
    main()
