"""What the tests against outside programs share."""

import ctypes
import fcntl
import importlib.util
import os
import socket
import struct
import sys
import unittest
from pathlib import Path

BUILD = Path(os.environ["MUSTER_TEST_BUILD"])
HAS_TORCH = importlib.util.find_spec("torch") is not None
needs_torch = unittest.skipUnless(HAS_TORCH, "PyTorch is not installed")

CLONE_NEWNET = 0x40000000
SIOCSIFFLAGS = 0x8914
IFF_UP = 1


def keep_to_loopback():
    """PyTorch and mpirun listen on every interface, so take the others away if allowed."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo", MUSTER_TIMEOUT_MS="120000")
    if ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0:
        with socket.socket() as control:
            fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def main():
    result = unittest.main(exit=False).result
    for test, reason in result.skipped:
        print(f"skipping: {test.id()}: {reason}")
    sys.exit(not result.wasSuccessful())
