"""Compiles the backend against the installed PyTorch, whose C++ interface changes each release."""

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch

from .. import _alarms
from .._library import LIBRARY_PATH, PACKAGE

MODULE = "muster_torch_backend"
SOURCES = Path(__file__).parent / "backend"
PREBUILT = Path(__file__).parent / "prebuilt"
TORCH = Path(torch.__file__).parent
RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
OLDEST_RELEASE = (2, 8)
_HEADERS = [PACKAGE / "include" / "muster.h", PACKAGE / "native" / "alarm.h"]
_FLAGS = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"]


def _pybind_flags() -> list[str]:
    """Where PyTorch tells these, its classes are known only to a module that has the same."""
    names = ["PYBIND11_COMPILER_TYPE", "PYBIND11_STDLIB", "PYBIND11_BUILD_ABI"]
    return [f'-D{name}="{value}"' for name in names if (value := getattr(torch._C, f"_{name}", ""))]


def compiler_flags() -> list[str]:
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    system_folders = [TORCH / "include", sysconfig.get_path("include")]
    own_folders = [f"-I{header.parent}" for header in _HEADERS]
    release = f"-DMUSTER_TORCH_RELEASE={RELEASE[0] * 100 + RELEASE[1]}"
    defines = [abi, release, *_pybind_flags()]
    return [*_FLAGS, *defines, *own_folders, *(f"-isystem{f}" for f in system_folders)]


def _cache_folder() -> Path:
    if chosen := os.environ.get("MUSTER_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "muster"


def inputs() -> list[Path]:
    return [*sorted(SOURCES.iterdir()), *_HEADERS]


def _fingerprint() -> str:
    """No path is in it, or in the module: the libraries are loaded first, and found by soname."""
    facts = [torch.__version__, torch.version.git_version, torch.compiled_with_cxx11_abi()]
    facts += [sysconfig.get_config_var("EXT_SUFFIX"), _FLAGS]
    digest = hashlib.sha256(repr(facts).encode())
    for path in inputs():
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _own_glibc() -> str:
    return str(os.confstr("CS_GNU_LIBC_VERSION")).removeprefix("glibc ")


def _release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def _find_prebuilt(stem: str) -> Path | None:
    """One that was compiled with a newer glibc than this machine's might not load."""
    for path in PREBUILT.glob(f"{stem}*.so"):
        if _release_of(path.stem.removeprefix(stem)) <= _release_of(_own_glibc()):
            return path
    return None


def _compile(output: Path) -> None:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *compiler_flags(), "-shared"]
    command += [str(SOURCES / "all.cpp"), "-o", str(output)]
    command += [str(LIBRARY_PATH), str(_alarms.LIBRARY_PATH)]
    command += [f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    failure = f"muster cannot compile its backend for PyTorch {torch.__version__}"
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise RuntimeError(f"{failure}: {error}; install g++, or name a compiler in CXX") from None
    if result.returncode != 0:
        raise RuntimeError(
            f"{failure}. That takes a C++20 compiler and Python's headers.\n"
            f"{shlex.join(command)}\n{result.stderr[:8000]}"
        )


def build() -> Path:
    """Of the processes that call it at once, one compiles and the others wait."""
    if RELEASE < OLDEST_RELEASE:
        raise RuntimeError(f"muster needs PyTorch 2.8 or later, not {torch.__version__}")
    stem = f"{MODULE}-{_fingerprint()}-glibc"
    if prebuilt := _find_prebuilt(stem):
        return prebuilt
    folder = _cache_folder()
    path = folder / f"{stem}{_own_glibc()}.so"
    if path.exists():
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = path.with_suffix(".lock").open("a")
    except OSError as error:
        raise RuntimeError(
            f"muster cannot keep its backend in {folder}: {error}; set MUSTER_CACHE_DIR"
        ) from None
    # The rename keeps it safe on file systems that have no locks, or none across machines.
    with lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            print(f"muster: compiling {path}, once", file=sys.stderr, flush=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                _compile(Path(scratch) / path.name)
                (Path(scratch) / path.name).replace(path)
    return path


def load() -> ModuleType:
    spec = importlib.util.spec_from_file_location(MODULE, build())
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
