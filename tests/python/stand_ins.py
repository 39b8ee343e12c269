"""The stand-ins for CUDA and NCCL of tests/gpu, through ctypes."""

import ctypes
import unittest
from ctypes import byref, c_size_t, c_void_p

import ranks

FOLDER = ranks.BUILD / "stand-ins"
ARE_BUILT = (FOLDER / "libnccl.so.2").exists()
are_needed = unittest.skipUnless(ARE_BUILT, "the stand-ins are not built")


class Library:
    """Its functions must return 0."""

    def __init__(self, name):
        self.library = ctypes.CDLL(FOLDER / name)

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self.library, name)(*arguments)
            assert result == 0, f"{name} returned {result}"

        return call


class Gpu:
    def __init__(self, ordinal):
        self.cuda, self.nccl = Library("libcuda.so.1"), Library("libnccl.so.2")
        self.cuda.cuInit(0)
        self.cuda.cuDevicePrimaryCtxRetain(byref(context := c_void_p()), ordinal)
        self.cuda.cuCtxSetCurrent(context)

    def upload(self, values):
        """As float32."""
        data = (ctypes.c_float * len(values))(*values)
        self.cuda.cuMemAlloc_v2(byref(pointer := c_void_p()), c_size_t(ctypes.sizeof(data)))
        self.cuda.cuMemcpyHtoD_v2(pointer, data, c_size_t(ctypes.sizeof(data)))
        return pointer

    def used_bytes(self):
        """By this process."""
        self.cuda.cuMemGetInfo_v2(byref(free := c_size_t()), byref(total := c_size_t()))
        return total.value - free.value

    def mappings(self):
        """Of other processes' memory."""
        return self.cuda.library.stand_in_mappings()

    def download(self, pointer, count):
        data = (ctypes.c_float * count)()
        self.cuda.cuMemcpyDtoH_v2(data, pointer, c_size_t(ctypes.sizeof(data)))
        return list(data)
