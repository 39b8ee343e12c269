"""A PyTorch device, "standin", on the stand-in driver. Its kernels run later, in stream order."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import shlex
import subprocess
import sys
import types
import warnings
from pathlib import Path

import stand_ins
import torch
import torch.distributed as dist
from muster.torch import _build

NAME = "standin"
SOURCES = Path(__file__).parent
CAPTURE_MODES = {"global": 0, "thread_local": 1, "relaxed": 2}


def _compile(output):
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_build.compiler_flags(), "-O0"]
    command += ["-shared", SOURCES / "all.cpp", "-o", output, stand_ins.FOLDER / "libcuda.so.1"]
    subprocess.run([*command, f"-L{_build.TORCH / 'lib'}", "-lc10", "-ltorch_cpu"], check=True)


@functools.cache
def build():
    """Compiles it unless it is in the cache, beside the backend."""
    digest = hashlib.sha256(f"{torch.__version__} {sys.version}".encode())
    for source in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    path = _build._cache_folder() / f"stand_in_device-{digest.hexdigest()[:16]}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _compile(path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
    return path


@functools.cache
def _library():
    return ctypes.CDLL(build())


def _device_module(ordinal):
    """What PyTorch expects of torch.standin."""
    module = types.ModuleType(f"torch.{NAME}")
    module.is_available = module.is_initialized = lambda: True
    module.current_device = lambda: ordinal
    module.device_count = lambda: ordinal + 1
    module._lazy_init = lambda: None
    module._is_in_bad_fork = lambda: False
    module.manual_seed_all = lambda seed: None  # random numbers come from the CPU's generator
    return module


def start(ordinal):
    """Makes it PyTorch's accelerator for the rest of this process, and returns the device."""
    os.environ["MUSTER_NCCL_LIBRARY"] = str(stand_ins.FOLDER / "libnccl.so.2")
    warnings.filterwarnings("ignore", "CUDA initialization")  # its runtime finds the stand-in too
    stand_ins.Gpu(ordinal)
    _library().start_device(ordinal)
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _device_module(ordinal))
    dist.Backend.backend_capability["muster"] = ["cpu", NAME]
    # Until it has made a tensor, PyTorch takes the device for unused, and does not synchronize it.
    return torch.empty(0, device=torch.device(NAME, ordinal)).device


def stall(seconds):
    _library().stall_stream(int(seconds * 1e6))


def empty_cache():
    _library().empty_cache()


class Graph:
    """The part of torch.cuda.CUDAGraph that tests use."""

    def __init__(self):
        self._handle = ctypes.c_void_p()

    def capture_begin(self, capture_error_mode="global"):
        _library().begin_capture(CAPTURE_MODES[capture_error_mode])

    def capture_end(self):
        if result := _library().end_capture(ctypes.byref(self._handle)):
            raise RuntimeError(f"cuStreamEndCapture returned {result}")

    def replay(self):
        _library().replay_graph(self._handle)

    def reset(self):
        handle, self._handle = self._handle, ctypes.c_void_p()
        if handle:
            _library().destroy_graph(handle)

    def __del__(self):
        with contextlib.suppress(TypeError):  # at exit, this module's names may be gone
            self.reset()
